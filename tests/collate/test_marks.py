"""Data that is tokenised already, in the forms that other libraries give it."""

from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from corpora import OnDemand
from hypothesis import given
from hypothesis import strategies as st
from integrations.pretrained import ROBERTA, tokenizer_of

import infeed
from infeed import CausalLM, Fixed, Loader, Pack

IDS = [5, 6, 7, 8, 9]


def only_batch(data, policy=None, collate=None, **options):
    source = infeed.load(data, **options)
    (batch,) = Loader(source, policy or Fixed(len(source)), collate=collate or CausalLM(), shuffle=False)
    return {key: np.asarray(value).tolist() for key, value in batch.items()}


def contexts(batch):
    """For each target, the tokens that a model sees before it, and the target."""
    found = []
    for r, labels in enumerate(batch["labels"].tolist()):
        for cell in (cell for cell, label in enumerate(labels) if label != -100):
            start = cell - batch["position_ids"][r, cell] if "position_ids" in batch else 0
            shown = batch["attention_mask"][r, start:cell] == 1 if "attention_mask" in batch else slice(None)
            found.append((batch["input_ids"][r, start:cell][shown].tolist(), labels[cell]))
    return found


def spelt(documents, bounds, targets, padding):
    """One example of these documents, each a list of (token, whether it is learnt), after and before `padding`."""
    left, right = padding if bounds in ("position_ids", "attention_mask") else (0, 0)
    lengths = [len(one) for one in documents]

    def padded(values, fill=0):
        return [*[fill] * left, *chain(*values), *[fill] * right]

    example = {"input_ids": padded([token for token, _ in one] for one in documents)}
    labels = [[token if flag else -100 for token, flag in one] for one in documents]
    if "shift" in targets:
        example[targets.removeprefix("shifted ")] = padded(([*one[1:], -100] for one in labels), -100)
    elif targets == "labels":
        example["labels"] = padded(labels)
    else:
        example[targets] = padded([flag for _, flag in one] for one in documents)
    return (
        example
        | {
            "position_ids": {
                "position_ids": padded(map(range, lengths), 1),
                "attention_mask": padded([1] * n for n in lengths),
            },
            "attention_mask": {"attention_mask": padded([number] * n for number, n in enumerate(lengths, 1))},
            "seq_lengths": {"seq_lengths": lengths},
            "cu_seqlens": {"cu_seqlens": np.cumsum([0, *lengths])},
            "seq_start_id": {"seq_start_id": np.cumsum([0, *lengths[:-1]])},
        }[bounds]
    )


@given(
    rows=st.lists(st.lists(st.lists(st.booleans(), min_size=1, max_size=5), min_size=1, max_size=3), max_size=5),
    bounds=st.sampled_from(["position_ids", "attention_mask", "seq_lengths", "cu_seqlens", "seq_start_id"]),
    targets=st.sampled_from(["labels", "shifted labels", "shift_labels", "label_mask", "response_mask"]),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    policy=st.sampled_from(
        [
            Pack(20, 2),
            Fixed(2),
            Pack(6, oversize="truncate"),
            Fixed(2, max_length=6, oversize="truncate", keep="end"),
            Pack(6, oversize="split"),
        ]
    ),
    train_on=st.sampled_from(["assistant", "last"]),
    kind=st.sampled_from([list, OnDemand]),
)
@pytest.mark.filterwarnings("ignore:Truncation leaves")
def test_every_form_teaches_each_target_from_its_own_document(rows, bounds, targets, padding, policy, train_on, kind):
    tokens = iter(range(1, 1000))
    rows = [[[(next(tokens), flag) for flag in flags] for flags in row] for row in [*rows, [[True, True]]]]
    data, expected = [spelt(row, bounds, targets, padding) for row in rows], []
    for row, example in zip(rows, data, strict=True):
        ids, length = example["input_ids"], 99 if policy.oversize == "error" else 6
        pieces = [ids[at : at + length] for at in range(0, len(ids), length)]
        pieces = pieces if policy.oversize == "split" else [ids[-length:] if policy.keep == "end" else pieces[0]]
        for document in row:
            learnt = [token for token, flag in document[1:] if flag]
            if train_on == "last":
                learnt = [token for n, token in enumerate(learnt) if learnt[-1] - token == len(learnt) - 1 - n]
            for piece in pieces:
                own = [token for token, _ in document if token in piece]
                expected += [(own[:at], token) for at, token in enumerate(own) if at and token in learnt]
    options = {}
    if policy.oversize == "split":  # which needs one planned dimension
        listed = [bounds] if bounds.startswith(("seq", "cu")) else []
        options = {"dims": {"input_ids": [name for name in data[0] if name not in listed]}, "unplanned": listed}
    source, collate = infeed.load(kind(data), **options), CausalLM(train_on, flat=not policy.packs)
    found = []
    for step in Loader(source, policy, collate=collate, shards=2, prefetch=0).steps():
        targets = [one for batch in step for one in contexts(batch)]
        assert {int(batch["num_items_in_batch"]) for batch in step} == {max(1, len(targets))}
        found += targets
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
@pytest.mark.parametrize("name", ["label_mask", "loss_scale", "env_mask", "action_mask", "assistant_tokens_mask"])
def test_a_mask_under_another_librarys_name_is_heeded(name, form):
    for policy in (Fixed(1), Pack(5)):
        batch = only_batch(form([{"input_ids": IDS, name: [0.0, 0, 1, 0, 1]}]), policy)
        assert batch["labels"] == [[-100, -100, 7, -100, 9]]


