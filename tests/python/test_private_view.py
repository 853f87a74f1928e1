"""Whatever a traced script writes, it reads back, and no real file changes."""

import hashlib
import http.server
import os
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path
from random import Random

import pytest
import torch

STEP = "nn.Linear(8, 8).cuda()(torch.ones(8, device='cuda')).sum().backward()"


def guards(*names):
    return pytest.mark.parametrize("guard", names, indirect=True)


def state_of(folder="."):
    def state(path):
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        return contents, status.st_mode, status.st_mtime_ns, status.st_nlink

    return {str(path): state(path) for path in Path(folder).rglob("*")}


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("precious")


def listed(outcome):
    return {os.path.relpath(file["path"]): (file["change"], file["kept"]) for file in outcome.report["files"]}


def test_the_habits_of_python_scripts(trace, guard, monkeypatch):
    make("log", "edited", "mapped", "cut", "mode", "linked", "held", "home/notes", "hub/step-1.pt", "only-opened")
    sqlite3.connect("runs.db").execute("CREATE TABLE runs (loss)").connection.close()
    for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        monkeypatch.setenv(name, os.getcwd())
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    before = state_of()
    outcome = trace(f"""
        import logging, multiprocessing, pathlib, shutil, sqlite3, subprocess, tempfile, numpy as np
        read = lambda name: pathlib.Path(name).read_text()
        logging.FileHandler("log").emit(logging.makeLogRecord({{"msg": "!"}}))
        with open("edited", "r+") as file:
            file.write("P")
        open("only-opened", "r+").close()
        np.memmap("mapped", mode="r+")[0] = ord("P")
        os.truncate("cut", 3)
        os.chmod("mode", 0o400), os.utime("mode", (1, 1))
        os.link("linked", "link"), open("link", "a").write("!")
        os.remove("hub/step-1.pt")
        pathlib.Path.home().joinpath("notes").write_text("new")
        with sqlite3.connect("runs.db") as database:
            database.execute("INSERT INTO runs VALUES (1)")
        np.save("features.npy", nn.Linear(4, 4).cuda()(torch.ones(4).cuda()).detach().cpu().numpy())
        assert np.load("features.npy").shape == (4,) and sqlite3.connect("runs.db").execute("SELECT * FROM runs").fetchall()
        assert [read(name) for name in ("log", "edited", "mapped", "cut", "link")] == ["precious!\\n", "Precious", "Precious", "pre", "precious!"]
        assert os.stat("mode").st_mtime == 1 and read("home/notes") == "new" and not os.listdir("hub")

        class Cached(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index):
                os.makedirs("cache", exist_ok=True)
                return torch.randn(5 * MIB)[0] + pathlib.Path(f"cache/{{index}}").write_text("x")
        list(torch.utils.data.DataLoader(Cached(), num_workers=2))
        subprocess.run([sys.executable, "-c", "import os; os.replace('cache/0', 'held')"], check=True, env={{}})
        assert (os.listdir("cache"), read("held")) == (["1"], "x")

        with tempfile.NamedTemporaryFile(dir="."), tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write("answer = 42")
        shutil.move(file.name, "generated.py")
        sys.path.append(here := os.getcwd())
        assert __import__("generated").answer == 42
        os.makedirs("outputs/today"), os.chdir("outputs/today")
        assert os.getcwd() == here + "/outputs/today" and read("../../held") == "x"
        {STEP}
    """)
    assert state_of() == before
    expected = dict.fromkeys(("edited", "mapped", "cut", "mode", "held", "home/notes", "runs.db"), "changed")
    expected |= dict.fromkeys(("link", "features.npy", "cache/1", "generated.py"), "created")
    expected |= {"log": "appended", "linked": "appended", "hub/step-1.pt": "deleted"}
    assert listed(outcome) == {name: (change, False) for name, change in expected.items()}
    assert "created   cache/1" in outcome.stdout
    assert outcome.assumes("unguarded") == (guard in ("landlock", "python"))


