"""Trainer on a model whose embedding is a placeholder without values. It tests for NaN."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(n_positions=16, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=3, logging_steps=1, fp16=True)
    Trainer(model, arguments, train_dataset=data).train()
