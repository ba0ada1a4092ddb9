"""What a field means follows from rules, and never from how many of the examples are one way or another."""

import json
from collections import UserList

import numpy as np
import pyarrow as pa
import pytest
from corpora import OnDemand

import infeed
from infeed import Fixed, Loader
from infeed.errors import BadExample
from infeed.sources.schema import conform, infer


@pytest.fixture(params=["list", "table", "file", "on demand"])
def holding(request, write):
    def file(records):
        return write(f"{hash(json.dumps(records))}.jsonl", records)

    return {"list": list, "table": pa.Table.from_pylist, "file": file, "on demand": OnDemand}[request.param]


def words_in(data):
    found = []
    for batch in Loader(data, Fixed(7), shuffle=False):
        rows = zip(batch["words"], batch["words_inner_mask"], batch["example_mask"], strict=True)
        found += [[w[m].tolist() for w, m in zip(*row, strict=True) if m.any()] for *row, is_real in rows if is_real]
    return found


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("uneven", [[0], [299], range(0, 300, 3), range(300)], ids=["first", "last", "third", "all"])
def test_lists_of_lists_mean_the_same_at_any_share(holding, uneven, on_error):
    words = [[[i, 1], [2, 3, 4] if i in uneven else [2, 3]] for i in range(300)]
    data = infeed.load(holding([{"words": one} for one in words]), on_error=on_error)
    assert (data.dims, data.skipped) == (("words",), ())
    assert words_in(data) == words


@pytest.mark.parametrize("how", ["in processes", "kept"])
def test_what_measuring_found_in_one_late_example_holds_for_all(how, tmp_path):
    records = [{"input_ids": [[1, 2], [3, 4]]} for _ in range(300)]
    records[298] = {"input_ids": [[1], [2, 3, 4]]}
    measure = infeed.measure(workers=1) if how == "in processes" else infeed.measure(keep=tmp_path / "kept")
    infeed.load(UserList(records), sizes=measure)
    batches = Loader(infeed.load(UserList(records), sizes=measure), Fixed(7), shuffle=False)
    assert sum(batch["input_ids_inner_mask"].sum() for batch in batches) == 1200


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("kind", ["list", "file"])
def test_skipping_leaves_out_what_is_no_list_of_lists(kind, write):
    words = [[[1] * (1 + i % 2), [2] * (1 + i % 3)] for i in range(20)]
    records = [{"words": one} for one in [*words, None, [1, 2], "a", [[[1], [2, 3]], [[4]]], [[1], [2, None]]]]
    data = infeed.load(write("a.jsonl", records) if kind == "file" else records, on_error="skip")
    assert (words_in(data), len(data.skipped)) == (words, 5)


@pytest.mark.parametrize("options", [{}, {"unplanned": ["doc:1"]}])
@pytest.mark.parametrize("doc", [[[[1], [2, 3]], [[4]]], [[[1], [2, 3]], [[4], [5]]], [[[1], [2]], [[3, 4]]]])
def test_three_ragged_levels_are_refused_without_advising_an_option(holding, doc, options):
    with pytest.raises(ValueError, match=r"(Example|line|row) \d.*'doc'.*three levels") as caught:
        infeed.load(holding([{"doc": [[[1]]]}, {"doc": doc}]), **options)
    assert "unplanned" not in str(caught.value)


@pytest.mark.parametrize("count", [1, 4])
def test_lists_of_words_pass_as_objects_whatever_their_lengths(count):
    sentences = [[["a"], ["b", "c"]]] * count + [[["d"]]] * 2
    (batch,) = Loader([{"input_ids": [1], "words": one} for one in sentences], Fixed(6), shuffle=False)
    assert batch["words"][: len(sentences)].tolist() == sentences


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("differing", [1, 5])
def test_labels_of_their_own_length_mean_the_same_in_one_example_as_in_all(holding, differing, order):
    fields = [[("input_ids", [5, 6]), ("labels", [7] * (2 + (i < differing)))] for i in range(5)]
    data = infeed.load(holding([dict(one[::order]) for one in fields]))
    assert next(iter(Loader(data, Fixed(5), collate=infeed.Seq2Seq())))["labels"].shape == (5, 3)
    with pytest.raises(ValueError, match=r"(Example 0|line 1|[rR]ow 0).* has [23] entries in"):
        Loader(data, Fixed(5), collate=infeed.CausalLM())


