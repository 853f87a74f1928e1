"""Reads a command as the user would type it: a script, `python -m`, or a console script such as torchrun."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from memplan._base.errors import BadInput, Unsupported

LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "trl")
# A launcher puts each rank's number on its node in place of this. It is torchrun's own spelling.
LOCAL_RANK = "${local_rank}"

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*")
# These change only buffering, warnings and bytecode files.
_HARMLESS_OPTION = re.compile(r"-[uBbqs]+|-W.+|-X(faulthandler|importtime|utf8|dev)")
_SHELL = re.compile(rb"#!.*\b(ba|z|da|k|c|tc|fi)?sh\b")
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
_OTHER_STARTERS = ("sh", "bash", "zsh", "srun", "sbatch", "mpirun", "mpiexec", "make", "uv", "conda", "docker")


class Launch(Struct, frozen=True, kw_only=True):
    """What a program was about to start, or what it needs in order to run at all."""

    words: list[str] = []  # empty for the same program again
    environment: dict[str, str] = {}  # the variables that it adds or changes
    world_size: int | None = None  # None if it says nothing of the GPUs
    node_size: int = 1
    launcher: str = ""


def rank_variables(rank: int, world_size: int, node_size: int) -> dict[str, str]:
    """The environment that torchrun gives a rank."""
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": rank % node_size,
        "LOCAL_WORLD_SIZE": node_size,
        "GROUP_RANK": rank // node_size,
        "GROUP_WORLD_SIZE": -(-world_size // node_size),
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in variables.items()}


def _find_program(name: str) -> str | None:
    """memplan's own environment comes first, since that is the one whose torch is traced."""
    return shutil.which(name, path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def is_command(word: str) -> bool:
    """Whether a word that names no file can start a command."""
    return bool(_ASSIGNMENT.fullmatch(word) or _PYTHON.fullmatch(word) or _find_program(word))


def _not_python(word: str) -> Unsupported:
    return Unsupported(
        f"{word} is not a Python program. Find the line that starts the training, such as `python train.py` or "
        "`torchrun --nproc-per-node 8 train.py`, and put memplan in front of that line"
    )


def _script(word: str) -> str:
    path = Path(word)
    if not path.is_file():
        raise BadInput(f"{word} is not a file: name the Python script that trains the model")
    try:
        with path.open("rb") as file:
            first, second = file.readline(4096), file.readline(4096)
    except OSError as error:
        raise BadInput(f"cannot read {word}: {error.strerror}") from None
    # pip and uv start a console script with two lines of shell if the interpreter's path is long.
    is_shell = _SHELL.match(first) and not second.startswith(b"'''exec'")
    if is_shell or first.startswith(b"\x7fELF") or path.suffix in _SHELL_SUFFIXES:
        raise _not_python(word)
    return word


def _after_python(words: list[str]) -> list[str]:
    while words and words[0].startswith("-"):
        option, *words = words
        if option in ("-W", "-X") and words:
            option += words.pop(0)
        if found := re.fullmatch(r"-[uB]*([mc])(.*)", option, re.DOTALL):
            if not found[2] and not words:
                raise BadInput(f"python {option} needs an argument")
            return [f"-{found[1]}", *filter(None, [found[2]]), *words]
        if not _HARMLESS_OPTION.fullmatch(option):
            raise Unsupported(f"memplan cannot pass {option} to Python: leave it out")
    if not words:
        raise BadInput("python needs a script, or -m and a module")
    return [_script(words[0]), *words[1:]]


def parse_command(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns what follows `python` in that command, and the variables that the command sets."""
    words, environment = list(command), {}
    while words and not os.path.isfile(words[0]) and (words[0] == "env" or _ASSIGNMENT.fullmatch(words[0])):
        if assignment := _ASSIGNMENT.fullmatch(words.pop(0)):
            environment[assignment[1]] = assignment[2]
    if not words:
        raise BadInput("the command sets variables, and names no program")
    first, *arguments = words
    if _PYTHON.fullmatch(os.path.basename(first)):
        return _after_python(arguments), environment
    if not os.path.isfile(first):
        if first in _OTHER_STARTERS:
            raise _not_python(first)
        if first in LAUNCHERS and not _find_program(first):
            raise BadInput(f"{first} is not installed in memplan's environment, {sys.prefix}")
        first = _find_program(first) or first
    return [_script(first), *arguments], environment