def test_any_negative_label_is_no_target_and_other_labels_stay_as_they_are():
    assert only_batch([{"input_ids": IDS, "labels": [-1, -1, 7, 2, 3]}])["labels"] == [[-100, -100, 7, 2, 3]]


def test_a_loss_mask_is_shifted_with_its_labels_and_a_turn_mask_is_not():
    example = {"input_ids": IDS, "labels": [6, 7, 8, 9, 4], "loss_mask": [0, 1, 1, 1, 0]}
    assert only_batch([example])["labels"] == [[-100, -100, 7, 8, 9]]
    assert only_batch([example | {"completion_mask": [0, 0, 0, 1, 1]}])["labels"] == [[-100, -100, -100, 8, 9]]


def test_a_shifted_label_that_no_token_could_hold_is_not_lost():
    with pytest.raises(ValueError, match=r"Example 0 has labels that are shifted already.*Append that token"):
        only_batch([{"input_ids": IDS[:-1], "labels": IDS[1:]}])
    assert only_batch([{"input_ids": IDS, "labels": [*IDS[1:], -100]}])["labels"] == [[-100, *IDS[1:]]]


def test_a_packed_row_gets_positions_and_segments_for_its_documents():
    data = [{"input_ids": IDS, "seq_lengths": [3, 2]}]
    for policy in (Fixed(1), Pack(5)):
        batch = only_batch(data, policy, CausalLM(segment_ids=True))
        assert (batch["position_ids"], batch["segment_ids"]) == ([[0, 1, 2, 0, 1]], [[1, 1, 1, 2, 2]])
        assert "attention_mask" not in batch
    assert only_batch(data, collate=CausalLM(flat=True))["cu_seq_lens_q"] == [0, 3, 5]
    assert only_batch(data, Pack(5), infeed.Encoder())["position_ids"] == [[0, 1, 2, 0, 1]]


def test_the_datas_own_padding_stays_hidden_in_a_padded_batch():
    data = [{"input_ids": [1, 2, 3, 4], "attention_mask": mask} for mask in ([1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 1, 1])]
    batch = only_batch(data)
    assert batch["labels"] == [[-100, 2, -100, -100], [-100, -100, 3, 4], [-100, -100, -100, 4]]
    assert batch["attention_mask"] == [example["attention_mask"] for example in data]
    with pytest.raises(ValueError, match="Example 2 has an attention_mask that hides tokens in its middle"):
        only_batch(data, Pack(12))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_without_a_mask_is_refused(side):
    tokenizer = tokenizer_of(ROBERTA)
    padded = dict(tokenizer("a b", padding="max_length", max_length=9, padding_side=side))
    with pytest.raises(ValueError, match=r"Example 0 is padded already.*give it an attention_mask"):
        only_batch([{"input_ids": padded["input_ids"]}], tokenizer=tokenizer)
    assert only_batch([padded], tokenizer=tokenizer)["num_items_in_batch"] == 3


@pytest.mark.parametrize("policy", [Fixed(2), Pack(12)], ids=repr)
@pytest.mark.parametrize("transform", [None, lambda example, rng: example], ids=["stored", "transformed"])
def test_each_source_of_a_mixture_keeps_its_own_targets(policy, transform):
    sources = {
        "plain": [{"input_ids": [1] * 4}] * 2,
        "labels": [{"input_ids": [2] * 4, "labels": [-100, -100, -100, 2], "attention_mask": [1] * 4}] * 2,
        "masks": [{"input_ids": [3] * 4, "completion_mask": [0, 0, 1, 1], "position_ids": [0, 1, 2, 3]}] * 2,
        "pairs": infeed.load([{"prompt": "\x04" * 3, "response": "\x04"}] * 2, tokenizer="bytes"),
    }
    found = []
    for step in Loader(infeed.mix(sources), policy, collate=CausalLM(), shards=2, transform=transform).steps():
        targets = [target for batch in step for _, target in contexts(batch)]
        assert {int(batch["num_items_in_batch"]) for batch in step} == {len(targets)}
        found += targets
    assert np.bincount(found).tolist() == [0, 6, 2, 4, 2]


