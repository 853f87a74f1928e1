"""Notes what a script can observe of its training: losses, what it reads or saves, and the state after each step."""

from __future__ import annotations

import collections
import random
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from memplan._base.patching import Function, after_import, replace, wrap
from memplan._base.text import printable
from memplan._formats.observations import Observations, Sightings
from memplan._native import _tracer
from memplan._torch.internals import in_backward, keystr, tree_flatten_with_path, tree_leaves
from memplan._torch.patches import intercept_backward, intercept_every_call
from memplan._worker.device.identities import declare, identity_of, paused
from memplan._worker.proof import declared_updates


def _seed_everything() -> None:
    """Each run of a script that sets no seed then draws the same batches. A script's own seeds replace these."""

    def seed_numpy(module: Any) -> None:
        module.seed(0)
        # A generator that is made with no seed takes its entropy from this.
        replace(module.bit_generator, randbits=random.Random(0).getrandbits)

    random.seed(0)
    torch.manual_seed(0)
    after_import("numpy.random", seed_numpy)


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters(prefix=type(model).__name__)
    yield from model.named_buffers(prefix=type(model).__name__)


def name_initial_values(model: nn.Module) -> None:
    """For a model that came from the caller, whose weights were never copied to the tracer."""
    for name, tensor in _named_tensors(model):
        declare(tensor, "initial", name)


class Observer:
    def __init__(self) -> None:
        self._work: list[str] = []
        self._values: dict[str, int] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._models = WeakIdKeyDictionary()
        self._thread = threading.local()
        _tracer.start_identities()
        _seed_everything()
        declared_updates.install()
        intercept_every_call(self._call_module)
        intercept_backward(self._backward)
        register_optimizer_step_post_hook(self._after_update)
        wrap(torch.serialization, "_save")(self._save)

    def _next(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind} {self._counts[kind]}"

    def _note(self, what: str, tensor: torch.Tensor) -> None:
        # Two models of one class have the same names.
        key = printable(what)
        self._values[self._next(key) if key in self._values else key] = identity_of(tensor)

    def _call_module(self, call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._thread, "is_in_module", False) or in_backward():
            return call(module, *args, **kwargs)
        shapes = [list(each.shape) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        self._thread.is_in_module = True
        try:
            result = call(module, *args, **kwargs)
        finally:
            self._thread.is_in_module = False
        # A module with no weights on the GPU may be one that prepares batches, on any thread and at any time.
        if any(each.is_cuda for each in module.parameters()):
            self._models[module] = None
            self._work.append(printable(f"a call of {type(module).__name__} on {str(shapes)[1:-1] or 'no tensor'}"))
        return result

    def _backward(self, backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not in_backward():
            self._work.append("a backward pass")
            for loss in tree_leaves(tensors):
                if isinstance(loss, torch.Tensor):
                    self._note(self._next("loss"), loss)
        backward(tensors, *args, **kwargs)

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        self._work.append(f"a step of {printable(type(optimizer).__name__)}")
        when, models = f"after {self._next('update')}", list(self._models)
        names = {id(tensor): name for model in models for name, tensor in _named_tensors(model)}
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            name = names.get(id(parameter), "a parameter")
            self._note(f"{name} {when}", parameter)
            for key, value in declared_updates.state_tensors(optimizer, parameter).items():
                self._note(f"the {key} of {name} {when}", value)
        for buffer in (buffer for model in models for buffer in model.buffers()):
            self._note(f"{names[id(buffer)]} {when}", buffer)

    def _save(self, save: Function, value: object, *args: Any) -> None:
        where = self._next("checkpoint")
        for path, leaf in tree_flatten_with_path(value)[0]:
            inside = _named_tensors(leaf) if isinstance(leaf, nn.Module) else [("", leaf)]
            for name, tensor in inside:
                if isinstance(tensor, torch.Tensor) and tensor.dim():
                    self._note(f"{keystr(path)}{name} in {where}", tensor)
        # Saving copies whole storages, which a plan may lay out in another way.
        with paused():
            save(value, *args)

    def result(self, has_ended: bool) -> Observations:
        """A script that was stopped may be in the middle of a step, where the model's state is not comparable."""
        for model in list(self._models) if has_ended else ():
            for name, tensor in _named_tensors(model):
                self._note(f"{name} at the end", tensor)
        made, read = _tracer.identity_log()
        return Observations(work=self._work, values=self._values, read=Sightings(*read), made=Sightings(*made))
