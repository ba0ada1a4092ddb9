"""Embedding texts with `Loader.map`, as examples/embedding.py does, beside `SentenceTransformer.encode`.

    python benchmarks/embedding.py DATA_FOLDER [--texts 1000] [--repeats 3]

Both run the same weights, and both times include tokenising. Uses a GPU if there is one, else one CPU thread.
"""

import argparse
import gzip
import json
import runpy
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "embedding.py"))


def corpora(folder, count):
    rng = np.random.default_rng(0)
    with gzip.open(folder / "kyoto.en.txt.gz", "rt") as sentences, gzip.open(folder / "medquad.jsonl.gz") as pairs:
        whole = {
            "kyoto sentences": sentences.read().splitlines(),
            "medquad answers": [json.loads(p)["response"] for p in pairs],
        }
    for (name, texts), share in zip(whole.items(), (1, 5), strict=True):
        yield name, [texts[i] for i in rng.permutation(len(texts))[: count // share]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--texts", type=int, default=1000, help="sentences; a fifth as many answers")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    gpu = torch.cuda.is_available()
    torch.set_num_threads(1)
    clock = time.perf_counter if gpu else time.process_time
    peer = SentenceTransformer(EXAMPLE["MODEL"], device="cuda" if gpu else "cpu").eval()
    # The example's budget is no more than the peer's default batch of 32 takes at the longest length.
    ours = partial(EXAMPLE["embed"], peer[0].auto_model, tokenizer=peer.tokenizer)
    ways = {"infeed": ours} | {
        f"encode, batch_size={n}": partial(peer.encode, batch_size=n) for n in (32, 128 if gpu else 8)
    }
    for corpus, texts in corpora(options.data, options.texts):
        seconds, vectors = {name: [] for name in ways}, {}
        for way in ways.values():
            way(texts[:8])
        for _ in range(options.repeats):
            for name, way in ways.items():
                start = clock()
                vectors[name] = way(texts)
                seconds[name].append(clock() - start)
        best = {name: min(times) for name, times in seconds.items()}
        print(f"{len(texts):,} {corpus} on {peer.device}: infeed embeds {len(texts) / best['infeed']:,.0f} a second")
        for name in list(ways)[1:]:
            difference = np.abs(vectors[name] - vectors["infeed"]).max()
            print(f"  {best[name] / best['infeed']:.2f} times {name}; vectors differ by at most {difference:.1e}")


if __name__ == "__main__":
    main()
