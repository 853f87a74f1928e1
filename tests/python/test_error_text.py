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
    (recorded("too_big"), "capped"),
    (recorded("async"), "capped"),
    (recorded("async").replace("79.18 GiB", "1.50 GiB").replace("71.81 GiB", "0 bytes"), "too_big"),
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
    (OLD.format("3.00", "11.00 GiB", "4.00 GiB allowed; 3.10 GiB reserved in total by PyTorch"), "capped"),
    # In a container, the process does not recognise itself.
    (
        "Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 24.00 GiB of which 1.00 GiB is free. Process 77 has 23.00 GiB memory in use. Of the allocated memory 22.00 GiB is allocated by PyTorch, and 100.00 MiB is reserved by PyTorch but unallocated.",
        "too_big",
    ),
    (
        "Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 24.00 GiB of which 1.00 GiB is free. Including non-PyTorch memory, this process has 23.00 GiB memory in use. Of the allocated memory 3.00 GiB is allocated by PyTorch, and 100.00 MiB is reserved by PyTorch but unallocated.",
        "outside_allocator",
    ),
    ("RuntimeError: CUDA error: out of memory", "outside_allocator"),
    ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", "outside_allocator"),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "outside_allocator"),
    ("ncclUnhandledCudaError: Call to CUDA function failed. Cuda failure 2 'out of memory'", "outside_allocator"),
    ("torch.OutOfMemoryError: Allocation on device ", "unknown"),
    (OLD.replace("1.50", "131072.00").format("1.00", "14.00 GiB", "1.10 GiB reserved in total by PyTorch"), "unknown"),
]
# These have the figures of public bug reports.
REPORTS = Path(__file__).parents[1] / "data/messages"
SAYINGS = {
    "plenty_free": ("CANNOT TELL: 8.68 GiB is free", "refused"),
    "nearly_all_live": ("98% of the card",),
    "memory_fraction": ("allows 1.05 GiB, while 244.64 GiB is free",),
    "async_backend": ("cannot tell which", "native backend"),
    "nccl": ("NCCL asked", "headroom", "6.00 MiB"),
    "cublas": ("cuBLAS asked", "headroom", "main.py:301"),
    "process_has_zero_bytes": ("does not give this process's size",),
    "wsl": ("spilled",),
    "ends_at_gpu": ("83.82 GiB", "train.py:2"),
    "exabyte": ("nonsense", "earlier error"),
    "notebook": ("Cell In[7]:1 via accelerate/utils/operations.py:781",),
    "foreach_adam": ("fused=True", "run.py:40"),
}


@pytest.mark.parametrize("name", SAYINGS)
def test_a_public_report_gets_its_cause(name):
    found = explain_text((REPORTS / f"{name}.txt").read_text())
    assert found.out_of_memory and found.cause in json.loads((REPORTS / "causes.json").read_text())[name]
    text = " ".join(render(found).split())
    assert [saying for saying in SAYINGS[name] if saying not in text] == []
    assert found.other_processes < 32 << 20


@pytest.mark.parametrize(
    ("frames", "line"),
    [
        ("Cell In[3], line 12\n     10 x = 1\n---> 12 step()\n", "Cell In[3]:12"),
        ("<ipython-input-5-ab> in <module>\n      3 x = 1\n----> 4 step()\n      5 y = 2\n", "<ipython-input-5-ab>:4"),
        ("\u2502 /home/a/train.py:41 in step   \u2502\n\u2502   40 x = 1   \u2502\n", "/home/a/train.py:41"),
    ],
)
def test_the_line_is_found_in_each_kind_of_traceback(frames, line):
    library = "/v/dist-packages/peft/layer.py in forward(self, x)\n--> 77     return x\n"
    place = explain_text(frames + library + recorded("too_big")).place
    assert (place.line, place.library_line) == (line, "peft/layer.py:77")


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
    first, second = (textwrap.wrap(frames + MESSAGES[i][0], 90) for i in (7, 6))
    text = "".join(f"[rank1]: {a}\n[rank0]: {b}\n" for a, b in zip(first, second, strict=True))
    Path("log").write_text(text, encoding="utf-16")
    outcome = memplan_cli("explain", "log", status=1)
    assert (outcome.report["allocated"], outcome.report["place"]["line"]) == (11 * GIB, "/home/a/train.py:41")
    assert outcome.assumes("from rank 1") and "expandable_segments:True" in outcome.stdout


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (recorded("too_big")[:110], "cut off"),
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
