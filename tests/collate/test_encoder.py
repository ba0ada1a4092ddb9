import json
import pickle

import numpy as np
import pytest
from corpora import OnDemand
from integrations.pretrained import BERT, ROBERTA, tokenizer_of

import infeed
from infeed import Encoder, Loader

WORDS = ["the", "quick", "fox", "jumps", "Ouagadougou", "[MASK]", "🙂"]  # The face is an unknown token.
TEXTS = ["", "🙂 🙂", "one", *(" ".join(np.random.default_rng(n).choice(WORDS, n)) for n in range(2, 40))]


@pytest.fixture(scope="module")
def data():
    return infeed.load(TEXTS, tokenizer=tokenizer_of(BERT))


@pytest.fixture(scope="module")
def masking():
    return Encoder(mask=0.15, tokenizer=tokenizer_of(BERT))


def hidden(data, policy, collate, **options):
    found = Loader(data, policy, collate=collate, **options).map(
        lambda x: (x["input_ids"], x["labels"]), per_token=True
    )
    return [(ids.tolist(), labels.tolist()) for ids, labels in found]


def listed(batches):
    return [{key: value.tolist() for key, value in batch.items()} for batch in batches]


def test_a_share_of_each_examples_ordinary_tokens_is_hidden(data, masking):
    specials = tokenizer_of(BERT).all_special_ids
    for example, (ids, labels) in zip(data, hidden(data, infeed.Pack(128), masking), strict=True):
        tokens, chosen = example["input_ids"], np.array(labels) != -100
        ordinary = ~np.isin(tokens, specials)
        assert np.where(chosen, labels, ids).tolist() == tokens.tolist()
        assert not chosen[~ordinary].any()
        assert chosen.sum() == min(max(1, round(0.15 * ordinary.sum())), ordinary.sum())


def test_every_place_is_as_likely_and_a_tenth_each_stays_or_is_replaced(masking):
    tokenizer = tokenizer_of(BERT)
    (batch,) = Loader([[101, *range(2000, 2020), 102]] * 4000, infeed.Fixed(4000), collate=masking)
    chosen = batch["labels"] != -100
    np.testing.assert_allclose(chosen.mean(axis=0)[1:-1], 0.15, atol=0.02)
    shown, meant = batch["input_ids"][chosen], batch["labels"][chosen]
    others = shown[(shown != meant) & (shown != tokenizer.mask_token_id)]
    assert [(shown == meant).mean(), len(others) / len(shown)] == pytest.approx([0.1, 0.1], abs=0.01)
    assert len(set(others)) > 0.9 * len(others)
    assert set(others) <= set(range(len(tokenizer))) - set(tokenizer.all_special_ids)


def test_the_draw_depends_on_seed_epoch_and_example_alone(data, masking):
    first = hidden(data, infeed.Pack(128, rows=2), masking)
    assert first == hidden(data, infeed.Buckets(256, shapes=2), masking, shards=3, shuffle=False)
    assert first == hidden(data, infeed.Fixed(5), pickle.loads(pickle.dumps(masking)), transform=lambda x, _: x)
    assert first != hidden(data, infeed.Pack(128, rows=2), masking, seed=1)
    loader = Loader(data, infeed.Fixed(len(data)), collate=masking, shuffle=False)
    (one,), (two,) = loader, loader
    assert ((one["labels"] != -100) & (two["labels"] != -100)).sum() < 0.3 * (one["labels"] != -100).sum()


@pytest.mark.parametrize("form", ["source", "stream", "mixture"])
def test_a_resumed_run_hides_the_same_tokens(data, masking, form):
    def make():
        sources = {
            "source": data,
            "stream": infeed.stream(TEXTS, window=20, tokenizer=tokenizer_of(BERT)),
            "mixture": infeed.mix({"a": data[:20], "b": data[20:]}),
        }
        return Loader(sources[form], infeed.Pack(256), collate=masking)

    loader, resumed = make(), make()
    list(loader)
    next(batches := iter(loader))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert listed(resumed) == listed(batches) != []


def examples_of(job):
    if job == "tags":
        return [{"words": text.split(), "tags": [1] * len(text.split())} for text in TEXTS]
    if job == "pairs":
        return [{"text": a, "text_pair": b} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]
    return [{"text": text, "label": 1} for text in TEXTS]


