import json

import jax
import jraph
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import infeed
from infeed import Graphs, Loader, Pack, Shards

JOINED = {"nodes": ["x", "kind"], "edges": ["edges", "edge_weight"]}


def graphs(count, seed=0):
    rng, data = np.random.default_rng(seed), []
    for i in range(count):
        nodes = rng.integers(0 if i else 1, 9)
        edges = rng.integers(0, 12) if nodes else 0
        data.append(
            {
                "x": rng.normal(size=(nodes, 2)).astype(np.float32),
                "kind": rng.integers(1, 9, nodes),
                "edges": rng.integers(0, max(nodes, 1), (edges, 2)),
                "edge_weight": rng.random(edges),
                "label": i + 1,
            }
        )
    return data


def as_tuple(arrays):
    return jraph.GraphsTuple(
        nodes={name: arrays[name] for name in ("x", "kind")},
        edges=arrays["edge_weight"],
        globals=arrays["label"],
        **{name: arrays[name] for name in ("senders", "receivers", "n_node", "n_edge")},
    )


def assert_is_jraphs_union(batch, members):
    singles = [
        as_tuple(
            graph
            | dict(zip(("senders", "receivers"), graph["edges"].T, strict=True))
            | {"n_node": [len(graph["x"])], "n_edge": [len(graph["edges"])], "label": [graph["label"]]}
        )._replace(globals=np.array([graph["label"]]))
        for graph in members
    ]
    found = as_tuple(batch)
    if singles:
        singles = [one._replace(n_node=np.array(one.n_node), n_edge=np.array(one.n_edge)) for one in singles]
        expected = jraph.pad_with_graphs(jraph.batch_np(singles), len(batch["x"]), len(found.edges), len(found.n_node))
        np.testing.assert_equal(found._asdict(), expected._asdict())
    # jraph's own masks would compile anew for every shape.
    for mask, real in [("node", "x"), ("edge", "edges")]:
        count = sum(len(graph[real]) for graph in members)
        np.testing.assert_array_equal(batch[f"{mask}_mask"], np.arange(len(batch[f"{mask}_mask"])) < count)
    np.testing.assert_array_equal(batch["graph_mask"], np.arange(len(found.n_node)) < len(members))
    np.testing.assert_array_equal(batch["label_mask"], batch["graph_mask"])
    np.testing.assert_array_equal(batch["graph_ids"], np.repeat(np.arange(len(found.n_node)), found.n_node))
    assert found.n_node[len(members)] > 0


POLICIES = [Pack((9, 11)), Pack((20, 30), max_segments=3), Pack((10, 12), rows=2), infeed.Fixed(3), infeed.Buckets(64)]


@given(st.integers(1, 30), st.integers(0, 99), st.sampled_from(POLICIES), st.integers(1, 3))
def test_each_devices_shard_is_what_jraph_makes_of_its_graphs(count, seed, policy, devices):
    data, seen = graphs(count, seed), []
    shards = Shards(2 * devices, devices=devices, stack=True)
    batches = list(Loader(infeed.load(data, dims=JOINED), policy, collate=Graphs(), shards=shards).with_ids())
    for n, (ids, batch) in enumerate(batches):
        for device, own in enumerate(ids):
            seen += own[own >= 0].tolist()
            assert_is_jraphs_union(
                {key: array[device] for key, array in batch.items()}, [data[i] for i in own[own >= 0]]
            )
        assert batch["num_items_in_batch"][0] == sum((ids >= 0).sum() for ids, _ in batches[n - n % 2 :][:2])
    assert sorted(seen) == list(range(count))


def test_under_a_sharding_each_device_holds_a_whole_union():
    data = graphs(40)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "data"), jax.sharding.PartitionSpec("data"))
    for graph in data:
        graph["edge_weight"] = graph["edge_weight"].astype(np.float32)
    for ids, batch in Loader(infeed.load(data, dims=JOINED), Pack((16, 24)), collate=Graphs(), to=sharding).with_ids():
        for device, own in enumerate(ids):
            held = {key: np.asarray(array.addressable_shards[device].data) for key, array in batch.items()}
            assert_is_jraphs_union(held, [data[i] for i in own[own >= 0]])


