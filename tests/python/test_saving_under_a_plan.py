"""Weights that a plan keeps on the host are read, saved and loaded as others are."""

import copy

import pytest
import torch
from memplan import Plan
from memplan._executor.link import Link
from memplan._executor.paged import Paged
from placed_run import PLACEMENTS, Run
from planned import assert_same, plan_for


def test_a_state_dict_is_read_and_copied_on_the_host(torch_device, monkeypatch):
    expected, run = Run(torch_device).weight.detach().cpu(), Run(torch_device, "host")
    run.start()
    monkeypatch.setattr(Link, "wait_for_slot", None)  # every use of a slot calls it
    entry = run.model.state_dict()["layers.1.weight"]
    snapshot = copy.deepcopy(entry)
    assert isinstance(snapshot, Paged)
    assert entry.tolist() == snapshot.tolist() == entry.cpu().numpy().tolist() == expected.tolist()
    assert str(expected) in repr(entry)
    monkeypatch.undo()
    run.stop()


def test_safetensors_and_transformers_save_paged_weights(torch_device):
    safetensors, transformers = pytest.importorskip("safetensors.torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=256, n_positions=128)
    model = transformers.GPT2LMHeadModel(config).to(torch_device)
    optimizer = torch.optim.SGD(model.parameters())

    def saved(name):
        safetensors.save_model(model, f"{name}.safetensors")
        safetensors.save_file(model.transformer.h[0].state_dict(), f"{name}-layer.safetensors")
        model.save_pretrained(name)
        return [safetensors.load_file(f"{name}{end}.safetensors") for end in ("", "-layer", "/model")]

    expected = saved("plain")
    with plan_for(model, None, [PLACEMENTS["host"]]).apply(model, optimizer):
        assert isinstance(model.lm_head.weight, Paged)
        assert_same(saved("planned"), expected)


def test_a_model_that_is_loaded_layer_by_layer_and_saved_fits_a_smaller_budget(memplan_cli, write_script):
    """Each tensor of the checkpoint is still held when its parameter is registered."""
    pytest.importorskip("safetensors")
    script = write_script("""
        import copy
        from safetensors.torch import save_model
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="meta") for _ in range(24)))
        for layer in model:
            loaded = torch.randn(2048, 2048, device="cuda")
            layer.weight = nn.Parameter(loaded)
        del loaded
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        for step in range(3):
            model(torch.randn(4, 2048, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            for value in model.state_dict().values():
                value.mul_(0.9)
        best = copy.deepcopy(model[0].state_dict())
        save_model(model[:2], "model.safetensors")
    """)
    options = ("--exact", "--gpu", "l4", "--budget", "320MiB", "--steps", "all", "-o", "plan.json")
    memplan_cli("plan", *options, script)
    plan = Plan.load("plan.json").to_dict()
    assert any(chunk["weights"] == "host" for chunk in plan["state"]["chunks"])
    assert not [note for note in plan["assumptions"] if "is ruled out" in note]
