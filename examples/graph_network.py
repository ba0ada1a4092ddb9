"""Train a small graph network in JAX. Every batch has the same shapes, so it compiles once."""

import jax
import jax.numpy as jnp
import numpy as np

import infeed

KINDS, WIDTH = 3, 16


def random_graphs(count):
    """The label is the share of the edges that join two nodes of one kind."""
    rng = np.random.default_rng(0)
    for nodes in rng.integers(3, 30, count):
        kinds = rng.choice(KINDS, nodes, p=rng.dirichlet(np.ones(KINDS)))
        edges = rng.integers(0, nodes, (2 * nodes, 2))
        yield {"kinds": kinds, "edges": edges, "label": np.mean(kinds[edges[:, 0]] == kinds[edges[:, 1]])}


def loss_of(weights, batch):
    nodes = weights["embedding"][batch["kinds"]]
    messages = jnp.tanh(nodes[batch["senders"]] * nodes[batch["receivers"]])
    nodes = jax.ops.segment_sum(messages, batch["receivers"], len(nodes))
    graphs = jax.ops.segment_sum(nodes, batch["graph_ids"], len(batch["n_node"]))
    predictions = graphs @ weights["output"] / jnp.maximum(batch["n_edge"], 1)
    return jnp.where(batch["label_mask"], (predictions - batch["label"]) ** 2, 0).sum() / batch["num_items_in_batch"]


@jax.jit
def train_step(weights, batch):
    gradients = jax.grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)


def main():
    loader = infeed.Loader(list(random_graphs(1000)), infeed.Pack((256, 512)), collate=infeed.Graphs(), to="jax")
    print(f"{len(loader)} batches of 256 nodes and 512 edges, fill {loader.plan.report().fill:.2f}")
    weights = {"embedding": 0.5 * jax.random.normal(jax.random.key(0), (KINDS, WIDTH)), "output": jnp.zeros(WIDTH)}
    before = np.mean([jax.jit(loss_of)(weights, batch) for batch in loader])
    while loader.epoch < 4:
        for batch in loader:
            weights = train_step(weights, batch)
    after = np.mean([jax.jit(loss_of)(weights, batch) for batch in loader])
    print(f"Squared error: {before:.4f} -> {after:.4f}")


if __name__ == "__main__":
    main()