def test_a_new_list_is_unplanned_unless_it_is_fixed():
    example = {"input_ids": [1, 2], "box": [0.0] * 4}
    for fixed, axes in ((), ("box",)), (["box"], (4,)):
        schema = infer([example], infeed.load([[1, 2]], fixed=fixed).schema)
        assert (schema.dims, schema.fields["box"].axes) == (("input_ids",), axes)
        assert list(conform([], schema).fields) == ["input_ids", "box"]
    with pytest.raises(BadExample, match="Example 1 has 3 entries along axis 0 of 'box'"):
        conform([example, example | {"box": [0.0] * 3}], schema)


def test_a_fixed_field_that_nothing_makes_is_refused():
    data = infeed.load([[1]], fixed=["nope"])
    for source, collate in (data, None), (data[:1], list), (infeed.mix({"a": [[2]], "b": data}), None):
        with pytest.raises(ValueError, match=r"fixed names \['nope'\]"):
            Loader(source, Fixed(1), collate=collate)


def test_a_new_list_is_unplanned_also_beside_the_dimensions_of_a_dict(holding):
    def transform(example, rng):
        return example | {"marks": [7] * (3 - len(example["query"]["input_ids"]))}

    data = infeed.load(holding([{"query": {"input_ids": [1] * n}} for n in (1, 2)]))
    (batch,) = Loader(data, Fixed(2), transform=transform, shuffle=False)
    assert batch["marks_mask"].tolist() == [[True, True], [True, False]]


def test_of_lists_of_lists_that_no_option_names_the_uneven_one_is_blamed():
    records = [{"input_ids": [1], "words": words} for words in ([[1], [2]], [[1, 2], [3]])]
    with pytest.raises(BadExample, match=r"Example 1: field 'words' has inner lists.*unplanned=\['words:1'\]"):
        list(Loader(infeed.load(OnDemand(records)), Fixed(2), shuffle=False))
    (batch,) = Loader(infeed.load(OnDemand(records), unplanned=["words:1"]), Fixed(2), shuffle=False)
    assert batch["words_inner_mask"].sum() == 5


def test_with_a_transform_a_fixed_field_must_be_in_the_data_or_in_what_it_returns():
    def transform(example, rng):
        return {"input_ids": example["input_ids"], "mel": np.ones(3)}

    def batches(*fixed):
        data = infeed.load([{"input_ids": [1], "box": [1, 2]}], fixed=["box", *fixed])
        return list(Loader(data, Fixed(1), transform=transform))

    assert set(batches("mel")[0]) == {"input_ids", "attention_mask", "example_mask", "mel"}
    with pytest.raises(ValueError, match=r"fixed names \['mell'\].*'box', 'mel'"):
        batches("mell")


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist])
def test_a_label_in_quotes_is_refused_where_a_batch_has_it_and_the_remedy_works(kind):
    data = infeed.load(kind([{"input_ids": [1, 2], "label": label} for label in "01"]))
    with pytest.raises(ValueError, match=r"field 'label' is '0', which is text.*astype\(int\)"):
        list(Loader(data, Fixed(2), shuffle=False))
    assert len(list(Loader(data.group_by("label"), Fixed(2), collate=infeed.CausalLM()))) == 2
    (batch,) = Loader(data.assign(label=data.column("label").astype(int)), Fixed(2), shuffle=False)
    np.testing.assert_array_equal(batch["label"], [0, 1])
