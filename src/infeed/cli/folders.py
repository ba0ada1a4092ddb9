"""What `infeed prepare` and `infeed cache` say of folders of prepared data."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from infeed.cli.inputs import load_code
from infeed.cli.terminal import print_line, print_table
from infeed.sources.load import load
from infeed.store import cache, fetched
from infeed.store.credentials import hide_credentials
from infeed.store.manifest import read_manifest

_KEY_SHOWN = 12


def _describe(folder: Path) -> dict[str, Any]:
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # It may be under construction.
            size += path.stat().st_size if path.is_file() else 0
    built = datetime.fromtimestamp(folder.stat().st_mtime).isoformat(" ", "minutes")
    manifest: dict[str, Any] = {"source": "(fetched from URLs)"} if folder.name == fetched.KEY else {}
    with suppress(ValueError):
        manifest = read_manifest(folder / cache.MANIFEST)
    return {
        "key": folder.name,
        "path": str(folder),
        "bytes": size,
        "built": built,
        "finished": not (folder / cache.PARTIAL).exists(),
        "examples": manifest.get("examples"),
        "source": manifest.get("source"),
        "tokenizer": (manifest.get("text") or {}).get("tokenizer"),
    }


def print_prepared(folder: Path | str, options: dict[str, Any]) -> None:
    """`folder` is what `prepare` returned, which is a text for a URL, and `options` what it was given."""
    access = {}
    if isinstance(folder, Path):
        entry = _describe(folder)
        print_line(f"{folder} holds {entry['examples']:,} examples in {decimal(entry['bytes'])}.")
    else:
        access = {name: value for name, value in options.items() if name == "storage_options"}
        print_line(f"{hide_credentials(folder)} holds {len(load(folder, **access)):,} examples.")
    print_line(f"data = {load_code(folder, access)}")


def print_cache(as_json: bool) -> None:
    entries = sorted(map(_describe, cache.entries()), key=lambda entry: entry["built"])
    if as_json:
        print(json.dumps(entries))
        return
    rows = [
        [
            entry["key"][:_KEY_SHOWN],
            entry["built"],
            decimal(entry["bytes"]),
            f"{entry['examples']:,}" if entry["examples"] else "",
            entry["tokenizer"] or "",
            entry["source"] or ("" if entry["finished"] else "(unfinished)"),
        ]
        for entry in entries
    ]
    if rows:
        print_table(["Key", "Built", "Size", "Examples", "Tokenizer", "Source"], rows, left=(0, 1, 4, 5))
    total = decimal(sum(entry["bytes"] for entry in entries))
    print_line(f"Entries in {cache.cache_root()}: {len(entries):,} ({total})")


def clear_cache(keys: list[str]) -> None:
    entries = cache.entries()
    if unknown := [key for key in keys if not key or not any(entry.name.startswith(key) for entry in entries)]:
        raise ValueError(f"No entry of the cache has the key {unknown[0]!r}. `infeed cache` lists them.")
    chosen = [_describe(entry) for entry in entries if not keys or entry.name.startswith(tuple(keys))]
    removed = [entry for entry in chosen if cache.remove(Path(entry["path"]))]
    print(f"Entries deleted: {len(removed):,} ({decimal(sum(entry['bytes'] for entry in removed))})")
    if busy := len(chosen) - len(removed):
        print(f"Entries left because they are being built: {busy:,}")
