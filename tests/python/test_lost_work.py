"""A trace that missed some of the training never says that it fits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TRAIN = """
    import concurrent.futures, multiprocessing, subprocess, threading
    def train(rank=0, sparse=False):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 4096)).to(device)
        sparse and torch.eye(4, device=device).to_sparse()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.zeros(MIB if device == "cuda" else 8, dtype=torch.long, device=device)).sum().backward()
            optimizer.step()
        torch.save(model.state_dict(), "best.pt")
    def ignoring(action):
        try:
            action()
        except BaseException:
            pass
    if __name__ == "__main__":
        """
CHILD = "a child process uses the GPU"
LOST = {
    "a caught refusal": ("ignoring(lambda: train(sparse=True))", "sparse"),
    "a caught limit": ("ignoring(lambda: torch.empty(1 << 44, device='cuda'))", "16 TiB"),
    "a caught dtype": ("ignoring(lambda: torch.empty(8, dtype=torch.uint4, device='cuda').clone())", "dtype"),
    "a refusal that a future holds": ("kept = concurrent.futures.ThreadPoolExecutor().submit(train, 0, True)", "sparse"),
    "a dead thread": ("threading.excepthook = print; threading.Thread(target=lambda: 1 / 0).start()", "died of ZeroDivisionError"),
    "every step skipped": (
        "model = nn.Linear(8, 8).cuda(); torch.optim.SGD(model.parameters()); ignoring(lambda: model(torch.ones(3).cuda()))",
        "finished no training step",
    ),
    "training on the CPU": ("nn.Linear(8, 8)(torch.ones(8)).sum().backward()", "CPU alone"),
    "a forked process": ("multiprocessing.get_context('fork').Process(target=ignoring, args=[train]).start(); os.wait()", CHILD),
    "a pool": ("multiprocessing.get_context('forkserver').Pool(1).map(train, [0])", CHILD),
    "a Python in the background": ("os.environ['PYTHONPATH'] = 'src'; train() if sys.argv[1:] else os.system(f'{sys.executable} {__file__} child &')", CHILD),
    "spawned processes with no group": ("torch.multiprocessing.start_processes(train, nprocs=2, start_method='fork')", "--world-size 2"),
}  # fmt: skip


@pytest.mark.parametrize("case", LOST)
def test_lost_work_is_an_error(trace, case):
    Path("best.pt").write_text("precious")
    source, message = LOST[case]
    outcome = trace(TRAIN + source, status=2)
    assert message in outcome.stderr.rpartition("memplan: error:")[2] and outcome.report is None
    assert Path("best.pt").read_text() == "precious"


def test_an_error_of_memplans_own_python_counts_even_if_it_is_caught(trace):
    refusal = "from memplan._worker.adapters import require; ignoring(lambda: require('absent')); train()"
    assert "pip install absent (the script caught" in trace(TRAIN + refusal, status=2).stderr
    bug = """
        from memplan._worker.device.kernels import record_kernel
        class Broken(nn.Module):
            def forward(self):
                record_kernel("demo::broken", workspace=["no size"])
        ignoring(Broken()), train()
    """
    assert "caught an error of memplan's tracer" in trace(TRAIN + bug, status=2).stderr


def test_another_installations_python_is_refused_the_gpu(trace):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    Path("torch").mkdir(), Path("torch/__init__.py").write_text("from . import cuda")
    Path("torch/cuda.py").write_text("def is_available(): return False")
    child = "import torch; torch.cuda.is_available() and torch.cuda._lazy_init()"
    assert CHILD in trace(f"import subprocess; subprocess.run(['other/bin/python', '-c', {child!r}])", status=2).stderr


def test_one_spawned_process_is_traced(trace):
    source = TRAIN + "torch.multiprocessing.spawn(train, nprocs=torch.cuda.device_count())"
    report = trace(source, "--budget", "1GiB", status=1).report
    assert report["steps"] == 2 and report["needed"] > 16 << 30 and not os.listdir()


def test_spawned_ranks_are_traced_as_ranks(trace):
    outcome = trace("""
        def train(rank):
            torch.distributed.init_process_group("nccl", rank=rank, world_size=2)
            torch.cuda.set_device(rank)
            model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda())
            model(torch.empty((1 + 9 * rank) * MIB, 8, device="cuda")).sum().backward()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
    """)
    assert (outcome.report["world_size"], outcome.report["rank"], outcome.report["steps"]) == (2, 1, 1)
    assert outcome.assumes("taken for ranks") and "Traceback" not in outcome.stderr


def test_harmless_children_and_probes_go_on(trace):
    outcome = trace("""
        import multiprocessing, subprocess
        NAME = torch.cuda.get_device_name()
        def prepare(index):
            open(f"shard-{index}", "w").write(str(torch.ones(2).sum().item()))
        if __name__ == "__main__":
            try:
                torch.distributed.init_process_group("nccl")
            except ValueError:
                pass
            torch.multiprocessing.start_processes(prepare, nprocs=2, start_method="fork")
            assert open("shard-1").read() == "2.0"
            subprocess.run([sys.executable, "-I", "-c", "pass"], check=True)
            model = nn.Linear(8, 8).cuda()
            for batch in torch.utils.data.DataLoader(torch.ones(3, 8), num_workers=1, multiprocessing_context="spawn", pin_memory=True):
                model(batch.cuda()).sum().backward()
            try:
                model(torch.ones(3).cuda())
            except RuntimeError:
                pass
    """)
    assert outcome.stdout.partition("\n")[0].endswith("over 3 steps.") and outcome.stdout.startswith("FITS")
    assert outcome.assumes("ignore PYTHONPATH") and outcome.assumes("cannot be multiplied")


@pytest.mark.parametrize(
    ("source", "headline"), [("pass", "NOTHING RAN ON THE GPU"), ("torch.ones(8).cuda()", "NO TRAINING STEP WAS SEEN")]
)
def test_the_headline_says_when_there_was_no_training(trace, source, headline):
    outcome = trace(source)
    assert outcome.stdout.startswith(headline) and "FITS" not in outcome.stdout
