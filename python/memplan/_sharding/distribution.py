"""Splits a model as a layout says, with FSDP2 and DTensor."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard

from memplan._formats.layouts import SUMMED, Anatomy, LayoutData
from memplan._formats.plan import Section
from memplan._native import _core
from memplan._sharding import context_parallel, expert_parallel, sequence_parallel, tensor_parallel
from memplan._sharding.local_linears import split_columns, split_rows
from memplan._sharding.meshes import Meshes, for_fsdp
from memplan._sharding.recomputation import lighten, recompute
from memplan._sharding.stage import Stage


class Distribution:
    """What this rank has of the model."""

    def __init__(self, layout: LayoutData, anatomy: Anatomy, model: nn.Module, meshes: Meshes) -> None:
        self._layout, self._anatomy, self._model, self._meshes = layout, anatomy, model, meshes
        self.spans = layout.spans(meshes.stage)
        self.layers = [anatomy.layers[position] for position in layout.layers_of(meshes.stage)]
        inside = tuple(path + "." for path in self.layers)
        self._experts = [path for path in anatomy.experts if layout.ep > 1 and path.startswith(inside)]
        self.sections = [
            Section(self.layers[position], list(plan.recompute), list(plan.offload))
            for plan in layout.stages[meshes.stage].plans
            for position in plan.layers
        ]
        self.uses_fsdp = _core.uses_fsdp(layout, layout.offload_state)
        self.experts_use_fsdp = layout.expert_shard(layout.ep) > 1 or layout.offload_state

    def _parameters(self, paths: list[str]) -> list[nn.Parameter]:
        return [parameter for path in paths for parameter in self._model.get_submodule(path).parameters()]

    def expert_parameters(self) -> list[nn.Parameter]:
        """Those that are split by expert parallelism."""
        return self._parameters(self._experts)

    def partial_parameters(self) -> list[nn.Parameter]:
        """Those whose gradients have to be summed over the ranks of `tp`."""
        styles = self._anatomy.tensor_styles
        if not self._layout.sp:
            return self._parameters([path for path, style in styles.items() if style == SUMMED])
        split = set(self._parameters([*self._experts, *(path for path, style in styles.items() if style != SUMMED)]))
        return [each for each in self._parameters(self.layers) if each not in split]

    def _split_linears(self) -> None:
        layout, anatomy, model, mesh = self._layout, self._anatomy, self._model, self._meshes.dense["tp"]
        inside, styles = tuple(each.module + "." for each in self.sections), anatomy.tensor_styles
        planned = {path for path in styles if path.startswith(inside) and styles[path] in ("colwise", "rowwise")}
        if anatomy.head and layout.output == "split":
            tensor_parallel.split(model, {anatomy.head: "colwise_gather_output"}, mesh)
        if layout.sp:
            sequence_parallel.split(model, anatomy, self.layers, planned, mesh)
            return
        tensor_parallel.split(model, {path: style for path, style in styles.items() if path not in planned}, mesh)
        for path in sorted(planned):
            if styles[path] == "colwise":
                split_columns(model.get_submodule(path), mesh, sums_gradient=True)
            else:
                split_rows(model.get_submodule(path), mesh, Replicate())

    def split(self, traffic: expert_parallel.Traffic) -> None:
        layout, model, meshes = self._layout, self._model, self._meshes
        own = layout.stages[meshes.stage]
        for position, layer in enumerate(map(model.get_submodule, self.layers)):
            if meshes.context:
                context_parallel.join_ring(layer, meshes.context)
            if position < own.recomputed:
                recompute(layer, offloads_input=position < own.offloaded)
            elif position < own.recomputed + own.lightened:
                lighten(layer)
        if layout.tp > 1:
            self._split_linears()
        for path in self._experts:
            expert_parallel.split(model.get_submodule(path), meshes.sparse["ep"], traffic)

    def _expert_placement(self, parameter: Any) -> Shard:
        """A rank may have fewer experts than there are ranks to shard them over."""
        own_count, ranks = len(parameter) // self._layout.ep, self._layout.expert_shard(self._layout.ep)
        return Shard(1 if own_count % ranks and parameter.shape[1] % ranks == 0 else 0)

    def shard(self, stages: list[Stage], device: torch.device) -> None:
        layout, model = self._layout, self._model
        users = collections.Counter(each for _, each in model.named_parameters(remove_duplicate=False))
        options: dict[str, Any] = {
            "offload_policy": CPUOffloadPolicy(device.type != "cpu") if layout.offload_state else OffloadPolicy(),
            "reshard_after_forward": layout.pp == 1 and layout.zero not in (1, 2),
        }
        ignored = {each for each in users if not each.is_floating_point()}
        if self.experts_use_fsdp:
            for module in map(model.get_submodule, self._experts):
                mesh = for_fsdp(self._meshes.sparse)
                fully_shard(module, mesh=mesh, shard_placement_fn=self._expert_placement, **options)
        else:
            ignored.update(self.expert_parameters())
        options |= {"mesh": for_fsdp(self._meshes.dense), "ignored_params": ignored}
        embeddings: list[Any] = [model.get_submodule(path) for path in self._anatomy.embeddings]
        for unit in [
            *(each for each in embeddings if users[each.weight] == 1),
            *map(model.get_submodule, self.layers),
        ]:
            fully_shard(unit, **options)
        options["reshard_after_forward"] = False
        for stage in stages:
            fully_shard(stage, **options)
