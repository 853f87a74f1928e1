import ctypes
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PRELUDE = """\
import os, sys, torch
import torch.nn.functional as F
from torch import nn
MIB = 1 << 20
def requested():
    return torch.cuda.memory_stats()["requested_bytes.all.current"]
"""


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    if os.environ.get("MEMPLAN_REQUIRE_GPU"):
        raise pytest.UsageError("MEMPLAN_REQUIRE_GPU is set, and torch finds no GPU")
    for item in items:
        if "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def one_thread_for_each_worker():
    """OpenMP's threads spin while they wait, so small ops take many times as long when workers share the cores."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True, scope="session")
def settled_math_kernels():
    """If several threads make the first call of one of these, MKL 2024 may give one of them a less exact kernel."""
    for dtype in (torch.float32, torch.float64):
        for function in (torch.sqrt, torch.exp, torch.log, torch.tanh, torch.erf, torch.sin, torch.cos):
            function(torch.ones(1, dtype=dtype))


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def torch_device(request, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield torch.device(request.param)
    torch.use_deterministic_algorithms(False)


@dataclasses.dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    def assumes(self, text):
        return any(text in assumption for assumption in self.report["assumptions"])


@pytest.fixture
def memplan_cli(tmp_path_factory):
    def run(command, *arguments, status=0, json_report=True):
        output = tmp_path_factory.mktemp("report") / "report.json"
        options = ["--json", output] if json_report else []
        call = [sys.executable, "-m", "memplan", command, *options, *arguments]
        done = subprocess.run(list(map(str, call)), capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == status, done.stdout[-1500:] + done.stderr[-4000:]
        report = json.loads(output.read_text()) if output.exists() else None
        return Outcome(done.returncode, done.stdout, done.stderr, report)

    return run


@pytest.fixture
def write_script(tmp_path_factory):
    def write(source):
        script = tmp_path_factory.mktemp("script") / "train.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        return script

    return write


@pytest.fixture
def trace(memplan_cli, write_script):
    """Traces a script. Its own asserts count: one that fails ends the trace with status 2."""

    def run(source, *options, status=0, gpu="h100", arguments=()):
        return memplan_cli("trace", "--gpu", gpu, *options, write_script(source), *arguments, status=status)

    return run


@functools.cache
def kernel_offers(guard):
    """Asks the kernel directly, so that a fault in the sandbox fails its tests and does not skip them."""
    if guard == "landlock":
        return ctypes.CDLL(None).syscall(444, None, 0, 1) >= 3
    if guard == "python":
        return True
    flags, feature = ("-Urm", "userxattr") if guard == "user-namespace" else ("-m", "metacopy=on")
    with tempfile.TemporaryDirectory() as folder:
        mount = f"mount -t overlay overlay -o lowerdir=a,upperdir=b,workdir=c,volatile,{feature} a"
        command = f"mkdir a b c && unshare {flags} sh -c '{mount}'; found=$?; chmod -R u+rwx .; exit $found"
        return subprocess.run(command, shell=True, cwd=folder, capture_output=True, check=False).returncode == 0


@pytest.fixture(params=["namespace", "user-namespace", "landlock", "python"])
def guard(request, monkeypatch):
    """Runs a test under each of the things that can keep a trace's writes from the real files."""
    if not kernel_offers(request.param):
        pytest.skip(f"this kernel does not offer {request.param}")
    monkeypatch.setenv("MEMPLAN_SANDBOX", request.param)
    return request.param
