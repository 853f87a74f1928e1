"""Run under torchrun: trains under saved layouts, and compares each rank's gradients with one process's."""

import os
import subprocess
import sys
import warnings

import memplan
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from memplan._torch.distributed import shard_slices
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

ROWS, LENGTH, VOCABULARY = 8, 16, 256
DEVICE = os.environ.get("SHARDED_DEVICE", "cpu")


def launch(processes, *arguments, **variables):
    """Runs this file on pairs of a kind of model and a file of layouts. Returns how many layouts matched."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    # NCCL takes one process for each GPU.
    variables |= {
        "SHARDED_DEVICE": "cpu" if processes > 1 else "cuda",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, __file__, *arguments],
        capture_output=True, text=True, timeout=900, check=False, env=os.environ | variables,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[:9000]
    return done.stdout.count("matches:")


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
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 4}
    if kind == "experts":
        config = transformers.Qwen3MoeConfig(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, **sizes)
        return transformers.Qwen3MoeForCausalLM(config)
    if kind == "latent":
        experts = {"n_routed_experts": 4, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
        ranks = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
        config = transformers.DeepseekV3Config(
            first_k_dense_replace=1, moe_intermediate_size=16, **experts, **ranks, **sizes
        )
        model = transformers.DeepseekV3ForCausalLM(config)
        # Every token of this layer then goes to one expert, and the other ranks' experts get none.
        model.model.layers[2].mlp.gate.e_score_correction_bias[0] = 10
        return model
    sizes |= {"num_key_value_heads": 2, "attention_bias": True} if kind == "lora" else {}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(tie_word_embeddings=kind == "tied", **sizes))
    if kind != "lora":
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def beside(found, whole):
    """This rank's shard, and the same part of the whole tensor."""
    if hasattr(found, "to_local"):
        found, whole = found.to_local(), whole[shard_slices(found)]
    return (found if found is None or whole is None else found.to(whole.device)), whole


def check(kind, layout):
    with torch.device("meta" if kind == "plain" else "cpu"):
        model = build(kind)
    alone, sharded = build(kind).to(DEVICE), layout.apply(model, device=DEVICE)
    if kind == "plain":
        weights = {name: alone.state_dict()[name] for name in model.state_dict()}
        set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True))
    optimizers = [
        torch.optim.SGD(each, lr=10, momentum=0.9) for each in (alone.parameters(), sharded.parameter_groups())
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
                *beside(parameter.grad, expected[name].grad), msg=lambda text, name=name: f"{layout}: {name}: {text}"
            )
        norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.01)
        assert norm > 0.01
        torch.testing.assert_close(sharded.clip_grad_norm_(0.01), norm)
        for optimizer in optimizers:
            optimizer.step()
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(*beside(tensor, alone.state_dict()[name]))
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


def train(sharded, optimizer, seed):
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=torch.Generator().manual_seed(seed))
    own = tokens.split(sharded.rows)[sharded.data_rank]
    loss = sharded.step(own, own)
    optimizer.step()
    return loss, tokens


def check_checkpoints(kind, layouts):
    """The first layout starts from a Hugging Face checkpoint, and each later one resumes from the one before."""
    alone = build(kind)
    reference = torch.optim.AdamW(alone.parameters(), eps=1e-3)
    if dist.get_rank() == 0:
        alone.save_pretrained(f"{kind}-pretrained")
    dist.barrier()
    for index, layout in enumerate(layouts):
        with torch.device("meta"):
            model = type(alone)(alone.config)
        with pytest.warns(UserWarning, match="meta device"):
            sharded = layout.apply(model, device="cpu")
        optimizer = torch.optim.AdamW(sharded.parameter_groups(), eps=1e-3)
        if index:
            sharded.resume(f"{kind}-{index - 1}", optimizer)
        else:
            assert sharded.load_pretrained(f"{kind}-pretrained") == []
        loss, tokens = train(sharded, optimizer, index)
        reference.zero_grad()
        (expected := alone(tokens, labels=tokens).loss).backward()
        reference.step()
        torch.testing.assert_close(loss, expected.detach())
        for name, tensor in model.state_dict().items():
            torch.testing.assert_close(*beside(tensor, alone.state_dict()[name]))
        sharded.save(f"{kind}-{index}", optimizer)
    with pytest.raises(memplan.BadInput, match="exists already"):
        sharded.save(f"{kind}-0")
    with pytest.raises(memplan.BadInput, match="is no checkpoint of this model"):
        sharded.resume("nowhere")


def check_loss_scale(layout):
    """Gradients that are too small for fp16 survive, and an overflow on one rank skips the step on all."""
    alone, model, weight = build("plain"), build("plain"), 1e-6
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH))

    def loss(model, tokens):
        return F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()) * weight

    sharded = layout.apply(model, loss=loss, device="cpu")
    own = tokens.split(sharded.rows)[sharded.data_rank]
    (expected := loss(alone, tokens)).backward()
    for overflows in (False, True, False):
        weight = 1e6 if overflows and dist.get_rank() + 1 == dist.get_world_size() else 1e-6
        found = sharded.step(own)
        if overflows:
            assert all(parameter.grad is None for parameter in model.parameters())
            continue
        torch.testing.assert_close(found, expected.detach(), rtol=1e-2, atol=0)
        for name, parameter in model.named_parameters():
            shard, right = beside(parameter.grad, alone.get_parameter(name).grad)
            assert (shard - right).norm() < 0.05 * right.norm()


if __name__ == "__main__":
    warnings.filterwarnings("error", "the plan recomputes or offloads")
    dist.init_process_group("gloo" if DEVICE == "cpu" else "cpu:gloo,cuda:nccl")
    for kind, path in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        layouts = memplan.Layouts.load(path)
        for layout in layouts:
            if layout.mixed_precision:
                check_loss_scale(layout)
                continue
            check(kind, layout)
            if kind == "plain":
                check_logits(layout)
            if dist.get_rank() == 0:
                print("matches:", layout)
        if os.environ.get("SHARDED_CHECKPOINTS") and kind in ("tied", "experts"):
            check_checkpoints(kind, layouts[1:4])
    dist.barrier()
    dist.destroy_process_group()
