"""The two programs that `parallel` traces: a survey of the whole model, and one rank under a layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from memplan import _tracer
from memplan._executor.projection import Use
from memplan._job import Job
from memplan._parallel.anatomy import dissect
from memplan._parallel.recomputation import OverwriteWatch, lighten
from memplan._parallel.sharded import ShardedModel
from memplan._parallel.stage import Loss, Stage, Task, chunk_loss, numbered, token_loss
from memplan._transfer import unpack
from memplan._worker.config_model import build_model, build_optimizer, draw_batch
from memplan._worker.session import Session

Fields = dict[str, Any]


@dataclasses.dataclass
class _Program:
    model: nn.Module
    loss: Loss
    row: tuple[torch.Tensor, ...]
    make_optimizer: Callable[[list[Any]], torch.optim.Optimizer]

    def batch(self, rows: int) -> tuple[torch.Tensor, ...]:
        return tuple(torch.cat([tensor[:1]] * rows).cuda() for tensor in self.row)


def _load(job: Job, details: Fields) -> _Program:
    def make_optimizer(parameters: list[Any]) -> torch.optim.Optimizer:
        return build_optimizer(details["optimizer"], parameters)

    if config := details.get("config"):
        model = build_model(config, details["length"])
        return _Program(model, token_loss, draw_batch(model, 1, details["length"]), make_optimizer)
    parcel = unpack(job.payload.read_bytes(), weights_on_host=False)
    parcel.switches.apply()
    task = cast(Task, parcel.step)
    return _Program(parcel.model.train(), task.loss, task.row, make_optimizer)


def _survey(session: Session, program: _Program, details: Fields) -> None:
    model = program.model
    stage = Stage(model, program.loss, details["sharded"]["mixed_precision"])
    session.training.adopt(stage)

    def loss_of(rows: int) -> torch.Tensor:
        batch = program.batch(rows)
        return stage(batch[0], **numbered(batch)).sum()  # type: ignore[no-any-return]

    with OverwriteWatch() as overwrites:
        anatomy, facts = dissect(model, lambda: loss_of(1), details.get("tensor_plan"))
    # That pass is a step of its own, or its activations would count as the next one's temporaries.
    _tracer.end_step()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = program.make_optimizer(trained)

    def train() -> list[int]:
        for rows in (1, 2):
            loss_of(rows).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [session.training.steps, session.training.steps + 1]

    steps = {"plain": train()}
    if anatomy["head"]:
        uses: set[Use] = set()
        chunk_loss(model, anatomy["head"], on_use=uses.add)
        chunked = train()
        steps |= {"chunked": chunked} if uses == {Use.CHUNKED} else {}
    if not overwrites.saw_one:
        for path in anatomy["layers"]:
            lighten(model.get_submodule(path))
        steps["light"] = train()
    state = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    facts |= {"trained_bytes": sum(p.nbytes for p in trained), "state_bytes": sum(t.nbytes for t in state if t.is_cuda)}
    session.findings = {"anatomy": anatomy, "facts": facts, "steps": steps}


def _train_rank(session: Session, program: _Program, steps: int, layout: Fields, anatomy: Fields) -> None:
    # 1F1B and accumulation both repeat themselves, so a few rounds show the peak.
    few = {
        "micro_batches": min(layout["micro_batches"], layout["pp"] + 1),
        "accumulation": min(layout["accumulation"], 2),
    }
    sharded = ShardedModel(layout | few, anatomy, program.model, program.loss, "cuda")
    # A real rank never holds the whole model.
    session.restart()
    sharded._convert(lambda tensor, device: tensor.to(device, copy=True))
    stage = torch.distributed.get_rank() * layout["pp"] // torch.distributed.get_world_size()
    neighbours = (stage > 0) + (stage + 1 < layout["pp"])
    skipped = (layout["micro_batches"] - few["micro_batches"]) * neighbours
    hidden = anatomy["hidden"]
    buffers = [
        torch.empty(layout["micro_batch"], *hidden["shape"][1:], dtype=getattr(torch, hidden["dtype"]), device="cuda")
        for _ in range(skipped)
    ]
    optimizer = program.make_optimizer(sharded.parameter_groups())
    whole = program.batch(layout["micro_batch"] * layout["micro_batches"] * layout["accumulation"])
    for _ in range(steps):
        sharded.step(*(tensor[: sharded.rows] for tensor in whole))
        optimizer.step()
    buffers.clear()


def run(session: Session, job: Job, details: Fields) -> None:
    session.training.limit = None
    program = _load(job, details)
    if "layout" in details["sharded"]:
        # Only the second step has the optimizer's state from its start.
        _train_rank(session, program, max(2, job.request()[0].steps or 0), **details["sharded"])
    else:
        _survey(session, program, details)
