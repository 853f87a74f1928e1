"""Small training programs, each written from a seed, that run with and without a plan.

`habits/` has what the programs do, `measures.py` has the plans, and `trial.py` compares the two runs.
`bench/generated_programs.py` runs many of them, or one again.
"""
