"""CausalLM against a token-by-token oracle. Token j of example i is 1000 * i + j + 1."""

import errno
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from corpora import name_of, policies
from hypothesis import given
from hypothesis import strategies as st

import infeed
from infeed import CausalLM, Loader, Pack, Shards
from infeed.errors import BadExample

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}|{% endfor %}"
CHATS = [
    {"messages": [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]}
    for texts in (["aa", "BB", "c", "DDD"], ["eeee", "F"], ["g", "HH", "ii", "J", "k", "LLLL"])
]


class Lazy:
    def __init__(self, examples):
        self.examples, self.read = examples, Counter()

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.read[index] += 1
        return self.examples[index]


def marked(marks, field="labels"):
    data = []
    for i, flags in enumerate(marks):
        ids, flags = 1000 * i + 1 + np.arange(len(flags)), np.array(flags, bool)
        extra = {"labels": np.where(flags, ids, -100)} if field == "labels" else {field: flags} if field else {}
        data.append({"input_ids": ids, **extra})
    return data


def learnt(batches):
    return sorted(label for batch in batches for label in batch["labels"].ravel().tolist() if label != -100)


def text_of(tokens):
    return "".join(chr(token) for token in tokens if chr(token).isalpha())


def steps_of(source, policy, collate, ranks, accumulation, **options):
    """Every step's batches, from a loader for each rank."""
    shards = [Shards(ranks * accumulation, rank=rank, world_size=ranks) for rank in range(ranks)]
    batches = [list(Loader(source, policy, collate=collate, shards=own, prefetch=0, **options)) for own in shards]
    starts = range(0, len(batches[0]), accumulation)
    return [[batch for own in batches for batch in own[start : start + accumulation]] for start in starts]


def assert_counts_are_right(steps):
    for step in steps:
        assert {int(batch["num_items_in_batch"]) for batch in step} == {max(1, len(learnt(step)))}


@given(
    marks=st.lists(st.lists(st.booleans(), max_size=20), min_size=1, max_size=12),
    field=st.sampled_from([None, "labels", "loss_mask", "assistant_masks", "completion_mask"]),
    train_on=st.sampled_from(["assistant", "last", "all"]),
    oversize=st.sampled_from(["truncate", "split"]),
    kind=st.integers(0, 3),
    lazy=st.booleans(),
    flat=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:Truncation leaves")
def test_exactly_the_marked_tokens_are_targets_and_every_rank_knows_how_many(
    marks, field, train_on, oversize, kind, lazy, flat
):
    marks = [*marks, [True, True]]  # so that there is something to learn
    data, expected = marked(marks, field), []
    for i, flags in enumerate(marks):
        ignored = field is None or (train_on == "all" and field.endswith(("masks", "completion_mask")))
        places = [j for j, flag in enumerate(flags) if flag or ignored]
        if train_on == "last":
            places = [j for n, j in enumerate(places) if places[-1] - j == len(places) - 1 - n]
        expected += [1000 * i + j + 1 for j in places if j % 8 and (j < 8 or oversize == "split")]
    source, policy = infeed.load(Lazy(data) if lazy else data), policies(8, oversize=oversize)[kind]
    collate = CausalLM(train_on, flat=flat)
    steps = steps_of(source, policy, collate, 2, 2)
    assert learnt(batch for step in steps for batch in step) == expected
    assert_counts_are_right(steps)
    assert collate.report(source, infeed.plan(source.sizes, policy)).targets == len(expected)


def test_a_packed_item_restarts_positions_and_has_no_mask_or_cache():
    data = [{"input_ids": np.array(ids, np.uint8), "weight": 2.0} for ids in ([1, 2, 3], [1, 2, 3])]
    (batch,) = Loader(data, Pack(7), collate=CausalLM(pad=300, segment_ids=True, keep="weight"), shuffle=False)
    assert batch.pop("use_cache") is False
    assert {key: value.tolist() for key, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 1, 2, 3, 300]],
        "labels": [[-100, 2, 3, -100, 2, 3, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 0]],
        "segment_ids": [[1, 1, 1, 2, 2, 2, 0]],
        "weight": [[2.0, 2.0]],
        "num_items_in_batch": 4,
    }
    assert {batch[key].dtype for key in ("input_ids", "labels", "position_ids")} == {np.dtype(np.int64)}


