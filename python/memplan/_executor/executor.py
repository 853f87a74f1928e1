"""Puts a plan's measures on a model and its optimizer, and takes them off again."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memplan._base.errors import BadInput
from memplan._base.patching import Function
from memplan._executor import functions, structure
from memplan._executor.activations import Activations, Tape, recording
from memplan._executor.chunk import Chunk
from memplan._executor.compiled import stance
from memplan._executor.compiled.layers import run_compiled
from memplan._executor.early_update import explain_stale_graph, refuse_early_state
from memplan._executor.fallbacks import implementation_of
from memplan._executor.heads import Heads
from memplan._executor.link import Link
from memplan._executor.loading import Loader
from memplan._executor.member import Member
from memplan._executor.new_optimizers import follow_new_optimizers
from memplan._executor.optimizers import is_separable
from memplan._executor.paged import Paged
from memplan._executor.projection import Use, refuse_if_late
from memplan._executor.replicas import check_replica
from memplan._executor.script_line import warn
from memplan._executor.updates import Updates
from memplan._executor.weights import Pager, export_paged, page_in, unshared
from memplan._executor.writes import data_uses
from memplan._formats.plan import FALLBACKS, ChunkPlacement, PlanData, StatePlacement
from memplan._torch.internals import (
    has_saved_tensor_hooks,
    in_backward,
    on_state_dict,
    own_tensors,
)
from memplan._torch.modules import children_of, compiled_parts
from memplan._torch.patches import intercept_backward, intercept_calls, intercept_functions


class _Pass(threading.local):
    """The forward pass that this thread is running, if any."""

    is_open = False
    tape: Tape | None = None


@dataclasses.dataclass
class _Tree:
    """A model's modules, as they were when their calls were intercepted."""

    name: str
    modules: list[nn.Module]
    children: list[nn.Module | None]
    undo: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def release(self) -> None:
        while self.undo:
            self.undo.pop()()


