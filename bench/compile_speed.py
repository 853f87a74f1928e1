"""Times traces of a compiled Llama against its real first step, on a GPU machine: python bench/compile_speed.py

The targets: a cold trace takes no longer than that step, and a second trace at most twice as long as an eager one.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"
FIRST_STEP = "import stacks; print(stacks.compiled_llama().timed_steps(1)[0])"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        caches = {
            name: f"{scratch}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MEMPLAN_CACHE_DIR")
        }

        def run(*arguments: str) -> tuple[float, str]:
            start = time.perf_counter()
            output = subprocess.check_output([sys.executable, *arguments], cwd=JOBS, env=os.environ | caches, text=True)
            return time.perf_counter() - start, output

        cold, warm, eager = (
            run("-m", "memplan", "trace", *options, "stacks.py", "compiled_llama")[0]
            for options in ((), (), ["--eager"])
        )
        print(
            f"second trace: {warm:.1f} s, {warm / eager:.2f} times an eager one; cold trace: {cold:.1f} s", flush=True
        )
        whole, output = run("-c", FIRST_STEP)
    step = float(output.splitlines()[-1])
    print(f"real run: {whole:.1f} s to the end of its first step, {step:.1f} s of them in the step itself")
    print(f"cold trace: {cold / whole:.2f} times the former, {cold / step:.2f} times the latter")


if __name__ == "__main__":
    main()
