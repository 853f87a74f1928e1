"""Trains a model under a layout, on this rank."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from memplan._base.errors import BadInput
from memplan._executor.activations import Activations
from memplan._executor.link import Link
from memplan._executor.structure import signature_of
from memplan._formats.layouts import Anatomy, LayoutData
from memplan._sharding import checkpoints, gradients
from memplan._sharding.context_parallel import own_token_loss
from memplan._sharding.distribution import Distribution
from memplan._sharding.expert_parallel import Traffic, real_traffic
from memplan._sharding.losses import Loss, chunk_loss, token_loss
from memplan._sharding.meshes import Meshes
from memplan._sharding.stage import Runner, Stage, numbered, stages_of
from memplan._sharding.taping import LayerTapes
from memplan._torch.allocators import set_allocator
from memplan._torch.internals import convert_tensors

_SCALER_STATE = ("scale", "_growth_tracker")


def _tied_paths(model: nn.Module, anatomy: Anatomy) -> list[tuple[str, str]]:
    """Pairs each embedding's path with that of the module after the layers that shares its weight."""
    weight = {path: model.get_submodule(path).weight for path in anatomy.embeddings}
    return [
        (path, last)
        for path in weight
        for last in anatomy.last
        if getattr(model.get_submodule(last), "weight", None) is weight[path]
    ]