def test_the_spare_node_and_graph_are_inside_the_shapes_asked_for():
    loader = Loader(infeed.load(graphs(60), dims=JOINED), Pack((16, 24), max_segments=4), collate=Graphs())
    assert loader.plan.shapes == ((1, 16, 24),)
    assert loader.specs()[0]["x"].shape == (16, 2)
    for ids, batch in loader.with_ids():
        assert (len(batch["x"]), len(batch["senders"]), len(batch["n_node"])) == (16, 24, 4)
        np.testing.assert_array_equal(batch["label"], ids[0] + 1)
        np.testing.assert_array_equal(jraph.get_graph_padding_mask(as_tuple(batch)), batch["graph_mask"])
    assert loader.map(lambda batch: batch["label"]) == list(range(1, 61))
    with pytest.raises(ValueError, match=r"Example 0 .* one node is spare"):
        Loader([{"x": [0] * 8, "edges": [[0, 1]]}], Pack((8, 8)), collate=Graphs())


def test_shapes_hold_after_a_restore_on_other_shards_and_in_a_stream():
    data = graphs(90)
    first, second = (Loader(infeed.load(data, dims=JOINED), Pack((16, 24)), collate=Graphs(), shards=n) for n in (1, 3))
    batches = [next(iter(first))]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    streamed = Loader(infeed.stream(lambda: iter(data), window=20, dims=JOINED), Pack((16, 24)), collate=Graphs())
    for epoch in ([*batches, *second], list(streamed)):
        assert len({(len(batch["x"]), len(batch["n_node"])) for batch in epoch}) == 1
        assert sorted(label for batch in epoch for label in batch["label"][batch["graph_mask"]]) == list(range(1, 91))


@pytest.mark.parametrize("policy", [Pack((10, 12), rows=2), infeed.Dynamic(40), infeed.Fixed(4)], ids=repr)
def test_the_pyg_form_has_no_padding(policy):
    data = graphs(25)
    for ids, batch in Loader(infeed.load(data, dims=JOINED), policy, collate=Graphs("pyg"), shards=4).with_ids():
        members = [data[i] for i in ids[ids >= 0]]
        assert (batch["num_graphs"], batch["num_nodes"]) == (len(members), sum(len(graph["x"]) for graph in members))
        assert batch["label"].tolist() == [graph["label"] for graph in members]
        assert batch["edge_index"].shape == (2, sum(len(graph["edges"]) for graph in members))
        for n, graph in enumerate(members):
            np.testing.assert_array_equal(batch["x"][batch["batch"] == n], graph["x"])
            own = batch["batch"][batch["edge_index"][0]] == n
            np.testing.assert_array_equal(batch["edge_index"][:, own].T - batch["ptr"][n], graph["edges"])


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (lambda pairs: {"edges": pairs}, {}),
        (lambda pairs: {"senders": pairs[:, 0], "receivers": pairs[:, 1]}, {}),
        (lambda pairs: {"edge_index": pairs.T}, {"dims": {"edges": ["edge_index:1"]}, "fixed": ["edge_index"]}),
    ],
)
def test_edges_come_in_the_usual_layouts_and_any_integers(layout, options, dtype):
    data = [{"x": np.zeros(200), **layout(np.array(pairs, dtype))} for pairs in ([[0, 199]], [[1, 2], [199, 3]])]
    (batch,) = Loader(infeed.load(data, **options), infeed.Fixed(2), collate=Graphs("pyg"), shuffle=False)
    assert batch["edge_index"].tolist() == [[0, 201, 399], [199, 202, 203]]


def test_graphs_without_features_or_edges_keep_their_nodes():
    data = [{"edges": [], "name": "a"}, {"edges": [], "name": "b"}]
    source = infeed.load(data, sizes={"nodes": [2, 3], "edges": [0, 0]})
    (batch,) = Loader(source, infeed.Fixed(2), collate=Graphs(), shuffle=False)
    assert (batch["n_node"].tolist(), batch["name"].tolist()) == ([2, 3, 2], ["a", "b", ""])


