"""How data is known again: fingerprints, witnesses, and the choice of `split`."""

import pickle
import random
import threading
import time

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
import torch

import infeed
from infeed import Dynamic, Fixed, Loader
from infeed.store import fingerprint

ROWS = [
    {"input_ids": [n, n, 7], "url": f"u{n:03}", "score": n / 2, "meta": {"tags": ["a"], "n": n}, "late": n or None}
    for n in range(200)
]
CHANGES = {"input_ids": [0, 0, 8], "url": "u999", "score": 0.25, "meta": {"tags": ["b"], "n": 101}, "late": None}


@pytest.fixture
def large(monkeypatch):
    """Each field of ROWS is a few times larger than its sample."""
    for name, limit in {"_VALUES": 200, "_TEXT": 8000, "_STRUCTURE": 8000, "_BLOCK": 1000}.items():
        monkeypatch.setattr(fingerprint, name, limit)


def forms_of(rows, folder):
    folder.mkdir()
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, folder / "a.parquet", row_group_size=70)
    feather.write_feather(table, folder / "a.arrow", compression="uncompressed", chunksize=30)
    paths = [folder / "a.parquet", folder / "a.arrow", infeed.prepare(table, folder / "prepared")]
    return [infeed.load(data) for data in (rows, table, datasets.Dataset(table), *paths)]


@pytest.mark.parametrize("name", CHANGES)
def test_a_fingerprint_covers_every_value_in_every_form(name, large, tmp_path):
    changed = [row | {name: CHANGES[name]} if n == 101 else row for n, row in enumerate(ROWS)]
    before, after = forms_of(ROWS, tmp_path / "before"), forms_of(changed, tmp_path / "after")
    assert [len({source.fingerprint for source in some}) for some in (before, after, before + after)] == [1, 1, 2]
    assert len({source.sampled_fingerprint for source in before + after}) == 1


def test_the_sampled_fingerprint_is_that_of_the_first_release(tmp_path):
    ids = np.resize(np.arange(251, dtype=np.uint8), 34_000 * 1024)
    meta = [{"n": n} for n in range(34_000)]
    source = infeed.load(pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(ids, 1024), "meta": meta}))
    assert source.sampled_fingerprint == "337cccb293d104bb7b7e62ce3653edc2" != source.fingerprint


def test_of_a_very_large_file_a_change_to_every_other_example_is_noticed(tmp_path, monkeypatch):
    def known(ids):
        table = pa.table({"input_ids": ids.tolist()})
        feather.write_feather(table, path := tmp_path / f"{ids.sum()}.arrow", compression="uncompressed")
        return infeed.load(path).fingerprint

    monkeypatch.setattr(fingerprint, "_VALUES", 257)
    assert known(np.zeros((4000, 1), int)) != known(np.arange(4000)[:, None] % 2)


class Dataset:
    def __init__(self, rows, change=lambda row: row):
        self.rows, self.change, self.reads = rows, change, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        return self.change(self.rows[index])


def resumes(saved, resumed, policy=None):
    first = Loader(saved, Fixed(2), collate=list)
    next(iter(first))
    try:
        Loader(resumed, policy or Fixed(2), collate=list).load_state_dict(first.state_dict())
    except ValueError as error:
        assert "other data" in str(error)  # noqa: PT017
        return False
    return True


