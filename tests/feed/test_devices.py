import itertools
from threading import get_ident
from unittest.mock import MagicMock

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpora import assert_same_items, examples, heavy_tailed, name_of
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from infeed import Buckets, Dynamic, Fixed, Loader, Pack, Shards, load

DATA = examples(heavy_tailed(300))
SHAPED = [Buckets(400, 4), Pack(200, rows=2)]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no CUDA device")


def mesh_sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "model")), PartitionSpec(*spec))


@pytest.mark.parametrize("to", ["torch", "cpu", torch.device("cpu"), pytest.param("cuda", marks=needs_gpu)])
def test_torch_batches_equal_numpy_batches(to):
    batches = [{key: tensor.cpu().numpy() for key, tensor in batch.items()} for batch in Loader(DATA, Fixed(4), to=to)]
    assert_same_items(batches, list(Loader(DATA, Fixed(4))))


@pytest.mark.parametrize("to", ["torch", "jax"])
def test_text_stays_on_the_host_and_bfloat16_goes_to_the_device(to):
    (batch,) = Loader([{"x": np.full(2, 1.5, jnp.bfloat16), "name": "007"}], Fixed(1), to=to)
    assert batch["name"].tolist() == ["007"]
    assert batch["x"].tolist() == [[1.5, 1.5]]
    assert str(batch["x"].dtype).endswith("bfloat16")


@needs_gpu
def test_cuda_memory_is_not_reused_while_slow_work_still_reads_it():
    sums, matrix = [], torch.randn(4096, 4096, device="cuda")
    for batch in Loader(DATA, Fixed(4), to="cuda", prefetch=8):
        matrix @ matrix  # keeps the stream behind the host, so the sum below runs after the batch is freed
        sums.append(batch["input_ids"].sum())
    assert [int(total) for total in sums] == [batch["input_ids"].sum() for batch in Loader(DATA, Fixed(4))]


def unusual_tensors(_):
    dense = torch.arange(12.0).view(3, 4)
    rows = [dense[0], dense[1, :2]]
    return {
        "expanded": dense[0].expand(5, 4),
        "broadcast": np.broadcast_to(np.arange(4), (5, 4)),
        "windows": dense.unfold(1, 3, 1),
        "coordinates": dense.to_sparse(),
        "compressed": dense.to_sparse_csr(),
        "nested": torch.nested.nested_tensor(rows),
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
    }


def values_of(tensor):
    return [row.tolist() for row in (tensor if tensor.is_nested else tensor.to_dense()).cpu().unbind()]


@needs_gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_nested_and_expanded_tensors_reach_a_gpu():
    (batch,) = Loader([0], Fixed(1), collate=unusual_tensors, to="cuda")
    for name, given in unusual_tensors(None).items():
        assert batch[name].is_cuda
        assert values_of(batch[name]) == values_of(torch.as_tensor(given))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_dense_tensors_are_pinned_and_recorded_for_cuda(monkeypatch):
    recorded, moved, empty_like = [], [], torch.empty_like
    given = unusual_tensors(None)
    for name in ("is_available", "Stream", "stream", "current_stream", "device"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch, "empty_like", lambda tensor, pin_memory: empty_like(tensor))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, _: recorded.append(id(self)))
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *_, **__: moved.append(id(self)) or self)
    (batch,) = Loader([0], Fixed(1), collate=lambda _: given, to="cuda:0")
    assert [name for name in batch if id(batch[name]) in recorded] == ["expanded", "broadcast", "windows"]
    assert sorted(moved) == sorted(map(id, batch.values()))
    monkeypatch.undo()
    assert all(values_of(batch[name]) == values_of(torch.as_tensor(given[name])) for name in given)


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch finds a CUDA device")
def test_cuda_without_a_gpu_is_refused_at_once():
    with pytest.raises(ValueError, match="needs a GPU"):
        Loader(DATA, Fixed(4), to="cuda")


def test_a_jax_device_gets_the_arrays():
    assert next(iter(Loader(DATA, Fixed(4), to=jax.devices()[3])))["label"].devices() == {jax.devices()[3]}


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_pass_follows_the_jax_contexts_of_the_thread_that_starts_it(prefetch):
    loader = Loader([{"x": [1], "time": 1e9 + 0.25}], Fixed(1), to="jax", prefetch=prefetch)
    with (
        jax.default_device(jax.devices()[2]),
        (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True),
    ):
        (batch,) = loader
        assert (batch["time"].tolist(), batch["time"].devices()) == ([1e9 + 0.25], {jax.devices()[2]})
    (batch,) = loader
    assert (batch["time"].dtype, batch["time"].devices()) == (np.float32, {jax.devices()[0]})


