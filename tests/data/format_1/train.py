import torch
from torch import nn

with torch.device("cuda"):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(4)))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    model(torch.randn(16, 256, 512, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