def test_completing_the_examples_of_a_mixture_leaves_the_users_own_alone():
    plain, tuned = [{"input_ids": [1] * 4}], [{"input_ids": [2] * 4, "labels": [-100, -100, -100, 2]}]
    (batch,) = Loader(infeed.mix({"a": OnDemand(plain), "b": OnDemand(tuned)}), Pack(8), collate=CausalLM())
    assert sorted(target for _, target in contexts(batch)) == [1, 1, 1, 2]
    assert list(plain[0]) == ["input_ids"]


MASK = [0, 0, 1, 1, 1]
RENAMED = {"input_ids": "input_ids"}


@pytest.mark.parametrize(
    ("fields", "message", "remedy", "count"),
    [
        ({"mask": MASK}, "'mask' may say.*'loss_mask'", {"columns": RENAMED | {"loss_mask": "mask"}}, 3),
        ({"respMask": [1, 1]}, "'respMask' may say.*keep='respMask'", {"collate": CausalLM(keep="respMask")}, 4),
        ({"is_target": MASK}, "'is_target' has an entry", {"columns": RENAMED | {"loss_mask": "is_target"}}, 3),
        ({"target_ids": [6, 7, 8, -100, -100]}, "to 'labels'", {"columns": RENAMED | {"labels": "target_ids"}}, 3),
        (
            {"segment_ids": [1, 1, 2, 2, 0]},
            "to 'attention_mask'",
            {"columns": RENAMED | {"attention_mask": "segment_ids"}, "policy": Pack(5)},
            2,
        ),
        ({"response_mask": [1, 1]}, "2 entries in 'response_mask' and 5 tokens", {"columns": "input_ids"}, 4),
        ({"label_mask": "0 0 1 1 1"}, "'label_mask' must be a list of numbers", {"columns": "input_ids"}, 4),
        ({"token_weights": [0, 1, 1, 2, 1]}, "the weight 2", {"collate": CausalLM(keep="token_weights")}, 4),
        ({"sample_weight": 0.5}, "has 0.5 in 'sample_weight'", {"collate": CausalLM(keep="sample_weight")}, 4),
        ({"train": False}, "has False in 'train'", {"columns": "input_ids"}, 4),
        ({"skip_loss": True}, "has True in 'skip_loss'.*== 0", {"columns": "input_ids"}, 4),
        ({"prompt_len": 2}, "'prompt_len' says where a prompt ends", {"collate": CausalLM("all")}, 4),
        ({"shift_labels": [1, 2, 3, 4, -100]}, "not its next tokens", {"columns": "input_ids"}, 4),
        ({"seq_lengths": [3, 3]}, "'seq_lengths' do not fit its 5 tokens", {"columns": "input_ids"}, 4),
        ({"position_ids": [0, 1, 2, 0, 1]}, "is packed already.*Use Pack", {"policy": Pack(5)}, 3),
        ({"attention_mask": [1, 1, 1, 2, 2]}, "is packed already.*flat=True", {"collate": CausalLM(flat=True)}, 3),
    ],
)
def test_what_is_not_clear_is_refused_and_the_remedy_works(fields, message, remedy, count):
    data = [{"input_ids": IDS} | fields]
    with pytest.raises(ValueError, match=message):
        only_batch(data)
    assert only_batch(data, **remedy)["num_items_in_batch"] == count


def test_the_remedies_that_are_views_work():
    data = infeed.load([{"input_ids": IDS, "prompt_len": 2, "weight": weight} for weight in (1, 0)])
    data = data.assign(loss_mask=[np.arange(len(x["input_ids"])) >= x["prompt_len"] for x in data])
    with pytest.raises(ValueError, match="Example 1 has 0 in 'weight'"):
        only_batch(data)
    assert only_batch(data.select(data.column("weight") == 1))["labels"] == [[-100, -100, 7, 8, 9]]


def test_a_response_that_is_labelled_as_bad_is_not_learnt():
    rows = [{"prompt": "2+2=", "completion": answer, "label": answer == "4"} for answer in "45"]
    with pytest.raises(ValueError, match="Example 1 has False in 'label'"):
        only_batch(rows, tokenizer="bytes")


def test_ordinary_metadata_refuses_nothing():
    metadata = {"id": 7, "label": 0, "score": 0.3, "length": 5, "seq_lengths": 5, "split": "train", "loss": 2.5}
    metadata |= {
        "topics": [1, 2],
        "special_tokens_mask": [1, 0, 0, 0, 0],
        "logprobs": [-0.5] * 5,
        "weight": 1.0,
        "skip": False,
    }
    metadata |= {"mask": "none", "image_url": "a.png", "images": [], "audio": None, "token_type_ids": [0] * 5}
    assert only_batch([{"input_ids": IDS} | metadata]) == only_batch([IDS])


def test_a_list_of_metadata_under_pack_is_refused_and_the_remedies_work():
    data = [{"input_ids": IDS, "topics": [1, 2]}]
    with pytest.raises(ValueError, match=r"unplanned=\['topics'\], or leave them out with columns="):
        only_batch(data, Pack(5))
    assert only_batch(data, Pack(5), unplanned=["topics"]) == only_batch(data, Pack(5), columns="input_ids")
