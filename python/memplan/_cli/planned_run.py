"""The process that `memplan run` becomes: python -m memplan._cli.planned_run PLAN SCRIPT [ARGS...]

It starts afresh, so that the script does not inherit the command line's imports or its signal handlers.
"""

from __future__ import annotations

import sys
from pathlib import Path

from memplan._base.errors import MemplanError
from memplan._executor.startup import run_planned

if __name__ == "__main__":
    try:
        run_planned(Path(sys.argv[1]), sys.argv[2:])
    except MemplanError as error:
        print(f"memplan: error: {error}", file=sys.stderr)
        sys.exit(2)
