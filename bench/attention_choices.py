"""Prints the attention backend of each seeded call, one digit each. Run it on a GPU, or trace it."""

from op_cases.attention import backend_choice

if __name__ == "__main__":
    print("".join(str(backend_choice(seed)) for seed in range(3000)))
