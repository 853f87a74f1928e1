"""`memplan replay` and `memplan explain` on snapshots that an H100 left (bench/record_snapshots.py)."""

import json
import lzma
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
from memplan import BadInput
from memplan._gpus.catalog import find_gpu
from memplan._reports.explain.explanation import explain_trace
from memplan._reports.explain.text import render
from memplan._reports.snapshots.reading import to_trace

FOLDER = Path(__file__).parents[1] / "data/snapshots"


def snapshot(name):
    return pickle.loads(lzma.decompress((FOLDER / f"{name}.pickle.xz").read_bytes()))


def saved(data):
    Path("run.pickle").write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    return "run.pickle"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("healthy", None),
        ("cpp_stacks", None),
        ("too_big", "too_big"),
        ("no_stacks", "too_big"),
        ("fragmented", "fragmented"),
        ("leaking", "leaking"),
        ("cut_off", "leaking"),
        ("expandable", "leaking"),
        ("another_process", "another_process"),
    ],
)
def test_a_snapshot_is_replayed_to_the_byte_and_explained(memplan_cli, name, cause):
    truth, file = json.loads((FOLDER / f"{name}.json").read_text()), saved(snapshot(name))
    report = memplan_cli("replay", file, status=int(cause is not None)).report
    assert (report["peak_allocated"], report["peak_reserved"]) == (truth["peak_allocated"], truth["peak_reserved"])
    assert memplan_cli("explain", file, status=int(cause is not None)).report["cause"] == cause


def test_an_explanation_names_lines_blocks_and_the_setting_that_helps(memplan_cli):
    found = memplan_cli("explain", "--budget", "1GiB", saved(snapshot("fragmented")), status=1).report
    assert (found["largest_hole"], found["place"]["line"]) == (180 << 20, "record_snapshots.py:24")
    assert [(s["free"] >> 20, s["blocks"][0]["line"]) for s in found["held_open"]] == [
        (180, "record_snapshots.py:24")
    ] * 4
    assert "expandable_segments:True" in found["remedies"][0]
    memplan_cli("replay", "--budget", "1GiB", "--allocator", "expandable_segments:True", "run.pickle")

    leak = memplan_cli("explain", saved(snapshot("expandable")), status=1).report
    assert (leak["growth"]["bytes_per_step"], leak["growth"]["line"]) == (16 << 20, "record_snapshots.py:31")
    assert not any("expandable" in remedy for remedy in leak["remedies"])


def test_the_failed_device_is_chosen_and_only_a_history_is_needed(memplan_cli):
    histories = [snapshot(name)["device_traces"][0] for name in ("healthy", "too_big")]
    file = saved({"device_traces": [histories[0], [], histories[1]]})
    assert memplan_cli("explain", file, status=1).assumes("Of devices 0, 2, this is 2")
    assert memplan_cli("replay", "--device", "0", file).report["steps"] == 4
    assert "only for 0, 2" in memplan_cli("replay", "--device", "1", file, status=2).stderr


def test_what_a_snapshot_leaves_out_is_never_called_a_fit(memplan_cli):
    late = {"device_traces": [snapshot("healthy")["device_traces"][0][200:]]}
    assert memplan_cli("replay", saved(late), status=3).assumes("lower bound")
    assert memplan_cli("replay", "--budget", "900MiB", saved(snapshot("streams_and_pools")), status=3).assumes(
        "private pools"
    )
    assert memplan_cli("explain", saved(snapshot("leaking")["segments"])).assumes("no history")


