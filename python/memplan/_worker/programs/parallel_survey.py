"""Trains the unsplit model on a small batch and on twice that. Also notes the graph of each of its layers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import msgspec
import torch
from msgspec.structs import replace

from memplan._executor.projection import Use
from memplan._formats.job import ParallelSurveyProgram
from memplan._formats.layouts import ParallelSurvey, StepPair
from memplan._formats.survey import SectionRun
from memplan._native import _tracer
from memplan._sharding.losses import chunk_loss, token_loss
from memplan._sharding.recomputation import OverwriteWatch
from memplan._sharding.stage import Runner, Stage, numbered
from memplan._sharding.taping import LayerTapes
from memplan._torch.internals import handles_of
from memplan._worker.device.kernels import written_unseen

# The warm worker then has torch.distributed's parts loaded for the ranks that are traced next.
from memplan._worker.programs import layout_rank  # noqa: F401
from memplan._worker.programs.anatomy import dissect
from memplan._worker.programs.config_training import build_optimizer
from memplan._worker.programs.torchtitan_rank import matching_model
from memplan._worker.programs.unsplit import load
from memplan._worker.session import Session

# With fewer, the peaks are set by the weights' copies or by one tile of a chunked loss, and do not show how they grow.
_FEWEST_TOKENS = 4096


def _layer_runs(
    runner: Runner, layers: list[str], loss_of: Callable[[int], torch.Tensor], rows: int
) -> tuple[list[SectionRun], list[SectionRun]]:
    """In a forward pass of so many rows, and in one of twice as many."""
    runs = _tracer.SectionRuns()
    tapes = LayerTapes(runner.model, layers, lambda buffers: runs.tape("cuda:0", handles_of(buffers)))
    runner.around_pass = tapes.recording
    marks = [0]
    for count in (rows, 2 * rows):
        loss = loss_of(count)
        marks.append(_tracer.position())
        del loss
    found = [each for each in msgspec.convert(runs.finished(), list[SectionRun]) if each.name]
    single, double = (
        [replace(each, backward_begin=end) for each in found if start <= each.begin < end]
        for start, end in itertools.pairwise(marks)
    )
    return single, double


def run(session: Session, program: ParallelSurveyProgram) -> None:
    trainable = load(session, program.model)
    model = trainable.model
    runner = Runner(model, trainable.loss, program.mixed_precision)
    stage = Stage(runner, model)
    session.training.adopt(stage)

    def loss_of(rows: int) -> torch.Tensor:
        batch = trainable.batch(rows)
        return stage(batch[0], **numbered(batch)).sum()  # type: ignore[no-any-return]

    def watched_loss() -> torch.Tensor:
        with overwrites:
            return loss_of(1)

    overwrites = OverwriteWatch()
    takes_tokens = trainable.loss is token_loss and all(
        each.dim() == 2 and each.dtype == torch.long for each in trainable.row
    )
    anatomy, facts = dissect(model, watched_loss, program.model.tensor_styles, takes_tokens)
    # That pass ends as a step of its own. Otherwise its activations would count as the next step's temporaries.
    _tracer.end_step()
    optimizer = build_optimizer(program.model.optimizer, [p for p in model.parameters() if p.requires_grad])

    fewest = math.ceil(_FEWEST_TOKENS / trainable.row[0].shape[1]) if takes_tokens else 1

    def train() -> StepPair:
        for rows in (fewest, 2 * fewest):
            loss_of(rows).backward()
            optimizer.step()
            optimizer.zero_grad()
        # The trace has one more step than the optimizer has taken.
        return StepPair(session.training.steps, session.training.steps + 1)

    plain, chunked = train(), None
    if anatomy.head:
        uses: set[Use] = set()
        chunk_loss(model, anatomy.head, on_use=uses.add)
        steps = train()
        chunked = steps if uses == {Use.CHUNKED} else None
    runs = _layer_runs(runner, anatomy.layers, loss_of, fewest)
    state = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    session.parallel_survey = ParallelSurvey(
        anatomy=anatomy,
        facts=facts,
        state_bytes=sum(tensor.nbytes for tensor in state if tensor.is_cuda),
        rows=fewest,
        plain=plain,
        chunked=chunked,
        runs=runs,
        can_lighten=not overwrites.saw_one,
        hides_writes=bool(written_unseen),
        torchtitan_model=matching_model(model) if program.is_for_torchtitan else None,
    )
