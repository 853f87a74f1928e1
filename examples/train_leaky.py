"""A script with a leak, which keeps every step's output on the GPU: memplan trace examples/train_leaky.py"""

import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 20, 3, padding=1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
predictions = []

for _ in range(1000):
    output = model(torch.randn(32, 3, 256, 256, device="cuda"))
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    predictions.append(output.detach())
