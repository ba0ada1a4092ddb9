"""Datasets of PyTorch Geometric."""

import pickle

import jraph
import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, Dataset, HeteroData, InMemoryDataset
from torch_geometric.nn import GCNConv, global_add_pool
from torch_geometric.transforms import AddSelfLoops

import infeed
from infeed import Dynamic, Fixed, Graphs, Loader, Pack, Shards

NAN = float("nan")
ADDED = {"y_mask", "num_graphs", "num_nodes", "num_items_in_batch"}


class InMemory(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


class OnDisk(Dataset):
    def __init__(self, graphs):
        super().__init__()
        self.graphs = graphs

    def len(self):
        return len(self.graphs)

    def get(self, index):
        return self.graphs[index]


class Plain(torch.utils.data.Dataset):
    def __init__(self, graphs):
        self.graphs = graphs

    def __len__(self):
        return len(self.graphs)

    def __getitem__(self, index):
        return self.graphs[index]


FORMS = [list, InMemory, OnDisk, Plain]
# Of a graph's nodes, edges and number. In the first graph, all their lengths are 3.
FIELDS = {
    "usual": lambda n, e, i: {"edge_attr": torch.rand(e, 2), "pos": torch.rand(n, 3), "smiles": "C" * i},
    "y of []": lambda n, e, i: {"y": torch.tensor(i)},
    "y of [1]": lambda n, e, i: {"y": torch.tensor([i])},
    "y of [1, 1]": lambda n, e, i: {"y": torch.rand(1, 1)},
    "y of [3]": lambda n, e, i: {"y": torch.rand(3)},
    "y of [2, 3]": lambda n, e, i: {"y": torch.rand(2, 3)},
    "y with NaN": lambda n, e, i: {"y": torch.tensor([[1, NAN, i] if i % 2 else [NAN, 0.5, NAN]])},
    "y of nodes": lambda n, e, i: {"y": torch.arange(n), "train_mask": torch.rand(n) < 0.5},
    "y of edges": lambda n, e, i: {"y": torch.rand(e, 2)},
    "y of any length": lambda n, e, i: {"y": torch.rand((3 + i) % 5)},
    "numbers": lambda n, e, i: {"y": i / 3, "id": i, "odd": i % 2 == 1, "root_index": n - 1},
    "no x": lambda n, e, i: {"x": None, "num_nodes": n},
    "z for x": lambda n, e, i: {"x": None, "num_nodes": n, "z": torch.arange(n), "edge_count": torch.ones(n)},
    "no edges": lambda n, e, i: {"edge_index": None},
    "some num_nodes": lambda n, e, i: {"num_nodes": n if e == 0 else None},
    "links": lambda n, e, i: {"edge_label_index": torch.randint(n, (2, 3 + i)), "edge_label": torch.rand(3 + i)},
    "more edges": lambda n, e, i: {"edge_index_2": torch.randint(n, (2, e)), "index": torch.randint(n, (n,))},
    "face": lambda n, e, i: {"face": torch.randint(n, (3, (3 + i) % 4))},
    "same faces": lambda n, e, i: {"face": torch.randint(n, (3, 2)), "pair_index": torch.randint(n, (2, 1))},
}


def graphs_of(fields="usual", count=11):
    torch.manual_seed(0)
    graphs = []
    for i in range(count):
        n, e = 1 + (2 + 3 * i) % 7, (3 + 2 * i) % 9
        given = {"x": torch.rand(n, 4), "edge_index": torch.randint(n, (2, e))} | FIELDS[fields](n, e, i)
        graphs.append(Data(**{name: value for name, value in given.items() if value is not None}))
    return graphs


def assert_equal_to_pyg(loader, dataset):
    seen = []
    for ids, item in loader.with_ids():
        seen += (ids := ids[ids >= 0].tolist())
        members = [dataset[i] for i in ids]
        if len({"num_nodes" in graph for graph in members}) > 1:  # PyTorch Geometric cannot join those itself.
            members = [Data(**graph.to_dict() | {"num_nodes": graph.num_nodes}) for graph in members]
        theirs = Batch.from_data_list(members)
        assert item.keys() - ADDED == {*theirs.keys(), "edge_index"} - ADDED
        assert (item["num_graphs"], item["num_nodes"]) == (theirs.num_graphs, theirs.num_nodes)
        if "y" in item:
            assert torch.equal(item["y_mask"], ~theirs.y.isnan())
            theirs.y = theirs.y.nan_to_num()
        for name, value in theirs:
            if torch.is_tensor(value):
                torch.testing.assert_close(item[name], value, rtol=0, atol=0, msg=f"{name}: {{}}".format)
            elif name != "num_nodes":
                assert list(item[name]) == value
    assert sorted(seen) == list(range(len(dataset)))


def pyg_loader(data, policy=Pack((16, 20)), **options):  # noqa: B008
    return Loader(data, policy, collate=Graphs("pyg"), to="torch", **options)


@pytest.mark.parametrize("fields", FIELDS)
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_items_are_the_batches_of_pytorch_geometric(form, fields):
    graphs = graphs_of(fields)
    source = infeed.load(form(graphs))
    assert source.dims == ("nodes", "edges")
    assert source.sizes.tolist() == [
        [one.num_nodes, one.edge_index.size(1) if "edge_index" in one else 0] for one in graphs
    ]
    for policy in (Pack((16, 20)), Fixed(4)):
        assert_equal_to_pyg(pyg_loader(source, policy), graphs)


@pytest.mark.parametrize(
    "view",
    [
        lambda dataset: dataset.shuffle()[2:9],
        lambda dataset: dataset[[7, -1, 7, 0]][::-1],
        lambda dataset: dataset[torch.arange(11) % 2 == 0],
        lambda dataset: dataset[:1],
        lambda dataset: torch.utils.data.random_split(dataset.shuffle(), [8, 3])[0],
    ],
)
def test_views_of_an_in_memory_dataset_are_read_with_no_graph_made(view, monkeypatch):
    dataset = view(InMemory(graphs_of()))
    expected = [dataset[i] for i in range(len(dataset))]
    monkeypatch.delattr(InMemoryDataset, "get")
    assert_equal_to_pyg(pyg_loader(dataset, Dynamic(60)), expected)


def test_a_datasets_transform_and_own_get_apply_at_every_reading():
    class Doubled(InMemory):
        def get(self, index):
            return super().get(index).apply(lambda x: 2 * x, "x")

    for dataset in (
        InMemory(graphs_of("y of [1]"), AddSelfLoops()).shuffle(),
        Doubled(graphs_of()),
        InMemory(graphs_of()[:1]),
    ):
        assert_equal_to_pyg(pyg_loader(dataset), dataset)
    loader = pyg_loader(
        InMemory(graphs_of(), lambda graph: graph.apply(torch.rand_like, "x")), Fixed(11), shuffle=False
    )
    assert not torch.equal(*(item["x"] for _ in range(2) for item in loader))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_a_collate_function_gets_the_graphs_themselves(form):
    graphs = graphs_of("y of [1]")
    batches = list(Loader(infeed.load(form(graphs))[3:], Pack((16, 20)), collate=Batch.from_data_list))
    assert sorted(torch.cat([batch.y for batch in batches]).tolist()) == list(range(3, 11))
    assert all(batch.num_nodes <= 16 for batch in batches)


def test_an_item_goes_into_a_model():
    graphs, layer = graphs_of(), GCNConv(4, 2)

    def model(data):
        return global_add_pool(layer(data.x, data.edge_index), data.batch, data.num_graphs)

    (item,) = pyg_loader(graphs, Fixed(11), shuffle=False)
    assert torch.equal(model(Batch(**item)), model(Batch.from_data_list(graphs)))


@pytest.mark.parametrize("fields", ["y of [1]", "y with NaN", "y of [3]", "y of nodes", "no x", "links", "face"])
@pytest.mark.parametrize("policy", [Pack((16, 20)), infeed.Buckets(100, 2)], ids=["packed", "padded"])
def test_jraphs_form_holds_the_same_graphs_on_each_device(fields, policy):
    graphs = graphs_of(fields)
    for ids, stacked in Loader(
        InMemory(graphs), policy, collate=Graphs(), shards=Shards(devices=2, stack=True)
    ).with_ids():
        for device, own in enumerate(ids):
            if (own < 0).all():
                continue
            item, theirs = (
                {k: v[device] for k, v in stacked.items()},
                Batch.from_data_list([graphs[i] for i in own[own >= 0]]),
            )
            ends = np.stack([item["senders"], item["receivers"]])[:, item["edge_mask"]]
            np.testing.assert_array_equal(ends, theirs.edge_index)
            np.testing.assert_array_equal(item["n_node"][item["graph_mask"]], theirs.ptr.diff())
            union = jraph.GraphsTuple(
                None, None, item["receivers"], item["senders"], None, item["n_node"], item["n_edge"]
            )
            assert jraph.get_number_of_padding_with_graphs_nodes(union) == len(item["node_mask"]) - theirs.num_nodes
            if "y" in item:
                np.testing.assert_array_equal(item["y"][item["y_mask"]], theirs.y[~theirs.y.isnan()])
                assert item["y"].ndim == (1 if fields in ("y of [1]", "y of nodes") else 2)
            for name in {"face", "edge_label_index"} & item.keys():
                np.testing.assert_array_equal(item[name][item[f"{name}_mask"]].T, theirs[name])
                assert (item[name][~item[f"{name}_mask"]] == theirs.num_nodes).all()


@pytest.mark.parametrize("convention", ["pyg", "jraph"])
def test_a_field_that_some_graphs_lack_is_masked_if_optional(convention):
    graphs = [Data(x=torch.rand(n, 1), y=torch.tensor([n]), charge=torch.ones(n)) for n in (1, 2, 3)]
    del graphs[0].y, graphs[1].charge
    with pytest.raises(ValueError, match=r"Example 0: field 'y' .* missing|Example 1: field 'charge' .* missing"):
        list(Loader(graphs, Fixed(3), collate=Graphs(convention)))
    source = infeed.load(graphs, optional=["y", "charge"])
    (item,) = Loader(source, Fixed(3), collate=Graphs(convention), shuffle=False)
    assert (item["y"][:3].tolist(), item["y_mask"][:3].tolist()) == ([0, 2, 3], [False, True, True])
    assert item["charge"][:6].tolist() == item["charge_mask"][:6].tolist() == [1, 0, 0, 1, 1, 1]


def test_where_all_lengths_agree_the_names_decide():
    rings = [
        Data(x=torch.rand(n, 2), edge_index=torch.randint(n, (2, n)), edge_attr=torch.rand(n), z=torch.rand(n))
        for n in (2, 5)
    ]
    fields = infeed.load(rings).schema.fields
    assert (fields["edge_attr"].axes, fields["z"].axes) == (("edges",), ("nodes",))
    assert infeed.load(rings, dims={"edges": ["z"]}).schema.fields["z"].axes == ("edges",)


def test_molecules_without_bonds_may_have_bare_empty_tensors():
    graphs = graphs_of()
    bare = [
        Data(**one.to_dict() | ({} if one.num_edges else dict.fromkeys(["edge_index", "edge_attr"], torch.tensor([]))))
        for one in graphs
    ]
    for form in (list, OnDisk):
        assert_equal_to_pyg(pyg_loader(form(bare), Fixed(1)), graphs)


@pytest.mark.parametrize("fields", ["y of [3]", "no x", "face"])
def test_graphs_keep_their_meaning_through_joins_pickles_and_prepare(fields, tmp_path):
    graphs = graphs_of(fields)
    source = infeed.load(InMemory(graphs))
    assert source.fingerprint == infeed.load(graphs).fingerprint
    assert_equal_to_pyg(pyg_loader(infeed.concat([source[:4], OnDisk(graphs)])), graphs[:4] + graphs)
    assert_equal_to_pyg(pyg_loader(pickle.loads(pickle.dumps(infeed.load(graphs)))), graphs)
    assert_equal_to_pyg(pyg_loader(source, transform=lambda example, rng: dict(example)), graphs)
    assert_equal_to_pyg(pyg_loader(infeed.prepare(source, tmp_path / "prepared")), graphs)


def test_declared_sizes_spare_reading_all_the_graphs():
    class Counting(OnDisk):
        reads = 0

        def get(self, index):
            self.reads += 1
            return super().get(index % 11)

    graphs = graphs_of() * 60
    sizes = {"edges": [one.num_edges for one in graphs], "nodes": [one.num_nodes for one in graphs]}
    source = infeed.load(dataset := Counting(graphs), sizes=sizes)
    assert (source.dims, dataset.reads < len(graphs) / 2) == (("edges", "nodes"), True)
    assert_equal_to_pyg(pyg_loader(source[:20]), graphs[:20])


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return 0


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (HeteroData(paper={"x": torch.rand(2, 1)}), "HeteroData"),
        (Pair(x=torch.rand(2, 1)), "its own __inc__"),
        (Data(x=torch.rand(2, 1), adj=torch.eye(2).to_sparse()), "'adj' is a sparse"),
        (Data(x=torch.rand(2, 1), views=[torch.rand(2)]), "'views' is a list"),
        (Data(x=torch.rand(2, 1), x_batch=torch.zeros(2)), "'x_batch' numbers the graphs"),
    ],
)
@pytest.mark.parametrize("form", [list, InMemory], ids=["list", "InMemory"])
def test_what_only_pytorch_geometric_can_join_is_refused_with_a_remedy_that_works(graph, cause, form):
    dataset = form([graph] * 3)
    with pytest.raises(ValueError, match=f"Example 0.*{cause}.*sizes=.*collate=Batch.from_data_list"):
        infeed.load(dataset)
    for sizes in ([2, 2, 2], {"nodes": [2, 2, 2], "edges": [0, 0, 0]}):
        (batch,) = Loader(infeed.load(dataset, sizes=sizes), Dynamic(9), collate=Batch.from_data_list)
        assert batch.num_nodes == 6
    if "'" in cause:
        (item,) = pyg_loader(infeed.load(dataset, columns={"features": "x"}))
        assert item["features"].shape == (6, 1)


def test_a_graph_that_contradicts_itself_is_named():
    graphs = [Data(x=torch.rand(2, 1), num_nodes=n) for n in (2, 3)]
    for form in FORMS:
        with pytest.raises(ValueError, match="Example 1 has 3 nodes, but 'x' has the shape"):
            infeed.load(form(graphs))
    with pytest.raises(TypeError, match="Put it in a list"):
        infeed.load(graphs[0])