@pytest.mark.parametrize("policy", [Pack(16, max_segments=5), Buckets(32, shapes=2)], ids=name_of)
def test_only_sequences_are_divided_along_the_second_axis(policy):
    data = [{"input_ids": [n] * (1 + n % 9), "vector": np.full(3, n), "label": n} for n in range(30)]
    source = load(data, fixed=["vector"])
    on_host = Loader(source, policy, shards=Shards(devices=4))
    for batch, expected in zip(Loader(source, policy, to=mesh_sharding("data", "model")), on_host, strict=True):
        whole = {key for key, array in batch.items() if "model" not in array.sharding.spec}
        assert whole == {"vector", "label", "example_mask"}
        assert all((np.asarray(batch[key]) == expected[key]).all() for key in expected)


@pytest.mark.parametrize(("to", "dtype"), [("xpu", torch.float64), ("mps", torch.float32)])
def test_other_devices_are_written_to_by_the_callers_thread_in_a_dtype_that_they_have(to, dtype, monkeypatch):
    copies = set()
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: copies.add((get_ident(), device.type)) or self)
    assert {batch["x"].dtype for batch in Loader([{"x": [0.5]}] * 9, Fixed(2), to=to)} == {dtype}
    assert copies == {(get_ident(), to)}


def test_integers_that_jax_would_wrap_are_refused():
    with pytest.raises(ValueError, match="'key' holds 8589934592"):
        list(Loader([{"x": [1], "key": 2**33}], Fixed(1), to="jax"))


@pytest.mark.parametrize(
    ("spec", "shards"), [(("data",), 4), (("model",), 2), ((("model", "data"),), 8), ((), 1), (("data", "model"), 4)]
)
def test_arrays_have_the_sharding_asked_for_and_a_shard_in_each_block(spec, shards):
    sharding = mesh_sharding(*spec)
    loader, on_host = Loader(DATA, SHAPED[0], to=sharding), Loader(DATA, SHAPED[0], shards=Shards(devices=shards))
    for batch, expected in zip(loader, on_host, strict=True):
        assert batch["input_ids"].sharding == sharding
        assert all((np.asarray(batch[key]) == expected[key]).all() for key in expected)


@pytest.mark.parametrize("to", [None, "jax"])
def test_stacked_batches_feed_pmap(to):
    total = jax.pmap(lambda batch: jax.lax.psum(batch["attention_mask"].sum(), "i"), "i")
    loader = Loader(DATA, SHAPED[0], shards=Shards(devices=4, stack=True), to=to)
    assert sum(int(total(batch)[0]) for batch in loader) == sum(len(example["input_ids"]) for example in DATA)


def test_dynamic_says_that_it_cannot_join_shards():
    for options in ({"shards": Shards(devices=2)}, {"to": mesh_sharding("data")}):
        with pytest.raises(ValueError, match="Buckets"):
            Loader(DATA, Dynamic(400), **options)


@pytest.mark.parametrize("to", ["jax", mesh_sharding("data")], ids=["one device", "mesh"])
@pytest.mark.parametrize("policy", SHAPED, ids=name_of)
def test_jit_compiles_once_for_each_shape_and_never_after_specs(policy, to):
    loader, compilations = Loader(DATA, policy, to=to), []

    def listen(event, duration, **_):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    cold, warm = (jax.jit(lambda batch, n=n: batch["input_ids"].sum() + batch["label"].sum() + n) for n in (1, 2))
    for specs in loader.specs():
        warm.lower(specs).compile()
    jax.monitoring.register_event_duration_secs_listener(listen)
    for step, expected in ((warm, 0), (cold, len(loader.plan.shapes))):
        for batch in itertools.chain(loader, loader):
            step(batch)
        assert len(compilations) == expected


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("policy", SHAPED, ids=name_of)
def test_torch_compiles_once_for_each_shape_and_never_after_specs(policy, warm):
    torch.compiler.reset()
    loader, graphs = Loader(DATA, policy, to="torch"), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    def step(batch):
        return batch["input_ids"].sum() + batch["label"].sum()

    for specs in loader.specs() if warm else ():
        step({key: torch.zeros(spec.shape, dtype=spec.dtype) for key, spec in specs.items()})
    graphs.clear()
    for batch in itertools.chain(loader, loader):
        step(batch)
    assert len(graphs) == (0 if warm else len(loader.plan.shapes))
