"""Seconds from the start of a process to its first batch."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import data_folder, in_turns, spread

import infeed

CASES = [
    "infeed.Buckets(16384, oversize='truncate')",
    "infeed.Pack(2048, oversize='truncate'), collate=infeed.CausalLM()",
    "infeed.Pack(512, oversize='split', cost=lambda n: n * n), shards=8, collate=infeed.CausalLM()",
]


def main():
    with tempfile.TemporaryDirectory() as folder:
        prepared = infeed.prepare(data_folder() / "medquad.jsonl.gz", Path(folder, "data"), tokenizer="bytes")

        def python(*arguments, compiled=True):
            def run():
                kernels = Path(folder, "kernels") if compiled else tempfile.mkdtemp(dir=folder)
                environment = os.environ | {"NUMBA_CACHE_DIR": str(kernels), "PYTHONDONTWRITEBYTECODE": ""}
                subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)

            return run

        jobs = {"import infeed": python("-c", "import infeed"), "infeed --help": python("-m", "infeed", "--help")}
        for case in CASES:
            code = f"import infeed, os; next(iter(infeed.Loader({str(prepared)!r}, {case}))); os._exit(0)"
            jobs[f"{case}, warm"] = python("-c", code)
            jobs[f"{case}, first run ever"] = python("-c", code, compiled=False)
        print("\nSeconds from the start of a process")
        for name, seconds in in_turns(jobs, rounds=3).items():
            print(f"  {name}: {spread(seconds)}")


if __name__ == "__main__":
    main()
