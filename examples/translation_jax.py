"""Train a small translator in JAX on all devices, compiling once for each bucket.

JAX_NUM_CPU_DEVICES=4 python examples/translation_jax.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import infeed

WORDS, WIDTH, LONGEST, START, END = 32, 32, 40, 1, 2


def sentence_pairs(count):
    """The other language has another word for each of ours, and marks the end."""
    rng = np.random.default_rng(0)
    for length in np.minimum(rng.lognormal(2, 0.6, count).astype(int) + 1, LONGEST - 1):
        source = rng.integers(3, WORDS, length)
        yield {"source": source, "target": np.append(WORDS + 2 - source, END)}


def loss_of(weights, batch):
    source, target, labels = batch["input_ids"], batch["decoder_input_ids"], batch["labels"]
    memory = (weights["source"][source] + weights["position"][: source.shape[1]])[:, :, None]
    queries = (weights["target"][target] + weights["position"][: target.shape[1]])[:, :, None]
    read = jax.nn.dot_product_attention(queries, memory, memory, mask=batch["attention_mask"][:, None, None] > 0)
    scores = jax.nn.log_softmax(read[:, :, 0] @ weights["output"])
    losses = -jnp.take_along_axis(scores, jnp.maximum(labels, 0)[..., None], axis=-1)[..., 0]
    return jnp.where(labels >= 0, losses, 0).sum() / batch["num_items_in_batch"]


@jax.jit
def train_step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


def main():
    mesh = Mesh(np.array(jax.devices()), "data")
    loader = infeed.Loader(
        list(sentence_pairs(2000)),
        infeed.Buckets(512, shapes=3),
        collate=infeed.Seq2Seq(decoder_start=START),
        to=NamedSharding(mesh, PartitionSpec("data")),
    )
    print(f"{mesh.size} device(s), shapes {loader.plan.shapes}, fill {loader.plan.report().fill:.2f}")
    shapes = {
        "source": (WORDS, WIDTH),
        "target": (WORDS, WIDTH),
        "position": (LONGEST, WIDTH),
        "output": (WIDTH, WORDS),
    }
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    weights, losses = jax.device_put(weights, NamedSharding(mesh, PartitionSpec())), []
    for _ in range(5):
        for batch in loader:
            weights, loss = train_step(weights, batch)
            losses.append(float(loss))
    print(f"Loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
