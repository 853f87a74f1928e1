"""What the compiler's hooks have been told and have found, in this trace."""

from __future__ import annotations

import dataclasses

from memplan._formats.job import Outcome


@dataclasses.dataclass
class State:
    eager_because: str = ""  # empty while compiled functions are really compiled
    was_asked: bool = False  # whether the program has called a compiled function
    outcome: Outcome = "likely"
    outcomes_taken: set[Outcome] = dataclasses.field(default_factory=set)  # where a timing decided the program
    is_timing: bool = False

    def give_up(self, reason: str) -> None:
        self.eager_because = self.eager_because or reason

    @property
    def other_outcomes(self) -> list[Outcome]:
        """The extremes that give another program than the one that was traced."""
        extremes: list[Outcome] = ["rewritten", "plain"]
        return [each for each in extremes if self.outcomes_taken - {each}]


state = State()
