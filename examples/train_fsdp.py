"""An ordinary script for torchrun: memplan trace --world-size 8 examples/train_fsdp.py"""

import os

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")

with torch.device("cuda"):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True) for _ in range(4)))
for module in (*model, model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(100):
    model(torch.randn(4, 1024, 4096, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.distributed.destroy_process_group()