def test_an_exported_snapshot_opens_in_pytorchs_tools_and_replays(trace, memplan_cli):
    from torch.cuda import _memory_viz

    source = 'kept = [torch.empty(size * MIB, device="cuda")[:1].clone() for size in range(1, 40)]\ntorch.empty(60 * MIB, device="cuda")'
    report = trace(source, "--budget", "200MiB", "--save-snapshot", "out.pickle", status=1).report
    exported = pickle.loads(Path("out.pickle").read_bytes())
    assert "total_reserved" in _memory_viz.segsum(exported) and "raise OutOfMemoryError" in _memory_viz.trace(exported)
    assert "<html" in _memory_viz.trace_plot(exported)
    again = memplan_cli("replay", "--budget", "200MiB", "out.pickle", status=1).report
    assert (again["peak_reserved"], again["failure"]["line"]) == (report["peak_reserved"], report["failure"]["line"])


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (pickle.dumps({"segments": [Bomb()]}), "plain data only"),
        (pickle.dumps(snapshot("healthy"))[:9000], "cut off or damaged"),
        (pickle.dumps({"weights": 1}), "neither 'segments'"),
        (pickle.dumps({"segments": [], "device_traces": [[]]}), "it is empty"),
        (pickle.dumps({"device_traces": [[{"action": "alloc", "addr": 1}]]}), "'size' is missing"),
        (pickle.dumps({"device_traces": [[{"action": "alloc", "addr": 1, "size": 1 << 70}]]}), "impossible"),
        (b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little"), "far more memory|cut off"),
        (b"\x80\x04}r\xff\xff\xff\x7f.", "far more memory"),
        (b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.", "nests too deeply"),
        (b"\x80\x04})" + b"2\x86" * 100 + b"Ns.", "far more time"),
        (lzma.compress(b""), "compressed"),
        (b"", "found no trace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(memplan_cli, data, reason):
    stderr = memplan_cli("explain", saved(data), status=2).stderr
    assert any(each in stderr for each in reason.split("|")) and "Traceback" not in stderr and not Path("ran").exists()


def test_an_oversized_file_is_refused_unread(memplan_cli):
    with open(saved(b"\x80\x04"), "ab") as file:
        file.truncate(5 << 30)
    assert "larger than the limit" in memplan_cli("replay", "run.pickle", status=2).stderr


def test_a_snapshot_can_come_through_a_pipe():
    done = subprocess.run(
        [sys.executable, "-m", "memplan", "explain"],
        input=pickle.dumps(snapshot("too_big")),
        capture_output=True,
        check=False,
    )
    assert done.stdout.startswith(b"TOO BIG")


def test_fuzzed_snapshots_are_explained_or_refused():
    junk = (
        None,
        -1,
        0,
        513,
        1 << 43,
        1 << 80,
        0.5,
        "",
        "alloc",
        "segment_unmap",
        "oom",
        "\ud800",
        b"x",
        [],
        {},
        [[]],
        (0, 1),
        True,
    )
    originals, outcomes = [pickle.dumps(snapshot(name)) for name in ("too_big", "fragmented", "expandable")], set()
    for seed in range(300):
        rng = random.Random(seed)
        data = pickle.loads(originals[seed % 3])
        for _ in range(rng.randint(1, 4)):
            holder = data
            while holder:
                key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
                if not isinstance(holder[key], dict | list) or rng.random() < 0.08:
                    holder[key] = pickle.loads(pickle.dumps(rng.choice(junk)))
                    break
                holder = holder[key]
        try:
            outcomes.add(bool(render(explain_trace(to_trace(data, None), find_gpu("h100"), False, None))))
        except BadInput:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_failure_that_the_run_survived_is_not_its_verdict(memplan_cli):
    data = snapshot("healthy")
    history = data["device_traces"][0]
    failure = {"action": "oom", "size": 200 << 30, "stream": 0, "device_free": 1 << 30, "frames": []}
    history.insert(len(history) // 2, failure)
    healthy = memplan_cli("explain", saved(snapshot("healthy"))).report
    survivor = memplan_cli("explain", saved(data))
    assert (survivor.report["cause"], survivor.report["allocated"]) == (None, healthy["allocated"])
    assert survivor.assumes("ran out of memory once and went on")
    assert memplan_cli("replay", "run.pickle").report["verdict"] == "fits"
    history.append(failure)
    assert memplan_cli("explain", saved(data), status=1).assumes("once and went on")


def test_the_settings_in_effect_count_as_well_as_the_last_that_were_set(memplan_cli):
    data = snapshot("expandable")
    data["allocator_settings"] |= {"PYTORCH_CUDA_ALLOC_CONF": "", "max_split_size": 512 << 20}
    data["allocator_settings"]["roundup_power2_divisions"]["32768"] = 4
    allocator = memplan_cli("replay", saved(data), status=3).report["allocator"]
    assert allocator.startswith("expandable_segments:True,max_split_size_mb:512,roundup_power2_divisions:[1:0,")