def test_an_end_token_that_is_also_the_pad_token_is_learnt():
    (batch,) = Loader([[5, 9], [6, 7, 9]], infeed.Fixed(3), collate=CausalLM(pad=9), shuffle=False)
    assert batch["labels"].tolist() == [[-100, 9, -100], [-100, 7, 9], [-100] * 3]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("policy", policies(64), ids=name_of)
@pytest.mark.parametrize(("train_on", "letters"), [("assistant", "BBDDDFHHJLLLL"), ("last", "DDDFLLLL")])
def test_a_chat_teaches_the_assistants_turns_through_a_template_without_markers(policy, train_on, letters):
    steps = steps_of(infeed.load(CHATS, tokenizer="bytes", chat_template=TEMPLATE), policy, CausalLM(train_on), 2, 1)
    assert [c for c in text_of(learnt(batch for step in steps for batch in step)) if c not in "au"] == list(letters)
    assert_counts_are_right(steps)


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist, Lazy])
def test_only_the_response_counts_unless_all_is_asked_for_and_plain_text_counts_whole(kind):
    pairs = infeed.load(
        kind([{"prompt": "abc", "response": "DE"}, {"prompt": "f", "response": "G"}]), tokenizer="bytes"
    )
    texts = infeed.load(kind([{"text": "abc"}]), tokenizer="bytes")
    for source, train_on, letters in [(pairs, "assistant", "DEG"), (pairs, "all", "DEGbc"), (texts, "last", "bc")]:
        steps = steps_of(source, Pack(5), CausalLM(train_on), 1, 2)
        assert text_of(learnt(batch for step in steps for batch in step)) == letters
        assert_counts_are_right(steps)


def test_a_mask_narrows_the_response():
    data = [{"prompt": "ab", "response": "CDE", "loss_mask": [1, 1, 1, 0, 1]}]
    (step,) = steps_of(infeed.load(data, tokenizer="bytes"), Pack(8), CausalLM(), 2, 1)
    assert text_of(learnt(step)) == "CE"
    assert_counts_are_right([step])


def test_truncation_counts_the_examples_it_leaves_without_targets():
    pairs = [{"prompt": "a" * prompt, "response": "B" * 4} for prompt in (1, 5, 6, 9)]
    source, collate = infeed.concat([infeed.load(pairs, tokenizer="bytes"), [[1]]]), CausalLM()
    with pytest.warns(UserWarning, match=r"leaves 2 of 5 examples without targets. Example 2 .* is one"):
        loader = Loader(source, Pack(6, oversize="truncate"), collate=collate)
    report = collate.report(source, loader.plan)
    assert (report.targets, report.lost_targets, report.examples_without_targets, report.emptied) == (5, 11, 3, 2)
    assert len(learnt(loader)) == 5
    with warnings.catch_warnings(action="error"):
        Loader(source, Pack(10, oversize="truncate"), collate=collate)


def test_the_end_token_that_truncation_keeps_does_not_teach_stopping_early():
    source = infeed.load(["one two three four five", "six seven"], tokenizer="openai-community/gpt2", eos=True)
    long, short = (example["input_ids"].tolist() for example in source)
    (step,) = steps_of(source, Pack(4, oversize="truncate"), CausalLM(), 2, 1)
    assert [[*long[:3], long[-1]]] in [batch["input_ids"].tolist() for batch in step]
    assert learnt(step) == sorted(long[1:3] + short[1:])
    assert_counts_are_right([step])


