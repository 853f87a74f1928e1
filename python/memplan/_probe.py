"""Measures ops in a process of its own, so that the caller's statistics, random state and context are safe."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

from memplan._cache import Measurement, Platform
from memplan._gpu_profile import GpuProfile
from memplan._process import Worker
from memplan.errors import MemplanError, Unsupported

_MAX_SECONDS = 300
# A footprint is the same under every allocator, and only the default one reports each request.
_ENVIRONMENT = {"PYTORCH_CUDA_ALLOC_CONF": "backend:native", "TORCH_DISABLE_NATIVE_JIT": "1"}


class Unmeasurable(MemplanError):
    """The op raised, ran out of memory, or crashed the probe."""


class Probe:
    def __init__(self, device: str = "cuda:0", compare_on: GpuProfile | None = None) -> None:
        """With `compare_on`, each result's layout is held against the rules for that GPU."""
        self._device = device
        self._compare_on = dataclasses.asdict(compare_on) if compare_on else None
        self._surprised = False
        self._worker: Worker | None = None
        self._platform: Platform | None = None
        self._start()

    def _start(self) -> None:
        self._worker = Worker("probe", self._device, environment=_ENVIRONMENT, quiet=True)
        self._platform = None

    def _answer(self) -> dict[str, Any]:
        assert self._worker
        try:
            if not self._worker.channel.is_ready(_MAX_SECONDS):
                raise Unmeasurable(f"the probe gave no answer in {_MAX_SECONDS} s")
            answer: dict[str, Any] = self._worker.channel.receive()
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError):
                raise Unmeasurable("the probe's process died") from None
            raise
        return answer

    @property
    def platform(self) -> Platform:
        return self._wait_until_ready()

    def _wait_until_ready(self) -> Platform:
        """Starts a new worker if the last one died."""
        if self._worker is None:
            self._start()
        if self._platform is None:
            answer = self._answer()
            if "error" in answer:
                self.close()
                raise Unsupported(answer["error"])
            self._platform = Platform(**answer["platform"])
        return self._platform

    def measure(self, call: str) -> Measurement:
        self._wait_until_ready()
        assert self._worker
        self._worker.channel.send([call, self._compare_on])
        answer = self._answer()
        if "error" in answer:
            raise Unmeasurable(answer["error"])
        self._surprised = self._surprised or answer["surprised"]
        return Measurement(*answer["measured"])

    def has_surprises(self) -> bool:
        """Whether, since this was last asked, a result was laid out otherwise than the rules say."""
        surprised, self._surprised = self._surprised, False
        return surprised

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
