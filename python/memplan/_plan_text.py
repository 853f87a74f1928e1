"""A plan as plain text."""

from __future__ import annotations

from collections.abc import Iterator

from memplan._files import printable
from memplan._report_text import Fields, bullets
from memplan._sizes import format_size


def _summary(plan: Fields) -> Iterator[str]:
    predicted, unplanned = plan["predicted"], plan["unplanned"]
    reserved, seconds = int(predicted.get("peak_reserved", 0)), predicted.get("seconds_per_step", 0)
    limit = plan["budget"] or plan["cap"]
    within = f" of {format_size(limit)} ({limit:,} bytes)" if limit else ""
    yield f"FITS on {plan['gpu']}: it reserves {format_size(reserved)}{within}, at {seconds:.3f} s a step."
    if not plan["measures"]:
        yield "The script needs no change."
        return
    before = format_size(int(unplanned.get("peak_reserved", 0)))
    yield f"With no plan or limit it would reserve {before}, at {unplanned.get('seconds_per_step', 0):.3f} s a step."
    if host := int(predicted.get("host_bytes", 0)):
        yield f"The host holds {format_size(host)}."
    yield from ("", f"{'saves':>13}{'costs':>11}  measure")
    for measure in plan["measures"]:
        yield f"{format_size(max(0, measure['saves'])):>13}{measure['seconds'] * 1000:8.0f} ms  {measure['what']}"


def render(plan: Fields) -> str:
    lines = list(_summary(plan))
    if plan["curve"]:
        lines += ["", f"{'memory':>13}{'step':>11}"]
    lines += [f"{format_size(each['peak_reserved']):>13}{each['seconds_per_step']:9.3f} s" for each in plan["curve"]]
    return "\n".join(map(printable, [*lines, *bullets("Assumptions", plan["assumptions"])]))
