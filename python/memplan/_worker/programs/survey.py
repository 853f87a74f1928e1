"""The executor of a survey. It drops what autograd saves, and notes what the planner needs to know of the program."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from memplan._base.errors import Unsupported
from memplan._base.patching import Function, intercept
from memplan._executor import structure
from memplan._executor.executor import Executor
from memplan._executor.fallbacks import implementation_of
from memplan._executor.flat_state import FlatState
from memplan._executor.functions import name_of
from memplan._executor.optimizers import can_fuse, is_quick_on_cpu, is_separable
from memplan._executor.ownership import owns_its_memory
from memplan._executor.partial_step import GroupSettings, settings_of
from memplan._executor.projection import Use
from memplan._formats.plan import PlanData, PlannedModel, Rows
from memplan._formats.survey import SectionRun, Survey, SurveyGradient, SurveyParameter, SurveyRequest
from memplan._native import _tracer
from memplan._torch.compiler import COMPILED_GRAPH
from memplan._torch.internals import handles_of, has_gradient_hooks, has_step_hooks
from memplan._torch.modules import runs_hooks
from memplan._worker.device.kernels import written_unseen
from memplan._worker.device.tensors import allocation_of
from memplan._worker.device.traced_link import TracedLink
from memplan._worker.programs.function_check import FunctionCheck

_FEWEST_ROWS = 128
_WIDEST_ADAPTER = 256


def _rows_within(room: int, bytes_per_row: int) -> int:
    """The largest power of two that fits."""
    return max(_FEWEST_ROWS, 1 << max(1, room // bytes_per_row).bit_length() - 1)


def _without_unsafe_recomputation(run: SectionRun, written: set[int]) -> SectionRun:
    """Running an op again would give another result if a kernel outside ATen has written to its operand or result."""
    unsafe = {i for i, value in enumerate(run.values) if value.allocation in written}
    producers = {run.values[i].producer for i in unsafe}
    ops = [
        replace(op, recomputable=False) if i in producers or not unsafe.isdisjoint(op.inputs) else op
        for i, op in enumerate(run.ops)
    ]
    return replace(run, ops=ops)


@dataclasses.dataclass(frozen=True)
class _Watched:
    parameter: torch.Tensor
    noted: SurveyParameter


class Surveyor(Executor):
    def __init__(self, request: SurveyRequest, world_size: int) -> None:
        fallbacks: dict[str, Any] = request.fallbacks
        # The plan's `models`, `inputs` and `compiled` are filled in as the program runs.
        blank = replace(PlanData.blank(), functions=request.functions, script_compiles=request.script_compiles)
        super().__init__(replace(blank, **fallbacks), TracedLink)
        self._functions = FunctionCheck()
        self._request, self._world_size = request, world_size
        self._scout = implementation_of(request.scout).Scout(request) if request.scout else None
        self._scouted: set[str] = set()
        self._runs = _tracer.SectionRuns()
        self._parameters: list[_Watched] = []
        self._accumulations: collections.Counter[int] = collections.Counter()  # by parameter, since the last step
        self._settings: dict[int, list[GroupSettings]] = {}  # by optimizer, when the first gradient arrived
        self._stepped: dict[int, Optimizer] = {}
        self._is_steady = self._is_separable = True
        self._has_compiled_model = False
        self._needs_logits: dict[str, bool] = {}  # for each output layer whose result is used
        self._replicated: set[int] = set()  # the ids of the parameters that DDP holds
        register_optimizer_step_pre_hook(self._before_step)
        intercept(DistributedDataParallel, "__init__", self._replicate)

    def _replicate(self, initialize: Function, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        initialize(wrapper, *args, **kwargs)
        if wrapper.process_group.size() == self._world_size > 1:
            self._replicated.update(map(id, wrapper.parameters()))

    def name_for(self, model: nn.Module) -> str:
        kind = type(model).__name__
        return next(each for n in itertools.count(1) if (each := kind if n == 1 else f"{kind}{n}") not in self.models)

    def adopt(self, model: nn.Module, name: str) -> None:
        self.plan.models.append(PlannedModel(name, structure.signature_of(model)))
        pageable = {
            id(p) for module in model.modules() for p in module.parameters(False) if structure.is_pageable(module, p)
        }
        linears = (each for _, layer in structure.layers_of(model, name) for each in layer.modules())
        matrices = {
            id(each.weight) for each in linears if type(each) is nn.Linear and min(each.weight.shape) > _WIDEST_ADAPTER
        }
        for path, layer in structure.layers_of(model, name) if self._request.compiles else ():
            if not any(map(runs_hooks, layer.modules())):
                self.plan.compiled.append(path)
        for path, parameter in model.named_parameters(prefix=name):
            allocation = allocation_of(parameter)
            noted = SurveyParameter(
                name=path,
                model=name,
                allocation=allocation,
                bytes=parameter.nbytes,
                elements=parameter.numel(),
                pageable=id(parameter) in pageable and allocation >= 0 and owns_its_memory(parameter),
                quantisable=id(parameter) in matrices,
            )
            self._parameters.append(_Watched(parameter, noted))
            if parameter.requires_grad:
                self._is_separable &= not has_gradient_hooks(parameter) and type(parameter) is nn.Parameter
                parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, noted.gradients))
        self._offer_heads(model, name)
        if self._scout:
            self._scouted |= self._scout.watches(model, name)
        super().adopt(model, name)

    def _offer_heads(self, model: nn.Module, name: str) -> None:
        """Makes the logits of each likely output layer lazy, to see whether the program only takes their loss."""
        layer, matrix = structure.output_projection_of(model), structure.bare_projection_of(model)
        named: list[tuple[str, Any]] = [*model.named_modules(prefix=name), *model.named_parameters(prefix=name)]
        heads = {id(layer), id(matrix)} - self.out_of_reach(model)
        for path, each in named if self._request.logit_bytes else ():
            if id(each) in heads and path not in self._request.whole_logits:
                weight: Any = each.weight if isinstance(each, nn.Module) else each
                row_bytes = max(weight.shape) * weight.element_size()
                self._heads.rows[path] = _rows_within(self._request.logit_bytes, row_bytes)
                self._heads.compiled.update([path] * self._request.compiles)

    def follows_functions(self) -> bool:
        return True

    def apply_function(self, apply: Function, kind: type, args: tuple[Any, ...]) -> Any:
        self._has_compiled_model |= self._request.script_compiles and name_of(kind) == COMPILED_GRAPH
        run = functools.partial(super().apply_function, apply, kind, args)
        return self._functions.run(run, kind, args, name_of(kind) in self.plan.functions)

    def intercepts(self, path: str) -> bool:
        return super().intercepts(path) or path in self._scouted

    def run_module(
        self, module: nn.Module, path: str, call: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        run = functools.partial(super().run_module, module, path, call)
        if self._scout and path in self._scouted:
            return self._scout.call(module, path, lambda *args, **kwargs: run(args, kwargs), args, kwargs)
        return run(args, kwargs)

    def check_inputs(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen = self.plan.inputs.setdefault(path, {}).setdefault(structure.current_mode(), {})
        for key, found in structure.extents_of(args, kwargs).items():
            seen[key] = [max(pair) for pair in itertools.zip_longest(found, seen.get(key, []), fillvalue=0)]

    def needs_tape(self) -> bool:
        return True

    def open_tape(self, device: torch.device, persistent: list[torch.Tensor]) -> _tracer.Tape:
        return self._runs.tape(str(device), handles_of(persistent))

    def on_logits(self, path: str, use: Use) -> None:
        is_needed = use is Use.TOO_LATE or (use is Use.WHOLE and self.models[path.partition(".")[0]].training)
        self._needs_logits[path] = self._needs_logits.get(path, False) or is_needed

    def _on_gradient(self, gradients: list[SurveyGradient], parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        gradients.append(SurveyGradient(_tracer.position(), allocation_of(parameter.grad)))
        if not self._accumulations:
            self._settings = {
                id(each): [settings_of(group) for group in each.param_groups] for each in self.optimizers()
            }
        self._accumulations[id(parameter)] += 1

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Notes whatever would make an update during the backward pass differ from this one."""
        self._stepped[id(optimizer)] = optimizer
        trained = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
        if self._world_size > 1 and not self._replicated.issuperset(map(id, trained)):
            raise Unsupported(
                "a plan for several ranks needs the whole model in DistributedDataParallel, and this optimizer trains "
                "weights outside it. `memplan parallel` plans a sharded model"
            )
        has_closure = any(each is not None for each in (*args[1:], *kwargs.values()))
        counts = [self._accumulations.pop(id(p), 0) for group in optimizer.param_groups for p in group["params"]]
        now = [settings_of(group) for group in optimizer.param_groups]
        # A setting that is a tensor could change in place, which comparing the settings would not show.
        has_tensors = any(isinstance(value, torch.Tensor) for group in now for value in group.values())
        if (
            has_closure
            or has_step_hooks(optimizer)
            or max(counts, default=0) > 1
            or has_tensors
            or self._settings.get(id(optimizer)) != now
        ):
            self._is_steady = False

    def _finished(self, watched: _Watched, is_updated: bool) -> SurveyParameter:
        owned = (FlatState(each.state.get(watched.parameter, {})) for each in self._stepped.values())
        states = [value for each in owned for value in each.values()]
        held = [each for each in states if isinstance(each, torch.Tensor) and each.dim() and allocation_of(each) >= 0]
        # DDP keeps the tensors that it trains, and the script's compiled kernels read a weight through its pointer.
        is_pinned = self._has_compiled_model or (bool(self._replicated) and watched.parameter.requires_grad)
        return replace(
            watched.noted,
            state=list(map(allocation_of, held)),
            state_bytes=sum(each.nbytes for each in held),
            gradients=watched.noted.gradients if is_updated else [],
            pageable=watched.noted.pageable and not is_pinned,
        )

    def result(self) -> Survey:
        optimizers = list(self._stepped.values())
        updated = [id(p) for each in optimizers for group in each.param_groups for p in group["params"]]
        distinct = set(updated)
        runs, written = msgspec.convert(self._runs.finished(), list[SectionRun]), set(written_unseen)
        return Survey(
            runs=[_without_unsafe_recomputation(run, written) for run in runs],
            parameters=[self._finished(each, id(each.parameter) in distinct) for each in self._parameters],
            updates_separately=self._is_separable
            and len(updated) == len(distinct)
            and all(map(is_separable, optimizers)),
            steady_schedule=self._is_steady,
            may_move_gradients=self._world_size == 1,
            may_update_on_cpu=all(map(is_quick_on_cpu, optimizers)),
            can_fuse=all(map(can_fuse, optimizers)),
            is_fused=all(group.get("fused") for each in optimizers for group in each.param_groups),
            models=self.plan.models,
            inputs=self.plan.inputs,
            chunked_losses=[Rows(path, self._heads.rows[path]) for path in self._needs_logits],
            whole_logits=[path for path, is_needed in self._needs_logits.items() if is_needed],
            proposal=self._scout.propose() if self._scout else [],
            functions=sorted({*self.plan.functions, *self._functions.found()}),
            compiled=[*self.plan.compiled, *(path for path in self._needs_logits if path in self._heads.compiled)],
        )
