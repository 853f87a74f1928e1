"""Every NVIDIA card has a profile: a built-in one, or one that is derived from its capability and size."""

import os
import re
from pathlib import Path

import pytest
import torch
from memplan import BadInput
from memplan._gpus.catalog import built_in_gpus, find_gpu, name_for_card
from memplan._native import _core

SCRIPT = """
    weights = torch.empty(13 << 30, dtype=torch.uint8, device="cuda")
    print("capability", torch.cuda.get_device_capability())
"""


def test_each_card_is_found_by_its_own_name_and_by_its_driver_s():
    for gpu in built_in_gpus():
        assert find_gpu(gpu.name) == find_gpu(gpu.device_name) == gpu
        on_the_box = int(re.search(r"-(\d+)gb$", gpu.name)[1])
        assert 0.9 < gpu.total_memory / (on_the_box << 30) < 1, gpu.name
    assert [find_gpu(name).name for name in ("h100", "H100 NVL", "a6000", "Tesla V100-SXM2-16GB")] == [
        "h100-80gb", "h100nvl-94gb", "rtxa6000-48gb", "v100-16gb",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("card", "name"),
    [
        (("NVIDIA A100 80GB PCIe", 80, 81154 << 20), "a100pcie-80gb"),
        (("NVIDIA GeForce RTX 3060", 86, 7850 << 20), "sm86-7850mib"),
        (("NVIDIA RTX A6000", 86, 45493 << 20), "sm86-45493mib"),
        (("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 80, 4864 << 20), "sm80-4864mib"),
    ],
)
def test_a_real_card_gets_a_profile_of_its_own_size(card, name):
    gpu = find_gpu(name_for_card(*card))
    assert (gpu.name, 10 * gpu.major + gpu.minor) == (name, card[1])
    assert 0 <= card[2] - gpu.total_memory < 128 << 20


@pytest.mark.parametrize("name", ["sm86-0gb", "sm86-9999999gb", "sm86", "sm86-12"])
def test_an_impossible_card_is_refused(name):
    with pytest.raises(BadInput, match=name):
        find_gpu(name)


def test_an_unknown_local_card_is_derived_and_its_trace_replays(memplan_cli, write_script, monkeypatch):
    Path("nvidia-smi").write_text("""#!/bin/sh
        case "$1" in *compute_cap*) echo "0, GPU-1, 8.7, 16384, 400";; *) echo "0, GPU-1, NVIDIA New";; esac
    """)
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    outcome = memplan_cli("trace", "--save-trace", "run.trace", write_script(SCRIPT))
    assert outcome.assumes("sm87-15984mib profile is derived") and "capability (8, 7)" in outcome.stdout
    assert memplan_cli("replay", "run.trace").report["limit"] == outcome.report["limit"]


def test_a_script_is_compared_on_several_cards(trace):
    outcome = trace(SCRIPT, gpu="rtx3060,v100-16gb,sm120-8gb")
    assert [each["verdict"] for each in outcome.report["reports"]] == ["does_not_fit", "fits", "does_not_fit"]
    assert re.findall(r"capability \((\d+)", outcome.stdout) == ["8", "7", "12"]
    assert "only --json" in trace(SCRIPT, "--html", "page.html", gpu="l4,t4", status=2).stderr


def test_every_allocator_setting_in_torch_s_header_is_known():
    header = Path(torch.__file__).parent / "include/c10/cuda/CUDAAllocatorConfig.h"
    if not header.exists():
        pytest.skip("this build of torch has no CUDA headers")
    listed = re.search(r"keys\{(.*?)\};", re.sub(r'//.*|"\s*\n\s*"', "", header.read_text()), re.DOTALL)[1]
    keys = re.findall(r'"(\w+)"', listed)
    assert "release_lock_on_cudamalloc" in keys
    for key in keys:
        _core.check_allocator(f"{key}:{'native' if key == 'backend' else 1}")