def test_the_flat_form_has_no_padding_and_bounds_every_example():
    data = marked([[1] * 3, [], [1] * 5, [1]])
    loader = Loader(data, infeed.Fixed(4), collate=CausalLM(flat=True), shards=8, shuffle=False)
    assert [batch["cu_seq_lens_q"].tolist() for batch in loader] == [[0, 3], [0, 1], [0, 5], *[[0, 1]] * 5]
    (batch,) = Loader(data, infeed.Fixed(4), collate=CausalLM(flat=True, segment_ids=True), shuffle=False)
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 3, 4, 0]]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 2, 2, 2, 2, 3]]
    for side in "qk":
        np.testing.assert_array_equal(batch[f"cu_seq_lens_{side}"], np.array([0, 3, 8, 9], np.int32), strict=True)
        assert (type(batch[f"max_length_{side}"]), batch[f"max_length_{side}"]) == (int, 5)
    assert "attention_mask" not in batch


@pytest.mark.parametrize("stack", [False, True])
def test_joined_shards_count_the_whole_step(stack):
    data = marked([[1] * size for size in range(1, 30)])
    batches = list(Loader(data, Pack(32), collate=CausalLM(), shards=Shards(4, devices=2, stack=stack)))
    for step in zip(batches[::2], batches[1::2], strict=True):
        assert {int(count) for batch in step for count in batch["num_items_in_batch"].ravel()} == {len(learnt(step))}


def test_a_stream_counts_its_steps_too():
    data = marked([[j % 3 for j in range(i % 17)] for i in range(200)])
    steps = steps_of(infeed.stream(lambda: iter(data), window=50), Pack(32), CausalLM(), 2, 2)
    assert learnt(batch for step in steps for batch in step) == learnt(data)
    assert_counts_are_right(steps)


def shorten(example, rng):
    return {"input_ids": example["input_ids"][:-1]}


def test_a_count_that_other_shards_cannot_know_is_refused():
    data = marked([[1] * size for size in range(3, 20)], None)
    generous = infeed.load(Lazy(data), sizes=np.full(len(data), 20))
    for source, transform in [(data, shorten), (generous, None)]:
        assert_counts_are_right(steps_of(source, Pack(40), CausalLM(), 1, 1, transform=transform))
        with pytest.raises(ValueError, match=r"Example \d+ has \d+ targets.*count=False"):
            steps_of(source, Pack(40), CausalLM(), 2, 1, transform=transform)
        steps = steps_of(source, Pack(40), CausalLM(count=False), 2, 1, transform=transform)
        assert "num_items_in_batch" not in steps[0][0]


def test_a_transform_that_keeps_the_number_of_targets_works_on_any_ranks():
    def noise(example, rng):
        return example | {"input_ids": np.where(rng.random(len(example["input_ids"])) < 0.3, example["input_ids"], 0)}

    data = marked([[j % 2 for j in range(size)] for size in range(4, 20)])
    assert_counts_are_right(steps_of(data, Pack(40), CausalLM(), 2, 2, transform=noise))


def test_a_rank_reads_only_its_own_examples_if_sizes_are_enough():
    lazy = Lazy(marked([[1] * size for size in range(3, 20)], None))
    source = infeed.load(lazy, sizes={"input_ids": np.arange(3, 20)})
    loader = Loader(source, Pack(20), collate=CausalLM(), shards=Shards(rank=1, world_size=2))
    assert {i for ids, _ in loader.with_ids() for i in ids[ids >= 0].tolist()} == set(lazy.read)


@pytest.mark.parametrize("policy", policies(8), ids=name_of)
def test_specs_describe_the_batches(policy):
    loader = Loader(marked([[1, 0, 1]] * 9), policy, collate=CausalLM(), shards=2)
    specs = [{key: (spec.shape, spec.dtype) for key, spec in batch.items()} for batch in loader.specs()]
    assert all({key: (np.shape(a), np.asarray(a).dtype) for key, a in batch.items()} in specs for batch in loader)


