"""Sets a layout up on this rank, with FSDP2, DTensor and torch.distributed.pipelining."""

from __future__ import annotations

import collections
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor

from memplan._base.errors import BadInput
from memplan._executor.structure import signature_of
from memplan._formats.layouts import SUMMED, Anatomy, LayoutData
from memplan._native import _core
from memplan._sharding import tensor_parallel
from memplan._sharding.stage import Loss, Stage, chunk_loss, numbered
from memplan._torch.internals import convert_tensors, set_allocator


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ShardedModel:
    """What `Layout.apply` returns. Ranks with the same `data_rank` must be given the same rows."""

    def __init__(self, layout: LayoutData, anatomy: Anatomy, model: nn.Module, loss: Loss, device_type: str) -> None:
        gpus = layout.gpus
        world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 0))
        if world != gpus:
            raise BadInput(f"the layout is for {gpus} processes, and there are {world or 'no others'}: use torchrun")
        if signature_of(model) != anatomy.signature:
            raise BadInput("the layout was made for another model: its parameters' names, shapes or dtypes differ")
        names = ("pp", "dp", "shard", "tp")
        self._mesh = init_device_mesh(device_type, tuple(layout.by_name[name] for name in names), mesh_dim_names=names)
        self._layout, self._anatomy, self.model = layout, anatomy, model
        self._index = self._mesh.get_local_rank("pp")
        self.data_size = layout.data_parallel
        self.data_rank = self._mesh.get_local_rank("dp") * layout.shard + self._mesh.get_local_rank("shard")
        self.rows = layout.rows
        self.device = torch.empty(0, device=device_type).device
        if device_type == "cuda":
            set_allocator(layout.allocator)
        self._uses_fsdp = _core.uses_fsdp(layout, layout.offload_state)
        self._releases = 0
        self._tied = self._tied_paths()
        self._stage = Stage(model, loss, layout.mixed_precision, layout.micro_batch / self.rows)
        self._distribute()
        self._ends = self._group_of_ends() if self._tied and layout.pp > 1 else None
        self._schedule: Any = None

    def _tied_paths(self) -> list[tuple[str, str]]:
        """Pairs each embedding's path with that of the module after the layers that shares its weight."""
        weight = {path: self.model.get_submodule(path).weight for path in self._anatomy.embeddings}
        return [
            (path, last)
            for path in weight
            for last in self._anatomy.last
            if getattr(self.model.get_submodule(last), "weight", None) is weight[path]
        ]

    def _distribute(self) -> None:
        layout, anatomy, model = self._layout, self._anatomy, self.model
        is_meta = any(parameter.is_meta for parameter in model.parameters())
        units = self._stage.cut(anatomy, layout.stages, self._index)
        if layout.tp > 1:
            head = {anatomy.head: "colwise_gather_output"} if anatomy.head and layout.output == "split" else {}
            tensor_parallel.split(model, {**anatomy.tensor_styles, **head}, self._mesh["tp"])
        if anatomy.head and layout.output == "chunked" and self._index == layout.pp - 1:
            chunk_loss(model, anatomy.head, lambda: self._releases)
        if self._uses_fsdp:
            users = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
            embeddings: list[Any] = [model.get_submodule(path) for path in anatomy.embeddings]
            options: dict[str, Any] = {
                "mesh": self._mesh[("dp", "shard")] if layout.dp > 1 else self._mesh["shard"],
                "offload_policy": CPUOffloadPolicy(self.device.type != "cpu")
                if layout.offload_state
                else OffloadPolicy(),
                "ignored_params": {each for each in users if not each.is_floating_point()},
            }
            for unit in [*(each for each in embeddings if users[each.weight] == 1), *units]:
                fully_shard(unit, reshard_after_forward=layout.pp == 1, **options)
            fully_shard(self._stage, reshard_after_forward=False, **options)
        if is_meta:
            warnings.warn("the model was on the meta device: now initialise its shards, or load them", stacklevel=4)
            self._convert(lambda tensor, device: torch.empty_like(tensor, device=device))
        elif not self._uses_fsdp:
            model.to(self.device)

    def _convert(self, remake: Callable[[torch.Tensor, torch.device], torch.Tensor]) -> None:
        home = torch.device("cpu") if self._layout.offload_state else self.device
        convert_tensors(self._stage, lambda each: remake(each, home if isinstance(each, nn.Parameter) else self.device))

    def _group_of_ends(self) -> Any:
        ranks = self._mesh.mesh.flatten(1)
        return dist.new_subgroups_by_enumeration(torch.stack([ranks[0], ranks[-1]], 1).tolist())[0]

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The groups to give to the optimizer: one for each device mesh, since a kernel cannot update several."""
        groups = collections.defaultdict(list)
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                groups[getattr(parameter, "device_mesh", None)].append(parameter)
        return [{"params": parameters} for parameters in groups.values()]

    def _make_schedule(self, first: torch.Tensor) -> Any:
        layout, hidden = self._layout, self._anatomy.hidden
        assert hidden is not None
        shape = (layout.micro_batch, *hidden.shape[1:])
        state = torch.empty(shape, dtype=getattr(torch, hidden.dtype), device="meta", requires_grad=True)
        given = state if self._index else first[: layout.micro_batch].to("meta")
        made = state if self._index + 1 < layout.pp else torch.empty(1, device="meta", requires_grad=True)
        stage = PipelineStage(
            self._stage, self._index, layout.pp, self.device, given, made, group=self._mesh.get_group("pp")
        )
        return Schedule1F1B(stage, layout.micro_batches, lambda loss, _: loss.sum(), scale_grads=False)

    def _run(self, batch: tuple[torch.Tensor, ...], is_last: bool) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        if self._layout.pp == 1:
            if self._uses_fsdp and not self._layout.offload_state:
                self._stage.set_requires_all_reduce(is_last)  # type: ignore[operator]
            losses.append(self._stage(batch[0], **numbered(batch)).sum())
            losses[0].backward()
        else:
            self._schedule = self._schedule or self._make_schedule(batch[0])
            first = () if self._index else batch[:1]
            self._schedule.step(*first, target=batch[0], losses=losses, return_outputs=False, **numbered(batch))
        return [loss.detach() for loss in losses]

    def _add_up(self, parameters: list[Any], group: Any, divisor: int = 1) -> None:
        for gradient in (local(p.grad) for p in parameters if p is not None and p.grad is not None):
            moved = gradient.to(self.device)
            dist.all_reduce(moved, group=group)
            gradient.copy_(moved.div_(divisor))

    @torch.no_grad()
    def _complete_gradients(self) -> None:
        layout, module = self._layout, self.model.get_submodule
        if layout.dp > 1 and not self._uses_fsdp:
            self._add_up(list(self.model.parameters()), self._mesh.get_group("dp"), layout.dp)
        if layout.tp > 1:
            summed = [path for path, style in self._anatomy.tensor_styles.items() if style == SUMMED]
            self._add_up([p for path in summed for p in module(path).parameters()], self._mesh.get_group("tp"))
        if layout.pp > 1 and self._tied and self._index in (0, layout.pp - 1):
            self._add_up([module(paths[self._index > 0]).weight for paths in self._tied], self._ends)

    def step(self, *batch: torch.Tensor) -> torch.Tensor:
        """Takes this rank's `rows` of the global batch, and replaces the gradients with those of the whole batch.

        Returns the mean of all micro-batches' losses, on every rank.
        """
        if not batch or any(len(tensor) != self.rows for tensor in batch):
            raise BadInput(f"each tensor must have this rank's {self.rows} rows of the batch")
        self.model.zero_grad()
        total, runs = torch.zeros((), device=self.device), self._layout.accumulation
        for index, parts in enumerate(zip(*(tensor.to(self.device).chunk(runs) for tensor in batch), strict=True)):
            for loss in self._run(parts, index == runs - 1):
                total += loss
        self._releases += self._uses_fsdp
        self._complete_gradients()
        for name in ("pp", "dp", "shard"):
            if self._layout.by_name[name] > 1:
                dist.all_reduce(total, group=self._mesh.get_group(name))
        return total.div_(self.data_size)
