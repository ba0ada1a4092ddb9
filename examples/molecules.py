"""Train a PyTorch Geometric model on molecules with several tasks, whose labels are often missing."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric.data import Data
from torch_geometric.nn import GIN, global_add_pool

import infeed

ELEMENTS, TASKS = 12, 4


def random_molecules(count):
    """Trees of atoms. Task `t` asks whether element `t` occurs, and a third of the answers are NaN, as in Tox21."""
    for atoms in torch.randint(2, 20, (count,)).tolist():
        elements, later = torch.randint(ELEMENTS, (atoms,)), torch.arange(1, atoms)
        bonds = torch.stack([later, (torch.rand(atoms - 1) * later).long()])
        y = torch.isin(torch.arange(TASKS), elements).float().masked_fill(torch.rand(TASKS) < 1 / 3, torch.nan)
        yield Data(x=elements, edge_index=torch.cat([bonds, bonds.flip(0)], dim=1), y=y[None])


class Model(torch.nn.Module):
    def __init__(self, elements=ELEMENTS, tasks=TASKS, width=32, layers=2):
        super().__init__()
        self.embedding, self.network = torch.nn.Embedding(elements, width), GIN(width, width, layers, jk="cat")
        self.output = torch.nn.Linear(width, tasks)

    def forward(self, x, edge_index, batch):
        atoms = self.embedding(x)
        return self.output(global_add_pool(atoms + self.network(atoms, edge_index), batch))


def loss_of(model, batch):
    """`y_mask` is False where a label is missing."""
    logits, known = model(batch["x"], batch["edge_index"], batch["batch"]), batch["y_mask"]
    return binary_cross_entropy_with_logits(logits[known], batch["y"][known])


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = list(random_molecules(1000))  # or MoleculeNet(root, "Tox21"), or any other dataset of PyTorch Geometric
    loader = infeed.Loader(dataset, infeed.Pack((512, 1024)), collate=infeed.Graphs("pyg"), to=device)
    model = Model().to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    while loader.epoch < 5:
        for batch in loader:
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    print(f"Loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
