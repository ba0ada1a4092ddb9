"""Run benchmarks one after another, each in a process of its own: `run.py DATA_FOLDER [NAME ...]`."""

import subprocess
import sys
from pathlib import Path

from common import data_folder

# And, only by name since it takes nearly all the memory, "capped".
NAMES = [
    *("throughput", "views", "workers", "plans", "steps", "scale", "feeding", "mixtures", "shuffles", "huge", "remote"),
    *(
        "ranks",
        "token_files",
        "startup",
        "toolkit",
        "prepare",
        "embedding",
        "training",
        "sharing",
        "images",
        "speech",
        "graphs",
    ),
]


def main():
    failed = []
    for name in sys.argv[2:] or NAMES:
        print(f"\n==== {name} ====", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), data_folder()]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