@pytest.mark.parametrize(
    ("data", "collate", "options", "message"),
    [
        ([{"tokens": [1, 2]}], CausalLM(), {}, "needs the field 'input_ids'"),
        ([[0.5, 1.5]], CausalLM(), {}, "must be a list of integers"),
        ([{"input_ids": [1, 2], "labels": 1}], CausalLM(), {}, "one entry for each token"),
        ([{"input_ids": [1, 2, 3], "position_ids": [0, 1, 5]}], CausalLM(), {}, "Example 0 has position_ids"),
        ([[1, 2]], CausalLM(keep="weight"), {}, r"keep names \['weight'\]"),
        ([[1, 2]], CausalLM(keep="input_ids"), {}, "makes itself"),
        ([[1, 2]], CausalLM(flat=True), {"shards": Shards(devices=2)}, "cannot join"),
    ],
)
def test_bad_input_is_refused_with_its_cause(data, collate, options, message):
    with pytest.raises(ValueError, match=message):
        list(Loader(data, Pack(8), collate=collate, **options))


def test_a_transform_may_not_move_the_response():
    source = infeed.load([{"prompt": "ab", "response": "CD"}], tokenizer="bytes")
    with pytest.raises(ValueError, match="Example 0 has 3 tokens after its transform and 4 before"):
        list(Loader(source, Pack(8), collate=CausalLM(), transform=shorten))
    assert text_of(learnt(Loader(source, Pack(8), collate=CausalLM("all"), transform=shorten))) == "Cb"


NO_TARGETS = {
    "masks of zeros": lambda: marked([[0] * 5] * 9, "assistant_masks"),
    "labels of -100": lambda: marked([[1, 0, 0]] * 9),
    "single tokens": lambda: [[5]] * 9,
    "on demand": lambda: Lazy(marked([[0] * 5] * 9)),
    "a stream": lambda: infeed.stream(lambda: iter(marked([[0] * 5] * 9)), window=4),
    "one source of a mixture": lambda: infeed.mix({"a": marked([[1] * 5] * 9), "b": marked([[0] * 5] * 9)}),
}


@pytest.mark.parametrize("make", NO_TARGETS.values(), ids=NO_TARGETS)
def test_data_with_nothing_to_learn_is_refused_before_its_first_batch(make):
    with pytest.raises(ValueError, match="nothing to learn: no example has a target"):
        next(iter(Loader(make(), Pack(8), collate=CausalLM())))


def test_a_transform_or_a_cut_that_leaves_nothing_to_learn_is_refused():
    data = marked([[0, 0, 0, 1]] * 9)
    with pytest.raises(ValueError, match="no example has a target"):
        next(iter(Loader(data, Pack(8), collate=CausalLM(), transform=lambda x, _: x | {"labels": [-100] * 4})))
    with pytest.raises(ValueError, match=r'9 of 9 examples without targets, so there is nothing to learn.*keep="end"'):
        Loader(data, Pack(3, oversize="truncate"), collate=CausalLM())
    assert len(learnt(Loader(data, Pack(3, oversize="truncate", keep="end"), collate=CausalLM()))) == 9


@pytest.mark.parametrize("kind", [list, Lazy])
def test_one_target_anywhere_is_enough(kind):
    data = kind(marked([[0, 0]] * 300 + [[0, 1]]))
    assert learnt(Loader(data, infeed.Fixed(64), collate=CausalLM(), shuffle=False)) == [300_002]


def test_padding_is_a_few_segments_whose_positions_stay_below_those_of_the_data():
    data = marked([[1] * 200, [1] * 100], None)
    full, empty = Loader(data, Pack(300, rows=2), collate=CausalLM(), shards=2, remainder="pad")
    for batch in (full, empty):
        for ids, positions in zip(batch["input_ids"], batch["position_ids"], strict=True):
            assert positions[ids == 0].tolist() == [cell % 128 for cell in range((ids == 0).sum())]
    (batch,) = Loader([[1, 2, 3]], Pack(10), collate=CausalLM())
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 0, 1, 2, 0]]


def test_train_on_is_checked():
    with pytest.raises(ValueError, match="train_on must be one of"):
        CausalLM("user")


def responses(count):
    return infeed.load([{"prompt": "q" * (9 + 5 * i), "response": "aa"} for i in range(count)], tokenizer="bytes")


