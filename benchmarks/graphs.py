"""Batches of molecules as torch tensors, beside PyTorch Geometric's DataLoader: alone, and in a training step.

    python benchmarks/graphs.py DATA_FOLDER

Both shuffle the same InMemoryDataset, the peer a part. The warm-up fills the cache of graphs, which spares the
peer the cutting out of each. The model is that of examples/molecules.py, on one CPU thread.
"""

import gzip
import json
import runpy
import time
from functools import partial
from pathlib import Path

import torch
from common import compare_rates, data_folder, drain
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader

import infeed

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "molecules.py"))
ROUNDS, PART = 3, 8192  # graphs that the peer is timed on


class Molecules(InMemoryDataset):
    """Each bond in both directions, as MoleculeNet has them."""

    def __init__(self, path):
        super().__init__()
        with gzip.open(path, "rt") as lines:
            self.data, self.slices = self.collate([self._graph(**json.loads(line)) for line in lines])

    @staticmethod
    def _graph(node_labels, edges, label, num_nodes):
        bonds = torch.tensor(edges, dtype=torch.long).reshape(-1, 2).T
        both = torch.cat([bonds, bonds.flip(0)], dim=1)
        return Data(x=torch.tensor(node_labels), edge_index=both, y=torch.tensor([[float(label)]]))


def ours(dataset, policy):
    return infeed.Loader(dataset, policy, collate=infeed.Graphs("pyg"), to="torch")


def feeding(dataset, size):
    part = dataset.shuffle()[:PART]
    loaders = {
        f"infeed, Fixed({size})": ours(dataset, infeed.Fixed(size)),
        "infeed, Pack of as many graphs on average": ours(dataset, infeed.Pack((26 * size, 56 * size))),
        "PyTorch Geometric": DataLoader(part, size, shuffle=True),
        "PyTorch Geometric, 2 workers": DataLoader(part, size, shuffle=True, num_workers=2, persistent_workers=True),
    }
    jobs = {
        name: (len(dataset if "infeed" in name else part) / 1e3, partial(drain, loader))
        for name, loader in loaders.items()
    }
    compare_rates(f"hiv in batches of {size}: thousand graphs a second", jobs, ROUNDS)


def training(dataset, size, width, layers):
    model = EXAMPLE["Model"](119, 1, width, layers)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def epoch(loader, as_item):
        for batch in loader:
            optimizer.zero_grad()
            EXAMPLE["loss_of"](model, as_item(batch)).backward()
            optimizer.step()

    def masked(batch):
        return batch.to_dict() | {"y_mask": ~batch.y.isnan()}

    own, peer = ours(dataset, infeed.Fixed(size)), DataLoader(dataset, size, shuffle=True)
    jobs = {
        f"infeed, Fixed({size})": (len(dataset) / 1e3, lambda: epoch(own, dict)),
        "PyTorch Geometric": (len(dataset) / 1e3, lambda: epoch(peer, masked)),
    }
    compare_rates(f"Training a GIN of {layers} layers of {width}: thousand graphs a second", jobs, ROUNDS)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = Molecules(data_folder() / "hiv.jsonl.gz")
    infeed.load(dataset[:2])
    start = time.perf_counter()
    infeed.load(dataset)
    print(f"infeed.load of {len(dataset):,} graphs: {time.perf_counter() - start:.3f} s")
    for size in (32, 256):
        feeding(dataset, size)
    for count, width, layers in ((4096, 64, 3), (512, 300, 5)):
        training(dataset.shuffle()[:count], 32, width, layers)


if __name__ == "__main__":
    main()
