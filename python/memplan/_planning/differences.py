"""Compares what a script can observe in two traced runs."""

from __future__ import annotations

import itertools

from memplan._base.errors import ScriptFailed
from memplan._formats.observations import Observations
from memplan._tracing.traced import Traced


def observations_of(traced: Traced) -> Observations:
    assert traced.findings.observations is not None
    return traced.findings.observations


def check_same_work(first: Traced, later: Traced) -> None:
    """A run that did other work than the first says nothing about the first one's memory."""
    pairs = itertools.zip_longest(observations_of(first).work, observations_of(later).work, fillvalue="nothing more")
    for expected, found in pairs:
        if expected != found:
            raise ScriptFailed(
                f"the script did other work when it was run again: where the first run made {expected}, this one made "
                f"{found}. A plan takes several runs, so what the script does must not depend on the clock or on a "
                "server"
            )


def differences(reference: Traced, other: Traced) -> list[str]:
    """Describes each value that the two runs do not share. `other` may read more, since a plan's own code does."""
    expected, found = observations_of(reference), observations_of(other)
    changed = [what for what, identity in expected.values.items() if found.values.get(what, identity) != identity]
    read = set(found.read.identities)
    return changed + [
        f"value {number} that the script reads"
        for number, identity in enumerate(expected.read.identities, 1)
        if identity not in read
    ]


def parting_line(reference: Traced, other: Traced) -> str:
    """The line of the first op that only one of the runs has. It is empty if there is none."""
    for run, against in ((reference, other), (other, reference)):
        made, shared = observations_of(run).made, set(observations_of(against).made.identities)
        for identity, site in zip(made.identities, made.sites, strict=True):
            if identity not in shared and (line := run.trace.site(site)["line"]):
                return line
    return ""
