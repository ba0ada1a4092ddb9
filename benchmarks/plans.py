"""How good the plans are, beside the peers and the bounds. Every figure but the seconds is deterministic."""

import time

import datasets
import grain
import lightbinpack
import numpy as np
import trl
from common import lists_of, sizes_of, tiled

import infeed
from infeed import Buckets, Dynamic, Fixed, Pack

PEER_LIMIT = 100_000  # examples; the peers written in Python are left out beyond this


def fill(sizes, policy, **options):
    return infeed.plan(sizes, policy, **options).report().fill


def powers_of_two(sizes):
    longest = sizes.reshape(len(sizes), -1).max(axis=1)
    return sizes.sum() / (sizes.size / len(sizes) * 2 ** np.ceil(np.log2(np.maximum(longest, 8)))).sum()


def least_padding(sizes, buckets):
    """The best fill that so many multiples of 8 can give with no filler, by a plain dynamic programme."""
    lengths, counts = np.unique(-(-np.maximum(sizes, 1) // 8) * 8, return_counts=True)
    below = np.append(0, np.cumsum(counts))
    cells = below * np.append(0, lengths)
    for _ in range(buckets - 1):
        cells = np.array(
            [0] + [(cells[:j] + (below[j] - below[:j]) * lengths[j - 1]).min() for j in range(1, len(below))]
        )
    return sizes.sum() / cells[-1]


def buckets():
    print("\nFill in one dimension, tiled to at least a million examples, budget 65,536")
    for name, length in [
        ("medquad:sum", 4096),
        ("kyoto_articles", 8192),
        ("librispeech_train100", 4096),
        ("wikipedia_bert512", 512),
    ]:
        sizes = np.minimum(sizes_of(name), length)
        sizes = np.tile(sizes, -(-1_000_000 // len(sizes)))
        ours = [
            f"{k} shapes {fill(sizes, Buckets(65_536, k)):.3f} (optimum {least_padding(sizes, k):.3f})" for k in (8, 16)
        ]
        others = f"Fixed(32) {fill(sizes, Fixed(32)):.3f}, powers of two {powers_of_two(sizes):.3f}"
        print(f"  {name}: {others}, {', '.join(ours)}, Dynamic {fill(sizes, Dynamic(65_536)):.3f}")
    print("\nFill in two dimensions, tiled to a million examples")
    for name, budget, cost in [
        ("kyoto", 16_384, None),
        ("librispeech_eval", 16_384, None),
        ("coco", 16 * 640**2, np.multiply),
    ]:
        sizes = tiled(sizes_of(name), 1_000_000)
        side = 2 ** np.ceil(np.log2(sizes.max(axis=1)))
        plain = sizes.prod(axis=1).sum() / (side**2).sum() if cost else powers_of_two(sizes)
        ours = fill(sizes, Buckets(budget, 16, cost=cost)), fill(sizes, Dynamic(budget, cost=cost))
        print(f"  {name}: powers of two {plain:.3f}, 16 shapes {ours[0]:.3f}, Dynamic {ours[1]:.3f}")


def tails():
    sizes, policy = np.minimum(sizes_of("medquad:sum"), 4096), Buckets(16_384)
    lengths = np.array(infeed.plan(np.tile(sizes, 100), policy).shapes)[:, 1]
    per_step = 16_384 // lengths * 64
    alone = (-(-np.bincount(np.searchsorted(lengths, sizes)) // per_step) * per_step * lengths).sum()
    ours = fill(sizes, policy, shards=64)
    print(f"\nFill of medquad on 64 shards: {ours:.3f}; if each bucket pads its own tail: {sizes.sum() / alone:.3f}")


def peer_rows(sizes, length):
    rows = {"lightbinpack": len(lightbinpack.pack(sizes.tolist(), length, strategy="obfd"))}
    if len(sizes) <= PEER_LIMIT:
        sizes = np.random.default_rng(0).permutation(sizes)
        data = datasets.Dataset.from_dict({"input_ids": lists_of(sizes, np.ones(sizes.sum(), np.int32))})
        rows["TRL"] = len(trl.pack_dataset(data, length, strategy="bfd"))
        data = grain.MapDataset.source([{"x": np.ones(size, np.int8)} for size in sizes])
        data = data.to_iter_dataset(grain.ReadOptions(0, 0))
        packed = grain.experimental.BestFitPackIterDataset(data, length_struct={"x": length}, num_packing_bins=128)
        rows["Grain"] = sum(1 for _ in packed)
    return ", ".join(f"{name} {count:,}" for name, count in rows.items())


def packing():
    print("\nPacked rows")
    infeed.plan(np.random.default_rng(0).integers(200, 600, 2000), Pack(1000))  # Compile.
    for name, length in [
        ("squad_bert384", 384),
        ("ljspeech:0", 2048),
        ("librispeech_train100", 4096),
        ("medquad:sum", 2048),
        ("kyoto_articles", 8192),
        ("wikipedia_bert512", 512),
    ]:
        sizes, start = np.minimum(sizes_of(name), length), time.perf_counter()
        plan = infeed.plan(sizes, Pack(length))
        seconds, report = time.perf_counter() - start, plan.report()
        ours = f"infeed {report.rows:,} in {seconds:.1f} s, bound {report.rows_lower_bound:,}"
        print(f"  {name} at {length}: {ours}, {peer_rows(sizes, length)}", flush=True)
    report = infeed.plan(sizes_of("hiv"), Pack((1024, 1104), max_segments=128)).report()
    print(f"  hiv at (1024, 1104): infeed {report.rows:,}, bound {report.rows_lower_bound:,}")


def company_and_balance():
    print("\nRow-mates that meet again next epoch")
    for name, length in [("kyoto_articles", 65_536), ("medquad:sum", 2048)]:
        report = infeed.plan(sizes_of(name), Pack(length, oversize="truncate")).report()
        print(f"  {name} at {length}: {report.recurrence:.1%}")

    def cost(size):
        return size + size * size / 4096

    print("\nSlowest shard over the mean, kyoto_articles at 8192, 8 shards of 4 rows")
    for given in (None, cost):
        plan = infeed.plan(sizes_of("kyoto_articles"), Pack(8192, 4, cost=given, oversize="truncate"), shards=8)
        costs = np.array([[cost(shard.sizes).sum() for shard in step] for step in plan])
        ratio = costs.max(axis=1).sum() / costs.mean(axis=1).sum()
        print(f"  {'with' if given else 'without'} cost=: {ratio:.3f} in {plan.report().rows:,} rows")


def streams():
    sizes = np.random.default_rng(0).permutation(sizes_of("wikipedia_bert512"))[:500_000]
    ones = np.ones(512, np.int8)
    print("\nFill of a stream of 500,000 shuffled Wikipedia sizes")
    for policy in (Pack(512, rows=32), Buckets(16_384), Dynamic(16_384)):
        loader = infeed.Loader(infeed.stream(lambda: (ones[:size] for size in sizes)), policy)
        cells = sum(item["input_ids"].size for item in loader)
        print(f"  {policy}: {sizes.sum() / cells:.4f}; planned whole: {fill(sizes, policy):.4f}", flush=True)


def main():
    datasets.disable_progress_bars()
    for part in (buckets, tails, packing, company_and_balance, streams):
        part()


if __name__ == "__main__":
    main()