@pytest.mark.parametrize("kind", [list, OnDemand])
@pytest.mark.parametrize(
    "cut", [{"oversize": "truncate"}, {"oversize": "truncate", "keep": "end"}, {"oversize": "split"}], ids=str
)
@pytest.mark.parametrize("job", ["masked", "pairs", "tags", "classes"])
def test_every_rank_knows_the_labels_of_the_whole_step(masking, job, cut, kind):
    data = infeed.load(kind(examples_of(job)), tokenizer=tokenizer_of(BERT))
    policy = infeed.Fixed(4, max_length=32, **cut) if job == "classes" else infeed.Pack(32, rows=3, **cut)
    collate = masking if job in ("masked", "pairs") else Encoder()
    ranks = [Loader(data, policy, collate=collate, shards=infeed.Shards(rank=r, world_size=3)) for r in range(3)]
    for step in zip(*ranks, strict=True):
        counts = np.array([(batch["labels"] != -100).sum() for batch in step])
        assert [batch["num_items_in_batch"] for batch in step] == [max(counts.sum(), 1)] * 3
        np.testing.assert_allclose([batch["loss_weight"][0] for batch in step], counts / max(counts.sum(), 1), 1e-6)


def test_specs_hold_for_packed_items(data, masking):
    loader = Loader(data, infeed.Pack(128, rows=2), collate=masking)
    (specs,) = loader.specs()
    assert list(specs) == ["input_ids", "position_ids", "labels", "num_items_in_batch", "loss_weight"]
    for batch in loader:
        assert all((batch[key].shape, batch[key].dtype) == (spec.shape, spec.dtype) for key, spec in specs.items())


@pytest.mark.parametrize(
    ("label", "dtype", "rows"),
    [(True, np.int64, [1, -100]), (0.5, np.float32, [0.5, 0]), ([1], np.float32, [[1], [0]])],
)
def test_an_examples_label_has_the_type_that_its_loss_takes(label, dtype, rows):
    data = infeed.load([{"input_ids": [5, 6], "y": label}], fixed=["y"])
    (batch,) = Loader(data, infeed.Buckets(16, shapes=[(2, 8)]), collate=Encoder(labels="y"))
    assert (batch["labels"].dtype, batch["labels"].tolist()) == (dtype, rows)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ({"input_ids": [1], "label": 1}, {}, "reads only the first example of a packed row"),
        ({"query": [1], "passage": [2]}, {}, "cannot be packed"),
        ({"input_ids": [1, 0, 1], "attention_mask": [1, 0, 1]}, {}, "Example 0 has an attention_mask that hides"),
        ({"input_ids": [1], "tags": [1, 2]}, {"labels": "tags"}, "one entry for each token"),
        ({"input_ids": [1]}, {"labels": "y"}, "labels names 'y'"),
        ({"audio": [0.5]}, {}, "needs the field 'input_ids'"),
        ({"input_ids": [1]}, {"mask": 0.15}, "mask and tokenizer go together"),
        ({"input_ids": [1]}, {"mask": 15, "tokenizer": BERT}, "a share of the tokens"),
        ({"input_ids": [1]}, {"mask": 0.15, "tokenizer": "bytes"}, "has no mask token"),
    ],
)
def test_what_cannot_work_is_explained(example, options, message):
    data = infeed.load([example])
    with pytest.raises(ValueError, match=message):
        list(Loader(data, infeed.Pack((8,) * len(data.dims)), collate=Encoder(**options)))


def labels_of(data, policy=None, collate=None, **options):
    loader = Loader(data, policy or infeed.Fixed(len(data)), collate=collate or Encoder(), shuffle=False, **options)
    return [batch["labels"].tolist() for batch in loader]


def classes(*labels, name="label"):
    return [{"input_ids": [5, 6], name: label} for label in labels]


@pytest.mark.parametrize("kind", [list, OnDemand])
@pytest.mark.parametrize("mark", [-100, -1, None])
def test_an_unlabelled_example_is_no_target_and_no_rank_counts_it(mark, kind):
    data = infeed.load(kind(classes(0, mark, mark, mark, 1, 2)))
    own = [infeed.Shards(rank=rank, world_size=3) for rank in range(3)]
    step = [next(iter(Loader(data, infeed.Fixed(2), collate=Encoder(), shards=one, shuffle=False))) for one in own]
    assert sorted(label for batch in step for label in batch["labels"].tolist()) == [-100, -100, -100, 0, 1, 2]
    for batch in step:
        assert batch["num_items_in_batch"] == 3
        assert batch["loss_weight"][0] == pytest.approx((batch["labels"] >= 0).sum() / 3)


@pytest.mark.parametrize("given", [[1, -1], [-1, 0, 1], [-2, -1, 0, 2]])
def test_a_negative_class_that_may_be_a_scale_is_refused_and_either_remedy_works(given):
    data = infeed.load(classes(*given))
    with pytest.raises(ValueError, match=rf"has the class {min(given)} in 'label'.*np.unique.*np.where"):
        Loader(data, infeed.Fixed(4), collate=Encoder())
    column = data.column("label")
    assert labels_of(data.assign(label=np.unique(column, return_inverse=True)[1])) == [np.argsort(given).tolist()]
    assert labels_of(data.assign(label=np.where(column < 0, -100, column))) == [[n if n >= 0 else -100 for n in given]]


