"""memplan's patches nest, and end in any order."""

import functools
import random
import sys
import types

import memplan
import pytest
import torch
from memplan._base.patching import after_import, before_import, intercept
from memplan._torch.patches import intercept_calls
from planned import plan_for
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef


def tagging(tag):
    return lambda original, *args: [tag, *original(*args)]


class Tags(nn.Module):
    def forward(self):
        return []


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("target", ["function", "inherited method", "module"])
def test_interceptors_join_and_leave_in_any_order(seed, target):
    rng, active = random.Random(seed), {}
    owner, subclass, module = types.SimpleNamespace(run=list), type("Subclass", (Tags,), {}), Tags()
    join, call = {
        "function": (functools.partial(intercept, owner, "run"), lambda: owner.run()),
        "inherited method": (functools.partial(intercept, subclass, "forward"), lambda: subclass().forward()),
        "module": (functools.partial(intercept_calls, module), module),
    }[target]
    for tag in range(30):
        if active and rng.random() < 0.5:
            active.pop(rng.choice(list(active)))()
        else:
            active[tag] = join(tagging(tag))
        assert call() == list(reversed(active))
    for undo in rng.sample(list(active.values()), len(active)) * 2:
        undo()
    assert owner.run is list and "forward" not in vars(subclass) and module._compiled_call_impl is None


def test_another_library_s_wrapper_is_left_in_place():
    owner = types.SimpleNamespace(run=list)
    first, ours = intercept(owner, "run", tagging("first")), owner.run
    owner.run = functools.wraps(ours)(lambda: ["theirs", *ours()])
    second = intercept(owner, "run", tagging("second"))
    assert owner.run() == ["second", "theirs", "first"]
    first()
    assert owner.run() == ["second", "theirs"]
    second()
    assert owner.run() == ["theirs"]


def test_import_watches_run_around_a_module_s_code(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("ran = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    after_import("watched", lambda module: seen.append(("after", hasattr(module, "ran"))))
    before_import("watched", lambda module: seen.append(("before", hasattr(module, "ran"))))
    before_import("watched", lambda _: after_import("watched", lambda module: seen.append(("late", module.ran))))
    assert not seen
    __import__("watched")
    del sys.modules["watched"]
    assert sorted(seen) == [("after", True), ("before", False), ("late", True)]


class Sines(nn.Linear):
    def forward(self, x):
        self.inner = StorageWeakRef((sines := super().forward(x).sin()).untyped_storage())
        return sines.cos()


@pytest.mark.parametrize("starts", [("plan", "profile"), ("profile", "plan")])
@pytest.mark.parametrize("ends", [("plan", "profile"), ("profile", "plan")])
def test_a_plan_and_a_profile_overlap_in_any_order(starts, ends):
    model, heard = nn.Sequential(Sines(8, 8)), []
    sections = [{"module": "M.0", "recompute": ["sin#0"], "offload": []}]
    plan = memplan.Plan(plan_for(model).to_dict() | {"segments": sections})
    make = {"plan": lambda: plan.apply(model), "profile": lambda: memplan.profile(model, on_module=heard.append)}
    active = {name: make[name]().__enter__() for name in starts}
    for name in (None, *ends):
        if name:
            active.pop(name).__exit__(None, None, None)
        heard.clear()
        result = model(torch.ones(8))
        assert (model[0].inner.expired(), bool(heard)) == ("plan" in active, "profile" in active)
        del result