def test_missing_labels_are_masked_and_finite():
    data = [{"x": [0.0], "edges": [[0, 0]], "y": y} for y in ([1.0, np.nan], [np.nan, 0.5])]
    (batch,) = Loader(infeed.load(data, fixed=["y"]), infeed.Fixed(2), collate=Graphs(), shuffle=False)
    assert batch["y"].tolist() == [[1, 0], [0, 0.5], [0, 0]]
    assert batch["y_mask"].tolist() == [[True, False], [False, True], [False, False]]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"x": [0, 0], "edges": [[0, 2]]}, "Example 0 has 2 nodes, but an edge"),
        ({"x": [0, 0], "edges": [[-1, 1]]}, "Example 0 has 2 nodes, but an edge"),
        ({"x": [0, 0], "edges": [[0.0, 1.0]]}, "as integers"),
        ({"x": [0, 0], "edges": [[0, 1, 1]]}, "finds no edges"),
        ({"x": [0, 0], "edges": [[0, 1]], "num_nodes": 3}, "num_nodes=3"),
        ({"x": [0, 0], "edges": [[0, 1]], "y": [1]}, "2 entries in 'x' but 1 in 'y'"),
        ({"x": [0, 0], "edges": [[0, 1]], "node_mask": [1, 1]}, "an array that Graphs adds"),
        ({"edges": [[0, 1]]}, "needs a dimension of nodes"),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(example, message):
    with pytest.raises(ValueError, match=message):
        list(Loader([example], infeed.Fixed(1), collate=Graphs()))


def test_settings_that_would_break_graphs_are_refused():
    source = infeed.load(graphs(3), dims=JOINED)
    with pytest.raises(ValueError, match="edges to nodes that are gone"):
        Loader(source, Pack((4, 4), oversize="truncate"), collate=Graphs())
    with pytest.raises(ValueError, match="no room for a graph"):
        Loader(source, Pack((40, 40), max_segments=1), collate=Graphs())
    with pytest.raises(ValueError, match="cannot join"):
        list(Loader(source, Pack((40, 40)), collate=Graphs("pyg"), shards=Shards(devices=2)))


@pytest.mark.parametrize("policy", [Pack((16, 24), rows=2), infeed.Buckets(128, 2)], ids=["packed", "padded"])
@pytest.mark.parametrize(
    ("convention", "shards"),
    [("pyg", 3), ("jraph", 3), ("jraph", Shards(devices=2)), ("jraph", Shards(devices=2, stack=True))],
)
def test_map_gives_each_graph_its_own_output(policy, convention, shards):
    loader = Loader(infeed.load(graphs(31), dims=JOINED), policy, collate=Graphs(convention), shards=shards)
    assert loader.map(lambda batch: batch["label"]) == list(range(1, 32))


def test_pyg_joins_and_renumbers_as_pytorch_geometric_does():
    import torch
    from torch_geometric.data import Batch, Data

    graphs = [
        {
            "x": np.ones((n, 2), np.float32),
            "edge_index": np.array([[0] * (n - 1), range(1, n)]),
            "y": np.full((1, 5), n, np.float32),
            "root_index": np.array([n - 1]),
            "parent_index": np.arange(n) // 2,
        }
        for n in (2, 3, 4)
    ]
    options = {"dims": {"edges": ["edge_index:1"]}, "fixed": ["edge_index", "y", "root_index"]}

    def joined(graphs):
        source = infeed.load(graphs, **options)
        return next(iter(infeed.Loader(source, infeed.Fixed(3), shuffle=False, collate=infeed.Graphs("pyg"))))

    theirs = Batch.from_data_list([Data(**{k: torch.tensor(v) for k, v in graph.items()}) for graph in graphs])
    for name in graphs[0]:
        assert joined(graphs)[name].tolist() == theirs[name].tolist()
    numbered = [graph | {"sample_index": 70} for graph in graphs]
    with pytest.raises(ValueError, match=r"Example 0 has a number in 'sample_index' that is none of its nodes"):
        joined(numbered)
    options["columns"] = {name: name for name in graphs[0]} | {"sample": "sample_index"}
    assert joined(numbered)["sample"].tolist() == [70] * 3
