"""A trace leaves the user's checkpoints as they were, and the script cannot tell."""

import os
from pathlib import Path

import pytest
import torch


def contents(folder):
    return {str(path): path.read_bytes() if path.is_file() else None for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("guard", ["namespace", "user-namespace", "landlock"], indirect=True)
def test_saving_replacing_and_rotating_change_nothing(trace, guard):
    for name in ("best.pt", "opened", "atomic", "scripted", "run/step-1/model.pt", "run/step-2/model.pt", "latest.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("precious")
    os.symlink("best.pt", "link")
    before = contents(".")
    outcome = trace("""
        import pathlib, shutil, tempfile
        state = nn.Linear(1024, 1024).cuda().state_dict() | {"rng": torch.get_rng_state()}
        for name in ("best.pt", "link", pathlib.Path("new")):
            torch.save(state, name)
        for name in ("opened", "opened-new"):
            with open(name, "wb") as file:
                torch.save(state, file)
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
            torch.save(state, file)
        os.replace(file.name, "atomic")
        os.makedirs("run/step-3")
        torch.save(state, "run/step-3/model.pt")
        shutil.copy("run/step-3/model.pt", "copy")
        shutil.rmtree("run/step-1")
        os.rename("run/step-2", "run/old")
        pathlib.Path("latest.txt").write_text("3")
        assert sorted(os.listdir("run")) == ["old", "step-3"] and open("run/old/model.pt").read() == "precious"
        assert open("latest.txt").read() == "3"
        for name in ("best.pt", "new", "opened", "opened-new", "atomic", "copy"):
            loaded = torch.load(name)
            assert loaded["weight"].is_cuda and torch.equal(loaded["rng"], state["rng"])
            torch.save(loaded, name)
            assert os.stat(name).st_blocks * 512 < MIB < os.stat(name).st_size
        shutil.copy("new", "second-copy")
        assert os.stat("second-copy").st_blocks * 512 < MIB
    """)
    assert contents(".") == before
    assert outcome.assumes("Checkpoints were not saved")


def test_loading_reads_no_weights(trace):
    with torch.serialization.skip_data():
        torch.save({str(i): torch.empty(64 << 20) for i in range(12)}, "big.pt")
    outcome = trace("""
        model = nn.ParameterDict({str(i): torch.empty(64 * MIB, dtype=torch.half) for i in range(12)})
        model.load_state_dict(torch.load("big.pt"))
        kept = torch.load(open("big.pt", "rb"), map_location="cuda")
        peak = int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
        assert peak < 1500_000, peak
    """)
    assert outcome.report["peak_requested"] == 3 << 30
