"""Proves that a plan leaves training as it is, by comparing the traced run under it with a reference run."""

from __future__ import annotations

from collections.abc import Callable

from memplan._base.errors import MemplanError, ScriptFailed, Unsupported
from memplan._formats.plan import PlanData, Proof
from memplan._planning.differences import differences, observations_of, parting_line
from memplan._planning.measures import MEASURES, Measure
from memplan._tracing.traced import Traced


def first_line(error: MemplanError) -> str:
    """The message without the traceback that may follow it."""
    return str(error).partition("\n")[0].rstrip(".")


class RuledOut(Exception):
    """A plan failed its proof because of one kind of measure."""

    def __init__(self, measure: Measure, fault: str) -> None:
        super().__init__(f"{measure.name} is ruled out: {fault}.")
        self.measure = measure


class Prover:
    """`reference` is the plain run or, where losses or blocks are split into tiles, the survey that splits them."""

    def __init__(
        self, reference: Traced, trace_reference: Callable[[], Traced], trace_under: Callable[[PlanData], Traced]
    ) -> None:
        self._reference, self._trace_reference, self._trace_under = reference, trace_reference, trace_under
        self._unrepeatable: list[str] | None = None  # until the reference has been repeated

    def trace_proved(self, plan: PlanData) -> Traced:
        """Traces the program under the plan. Raises RuledOut if that shows a change to training."""
        outcome = self._try(plan)
        if isinstance(outcome, Traced):
            return outcome
        for measure in MEASURES:
            if (simpler := measure.remove_from(plan)) != plan:
                fault, plan, outcome = outcome, simpler, self._try(simpler)
                if isinstance(outcome, Traced):
                    raise RuledOut(measure, first_line(fault))
        raise outcome

    def proof(self) -> Proof:
        seen = observations_of(self._reference)
        unproved = self._unrepeatable or []
        return Proof(values=len(seen.values) + len(seen.read.identities) - len(unproved), unproved=len(unproved))

    def assumptions(self) -> list[str]:
        if not self._unrepeatable:
            return []
        return [
            f"{len(self._unrepeatable)} values differ from run to run even with no plan, so the proof leaves them "
            f"out. The first is {self._unrepeatable[0]}."
        ]

    def _try(self, plan: PlanData) -> Traced | MemplanError:
        try:
            traced = self._trace_under(plan)
        except (Unsupported, ScriptFailed) as error:
            return error
        if self._unrepeatable is None and differences(self._reference, traced):
            self._find_unrepeatable()
        unrepeatable = set(self._unrepeatable or ())
        if changed := [each for each in differences(self._reference, traced) if each not in unrepeatable]:
            line = parting_line(self._reference, traced)
            return Unsupported(f"the plan changes {changed[0]}" + (f", and the runs part at {line}" if line else ""))
        return traced

    def _find_unrepeatable(self) -> None:
        # The first run also imported the libraries, so only two later runs tell what the script itself varies.
        first, self._reference = self._reference, self._trace_reference()
        varies = differences(first, self._reference)
        self._unrepeatable = differences(self._reference, self._trace_reference()) if varies else []
