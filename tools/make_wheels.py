"""Builds the sdist and a manylinux wheel for one torch, tests both, and puts them in dist/: make wheels"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# The user's torch provides these, and `import torch` loads them before memplan needs them.
TORCH_LIBRARIES = ("libtorch*.so", "libc10*.so")


def run(*command: str | Path, folder: Path | None = None) -> str:
    """Returns the command's output, which is shown only if it fails."""
    # auditwheel looks for patchelf on the PATH. PYTHONPATH would leak packages into a fresh environment.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}\nThis failed: {' '.join(map(str, command))}")
    return done.stdout.strip()


def only_entry(folder: Path, pattern: str = "*") -> Path:
    (entry,) = folder.glob(pattern)
    return entry


def new_environment(folder: Path) -> Path:
    """Returns its Python."""
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin/python"


def torch_versions(python: Path) -> tuple[str, str]:
    """The version that pip knows, and torch's own, which also names the build: 2.11.0 and 2.11.0+cu130."""
    script = "import importlib.metadata, torch; print(importlib.metadata.version('torch'), torch.__version__)"
    release, build = run(python, "-I", "-c", script).split()
    return release, build


def check_installed(python: Path, torch: tuple[str, str], scratch: Path) -> None:
    """Traces the example and loads the runtime, which between them use every extension module."""
    if (found := torch_versions(python)) != torch:
        sys.exit(f"installing memplan left torch {found[1]} in the environment, not {torch[1]}")
    run(python.with_name("memplan"), "trace", "--gpu", "h100", CHECKOUT / "examples/train_gpt.py", folder=scratch)
    run(python, "-I", "-c", "import memplan.runtime")


def pin_to_torch(wheel: Path, torch: tuple[str, str], scratch: Path) -> Path:
    """Makes the wheel require its torch, and name it in its version: 0.1.0+torch2.11.0.cu130.

    An ordinary build has no such pin. pip caches what it builds, and would then undo a later
    upgrade of torch to satisfy the cached wheel.
    """
    release, build = torch
    run(sys.executable, "-m", "wheel", "unpack", "--dest", scratch / "unpacked", wheel)
    info = only_entry(scratch / "unpacked", "*/*.dist-info")
    version = f"{info.stem.removeprefix('memplan-')}+torch{build.replace('+', '.')}"
    metadata = (info / "METADATA").read_text("utf-8")
    for old, new in (
        (r"Version: .*", f"Version: {version}"),
        (r"Requires-Dist: torch[<>=].*", f"Requires-Dist: torch=={release}"),
    ):
        metadata, count = re.subn(f"^{old}$", new, metadata, count=1, flags=re.MULTILINE)
        if count == 0:
            sys.exit(f"the metadata of {wheel.name} has no line like '{old}'")
    (info / "METADATA").write_text(metadata, "utf-8")
    info.rename(info.with_name(f"memplan-{version}.dist-info"))
    (pinned := scratch / "pinned").mkdir()
    run(sys.executable, "-m", "wheel", "pack", "--dest-dir", pinned, info.parent)
    return only_entry(pinned)


def tag_as_manylinux(wheel: Path, scratch: Path) -> Path:
    """auditwheel picks the oldest manylinux that this machine's glibc and libstdc++ allow."""
    excluded = [f"--exclude={library}" for library in TORCH_LIBRARIES]
    run(sys.executable, "-m", "auditwheel", "repair", *excluded, "--wheel-dir", scratch / "manylinux", wheel)
    tagged = only_entry(scratch / "manylinux")
    with zipfile.ZipFile(tagged) as archive:
        if bundled := [name for name in archive.namelist() if re.match(r"memplan\.libs/.", name)]:
            sys.exit(f"the wheel must not bundle libraries, but auditwheel added {', '.join(bundled)}")
    return tagged


def make_wheels(requirement: str, wheel_environment: Path | None, scratch: Path) -> list[Path]:
    print("Building the sdist", flush=True)
    run(sys.executable, "-m", "build", "--sdist", "--outdir", scratch / "sdist", CHECKOUT)
    sdist = only_entry(scratch / "sdist")

    print(f"Installing {requirement} in a fresh environment", flush=True)
    python = new_environment(scratch / "for-sdist")
    run(python, "-m", "pip", "install", "--no-compile", requirement)
    torch = torch_versions(python)

    # These two steps are what `pip install SDIST` does. Taking them apart keeps the wheel, so one
    # compile serves both files.
    print(f"Compiling the sdist against torch {torch[1]}, and testing it", flush=True)
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch / "built", sdist)
    run(python, "-m", "pip", "install", "--no-compile", built := only_entry(scratch / "built"))
    check_installed(python, torch, scratch)
    shutil.rmtree(scratch / "for-sdist")

    # This environment starts without torch, so the wheel's pin has to bring the right one.
    print("Testing the wheel in a fresh environment", flush=True)
    wheel = tag_as_manylinux(pin_to_torch(built, torch, scratch), scratch)
    python = new_environment(wheel_environment or scratch / "for-wheel")
    run(python, "-m", "pip", "install", wheel)
    check_installed(python, torch, scratch)
    return [sdist, wheel]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", metavar="VERSION", help="such as 2.11.0; the default is the newest release")
    parser.add_argument("--keep", metavar="FOLDER", type=Path, help="test the wheel in this new folder, and keep it")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    requirement = f"torch=={options.torch}" if options.torch else "torch"
    with tempfile.TemporaryDirectory() as scratch:
        files = make_wheels(requirement, options.keep and options.keep.resolve(), Path(scratch))
        (CHECKOUT / "dist").mkdir(exist_ok=True)
        for file in files:
            shutil.copy(file, CHECKOUT / "dist")
            print(f"dist/{file.name}")


if __name__ == "__main__":
    main()
