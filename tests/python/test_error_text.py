"""`memplan explain` on pasted messages."""

import json
import random
import textwrap
from pathlib import Path

import pytest
from memplan import BadInput
from memplan._reports.explain.explanation import explain_text
from memplan._reports.explain.text import render

GIB = 1 << 30


def recorded(name):
    return json.loads((Path(__file__).parents[1] / f"data/snapshots/{name}.json").read_text())["message"]


OLD = "RuntimeError: CUDA out of memory. Tried to allocate 1.50 GiB (GPU 0; 16.00 GiB total capacity; {} GiB already allocated; {} free; {})"
MESSAGES = [
    (recorded("too_big"), "too_big"),
    (recorded("async"), "too_big"),
    (recorded("fragmented"), "fragmented"),
    (recorded("another_process"), "another_process"),
    (
        recorded("fragmented")
        .replace("capacity", "capacty")
        .replace("PyTorch, and", "PyTorch, with 2.00 MiB allocated in private pools (e.g., CUDA Graphs), and"),
        "fragmented",
    ),
    (OLD.format("14.50", "0 bytes", "14.75 GiB reserved in total by PyTorch"), "too_big"),
    (OLD.format("11.00", "300.00 MiB", "14.50 GiB reserved in total by PyTorch"), "fragmented"),
    (OLD.format("11.00", "300.00 MiB", "3.50 GiB cached"), "fragmented"),
    (OLD.format("2.00", "300.00 MiB", "2.10 GiB reserved in total by PyTorch"), "another_process"),
    (OLD.format("3.00", "11.00 GiB", "4.00 GiB allowed; 3.10 GiB reserved in total by PyTorch"), "too_big"),
    # In a container, the process does not recognise itself.
    (
        "Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 24.00 GiB of which 1.00 GiB is free. Process 77 has 23.00 GiB memory in use. Of the allocated memory 22.00 GiB is allocated by PyTorch, and 100.00 MiB is reserved by PyTorch but unallocated.",
        "too_big",
    ),
]


@pytest.mark.parametrize(("message", "cause"), MESSAGES)
def test_each_wording_reads_the_same_however_it_is_wrapped(message, cause):
    plain = explain_text(message)
    assert plain.cause == cause
    for prefix in (
        "",
        "[rank3]: ",
        "[default0]:[rank0]: ",
        " 12: ",
        "\x1b[36m(Worker pid=9)\x1b[0m ",
        "> ",
        "E   ",
        "2026-01-02T03:04:05.678Z ",
    ):
        for width in (23, 60, 80):
            flat = message.replace("\n", " ")
            for lines in (textwrap.wrap(flat, width), [flat[i : i + width] for i in range(0, len(flat), width)]):
                assert explain_text("\r\n".join(prefix + line for line in lines)) == plain


def test_interleaved_ranks_are_kept_apart_and_the_line_is_named(memplan_cli):
    frames = 'Traceback (most recent call last):\n  File "/home/a/train.py", line 41, in step\n  File "/v/site-packages/torch/nn/functional.py", line 9, in relu\n'
    first, second = (textwrap.wrap(frames + MESSAGES[i][0], 90) for i in (6, 5))
    text = "".join(f"[rank1]: {a}\n[rank0]: {b}\n" for a, b in zip(first, second, strict=True))
    Path("log").write_text(text, encoding="utf-16")
    outcome = memplan_cli("explain", "log", status=1)
    assert (outcome.report["allocated"], outcome.report["place"]["line"]) == (11 * GIB, "/home/a/train.py:41")
    assert outcome.assumes("from rank 1") and "expandable_segments:True" in outcome.stdout


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (recorded("too_big")[:110], "cut off"),
        ("RuntimeError: CUDA error: out of memory", "nvidia-smi"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", "host"),
        ("Tried to allocate " * 100_000 + "[" * 1_000_000, "cut off"),
        ("all is well", "found no"),
    ],
    ids=lambda value: value[:20],
)
def test_text_with_no_figures_is_refused(text, reason):
    with pytest.raises(BadInput, match=reason):
        explain_text(text)


def test_fuzzed_messages_are_explained_or_refused():
    outcomes = set()
    for seed in range(3000):
        rng = random.Random(seed)
        text = rng.choice(MESSAGES)[0]
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(text))
            text = (
                text[:at]
                + rng.choice(("", "\n", "9" * 30, ".", "0", "\0", "\u0663", "TiB", text[:at]))
                + text[at + rng.randint(0, 9) :]
                + " "
            )
        try:
            outcomes.add(bool(render(explain_text(text))))
        except BadInput:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
