"""An executor that plans nothing, and notes what the planner needs to know of the script."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from memplan import _tracer
from memplan._executor import structure
from memplan._executor.executor import Executor, Fields
from memplan._executor.micro_batches import batch_of, can_join
from memplan._executor.partial_step import can_fuse, is_separable, settings_of
from memplan._executor.projection import Use
from memplan._executor.torch_internals import (
    handles_of,
    has_gradient_hooks,
    has_hooks,
    has_step_hooks,
    tree_leaves,
    version,
)
from memplan._worker.token_wise import TokenWatch
from memplan._worker.torch_internals.foreign_kernels import written_unseen
from memplan._worker.torch_internals.tensors import allocation_of
from memplan._worker.traced_link import TracedLink

_FEWEST_ROWS = 128


def _rows_within(room: int, bytes_per_row: int) -> int:
    return max(_FEWEST_ROWS, 1 << max(1, room // bytes_per_row).bit_length() - 1)


def _without_unsafe_recomputation(run: tuple[Any, ...]) -> tuple[Any, ...]:
    """An op would not give the same again if its operand or its result has been written to unseen."""
    *head, ops, values = run
    makers = {i: maker for i, (_, allocation, maker, *_) in enumerate(values) if allocation in written_unseen}
    safe = [
        (key, inputs, target, can_repeat and i not in makers.values() and makers.keys().isdisjoint(inputs), *kernels)
        for i, (key, inputs, target, can_repeat, *kernels) in enumerate(ops)
    ]
    return *head, safe, values


class Surveyor(Executor):
    """`wishes` has the room for a chunk of logits (0 for none), the heads to leave whole, the token chunks and
    micro-batches to run with, and whether to look for modules that treat every token alike."""

    def __init__(self, wishes: Fields) -> None:
        blank: Fields = {"models": [], "inputs": {}, "segments": [], "state": None, "chunked_losses": []}
        super().__init__(blank | {key: wishes[key] for key in ("token_chunks", "micro_batches")}, TracedLink)
        self._wishes = wishes
        self._runs = _tracer.SegmentRuns()
        self._parameters: list[tuple[torch.Tensor, list[Any]]] = []
        self._accumulations: collections.Counter[int] = collections.Counter()
        self._settings: dict[int, list[Fields]] = {}
        self._stepped: dict[int, Optimizer] = {}
        self._is_steady = self._is_separable = True
        self._needs_logits: dict[str, bool] = {}  # for each head whose result is used
        self._token_wise: dict[str, int] = {}
        self._batches: dict[str, list[int]] = {}  # of each call of a block; 0 where it cannot be split
        register_optimizer_step_pre_hook(self._before_step)

    def name_for(self, model: nn.Module) -> str:
        kind = type(model).__name__
        name = next(each for n in itertools.count(1) if (each := kind if n == 1 else f"{kind}{n}") not in self.models)
        self.plan["models"].append({"name": name, "signature": structure.signature_of(model)})
        return name

    def adopt(self, model: nn.Module, name: str) -> None:
        pageable = {
            id(p) for module in model.modules() for p in module.parameters(False) if structure.is_pageable(module, p)
        }
        for path, parameter in model.named_parameters(prefix=name):
            gradients: list[tuple[int, int]] = []
            allocation = allocation_of(parameter)
            row = [
                path,
                name,
                allocation,
                parameter.nbytes,
                parameter.numel(),
                id(parameter) in pageable and allocation >= 0,
                [],
                gradients,
            ]
            self._parameters.append((parameter, row))
            if parameter.requires_grad:
                self._is_separable &= not has_gradient_hooks(parameter) and type(parameter) is nn.Parameter
                parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, gradients))
        self._offer_heads(model, name)
        blocks = {block for block in structure.blocks_of(model) if self._may_split_batch(block)}
        self._batches |= {path: [] for path, module in model.named_modules(prefix=name) if module in blocks}
        super().adopt(model, name)

    def _offer_heads(self, model: nn.Module, name: str) -> None:
        layer, matrix = structure.output_projection_of(model), structure.bare_projection_of(model)
        named: list[tuple[str, Any]] = [*model.named_modules(prefix=name), *model.named_parameters(prefix=name)]
        for path, each in named if self._wishes["logit_bytes"] else ():
            if (each is layer or each is matrix) and path not in self._wishes["whole_logits"]:
                weight: Any = each.weight if isinstance(each, nn.Module) else each
                row_bytes = max(weight.shape) * weight.element_size()
                self._heads.rows[path] = _rows_within(self._wishes["logit_bytes"], row_bytes)

    @staticmethod
    def _may_split_batch(block: nn.Module) -> bool:
        return structure.is_composite(block) and all(
            getattr(module, "batch_first", True) and not has_hooks(module) for module in block.modules()
        )

    def intercepts(self, path: str, module: nn.Module) -> bool:
        return super().intercepts(path, module) or self._may_be_token_wise(module)

    def _may_be_token_wise(self, module: nn.Module) -> bool:
        return self._wishes["watches_tokens"] and sum(
            child.weight.dim() == 2
            for child in module.children()
            if hasattr(child, "weight") and isinstance(child.weight, torch.Tensor)
        ) in (2, 3)

    def run_module(
        self, module: nn.Module, path: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Fields
    ) -> Any:
        rows = batch_of((args, kwargs)) if path in self._batches else 0
        inputs = [
            each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and not each.is_inference()
        ]
        versions = list(map(version, inputs))
        result = self._watch_tokens(module, path, call, args, kwargs)
        if path in self._batches:
            self._batches[path].append(rows if can_join(result, rows) and versions == list(map(version, inputs)) else 0)
        return result

    def _watch_tokens(
        self, module: nn.Module, path: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Fields
    ) -> Any:
        is_simple = (
            len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor and args[0].dim() > 1 and args[0].numel()
        )
        if (
            path in self._token_wise
            or super().intercepts(path, module)
            or not is_simple
            or not self._may_be_token_wise(module)
            or not module.training
        ):
            return super().run_module(module, path, call, args, kwargs)
        with TokenWatch(args[0]) as watch:
            result = call(*args)
        is_sound = watch.is_token_wise and type(result) is torch.Tensor and not any(map(has_hooks, module.modules()))
        self._token_wise[path] = watch.widest if is_sound and result.shape[:-1] == args[0].shape[:-1] else 0
        return result

    def check_inputs(self, path: str, args: tuple[Any, ...], kwargs: Fields) -> None:
        seen = (
            self.plan["inputs"]
            .setdefault(path, {})
            .setdefault("training" if torch.is_grad_enabled() else "evaluation", {})
        )
        for key, found in structure.extents_of(args, kwargs).items():
            seen[key] = [max(pair) for pair in itertools.zip_longest(found, seen.get(key, []), fillvalue=0)]

    def open_tape(self, device: torch.device, persistent: list[torch.Tensor]) -> _tracer.Tape:
        return self._runs.tape(str(device), handles_of(persistent))

    def on_logits(self, path: str, use: Use) -> None:
        is_needed = use is Use.TOO_LATE or (use is Use.WHOLE and self.models[path.partition(".")[0]].training)
        self._needs_logits[path] = self._needs_logits.get(path, False) or is_needed

    def _on_gradient(self, gradients: list[tuple[int, int]], parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        gradients.append((_tracer.position(), allocation_of(parameter.grad)))
        if not self._accumulations:
            self._settings = {
                id(each): [settings_of(group) for group in each.param_groups] for each in self.optimizers()
            }
        self._accumulations[id(parameter)] += 1

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Fields) -> None:
        self._stepped[id(optimizer)] = optimizer
        has_closure = any(each is not None for each in (*args[1:], *kwargs.values()))
        counts = [self._accumulations.pop(id(p), 0) for group in optimizer.param_groups for p in group["params"]]
        # Tensors among the settings can change in place, unseen.
        now = [settings_of(group) for group in optimizer.param_groups]
        is_plain = not any(isinstance(value, torch.Tensor) for group in now for value in group.values())
        if (
            has_closure
            or has_step_hooks(optimizer)
            or max(counts, default=0) > 1
            or not is_plain
            or self._settings.get(id(optimizer)) != now
        ):
            self._is_steady = False

    def result(self) -> Fields:
        optimizers = list(self._stepped.values())
        owned = [id(p) for each in optimizers for group in each.param_groups for p in group["params"]]
        owners = set(owned)
        for parameter, row in self._parameters:
            states = [value for each in optimizers for value in each.state.get(parameter, {}).values()]
            row[6] = [
                found
                for value in states
                if isinstance(value, torch.Tensor) and value.dim() and (found := allocation_of(value)) >= 0
            ]
            row[7] = row[7] if id(parameter) in owners else []
        separable = self._is_separable and len(owned) == len(owners) and all(map(is_separable, optimizers))
        fused = all(group.get("fused") for each in optimizers for group in each.param_groups)
        return {
            "runs": list(map(_without_unsafe_recomputation, self._runs.rows())),
            "parameters": [row for _, row in self._parameters],
            "optimizers": [separable, self._is_steady, all(map(can_fuse, optimizers)), fused],
            "models": self.plan["models"],
            "inputs": self.plan["inputs"],
            "chunked_losses": [{"module": path, "rows": self._heads.rows[path]} for path in self._needs_logits],
            "token_chunks": self.plan["token_chunks"],
            "micro_batches": self.plan["micro_batches"],
            "batches": {path: max(rows) for path, rows in self._batches.items() if min(rows, default=0)},
            "whole_logits": [path for path, is_needed in self._needs_logits.items() if is_needed],
            "token_wise": {path: widest for path, widest in self._token_wise.items() if widest},
        }
