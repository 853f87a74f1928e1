from __future__ import annotations

from random import Random

import torch
from torch import nn

from op_cases.operands import backward, length, variable


def recurrent(random: Random) -> None:
    kind = random.choice((nn.LSTM, nn.LSTM, nn.GRU, nn.RNN))
    features, hidden = length(random, 2048, 16), length(random, 2048, 32)
    batch, steps, layers = length(random, 256, 2), length(random, 300, 8), random.choice((1, 1, 2, 2, 3, 4))
    dtype = random.choice((torch.float32, torch.float32, torch.float16))
    options = {
        "bidirectional": random.random() < 0.3,
        "batch_first": random.random() < 0.5,
        "dropout": 0.2 if layers > 1 and random.random() < 0.3 else 0,
    }
    network = kind(features, hidden, layers, device="cuda", dtype=dtype, **options).train(random.random() < 0.85)
    sizes = (batch, steps, features) if options["batch_first"] else (steps, batch, features)
    with torch.set_grad_enabled(network.training):
        backward(random, network(variable(random, sizes, dtype, odd=0))[0], odd=0)


FAMILIES = {"recurrent": recurrent}