@pytest.mark.parametrize("collate", [Encoder(), infeed.Arrays()], ids=["Encoder", "Arrays"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_label_that_is_no_number_is_refused_at_once(collate, bad):
    data = infeed.load(classes(*[0.5] * 99, bad, name="labels"))
    with pytest.raises(ValueError, match=rf"Example 99 has {bad} in 'labels'.*isfinite"):
        Loader(data, infeed.Fixed(2), collate=collate)
    with pytest.raises(ValueError, match=rf"Example 99 has {bad} in 'labels'"):
        labels_of(OnDemand(list(data)), collate=collate)
    mended = data.filter(lambda example: np.isfinite(example["labels"]).all())
    assert labels_of(mended, collate=collate) == [[0.5] * 99]


def test_a_missing_score_is_refused_and_the_remedy_works():
    data = infeed.load(classes(0.5, None))
    with pytest.raises(ValueError, match="Example 1 has nothing in 'label'"):
        labels_of(data)
    assert labels_of(data.filter(lambda example: example["label"] is not None)) == [[0.5]]


@pytest.mark.parametrize("data", [classes(-100, -100), classes([-100, -1], name="labels")], ids=["classes", "tags"])
def test_data_without_any_label_is_refused_unless_the_field_is_left_out(data):
    with pytest.raises(ValueError, match=r"nothing to learn.*columns="):
        labels_of(data)
    assert list(Loader(infeed.load(data, columns="input_ids"), infeed.Fixed(2), collate=Encoder()))


@pytest.mark.parametrize("policy", [infeed.Fixed(1), infeed.Pack(3)], ids=repr)
def test_tags_under_another_name_are_learnt_or_must_be_named(policy):
    example = {"input_ids": [5, 6, 7], "ner_tags": [1, -1, 2]}
    assert labels_of([example], policy) == [[[1, -100, 2]]]
    with pytest.raises(ValueError, match=r"\['ner_tags', 'upos'\] may hold some.*labels='ner_tags'"):
        labels_of([example | {"upos": [3, 4, 5]}], policy)
    assert labels_of([example | {"upos": [3, 4, 5]}], policy, Encoder(labels="upos")) == [[[3, 4, 5]]]


def test_the_tags_of_padding_and_of_masked_tokens_are_not_learnt():
    example = {"input_ids": [5, 6, 7, 0], "labels": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 0]}
    data = [example | {"label_mask": [1, 0, 1, 1]}]
    assert labels_of(data) == labels_of(data, infeed.Pack(4)) == [[[1, -100, 3, -100]]]


def test_a_source_without_tags_or_types_may_be_mixed_with_one_that_has_them():
    tagged = [{"input_ids": [5, 6], "labels": [1, 2], "token_type_ids": [0, 1]}]
    (batch,) = Loader(infeed.concat([tagged, [[7, 8]]]), infeed.Fixed(2), collate=Encoder(), shuffle=False)
    assert (batch["labels"].tolist(), batch["token_type_ids"].tolist()) == ([[1, 2], [-100, -100]], [[0, 1], [0, 0]])


@pytest.mark.parametrize(
    "policy",
    [
        infeed.Fixed(2),
        infeed.Dynamic(64),
        infeed.Fixed(3, max_length=3, oversize="truncate"),
        infeed.Fixed(3, max_length=3, oversize="truncate", keep="end"),
        infeed.Pack(16, 3),
        infeed.Buckets(24, shapes=[(3, 8)]),
    ],
    ids=repr,
)
def test_an_encoder_gets_no_end_token_that_its_tokenizer_does_not_add(policy):
    texts, tokenizer = ["one two three four five", "six", "a b c"], tokenizer_of("openai-community/gpt2")

    def tokens(**options):
        loader = Loader(infeed.load(texts, tokenizer=tokenizer, **options), policy, collate=Encoder(), shuffle=False)
        found = [ids.tolist() for ids in loader.map(lambda batch: batch["input_ids"], per_token=True)]
        return found, max(batch["input_ids"].shape[1] for batch in loader)

    assert tokens() == tokens(eos=False)
    assert {ids[-1] for ids in tokens(eos=True)[0]} == {tokenizer.eos_token_id}


def test_classes_by_name_and_another_tokenizer_are_refused(data):
    with pytest.raises(ValueError, match="Number the classes"):
        list(Loader([{"input_ids": [1], "label": "yes"}], infeed.Fixed(1), collate=Encoder()))
    with pytest.raises(ValueError, match="tokenised by google-bert"):
        Loader(data, infeed.Fixed(1), collate=Encoder(mask=0.15, tokenizer=tokenizer_of(ROBERTA)))
