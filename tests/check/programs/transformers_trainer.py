"""transformers_trainer.py fp32|fp16|bf16: train a tiny GPT-2, resume, reload and generate."""

import os
import sys
import tempfile

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

config = GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2)
config.bos_token_id = config.eos_token_id = 0
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]


def trainer(folder, steps):
    precision = {} if sys.argv[1] == "fp32" else {sys.argv[1]: True}
    arguments = TrainingArguments(
        folder, max_steps=steps, save_steps=2, per_device_train_batch_size=4, **precision
    )
    return Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data)


with tempfile.TemporaryDirectory() as folder:
    trainer(folder, 2).train()
    resumed = trainer(folder, 4)
    assert resumed.train(resume_from_checkpoint=True).global_step == 4
    assert resumed.model.device.type == "cuda"
    resumed.evaluate()

    model = GPT2LMHeadModel.from_pretrained(f"{folder}/checkpoint-4", device_map="auto")
    assert model.device.type == "cuda"
    assert model.generate(data[0]["input_ids"][None].cuda(), max_new_tokens=3).is_cuda
