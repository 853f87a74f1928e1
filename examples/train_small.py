"""A small language model in bf16, which the manual uses: memplan trace examples/train_small.py"""

import argparse

import torch
from torch import nn

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 32000, 1024, 16, 6, 1024

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=16)
options = parser.parse_args()

with torch.device("cuda"):
    layers = (nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True) for _ in range(LAYERS))
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)).bfloat16()
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(100):
    tokens = torch.randint(VOCABULARY, (options.batch, LENGTH), device="cuda")
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
