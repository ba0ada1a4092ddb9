"""One rank of the multi-process tests: `rank_program.py SCENARIO [ARGUMENTS]`."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from corpora import examples, heavy_tailed, policies, tokens_of

import infeed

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
    if WORLD == 4:
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][RANK % 2]
        result["group"] = step_ids(infeed.Loader(DATA, infeed.Fixed(4), shards=infeed.Shards(group=group)))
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
    return tokens


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