def texts(count):
    return infeed.load(["t" * (4 + i) for i in range(count)], tokenizer="bytes")


ON_DEMAND = {
    "responses": lambda: Lazy(responses(3)),
    "declared sizes": lambda: infeed.load(Lazy(responses(3)), sizes={"input_ids": responses(3).sizes}),
    "texts, then responses": lambda: Lazy([*texts(5), *responses(2)]),
    "a concat": lambda: infeed.concat([Lazy(texts(5)), responses(2)]),
    "a mixture": lambda: infeed.mix({"a": Lazy(texts(5)), "b": responses(2)}),
}


@pytest.mark.parametrize("make", ON_DEMAND.values(), ids=ON_DEMAND)
@pytest.mark.parametrize("policy", [infeed.Fixed(1), Pack(96)], ids=name_of)
def test_shards_without_responses_count_those_of_the_others(make, policy):
    assert_counts_are_right(steps_of(make(), policy, CausalLM(), 4, 4))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("keep", ["start", "end"])
def test_data_that_is_read_on_demand_can_be_truncated_in_windows(shuffle, keep):
    data = marked([[1] * (1 + i % 30) for i in range(50)])
    for source, copies in [(Lazy(data), 1), (infeed.mix({"a": Lazy(data), "b": data}), 2)]:
        loader = Loader(source, Pack(16, oversize="truncate", keep=keep), collate=CausalLM(), shuffle=shuffle)
        kept = [one["input_ids"][:16] if keep == "start" else one["input_ids"][-16:] for one in data]
        assert learnt(loader) == sorted(copies * [id for ids in kept for id in ids[1:].tolist()])


def test_a_failing_disk_does_not_lower_the_count_of_a_step():
    class Failing(Lazy):
        def __getitem__(self, index):
            if index == 1 and not self.read[1]:
                self.read[1] += 1
                raise OSError(errno.EIO, "failed")
            return super().__getitem__(index)

    source = infeed.load(Failing(marked([[0, 1, 1]] * 2)), sizes={"input_ids": [3, 3]})
    loader = Loader(source, infeed.Fixed(1), collate=CausalLM(), shards=Shards(rank=0, world_size=2), shuffle=False)
    with pytest.raises(OSError, match="failed"):
        list(loader)
    assert [batch["num_items_in_batch"] for batch in loader] == [4]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist, Lazy], ids=["list", "table", "on demand"])
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_the_result_of_a_tool_is_not_learnt(form, train_on):
    data = [{"input_ids": [1, 2, 3, 4, 5], "completion_mask": [0, 0, 1, 1, 1], "tool_mask": [1, 1, 1, 0, 1]}] * 3
    steps = steps_of(form(data), Pack(10), CausalLM(train_on), 2, 2)
    assert set(learnt(steps[0])) == ({2, 3, 5} if train_on == "all" else {3, 5})
    assert_counts_are_right(steps)


@pytest.mark.parametrize("name", ["loss_mask", "loss_weights", "completion_mask"])
@pytest.mark.parametrize("weight", [0.5, 2, -1, np.nan])
def test_a_weight_in_a_mask_is_refused_unless_the_batch_keeps_it(name, weight):
    data = [{"input_ids": [1, 2, 3], name: [0, 1, last]} for last in (1, weight)]
    with pytest.raises(ValueError, match=rf"Example 1 has the weight .* in '{name}'.*keep='{name}'"):
        list(Loader(data, Pack(8), collate=CausalLM()))
    (batch,) = Loader(data, infeed.Fixed(2), collate=CausalLM(keep=name), shuffle=False)
    np.testing.assert_array_equal(batch[name], [[0, 1, 1], [0, 1, weight]])


def test_an_error_names_the_source_of_a_mixture():
    good, bad = ({"input_ids": [1, 2], "position_ids": [0, last]} for last in (1, 7))
    with pytest.raises(BadExample, match="Example 2 of the source 'b' has position_ids"):
        list(Loader(infeed.mix({"a": [good] * 9, "b": [good, good, bad]}), Pack(8), collate=CausalLM()))
