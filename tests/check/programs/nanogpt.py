"""A small GPT, trained and sampled with the habits of nanoGPT-style scripts."""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

WIDTH, CONTEXT, VOCABULARY = 32, 8, 20
dtype = getattr(torch, sys.argv[1])
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
text = np.arange(500, dtype=np.uint16) % VOCABULARY


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        heads = [part.unflatten(-1, (2, -1)).transpose(1, 2) for part in parts]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, dropout_p=0.1)
        return self.head(x + mixed.transpose(1, 2).contiguous().view_as(x))


def next_batch():
    starts = np.random.randint(len(text) - CONTEXT, size=4)
    rows = torch.from_numpy(text[starts[:, None] + np.arange(CONTEXT + 1)].astype(np.int64))
    return [
        x.contiguous().pin_memory().cuda(non_blocking=True) for x in (rows[:, :-1], rows[:, 1:])
    ]


model = torch.compile(Model().cuda())
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
scaler = torch.amp.GradScaler(enabled=dtype is torch.float16)
inputs, targets = next_batch()
for step in range(12):
    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    inputs, targets = next_batch()  # while the GPU is busy
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 4 == 0:
        print(loss.item())

with torch.no_grad():
    ids = inputs[:1, :1]
    for _ in range(CONTEXT - 1):
        logits = model(ids)[:, -1].round()
        best, _ = logits.topk(5)
        logits[logits < best[:, [-1]]] = -float("inf")
        ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1)], 1)
print(ids.tolist())
