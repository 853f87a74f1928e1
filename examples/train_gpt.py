"""An ordinary training script, with nothing of memplan's in it: memplan trace examples/train_gpt.py"""

import argparse

import torch
from torch import nn

VOCABULARY, WIDTH, HEADS, LAYERS = 50304, 1024, 16, 24


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args()

    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, activation="gelu", batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
    model = nn.ModuleDict(
        {"embed": nn.Embedding(VOCABULARY, WIDTH), "body": body, "head": nn.Linear(WIDTH, VOCABULARY)}
    )
    model.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    mask = nn.Transformer.generate_square_subsequent_mask(options.length, device=torch.device("cuda"))

    for _ in range(1000):
        tokens = torch.randint(VOCABULARY, (options.batch, options.length + 1)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model.body(model.embed(tokens[:, :-1]), mask, is_causal=True)
            loss = nn.functional.cross_entropy(model.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.state_dict(), "gpt.pt")


if __name__ == "__main__":
    main()