class ShardedModel:
    """What `Layout.apply` returns. Ranks with the same `data_rank` must be given the same rows."""

    def __init__(
        self,
        layout: LayoutData,
        anatomy: Anatomy,
        model: nn.Module,
        loss: Loss,
        device_type: str,
        traffic: Traffic = real_traffic,
        make_link: Callable[[torch.device], Link] = Link,
    ) -> None:
        gpus = layout.gpus
        world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 0))
        if world != gpus:
            raise BadInput(f"the layout is for {gpus} processes, and there are {world or 'no others'}: use torchrun")
        if signature_of(model) != anatomy.signature:
            raise BadInput("the layout was made for another model: its parameters' names, shapes or dtypes differ")
        if layout.cp > 1 and loss is not token_loss:
            raise BadInput("a layout with cp cannot split a loss of your own: search again, and give that loss")
        self._layout, self._anatomy, self.model = layout, anatomy, model
        self._tied = _tied_paths(model, anatomy)
        self._meshes = Meshes(layout, device_type, bool(self._tied))
        self.data_size, self.data_rank = layout.data_parallel // layout.cp, self._meshes.data_rank // layout.cp
        self.rows = layout.rows
        self.device = torch.empty(0, device=device_type).device
        if device_type == "cuda":
            set_allocator(layout.allocator)
        if self._meshes.context:
            loss = functools.partial(own_token_loss, self._meshes.context)
        self._releases = 0
        self._runner = Runner(model, loss, layout.mixed_precision)
        self._share = Distribution(layout, anatomy, model, self._meshes)
        self._stages = self._distribute(traffic)
        if self._share.sections:
            self._follow_plans(make_link(self.device))
        self._loss_scale = gradients.LossScale(self.device) if layout.mixed_precision == "float16" else None
        self._schedule: Any = None

    def _distribute(self, traffic: Traffic) -> list[Stage]:
        layout, anatomy, model, share = self._layout, self._anatomy, self.model, self._share
        is_meta = any(parameter.is_meta for parameter in model.parameters())
        self._runner.cut(anatomy, share.spans)
        share.split(traffic)
        if anatomy.head and layout.output == "chunked" and self._meshes.stage == layout.pp - 1:
            chunk_loss(model, anatomy.head, lambda: self._releases)
        stages = stages_of(self._runner, anatomy, share.spans)
        if share.uses_fsdp:
            share.shard(stages, self.device)
        if is_meta:
            warnings.warn("the model was on the meta device: now initialise its shards, or load them", stacklevel=4)
            self._convert(
                lambda each, device: torch.empty_like(each, device=device) if each.is_meta else each.to(device)
            )
        elif not share.uses_fsdp:
            model.to(self.device)
        elif len(stages) > 1:
            # FSDP has moved only the buffers of the chunks' own modules.
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self.device))
        return stages

    def _follow_plans(self, link: Link) -> None:
        activations = Activations(self._share.sections)
        tapes = LayerTapes(self.model, self._share.layers, functools.partial(activations.tape, link))

        @contextlib.contextmanager
        def planned() -> Iterator[None]:
            with tapes.recording() as tape:
                yield
            activations.warn_if_unmatched(tape)

        self._runner.around_pass = planned

    def _convert(self, remake: Callable[[torch.Tensor, torch.device], torch.Tensor]) -> None:
        home = torch.device("cpu") if self._layout.offload_state else self.device
        convert_tensors(self.model, lambda each: remake(each, home if isinstance(each, nn.Parameter) else self.device))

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
        shape = hidden.shape_on_a_rank(layout)
        state = torch.empty(shape, dtype=getattr(torch, hidden.dtype), device="meta", requires_grad=True)
        count, group, stages = layout.pp * layout.interleave, self._meshes.dense.get_group("pp"), []
        for index, stage in zip(range(self._meshes.stage, count, layout.pp), self._stages, strict=True):
            given = state if index else first[: layout.micro_batch].to("meta")
            made = state if index + 1 < count else torch.empty(1, device="meta", requires_grad=True)
            stages.append(PipelineStage(stage, index, count, self.device, given, made, group=group))
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss.sum(), "scale_grads": False}
        if layout.interleave > 1:
            return ScheduleInterleaved1F1B(list(stages), layout.micro_batches, **options)
        return Schedule1F1B(stages[0], layout.micro_batches, **options)

    def _choose_what_fsdp_defers(self, is_last: bool) -> None:
        """Replicas add up their gradients once in a step. ZeRO-2 also gathers once, and ZeRO-1 scatters once."""
        root: Any = self._stages[0]
        if self._layout.zero in (1, 2):
            root.set_reshard_after_backward(is_last)
        if self._layout.zero == 1:
            root.set_requires_gradient_sync(is_last)
        elif not self._layout.offload_state:
            root.set_requires_all_reduce(is_last)

    def _run(self, batch: tuple[torch.Tensor, ...], is_last: bool) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        if self._layout.pp == 1:
            if self._share.uses_fsdp:
                self._choose_what_fsdp_defers(is_last)
            losses.append(self._stages[0](batch[0], **numbered(batch)).sum())
            losses[0].backward()
        else:
            self._schedule = self._schedule or self._make_schedule(batch[0])
            first = () if self._meshes.stage else batch[:1]
            self._schedule.step(*first, target=batch[0], losses=losses, return_outputs=False, **numbered(batch))
        return [loss.detach() for loss in losses]

    def _tied_weights(self) -> list[Any]:
        """Those that both ends of the pipeline have, if this rank is at one."""
        stage, last = self._meshes.stage, self._layout.pp - 1
        pairs = self._tied if last and stage in (0, last) else []
        return [self.model.get_submodule(paths[stage > 0]).weight for paths in pairs]

    @torch.no_grad()
    def _complete_gradients(self) -> None:
        layout, meshes, share = self._layout, self._meshes, self._share
        experts = dict.fromkeys(share.expert_parameters())
        if layout.dp > 1 and not share.uses_fsdp:
            others = [each for each in self.model.parameters() if each not in experts]
            gradients.add_up(others, meshes.dense.get_group("dp"), self.device, layout.dp)
        if layout.tp > 1:
            gradients.add_up(share.partial_parameters(), meshes.dense.get_group("tp"), self.device)
        if not share.experts_use_fsdp and (replicas := meshes.sparse["dp"].size()) > 1:
            gradients.add_up(experts, meshes.sparse.get_group("dp"), self.device, replicas)
        # An expert's gradient is a sum over the ranks of `ep`. The loss is a mean over all ranks but those of `tp`.
        gradients.multiply(experts, layout.tp / layout.ep)
        gradients.add_up(self._tied_weights(), meshes.ends, self.device)

    def _check(self, batch: tuple[torch.Tensor, ...]) -> None:
        layout, hidden = self._layout, self._anatomy.hidden
        if not batch or any(len(tensor) != self.rows for tensor in batch):
            raise BadInput(f"each tensor must have this rank's {self.rows} rows of the batch")
        if layout.row_parts == 1 or hidden is None:
            return
        length, pieces = batch[0].shape[1], layout.row_parts * min(2, layout.cp)
        if length % pieces:
            raise BadInput(f"this layout cuts each row into {pieces} pieces: pad its {length} tokens to a multiple")
        # A rank sees only its own tokens, so it would miss that the whole row has outgrown a sliding window.
        if layout.cp > 1 and length > hidden.shape[1]:
            raise BadInput(f"the layout was found for rows of {hidden.shape[1]} tokens, and these have {length}")

    def step(self, *batch: torch.Tensor) -> torch.Tensor:
        """Takes this rank's `rows` of the global batch, and replaces the gradients with those of the whole batch.

        Returns the mean of all micro-batches' losses, on every rank. Under fp16, a step that overflows leaves no
        gradients, so that the optimizer skips it.
        """
        self._check(batch)
        self.model.zero_grad()
        scale = self._loss_scale.current() if self._loss_scale else 1
        self._runner.scale = scale * self._layout.micro_batch / self.rows
        total, runs = torch.zeros((), device=self.device), self._layout.accumulation
        for index, parts in enumerate(zip(*(tensor.to(self.device).chunk(runs) for tensor in batch), strict=True)):
            for loss in self._run(parts, index == runs - 1):
                total += loss
        self._releases += self._share.uses_fsdp
        self._complete_gradients()
        if self._loss_scale:
            self._unscale(self._loss_scale, scale)
        # One group for all ranks, since each further group that all-reduces would take its own buffers from NCCL.
        dist.all_reduce(total)
        return total.div_(self._layout.data_parallel * self._layout.tp * scale)

    def _gradient_norm(self) -> torch.Tensor:
        stage_ranks = self._layout.gpus // self._layout.pp
        return gradients.whole_norm(self.model, stage_ranks, set(self._tied_weights()), self.device)

    @torch.no_grad()
    def _unscale(self, loss_scale: gradients.LossScale, scale: torch.Tensor | float) -> None:
        if loss_scale.update(self._gradient_norm()):
            gradients.multiply(self.model.parameters(), 1 / scale)
        else:
            self.model.zero_grad()

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """As torch's, on the gradient of the whole model. Call it on every rank. Returns the norm before clipping."""
        norm = self._gradient_norm()
        gradients.multiply(self.model.parameters(), (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def load_pretrained(self, source: str | os.PathLike[str], **options: Any) -> list[str]:
        """Fills this rank's shards from a Hugging Face checkpoint. The options are those of `from_pretrained`.

        Returns the names of what it did not fill, such as LoRA's factors.
        """
        return checkpoints.load_pretrained(self.model, self._anatomy, source, **options)

    def _scaler_tensors(self) -> dict[str, torch.Tensor]:
        state = self._loss_scale.scaler.state_dict() if self._loss_scale else {}
        return {f"scaler.{name}": torch.tensor(state[name]) for name in _SCALER_STATE if state}

    def _transient_buffers(self) -> dict[str, torch.Tensor]:
        """Those that `state_dict` leaves out. A model that was made on the meta device has no values for them."""
        others = {*self.model.state_dict(), *self._anatomy.early, *self._anatomy.late}
        return {f"buffer.{name}": each for name, each in self.model.named_buffers() if name not in others}

    def save(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Call it on every rank, with a new folder that all of them can reach. Any layout can resume from it."""
        checkpoints.save(Path(folder), self.model, optimizer, self._scaler_tensors() | self._transient_buffers())

    def resume(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Loads what `save` wrote. The optimizer keeps its own settings, such as its learning rate."""
        tensors = self._scaler_tensors()
        checkpoints.resume(Path(folder), self.model, optimizer, tensors | self._transient_buffers())
        if self._loss_scale:
            scaler = self._loss_scale.scaler
            scaler.load_state_dict(
                scaler.state_dict() | {name: tensors[f"scaler.{name}"].item() for name in _SCALER_STATE}
            )