@guards("namespace", "user-namespace", "landlock")
def test_other_programs_and_native_code(trace, guard, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("disk")
    make("a", "b", "c", "run/d", elsewhere / "e")
    before = state_of(), state_of(elsewhere)
    with socket.create_server(str(tmp_path_factory.mktemp("socket") / "db"), family=socket.AF_UNIX) as server:
        trace(f"""
            import ctypes, posix, socket, subprocess
            failed = [
                os.system("rm -rf run"), os.system("echo x > a"), os.system("mv b {elsewhere}/e"),
                ctypes.CDLL(None).truncate(b"c", 0), subprocess.call(["touch", "new"]),
            ]
            is_denied = {guard == "landlock"}
            assert list(map(bool, failed)) == [is_denied] * 5, failed
            assert is_denied or (sorted(os.listdir()), open("a").read()) == (["a", "c", "new"], "x\\n")
            subprocess.run("cat $(mktemp)", shell=True, check="TMPDIR" not in os.environ)
            socket.socket(socket.AF_UNIX).connect("{server.getsockname()}")
        """)
    assert (state_of(), state_of(elsewhere)) == before


FILE_PROGRAM = """
import os, shutil, sys
from random import Random
random = Random(int(sys.argv[1]))
def path(): return os.path.join(*random.choices(["a", "b", "c.pt"], k=random.randint(1, 3)))
def write(mode):
    with open(path(), mode) as file: file.write(str(random.random()))
actions = [
    lambda: write("w"), lambda: write(random.choice(["a", "x", "r+"])), lambda: os.mkdir(path()), lambda: os.mkdir(path()),
    lambda: os.remove(path()), lambda: os.rmdir(path()), lambda: shutil.rmtree(path()), lambda: os.replace(path(), path()),
    lambda: os.truncate(path(), 5),
]
for tree in sorted(os.listdir()):
    os.chdir(tree)
    for _ in range(150):
        try:
            random.choice(actions)()
        except OSError:
            print("failed")
        print(sorted((root, sorted(folders), sorted((f, open(f"{root}/{f}").read()) for f in files)) for root, folders, files in os.walk(".")))
    os.chdir("..")
"""


@guards("namespace", "user-namespace", "python")
def test_the_script_sees_what_a_real_file_system_would_show(memplan_cli, write_script, monkeypatch, capsys, guard):
    for folder in ("real", "traced"):
        for name in (
            f"{tree}/{file}" for tree in range(12) for file in ("a/a/a", "a/a/c.pt", "a/b", "b/c.pt/a", "c.pt")
        ):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(str(Random(name).random()))
    monkeypatch.chdir("real")
    monkeypatch.setattr("sys.argv", ["program", "0"])
    exec(FILE_PROGRAM, {})
    monkeypatch.chdir("../traced")
    before = state_of()
    outcome = memplan_cli("trace", "--gpu", "h100", write_script(FILE_PROGRAM), 0)
    assert outcome.stdout.partition("NOTHING RAN")[0].splitlines() == capsys.readouterr().out.splitlines()
    assert state_of() == before
    # The report names each file whose contents differ, or a folder above it.
    for name in {str(path.relative_to(top)) for top in (".", "../real") for path in Path(top).rglob("*")}:
        old, new = (path.read_text() if path.is_file() else None for path in (Path(name), Path("../real", name)))
        assert old == new or not listed(outcome).keys().isdisjoint(map(str, (name, *Path(name).parents))), name


@guards("namespace", "landlock")
def test_keep_files_adds_and_appends_but_never_replaces(trace, guard):
    make("old.log", "config.txt", "gone", "best.pt")
    source = """
        state = nn.Linear(8, 8).cuda().state_dict()
        print("!", file=open("old.log", "a"))
        os.makedirs("out/checkpoint-5")
        unclosed = open("out/new.log", "w")
        unclosed.write("c")
        for name in ("config.txt", "out/checkpoint-5/state.json"):
            open(name, "w").write("{}")
        for name in ("best.pt", "out/weights", "out/checkpoint-5/model.bin"):
            torch.save(state, name)
        os.remove("gone")
    """
    outcome = trace(source, "--keep-files")
    found = {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}
    assert found == dict.fromkeys(("config.txt", "gone", "best.pt"), "precious") | {
        "old.log": "precious!\n",
        "out/new.log": "c",
    }
    assert os.listdir("out") == ["new.log"]
    assert {name for name, (_, is_kept) in listed(outcome).items() if is_kept} == {"old.log", "out/new.log"}


@guards("namespace", "user-namespace", "landlock")
def test_each_run_of_a_plan_starts_from_the_same_files(memplan_cli, write_script, tmp_path_factory, monkeypatch, guard):
    library = tmp_path_factory.mktemp("env") / "site-packages"
    library.mkdir()
    (library / "tidy.py").write_text(
        "import os\nfrom os import remove\nos.makedirs('tidy', exist_ok=True)\nprint(1, file=open('log', 'a'))"
    )
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=os.pathsep)
    make("step-1.pt", "log")
    before = state_of()
    script = write_script("""
        import tidy
        tidy.remove("step-1.pt")
        os.mkdir("tidy/run1")
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(4))).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.randn(16384, 64, device="cuda")).sum().backward()
            optimizer.step()
    """)
    plan = tmp_path_factory.mktemp("plan") / "plan.json"
    report = memplan_cli("plan", "--gpu", "h100", "--budget", "500MiB", "-o", plan, script).report
    assert report["steps"] == 3 and "segments" in plan.read_text() and state_of() == before


