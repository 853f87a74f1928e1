"""The script that `sweep.py` traces: python sweep_script.py FAMILY FIRST_SEED COUNT."""

from __future__ import annotations

import collections
import sys
import warnings
from random import Random

from op_cases import FAMILIES

if __name__ == "__main__":
    family, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    warnings.simplefilter("ignore")
    rejected: collections.Counter[str] = collections.Counter()
    for seed in range(first, first + count):
        try:
            FAMILIES[family](Random(f"{family} {seed}"))
        except (RuntimeError, ValueError) as error:
            # Some draws are programs that PyTorch itself rejects.
            rejected[str(error)[:70]] += 1
    for reason, times in rejected.most_common(5):
        print(f"{family}: {times} rejected: {reason}", file=sys.stderr)