SIMPLE = [{"input_ids": row["input_ids"], "url": row["url"]} for row in ROWS]
KINDS = {
    "list": list,
    "dataset": Dataset,
    "measured": lambda rows: infeed.load(Dataset(rows)),
    "declared": lambda rows: infeed.load(rows, sizes=np.arange(len(rows))),
    "hugging face": datasets.Dataset.from_list,
    "tensors": lambda rows: torch.utils.data.TensorDataset(torch.tensor([row["input_ids"] for row in rows]).float()),
    "view": lambda rows: infeed.concat([[SIMPLE[0]], infeed.load(Dataset(rows))])[::2],
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_state_of_a_dataset_is_refused_for_other_examples_of_the_same_sizes(kind):
    half = [row | {"input_ids": [0, 0, 0]} if n % 2 else row for n, row in enumerate(SIMPLE)]
    assert [resumes(kind(SIMPLE), kind(rows)) for rows in (SIMPLE, SIMPLE[::-1], half)] == [True, False, False]


def test_one_example_of_a_list_counts_and_what_a_collate_function_does_to_it_does_not():
    rows = [{"input_ids": [n], "label": n, "image": np.full((2, 2), n)} for n in range(3000)]
    for change in ({"input_ids": [0]}, {"image": np.eye(2)}):
        assert not resumes(rows, [*rows[:1234], rows[1234] | change, *rows[1235:]])
    loader = Loader([dict(row) for row in rows], Fixed(2), collate=lambda some: [one.pop("label") for one in some])
    next(iter(loader))
    Loader(rows, Fixed(2), collate=list).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("kind", [list, Dataset, datasets.Dataset.from_list])
def test_a_run_may_go_between_a_policy_that_measures_and_one_that_does_not(kind):
    for rows, expected in [(SIMPLE, True), (SIMPLE[::-1], False)]:
        assert resumes(kind(SIMPLE), kind(rows), Dynamic(30)) == expected
        assert resumes(infeed.load(kind(SIMPLE)), kind(rows)) == expected


@pytest.mark.parametrize("opened", [lambda data: data, infeed.load], ids=["unmeasured", "measured"])
def test_what_differs_between_runs_on_the_same_examples_refuses_no_state(opened):
    def on(machine, rounding):
        rng = np.random.default_rng(len(machine))

        def read(row):
            noisy = {"noise": random.random(), "flipped": rng.random() < 0.2, "object": object(), "at": time.time()}
            return row | noisy | {"path": f"/{machine}/{row['url']}", "mel": row["input_ids"][0] * rounding}

        return read

    assert resumes(opened(Dataset(SIMPLE, on("a", 0.1))), opened(Dataset(SIMPLE, on("bb", 0.1000001))))
    assert not resumes(opened(Dataset(SIMPLE, on("a", 0.1))), opened(Dataset(SIMPLE[::-1], on("a", 0.1))))
    other = Dataset(SIMPLE[::-1])
    other.set_epoch = print
    assert resumes(opened(Dataset(SIMPLE)), opened(other))


def test_saving_disturbs_neither_a_reader_nor_the_generators_and_a_measured_dataset_is_not_read_again():
    busy = threading.Lock()

    def alone(row):
        assert busy.acquire(blocking=False)
        time.sleep(0.001)
        busy.release()
        return row

    loader = Loader(Dataset(SIMPLE[:60], alone), Fixed(4), collate=list)
    batches = iter(loader)
    next(batches)
    loader.state_dict()
    assert (list(loader.source.witnesses), len(list(batches))) == (["0/input_ids", "0/url"], 14)
    before = random.getstate()
    Loader(Dataset(SIMPLE, lambda row: row | {"x": random.random()}), Fixed(4), collate=list).state_dict()
    assert random.getstate() == before
    loader = Loader(infeed.load(data := Dataset(SIMPLE)), Fixed(4))
    loader.load_state_dict(loader.state_dict())
    assert data.reads == len(data)


def chat(number):
    turn = [{"role": "user", "content": f"{number}?"}, {"role": "assistant", "content": "a"}]
    return {"messages": turn * (1 + number % 4), "chat": number}


CHATS = [chat(number) for number in range(40)]


def chats_in(*sources):
    return [[int(example["chat"]) for example in source] for source in sources]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_split_keeps_the_turns_of_a_chat_together_in_every_form(write, tmp_path, small_blocks):
    options, path = {"tokenizer": "bytes", "each_turn": True}, write("a.jsonl", CHATS)
    source = infeed.load(CHATS, **options)
    train, held_out = expected = chats_in(*source.split(0.2))
    assert set(train).isdisjoint(held_out)
    assert abs(len(held_out) - 20) <= 2
    assert set(chats_in(source.split(0.1)[1])[0]) < set(held_out)
    forms = [infeed.load(data, **options) for data in (path, Dataset(CHATS))]
    bad = [CHATS[0], {"messages": None, "chat": -1}, *CHATS[1:]]
    forms += [infeed.load(data, on_error="skip", **options) for data in (bad, write("b.jsonl", bad))]
    forms += [infeed.load(infeed.prepare(path, tmp_path / "a", **options)), infeed.concat([source[:50], source[50:]])]
    forms += [infeed.load(infeed.prepare(source, tmp_path / "b")), pickle.loads(pickle.dumps(source))]
    for form in forms:
        assert chats_in(*form.split(0.2)) == expected
        assert form[0].keys() == source[0].keys()
    shuffled = infeed.prepare(source.select(np.random.default_rng(0).permutation(100)), tmp_path / "c")
    train, held_out = chats_in(*infeed.load(shuffled).split(0.2))
    assert set(train).isdisjoint(held_out)


def test_split_keeps_copies_or_any_named_group_together():
    source = infeed.load([{"input_ids": [n], "chat": n, "speaker": f"s{n % 10}"} for n in range(50)])
    for view in (source.select(np.arange(50).repeat(3)), infeed.concat([source, source[:30]])):
        train, held_out = chats_in(*view.split(0.2))
        assert set(train).isdisjoint(held_out)
        assert len(held_out) == pytest.approx(0.2 * len(view), abs=1)
    assert len(set(source.split(0.2, by="speaker")[1].column("speaker"))) == 2
    assert chats_in(*source.split(7, seed=3, by=range(50))) == chats_in(*source.split(7, seed=3))
    with pytest.raises(ValueError, match=r"belong together.*by=range"):
        source.select([1, 1]).split(0.5)
    with pytest.raises(ValueError, match="one value for each of the 50"):
        source.split(0.5, by=[1, 2])