def test_a_step_sees_the_callers_latest_files_and_harms_none():
    import memplan

    def step(model):
        assert Path("data").read_text() == expected and not Path("made").exists()
        Path("made").write_text(""), Path("data").write_text("overwritten")
        return model(torch.ones(8)).sum()

    for expected in ("first", "second"):
        Path("draft").write_text(expected), os.replace("draft", "data")
        report = memplan.trace(torch.nn.Linear(8, 8), None, step, gpu="h100", steps=1)
        assert [file["change"] for file in report.files] == ["changed", "created"]
        assert (os.listdir(), Path("data").read_text()) == (["data"], expected)


def test_a_rank_that_needs_the_first_ranks_files_gets_them(trace):
    source = f"""
        if os.environ["RANK"] == "0":
            os.mkdir("data"), open("data/vocabulary", "w").write("words")
        assert open("data/vocabulary").read() == "words"
        {STEP}
    """
    assert len(trace(source, "--world-size", 2).report["ranks"]) == 2 and not os.listdir()


COMMIT, WEIGHTS = "c" * 40, b"weights" * 100


@pytest.fixture
def server():
    """Serves one file under any name, as the Hub would."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            headers = {
                "X-Repo-Commit": COMMIT,
                "ETag": hashlib.sha256(WEIGHTS).hexdigest(),
                "Content-Length": len(WEIGHTS),
            }
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(WEIGHTS)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.libraries
@guards("namespace", "landlock")
def test_only_true_downloads_reach_the_caches(trace, server, monkeypatch, guard):
    variables = {"HF_ENDPOINT": server, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    for name, value in (variables | {"HF_HOME": os.path.abspath("hf"), "TORCH_HOME": os.path.abspath("torch")}).items():
        monkeypatch.setenv(name, value)
    source = f"""
        from huggingface_hub import hf_hub_download
        whole, spoiled = (hf_hub_download(f"org/{{name}}", "model.bin") for name in ("whole", "spoiled"))
        open(spoiled, "w").write("made up")
        open(os.path.dirname(whole) + "/features.npy", "w").write("made up")
        os.makedirs("torch/hub/checkpoints"), os.makedirs("hf/datasets")
        for name in ("whole.pth", "spoiled.pth"):
            torch.hub.download_url_to_file("{server}/" + name, "torch/hub/checkpoints/" + name, progress=False)
        for name in ("torch/hub/checkpoints/spoiled.pth", "hf/datasets/cache-1.arrow"):
            open(name, "w").write("made up")
        raise KeyError("a run that fails keeps its downloads")
    """
    assert "keeps its downloads" in trace(source, status=2).stderr
    repository = "hf/hub/models--org--whole"
    assert {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()} == {
        f"{repository}/blobs/{hashlib.sha256(WEIGHTS).hexdigest()}": WEIGHTS,
        f"{repository}/snapshots/{COMMIT}/model.bin": WEIGHTS,
        f"{repository}/refs/main": COMMIT.encode(),
        "torch/hub/checkpoints/whole.pth": WEIGHTS,
    }
    load = "import huggingface_hub as hub; hub.hf_hub_download('org/whole', 'model.bin', local_files_only=True)"
    assert subprocess.run([sys.executable, "-c", load], check=False).returncode == 0


def test_an_unknown_guard_is_bad_input(trace, monkeypatch):
    monkeypatch.setenv("MEMPLAN_SANDBOX", "none")
    assert "choose one of namespace" in trace("open('x', 'w')", status=2).stderr and not os.listdir()
