"""Trains one rank of a config's model under DeepSpeed's engine, as Trainer would set it up."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from memplan._base.errors import BadInput, MemplanError
from memplan._formats.job import DeepSpeedProgram
from memplan._worker.adapters import require
from memplan._worker.programs.config_model import build_model, draw_batch
from memplan._worker.programs.config_training import build_optimizer
from memplan._worker.session import Session


def _optimizer(deepspeed: Any, program: DeepSpeedProgram, trained: list[Any]) -> Any:
    """None if the settings name their own. As under Accelerate, offloaded Adam is DeepSpeed's."""
    zero, name = program.settings.get("zero_optimization") or {}, program.model.optimizer
    if "optimizer" in program.settings:
        return None
    is_offloaded = (zero.get("offload_optimizer") or {}).get("device") in ("cpu", "nvme")
    if is_offloaded and name.startswith("adam") and program.settings.get("zero_force_ds_cpu_optimizer", True):
        return deepspeed.ops.adam.DeepSpeedCPUAdam(trained)
    return build_optimizer(name, trained)


def _start_engine(deepspeed: Any, program: DeepSpeedProgram) -> Any:
    settings = program.settings | {"zero_allow_untested_optimizer": True}
    try:
        is_split = deepspeed.DeepSpeedConfig(settings).zero_optimization_stage == 3
    except MemplanError:
        raise
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise BadInput(f"DeepSpeed rejects these settings: {' '.join(str(error).split())[:600]}") from None
    # Under stage 3 each layer is split as soon as it is made. Otherwise the engine moves the model to the GPU.
    splitting = is_split and not program.model.is_quantised
    with deepspeed.zero.Init(config_dict_or_path=settings) if splitting else contextlib.nullcontext():
        model = build_model(program.model, program.length, device=None)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = _optimizer(deepspeed, program, trained)
    return deepspeed.initialize(model=model, optimizer=optimizer, model_parameters=trained, config=settings)[0]


def run(session: Session, program: DeepSpeedProgram) -> None:
    session.training.limit = None
    deepspeed = require("deepspeed")
    torch.distributed.init_process_group("nccl")
    deepspeed.init_distributed()
    engine = _start_engine(deepspeed, program)
    if program.model.compiled:
        engine.compile()
    # Stage 3 learns the order of the layers in the first step, and prefetches from the second on.
    for _ in range(max(3, session.job.settings.steps or 0) * engine.gradient_accumulation_steps()):
        tokens, labels = draw_batch(engine.module, engine.train_micro_batch_size_per_gpu(), program.length)
        engine.backward(engine(input_ids=tokens, labels=labels).loss)
        engine.step()