class Executor:
    def __init__(self, plan: PlanData, make_link: Callable[[torch.device], Link] = Link) -> None:
        self.plan = plan
        self.link_for = functools.cache(make_link)
        self.models: dict[str, nn.Module] = {}
        self._trees: dict[nn.Module, _Tree] = {}
        self._activations = Activations(plan.sections) if plan.sections else None
        self._heads = Heads(
            {each.module: each.rows for each in plan.chunked_losses}, self._update_count, self.on_logits
        )
        # If two fallbacks name the same module, the later one in FALLBACKS is used.
        self._fallbacks = {
            each.module: (implementation_of(fallback.field), each.rows)
            for fallback in FALLBACKS
            for each in fallback.rows_in(plan)
        }
        self.loader = Loader(self.link_for) if plan.state and plan.state.paged_chunks else None
        self._pager: Pager | None = None
        self._placements: list[tuple[ChunkPlacement, list[torch.Tensor]]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._updates: dict[int, Updates] = {}
        self._pass = _Pass()
        self._undo: list[Callable[[], None]] = []
        self._heads.compiled.update(plan.compiled)
        stance.take(self, plan)
        if self._fallbacks:
            data_uses.join(self)

    def name_for(self, model: nn.Module) -> str | None:
        """The name of the plan's first model with the same parameters that has not been adopted yet."""
        signature = structure.signature_of(model)
        wanted = (each.name for each in self.plan.models if each.signature == signature)
        return next((name for name in wanted if name not in self.models), None)

    def adopt(self, model: nn.Module, name: str) -> None:
        self.models[name] = model
        self._place_weights(model, name)
        self._intercept(model, name)
        self._assign_chunks()

    def _intercept(self, model: nn.Module, name: str) -> None:
        modules = list(model.modules())
        tree = self._trees[model] = _Tree(name, modules, children_of(modules))
        self._heads.adopt(model, name)
        starts = set(map(id, structure.section_starts(model)))
        out_of_reach = self.out_of_reach(model)
        for path, module in model.named_modules(prefix=name):
            # Every module that contains a section is intercepted, since a script may call only a part of the model.
            leads_to_sections = any(id(inner) in starts for inner in module.modules())
            if (module is model or leads_to_sections or self.intercepts(path)) and id(module) not in out_of_reach:
                tree.undo.append(
                    intercept_calls(module, functools.partial(self._call, model, module, path, id(module) in starts))
                )

    def out_of_reach(self, model: nn.Module) -> set[int]:
        """A measure inside one of the script's compiled modules would break its graph."""
        if self.needs_tape() or self.plan.changes_the_run:
            return compiled_parts(model) if self.plan.script_compiles else set()
        # A plan with no measures only checks the inputs, and not even those if a compiled function may call the model.
        paths = () if self.plan.script_compiles else self.plan.inputs
        name = self._trees[model].name
        return {id(module) for path, module in model.named_modules(prefix=name) if path not in paths}

    def _follow_changes(self, model: nn.Module) -> None:
        """A module that the script has put in another's place takes over the measures for that path."""
        tree = self._trees[model]
        if children_of(tree.modules) != tree.children:
            warn(f"the modules of {tree.name} have changed since it was planned, so it may take more memory")
            tree.release()
            self._intercept(model, tree.name)

    def intercepts(self, path: str) -> bool:
        return path in self._heads.rows or path in self._fallbacks or path in self.plan.compiled

    def watch(self, optimizer: Optimizer) -> None:
        self._optimizers.append(weakref.ref(optimizer))

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    def _place_weights(self, model: nn.Module, name: str) -> None:
        parameters = dict(model.named_parameters(prefix=name))
        movable = {
            id(p)
            for m in model.modules()
            for p in m.parameters(False)
            if isinstance(p, Paged) or structure.is_pageable(m, p)
        }
        state = self.plan.state
        chunks = state.chunks if state else []
        on_host = [each for chunk in chunks if chunk.weights == "host" for each in chunk.parameters]
        wanted = {each: parameters[each] for each in on_host if id(parameters.get(each)) in movable}
        paged = set(map(id, unshared(wanted)))
        for chunk in chunks:
            if not (members := [parameters[each] for each in chunk.parameters if each in parameters]):
                continue
            self._placements.append((chunk, list(members)))
            if weights := [p for p in members if id(p) in paged]:
                if self._pager is None:
                    assert state
                    link = self.link_for(weights[0].device)
                    self._pager = Pager(link, state.chunk_bytes, state.paged_chunks, state.slots, state.prefetch)
                self._pager.fill(weights)
        for parameter in parameters.values():
            if id(parameter) not in paged:
                page_in(parameter)
        # The layers get the hook too, since a script may ask a part of the model for its state_dict.
        for module in model.modules() if state else ():
            if module is model or any(id(p) in paged for p in module.parameters(False)):
                self._undo.append(on_state_dict(module, export_paged))
        if state:
            self._undo.append(on_state_dict(model, refuse_early_state))
            self._undo.append(follow_new_optimizers(self))
        if state and state.update_in_backward:
            self._undo.append(intercept_backward(explain_stale_graph))

    def _assign_chunks(self) -> None:
        """Runs before each forward pass, since the script may have changed its optimizers, or frozen a layer."""
        if not (state := self.plan.state) or (self._updates and not torch.is_grad_enabled()):
            return
        optimizers = list({id(each): each for each in self.optimizers()}.values())
        held = [{id(p) for group in each.param_groups for p in group["params"]} for each in optimizers]
        owners = collections.Counter(itertools.chain.from_iterable(held))
        shared = {each for each, count in owners.items() if count > 1}
        for optimizer, ids in zip(optimizers, held, strict=True):
            updates = self._updates.get(id(optimizer))
            if updates and not updates.is_for(optimizer):
                updates = None
            new = ids - updates.parameter_ids if updates else ids
            if not updates and not is_separable(optimizer):
                # One that the plan cannot split may still work beside, or after, one that it can.
                new = new.difference(shared, *(each.parameter_ids for each in self._updates.values()))
            for chunk, parameters in self._placements if new else ():
                if members := [Member(p) for p in parameters if id(p) in new and p.requires_grad]:
                    link = self.link_for(members[0].parameter.device)
                    is_oversize = any(member.parameter.nbytes > state.chunk_bytes for member in members)
                    updates = self._updates_of(optimizer, link, state)
                    updates.add(Chunk(link, members, chunk, is_oversize))
            if updates:
                updates.prepare(shared)

    def _updates_of(self, optimizer: Optimizer, link: Link, state: StatePlacement) -> Updates:
        earlier = self._updates.get(id(optimizer))
        if earlier and earlier.is_for(optimizer):
            return earlier
        if not is_separable(optimizer):
            raise BadInput(f"the plan was made for another optimizer than {type(optimizer).__name__}: plan again")
        updates = Updates(link, optimizer, state.update_in_backward, state.fused, self._end_step)
        if earlier:  # its optimizer was freed, and this one got the same id
            earlier.remove()
            updates.count = earlier.count
        self._updates[id(optimizer)] = updates
        return updates

    def _end_step(self) -> None:
        if self._pager:
            self._pager.end_step()

    def check_inputs(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.plan.inputs and path not in self.plan.inputs and torch.is_grad_enabled():
            warn(
                f"the plan was made for calls of {', '.join(self.plan.inputs)}, and a part of the model is called by "
                "itself, as a direct call of forward() does. That may take more memory"
            )
        planned = self.plan.inputs.get(path, {}).get(structure.current_mode(), {})
        for key, found in structure.extents_of(args, kwargs).items() if planned else ():
            if key in planned and any(size > most for size, most in zip(found, planned[key], strict=False)):
                raise BadInput(
                    f"the plan was made for inputs up to {planned[key][1:]} ({planned[key][0]} elements), and "
                    f"{path} was given {found[1:]} as {key}: plan again, tracing the largest batch"
                )

    def needs_tape(self) -> bool:
        return self._activations is not None

    def open_tape(self, device: torch.device, persistent: list[torch.Tensor]) -> Tape | None:
        return self._activations.tape(self.link_for(device), persistent) if self._activations else None

    def follows_functions(self) -> bool:
        return bool(self.plan.functions)

    def apply_function(self, apply: Function, kind: type, args: tuple[Any, ...]) -> Any:
        is_one_op = functions.name_of(kind) in self.plan.functions
        return functions.apply_as_one_op(apply, kind, args) if is_one_op else apply(kind, *args)

    def _on_function(self, apply: Function, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return (
            self.apply_function(apply, kind, args) if self._pass.tape and not kwargs else apply(kind, *args, **kwargs)
        )

    @contextlib.contextmanager
    def _recording(self, tape: Tape, path: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.follows_functions():
                stack.callback(intercept_functions(self._on_function))
            with recording(tape, path):
                yield

    @contextlib.contextmanager
    def _outermost(self, model: nn.Module, path: str) -> Iterator[None]:
        self._follow_changes(model)
        if self.plan.state:
            check_replica(self.plan.state, model)
        self._assign_chunks()
        tape = None
        # The script's own saved-tensor hooks, such as a checkpoint's, already decide what is saved, so get no tape.
        if self.needs_tape() and torch.is_grad_enabled() and not has_saved_tensor_hooks():
            tensors = [tensor for module in self._trees[model].modules for tensor in own_tensors(module)]
            tape = self.open_tape(next((each.device for each in tensors if each.is_cuda), tensors[0].device), tensors)
        self._pass.is_open, self._pass.tape = True, tape
        try:
            with self._recording(tape, path) if tape else contextlib.nullcontext():
                yield
            if tape and self._activations:
                self._activations.warn_if_unmatched(tape)
        finally:
            self._pass.is_open, self._pass.tape = False, None

    def _call(
        self,
        model: nn.Module,
        module: nn.Module,
        path: str,
        starts_section: bool,
        call: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self._pass.is_open and not in_backward():
            self.check_inputs(path, args, kwargs)
            with self._outermost(model, path), self._heads.watching(module):
                return self.run_module(module, path, call, args, kwargs)
        if starts_section and (tape := self._pass.tape):
            tape.next_section(path)
        with self._heads.watching(module):
            return self.run_module(module, path, call, args, kwargs)

    def run_module(
        self, module: nn.Module, path: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if path in self._fallbacks:
            fallback, rows = self._fallbacks[path]
            return fallback.run(module, call, rows, args, kwargs)
        if path in self.plan.compiled and path not in self._heads.rows:
            return run_compiled(module, path, call, args, kwargs)
        return self._heads.call(module, path, call, args, kwargs)

    def _update_count(self) -> int:
        return sum(updates.count for updates in self._updates.values())

    def on_logits(self, path: str, use: Use) -> None:
        refuse_if_late(use)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
        for tree in self._trees.values():
            tree.release()
        self._heads.close()
        stance.release(self)
        data_uses.leave(self)
        for updates in self._updates.values():
            updates.remove()
        for model in self.models.values():
            for parameter in model.parameters():
                page_in(parameter)
        if self.loader:
            self.loader.close()
        devices = {parameter.device for model in self.models.values() for parameter in model.parameters()}
        self._updates, self.models, self._trees, self._pager, self.loader = {}, {}, {}, None, None
        for device in devices if self.link_for.cache_info().currsize else ():
            self.link_for(device).close()
