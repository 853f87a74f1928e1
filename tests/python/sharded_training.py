"""Run under torchrun: trains under saved layouts, and compares each rank's gradients with one process's."""

import os
import sys

import memplan
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

ROWS, LENGTH, VOCABULARY = 8, 16, 256
DEVICE = os.environ.get("SHARDED_DEVICE", "cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def build(kind):
    torch.manual_seed(0)
    if kind == "plain":
        return nn.Sequential(nn.Embedding(VOCABULARY, 32), *(Block() for _ in range(4)), nn.Linear(32, VOCABULARY))
    import transformers

    if kind == "bert":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        config = transformers.BertConfig(
            vocab_size=VOCABULARY, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
        )
        return transformers.BertForMaskedLM(config)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "head_dim": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    }
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY, num_hidden_layers=4, tie_word_embeddings=kind == "tied", **sizes
    )
    return transformers.Qwen3ForCausalLM(config)


def whole(tensor):
    return tensor.to(DEVICE).full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check(kind, layout):
    with torch.device("meta" if kind == "plain" else "cpu"):
        model = build(kind)
    alone, sharded = build(kind).to(DEVICE), layout.apply(model, device=DEVICE)
    if kind == "plain":
        weights = {name: alone.state_dict()[name] for name in model.state_dict()}
        set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True))
    optimizers = [
        torch.optim.SGD(each, lr=0.1, momentum=0.9) for each in (alone.parameters(), sharded.parameter_groups())
    ]
    expected = dict(alone.named_parameters(remove_duplicate=False))
    for _ in range(2):
        tokens = torch.randint(VOCABULARY, (ROWS, LENGTH)).to(DEVICE)
        alone.zero_grad()
        loss = (
            F.cross_entropy(alone(tokens).flatten(0, 1), tokens.flatten())
            if kind == "plain"
            else alone(tokens, labels=tokens).loss
        )
        loss.backward()
        own = tokens.split(sharded.rows)[sharded.data_rank]
        torch.testing.assert_close(sharded.step(own, own), loss.detach())
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(
                whole(parameter.grad), expected[name].grad, msg=lambda text, name=name: f"{layout}: {name}: {text}"
            )
        for optimizer in optimizers:
            optimizer.step()
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(whole(tensor), alone.state_dict()[name])
    names = [None] * dist.get_world_size()
    dist.all_gather_object(names, list(model.state_dict()))
    assert set().union(*names) == set(alone.state_dict())


def check_logits(layout):
    """A hook on the output layer counts, and logits that the loss keeps are right or refused."""
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH))
    kept = []

    def loss(model, tokens):
        kept.append((model(tokens), tokens))
        return F.cross_entropy(kept[-1][0].flatten(0, 1), tokens.flatten())

    for has_hook in (False, True):
        alone, model = build("plain"), build("plain")
        for each in (alone, model) if has_hook else ():
            each[-1].register_forward_hook(lambda module, inputs, logits: logits * 3)
        expected = loss(alone, tokens).detach()
        kept.clear()
        sharded = layout.apply(model, loss=loss, device="cpu")
        torch.testing.assert_close(sharded.step(tokens.split(sharded.rows)[sharded.data_rank]), expected)
        if layout.shard == 1:  # otherwise the whole weights are gone already
            torch.optim.AdamW(sharded.parameter_groups(), fused=True).step()
        for logits, own in kept:
            if layout.output == "chunked" and not has_hook:
                with pytest.raises(memplan.Unsupported, match="freed or updated since"):
                    logits.sum()
            else:
                torch.testing.assert_close(logits, alone(own))


if __name__ == "__main__":
    dist.init_process_group("gloo" if DEVICE == "cpu" else "cpu:gloo,cuda:nccl")
    for layout in memplan.Layouts.load(sys.argv[2]):
        check(sys.argv[1], layout)
        if sys.argv[1] == "plain":
            check_logits(layout)
        if dist.get_rank() == 0:
            print("matches:", layout)
    dist.barrier()
    dist.destroy_process_group()
