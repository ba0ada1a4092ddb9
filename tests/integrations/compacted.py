"""Run on two processes: compacted models under DDP and FSDP2 get the gradient of one plain model."""

import copy
import json

import torch
import torch.distributed as dist
from integrations.compactable import ROWS, padded, pair
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from infeed.integrations.transformers import compact, token_logps, uncompact
from infeed.integrations.transformers.compaction.model import abilities_of, compaction_of


def sharded(model, head=False):
    for module in [*model.model.layers, *([model.lm_head] if head else []), model]:
        fully_shard(module)
    return model


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "DDP that looks for unused parameters": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "FSDP2": sharded,
    "FSDP2 with the head by itself": lambda model: compact(sharded(uncompact(model), head=True)),
}


def passes(rank):
    """In the first, one rank has nothing to save. In the second, the other has no label."""
    alone = {key: torch.tensor([ROWS[0]]) for key in ("input_ids", "labels")}
    unlabelled = padded() | {"labels": torch.full((5, 13), -100)}
    return [[alone, padded(side="left")], [padded(), unlabelled]][rank] + [padded(ROWS[rank:])]


def loss_of(model, number, batch):
    if number < 2:
        return model(**batch, num_items_in_batch=10).loss
    return token_logps(model, batch).mean() + model(**batch).logits[:, 0].mean()


def main():
    dist.init_process_group("gloo")
    rank, found = dist.get_rank(), {}
    for kind in ("llama", "lfm2"):
        plain, compacted = (model.train() for model in pair(kind, tie_word_embeddings=False))
        for number, batches in enumerate(zip(passes(0), passes(1), strict=True)):
            (sum(loss_of(plain, number, batch) for batch in batches) / 2).backward()
        for name, wrap in WRAPPERS.items():
            model = copy.deepcopy(compacted)
            if kind == "lfm2":
                model.gradient_checkpointing_enable()
            model = wrap(model)
            assert kind == "llama" or abilities_of(model).prefixes
            for number, batch in enumerate(passes(rank)):
                loss_of(model, number, batch).backward()
            grads = [one.grad.full_tensor() if "FSDP" in name else one.grad for one in model.parameters()]
            errors = [(ours - theirs.grad).abs().max() for ours, theirs in zip(grads, plain.parameters(), strict=True)]
            counts = compaction_of(model)
            found[f"{kind} under {name}"] = float(max(errors)), counts.computed / counts.tokens
    print(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
