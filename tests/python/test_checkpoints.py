"""A trace leaves the user's checkpoints as they were, and the script cannot tell."""

import os
from pathlib import Path
from random import Random

import pytest
import torch


def contents(folder):
    return {str(path): path.read_bytes() if path.is_file() else None for path in Path(folder).rglob("*")}


def test_saving_replacing_and_rotating_change_nothing(trace):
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
    """)
    assert contents(".") == before
    assert outcome.assumes("Checkpoints were not saved")


def test_logs_are_still_written(trace):
    Path("old.log").write_text("a")
    trace('print("b", file=open("old.log", "a"))\nos.mkdir("logs")\nlog = open("logs/new.log", "w")\nlog.write("c")')
    assert (Path("old.log").read_text(), Path("logs/new.log").read_text()) == ("ab\n", "c")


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


FILE_PROGRAM = """
import os, shutil, sys
from random import Random
random = Random(int(sys.argv[1]))
def path(): return os.path.join(*random.choices(["a", "b", "c.pt"], k=random.randint(1, 3)))
def write(name):
    with open(name, "w") as file: file.write(str(random.random()))
actions = [
    lambda: write(path()), lambda: write(path()), lambda: os.mkdir(path()), lambda: os.mkdir(path()),
    lambda: os.remove(path()), lambda: os.rmdir(path()), lambda: shutil.rmtree(path()), lambda: os.replace(path(), path()),
]
for _ in range(400):
    try:
        random.choice(actions)()
    except OSError:
        print("failed")
    print(sorted((root, sorted(folders), sorted((f, open(f"{root}/{f}").read()) for f in files)) for root, folders, files in os.walk(".")))
"""


@pytest.mark.parametrize("seed", range(3))
def test_the_script_sees_what_a_real_file_system_would_show(memplan_cli, write_script, monkeypatch, capsys, seed):
    for folder in ("real", "traced"):
        for name in ("a/a/a", "a/a/c.pt", "a/b", "b/c.pt/a", "c.pt"):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(str(Random(name).random()))
    monkeypatch.chdir("real")
    monkeypatch.setattr("sys.argv", ["program", str(seed)])
    exec(FILE_PROGRAM, {})
    monkeypatch.chdir("../traced")
    before = contents(".")
    outcome = memplan_cli("trace", "--gpu", "h100", write_script(FILE_PROGRAM), seed)
    assert outcome.stdout.startswith(capsys.readouterr().out)
    assert before.items() <= contents(".").items()
