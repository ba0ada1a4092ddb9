"""Three sources mixed .6, .3, .1 into rows of 8,192 tokens, beside megatron-core, litdata and MosaicML Streaming.

Each loader reads its own format from the page cache, in a new process, and gives torch batches of 8 rows. A token's
value names its source, so the shares are counted from what came out.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pyarrow as pa
import torch
from common import in_new_process, lists_of, sizes_of, spread, tiled

WEIGHTS = {"kyoto_articles": 0.6, "medquad:sum": 0.3, "kyoto:1": 0.1}
LENGTH, ROWS, STORED, DRAWN, END = 8192, 8, 100_000_000, 80_000_000, 9


def documents(number, name):
    sizes = sizes_of(name) + 1
    sizes = tiled(sizes, int(WEIGHTS[name] * STORED / sizes.mean()))
    tokens = np.full(sizes.sum(), number + 1, np.int32)
    tokens[np.cumsum(sizes) - 1] = END
    return sizes, tokens


def as_rows(dataset):
    return torch.utils.data.DataLoader(dataset, ROWS)


class Infeed:
    name = "infeed: Pack, CausalLM"

    def __init__(self):
        import infeed

        self.infeed = infeed

    def write(self, folder, sizes, tokens):
        self.infeed.prepare(pa.table({"input_ids": lists_of(sizes, tokens)}), folder)

    def read(self, folders):
        mixture = self.infeed.mix(dict(zip(WEIGHTS, folders, strict=True)), WEIGHTS)
        policy = self.infeed.Pack(LENGTH, ROWS, oversize="split")
        loader = self.infeed.Loader(mixture, policy, collate=self.infeed.CausalLM(), to="torch")
        return (batch["input_ids"] for batch in loader)


class Megatron:
    name, resets = "megatron-core (cuts documents; positions and loss run across them)", False

    def __init__(self):
        from megatron.core.datasets import blended_megatron_dataset_builder, gpt_dataset, indexed_dataset

        torch.distributed.get_rank = lambda: 0  # It asks even where there is no job.
        self.blend, self.gpt, self.indexed = blended_megatron_dataset_builder, gpt_dataset, indexed_dataset

    def write(self, folder, sizes, tokens):
        builder = self.indexed.IndexedDatasetBuilder(f"{folder}.bin", np.int32)
        builder.add_document(tokens, sizes.tolist())
        builder.finalize(f"{folder}.idx")

    def read(self, folders, weights=WEIGHTS, tokens=STORED):
        tokenizer = SimpleNamespace(vocab_size=100_000, eod=END, pad=0, unique_identifiers={}, special_tokens_dict={})
        with tempfile.TemporaryDirectory() as cache:  # A run with a new blend has no indices yet.
            config = self.gpt.GPTDatasetConfig(
                random_seed=0,
                sequence_length=LENGTH,
                blend=(folders, weights and list(weights.values())),
                split="1,0,0",
                path_to_cache=cache,
                tokenizer=tokenizer,
                reset_position_ids=self.resets,
                reset_attention_mask=False,
                eod_mask_loss=self.resets,
                create_attention_mask=False,
            )
            sizes = [(tokens - 1) // LENGTH, 0, 0]
            train = self.blend.BlendedMegatronDatasetBuilder(self.gpt.GPTDataset, sizes, lambda: True, config).build()[
                0
            ]
            yield from (batch["tokens"] for batch in as_rows(train))


class MegatronByDocument(Megatron):
    name, resets = "megatron-core, with positions and a loss mask by document, as ours are", True


class Litdata:
    name = "litdata (bare blocks, no boundaries)"

    def __init__(self):
        os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
        import litdata

        self.litdata = litdata

    def write(self, folder, sizes, tokens):
        cache = self.litdata.streaming.Cache(folder, chunk_bytes="64MB", item_loader=self.litdata.TokensLoader())
        for index, run in enumerate(np.array_split(tokens, len(tokens) // 2**18)):
            cache[index] = run
        cache.done()
        cache.merge()

    def read(self, folders):
        blocks = self.litdata.TokensLoader
        parts = [self.litdata.StreamingDataset(f, item_loader=blocks(LENGTH + 1), shuffle=True) for f in folders]
        return as_rows(
            self.litdata.CombinedStreamingDataset(parts, weights=[*WEIGHTS.values()], iterate_over_all=False)
        )


class Streaming:
    name = "Streaming (joined and cut here)"

    def __init__(self):
        for unused in ("vision", "multimodal", "text"):  # They import torchvision.
            sys.modules[f"streaming.{unused}"] = ModuleType(unused)
        import streaming

        self.streaming = streaming

    def write(self, folder, sizes, tokens):
        with self.streaming.MDSWriter(out=folder, columns={"tokens": "ndarray:int32"}) as writer:
            for document in np.split(tokens, np.cumsum(sizes)[:-1]):
                writer.write({"tokens": document})

    def read(self, folders):
        pairs = zip(folders, WEIGHTS.values(), strict=True)
        streams = [self.streaming.Stream(local=folder, proportion=weight) for folder, weight in pairs]
        held, count = [], 0
        for example in self.streaming.StreamingDataset(streams=streams, shuffle=True, batch_size=ROWS):
            held.append(example["tokens"])
            if (count := count + len(held[-1])) >= ROWS * LENGTH:
                batch, rest = np.split(np.concatenate(held), [ROWS * LENGTH])
                held, count = [rest], len(rest)
                yield torch.from_numpy(batch).view(ROWS, LENGTH)


def write(kind, folders):
    warnings.simplefilter("ignore")
    writer = kind()
    for number, (name, folder) in enumerate(zip(WEIGHTS, folders, strict=True)):
        writer.write(folder, *documents(number, name))


def measure(kind, folders):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    before = time.perf_counter()
    reader = kind()
    imported = time.perf_counter()
    batches = iter(reader.read(folders))
    next(batches)
    first, cpu, samples = time.perf_counter(), time.process_time(), []
    for _, batch in zip(range(DRAWN // LENGTH // ROWS), batches, strict=False):
        samples.append(batch.numpy()[:, len(samples) % 61 :: 61].copy().ravel())
    cpu = time.process_time() - cpu
    counts = np.bincount(np.concatenate(samples), minlength=END + 1)
    real = len(samples) * ROWS * LENGTH * (1 - counts[0] / counts.sum())
    return real / cpu / 1e6, first - imported, first - before, counts[1:4] / counts[1:4].sum()


def main():
    with tempfile.TemporaryDirectory() as scratch:
        kinds = (Infeed, Megatron, MegatronByDocument, Litdata, Streaming)
        folders = {kind: [str(Path(scratch, f"{kind.__name__}{number}")) for number in range(3)] for kind in kinds}
        for kind in kinds:
            in_new_process(write, kind, folders[kind])
        in_new_process(measure, Infeed, folders[Infeed])  # This compiles the kernels, if they are not cached.
        rounds = [{kind: in_new_process(measure, kind, folders[kind]) for kind in kinds} for _ in range(3)]
    for kind in kinds:
        rates, firsts, with_imports, shares = zip(*(found[kind] for found in rounds), strict=True)
        print(f"{kind.name}\n  million tokens a CPU second: {spread(rates)}; shares {np.round(shares[0], 3)}")
        print(f"  seconds to the first batch: {spread(firsts)}; with its imports, torch aside: {spread(with_imports)}")


if __name__ == "__main__":
    main()
