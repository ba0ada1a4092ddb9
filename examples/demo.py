"""Batch the functions of Python's standard library, a byte for each token. Needs only infeed itself."""

import ast
import json
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import infeed

LENGTH = 4096


def functions() -> Iterator[str]:
    """The source text of every function in the top-level modules of the standard library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        source = path.read_text("utf-8")
        lines = source.split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                yield "\n".join(lines[node.lineno - 1 : node.end_lineno])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "functions.jsonl")
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in functions()))

        command = ["plan", path.name, "--tokenizer", "bytes", "--max-length", str(LENGTH), "--oversize", "truncate"]
        print("$ infeed", *command, flush=True)
        subprocess.run([sys.executable, "-m", "infeed", *command], cwd=folder, check=True)

        data = infeed.load(path, tokenizer="bytes")

    loader = infeed.Loader(data, infeed.Pack(LENGTH, rows=4, oversize="truncate"))
    batches = list(loader)  # The first epoch also compiles the kernels.
    print("\nA packed batch:")
    for name, array in batches[0].items():
        print(f"  {name}: {array.dtype} {list(array.shape)}")

    start = time.perf_counter()
    tokens = sum(int((batch["input_ids_segment_ids"] > 0).sum()) for batch in loader)
    seconds = time.perf_counter() - start
    print(f"\nAn epoch of {len(loader):,} batches and {tokens:,} tokens: {tokens / seconds:,.0f} tokens a second.")


if __name__ == "__main__":
    main()
