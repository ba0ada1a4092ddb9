"""One rank of the multi-process tests: `rank_program.py SCENARIO [ARGUMENTS]`."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from corpora import examples, heavy_tailed, policies, tokens_of
from tqdm import tqdm

import infeed
from infeed.feed import agreement
from infeed.feed.ranks import running_job

DATA = examples(heavy_tailed(150))
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def refusal(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)


def step_ids(loader):
    ids = [some[some >= 0].tolist() for some, _ in loader.with_ids()]
    return [sum(ids[i : i + loader.accumulation], []) for i in range(0, len(ids), loader.accumulation)]  # noqa: RUF017


def disagreements():
    infeed.Loader(DATA, infeed.Pack(200, cost=lambda n: n)).check_ranks()
    loaders = [
        infeed.Loader(DATA, infeed.Fixed(4), seed=RANK),
        infeed.Loader(DATA[RANK:], infeed.Fixed(4)),
        infeed.Loader(DATA, infeed.Fixed(4), shards=infeed.Shards(rank=0, world_size=WORLD)),
    ]
    return [refusal(loader.check_ranks) for loader in loaders]


def unasked(barrier):
    """What iterating makes of ranks that differ, and of those that only seem to."""

    def made(data=DATA, **options):
        return infeed.Loader(data, infeed.Fixed(4), **options)

    def start(loader):
        return refusal(lambda: next(iter(tqdm(loader) if RANK == 0 else loader)))

    agreement.PATIENCE, found = 200, {}
    found["seed"] = start(made(seed=42 + RANK))
    found["order"] = start(made(DATA[RANK:] + DATA[:RANK]))
    found["unmeasured"] = start(made(DATA[RANK:] + DATA[:RANK], collate=list))
    found["stream"] = start(made(infeed.stream(DATA[RANK::WORLD])))
    found["mixture"] = start(made(infeed.mix({"a": DATA, "b": DATA[:50]}, {"a": 1 + RANK, "b": 1})))
    found["explicit"] = start(made(seed=RANK % 2, shards=infeed.Shards(rank=RANK % 2, world_size=2)))
    first = made(seed=1) if RANK == 0 else None  # as when rank 0 fills the cache first
    found["made apart"] = start(first or made(seed=2))
    apart, peeked, rewound = made(seed=RANK), made(), made()
    rewound.seek(5)
    later = rewound.state_dict()
    rewound.seek(0)
    if RANK == 0:
        found["iterated apart"] = start(apart)
        assert (start(peeked), start(rewound)) == (None, None)
    else:
        found["iterated apart"] = start(apart)
    found["peeked"] = start(peeked)
    rewound.load_state_dict(later)
    found["peeked before a state"] = start(rewound)
    resumed, outcomes = made(), []
    for epoch in (0, 1, 1 + RANK + 1):
        resumed.set_epoch(epoch)
        outcomes.append(start(resumed))
    *found["same epochs"], found["epoch"] = outcomes
    resumed.set_epoch(0)
    state = resumed.state_dict()
    resumed.seek(3)
    if RANK == 0:
        resumed.load_state_dict(state)
    found["state"] = start(resumed)
    found["seed without a shuffle"] = start(made(seed=RANK, shuffle=False))
    found["own data"] = start(made(DATA[RANK:], seed=RANK, shards=infeed.Shards(world_size=1)))
    tasks = [made(), made(DATA[:99])]
    found["tasks in turns"] = [start(tasks[(RANK + turn) % 2]) for turn in range(2)]
    retried = made()
    found["retried"] = [start(retried) for _ in range(1 + RANK)]

    agreement.PATIENCE = 0.1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found["alone"] = [start(made(DATA[:70], seed=7)) for _ in range(2 * (RANK == 0))]
        found["told"] = [str(warning.message) for warning in caught]
        for turn in range(2):  # One rank comes when the others have gone on.
            if (turn == 1) == (RANK == 1):
                late = made(seed=int(RANK == 1))
                found["late"] = start(late)
            barrier()
    agreement.PATIENCE = 200
    return found


def with_torch():
    import torch
    import torch.distributed as dist

    result = {"unstarted": refusal(lambda: infeed.Loader(DATA, infeed.Fixed(4)))}
    dist.init_process_group("gloo")
    result["steps"] = [step_ids(infeed.Loader(d, p, shards=4)) for d in (DATA, DATA[:3]) for p in policies()]
    total = torch.zeros((), dtype=torch.int64)
    for item in infeed.Loader(DATA, infeed.Buckets(400), to="torch", shuffle=False):
        dist.all_reduce(part := (item["input_ids"] * item["attention_mask"]).sum())  # hangs if ranks are out of step
        total += part
    result["total"], result["disagreements"] = int(total), disagreements()
    result["mapped"] = list(map(int, infeed.Loader(DATA, infeed.Dynamic(400)).map(lambda item: item["label"])))
    if WORLD > 1:
        from infeed.integrations.torch import BatchSampler

        result["unasked"] = unasked(dist.barrier)
        result["unasked"]["sampler"] = refusal(lambda: list(BatchSampler([1] * 40, infeed.Fixed(4), seed=RANK)))
    if WORLD == 4:
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][RANK % 2]
        result["group"] = step_ids(infeed.Loader(DATA, infeed.Fixed(4), shards=infeed.Shards(group=group)))
        apart = infeed.Loader(DATA, infeed.Fixed(4), seed=RANK % 2, shards=infeed.Shards(group=group))
        result["unasked"]["groups"] = refusal(lambda: list(apart))
    dist.barrier()
    dist.destroy_process_group()
    if WORLD == 1:  # torchrun keeps its store when it starts the processes again.
        store, result["prefixes"] = dist.HashStore(), []
        for _ in range(2):
            dist.init_process_group("gloo", store=store, rank=0, world_size=1)
            result["prefixes"].append(running_job().new_prefix())
            dist.destroy_process_group()
    return result


def with_jax():
    import jax
    from jax.experimental import multihost_utils
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    address = os.environ["COORDINATOR"]
    jax.distributed.initialize(
        address, WORLD, RANK, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    result = {"steps": [step_ids(infeed.Loader(d, p, shards=4)) for d in (DATA, DATA[:3]) for p in policies()]}
    result["disagreements"], result["meshes"], devices = disagreements(), {}, np.array(jax.devices())
    result["unasked"] = unasked(lambda: multihost_utils.sync_global_devices("turn"))
    meshes = {
        "rows": devices.reshape(4, 2),
        "spanning": devices.reshape(2, 4).T,
        "mixed": devices[[5, 0, 1, 2, 7, 6, 3, 4]].reshape(4, 2),
    }
    for name, layout in meshes.items():
        sharding = NamedSharding(Mesh(layout, ("data", "model")), PartitionSpec("data"))
        loader, policy = infeed.Loader(DATA, infeed.Pack(200), to=sharding), infeed.Pack(200)
        whole = infeed.Loader(DATA, policy, shards=infeed.Shards(world_size=1, devices=4))
        loader.check_ranks()
        read, specs = set(), loader.specs()[0]
        for (ids, item), expected in zip(loader.with_ids(), whole, strict=True):
            read |= set(ids[ids >= 0].tolist())
            for key, array in item.items():
                assert (array.sharding, array.shape) == (sharding, specs[key].shape)
                assert all((part.data == expected[key][part.index]).all() for part in array.addressable_shards)
        result["meshes"][name] = len(read)
    count = jax.pmap(lambda item: jax.lax.psum(item["example_mask"].sum(), "i"), "i")
    stacked = infeed.Loader(DATA, infeed.Pack(200), shards=infeed.Shards(devices=4, stack=True), to="jax")
    result["pmapped"] = sum(int(np.asarray(count(item))[0]) for item in stacked)
    multihost_utils.sync_global_devices("done")
    return result


def train(checkpoint, policy, steps):
    """Save the state and the tokens trained on after `steps`, take one more, and wait to be killed."""
    import torch.distributed as dist

    dist.init_process_group("gloo")
    loader, checkpoint, tokens = infeed.Loader(DATA, eval(f"infeed.{policy}")), Path(checkpoint), []
    if checkpoint.exists():
        saved = json.loads(checkpoint.read_text())
        loader.load_state_dict(saved["loader"])
        tokens = saved["tokens"]
    for step, item in enumerate(loader, 1):
        dist.all_gather_object(gathered := [None] * WORLD, tokens_of([item]))
        tokens += [token for part in gathered for token in part]
        if step == int(steps) and RANK == 0:
            checkpoint.write_text(json.dumps({"loader": loader.state_dict(), "tokens": tokens}))
        if step > int(steps):
            print("ready", flush=True)
            time.sleep(600)
    dist.destroy_process_group()  # Else a thread of gloo may free the last tensor as Python exits, and abort.
    return tokens


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
