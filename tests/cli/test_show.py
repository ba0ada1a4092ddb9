"""`infeed show` and `infeed.show`."""

import re
from html import unescape

import numpy as np
import pytest
import tokenizers
import transformers

import infeed

ROWS = [{"prompt": "ab", "response": "cde"}, {"prompt": "f", "response": "gh"}, {"prompt": "ijk", "response": "l"}]


def texts(shown):
    return [line[4:] for line in str(shown).splitlines() if line.startswith("  | ")]


def first_batch(rows, policy, collate, tokenizer="bytes", **options):
    return next(iter(infeed.Loader(infeed.load(rows, tokenizer=tokenizer), policy, collate=collate, **options)))


@pytest.mark.parametrize("to", [None, "torch", "jax"])
@pytest.mark.parametrize("policy", [infeed.Fixed(4), infeed.Pack(9, 3)], ids=repr)
@pytest.mark.parametrize(
    "collate",
    [
        infeed.CausalLM(),
        infeed.CausalLM(shift=True),
        infeed.CausalLM(flat=True),
        infeed.CausalLM(segment_ids=True),
        infeed.Arrays(),
        infeed.Arrays(side="left"),
    ],
)
def test_every_form_of_batch_shows_the_same_examples_and_all_its_padding(collate, policy, to, capsys):
    rows = [
        {"input_ids": list((p + r).encode()), "loss_mask": [0] * len(p) + [1] * len(r)}
        for p, r in map(dict.values, ROWS)
    ]
    batch = first_batch(rows, policy, collate, None, to=to)
    shown = infeed.show(batch, "bytes")
    assert capsys.readouterr().out == f"{shown}\n"
    assert sorted(texts(shown)) == ["ab⟦cde⟧", "f⟦gh⟧", "ijk⟦l⟧"]
    assert sum(map(int, re.findall(r"Padding: (\d+)", str(shown)))) == np.prod(batch["input_ids"].shape) - 12


def test_stacked_devices_pairs_and_translations_are_shown():
    stacked = first_batch(ROWS, infeed.Pack(9), infeed.CausalLM(), shards=infeed.Shards(devices=2, stack=True))
    assert len(texts(infeed.show(stacked, "bytes"))) == 3
    for policy in (infeed.Fixed(2), infeed.Pack(8)):
        pair = first_batch([{"prompt": "a", "chosen": "bc", "rejected": "d"}], policy, infeed.Preference())
        assert texts(shown := infeed.show(pair, "bytes")) == ["a⟦bc⟧", "a⟦d⟧"]
        assert "Row 0, rejected" in str(shown)
    named = infeed.load([{"input_ids": [97]}] * 2, dims={"tokens": ["input_ids"]})
    assert texts(infeed.show(next(iter(infeed.Loader(named, infeed.Pack(4)))), "bytes")) == ["a", "a"]
    data = infeed.load([{"en": "one", "de": "uno"}], tokenizer="bytes", tokenize=["en", "de"])
    for collate, wanted in [(infeed.Seq2Seq(), ["one", "⟦uno⟧"]), (infeed.Arrays(), ["one", "uno"])]:
        assert texts(infeed.show(next(iter(infeed.Loader(data, infeed.Fixed(2), collate=collate))), "bytes")) == wanted


def bytewise():
    """As SentencePiece does it: spaces become marks, and unknown characters a token for each byte."""
    tokens = ["<s>", "</s>", "\u2581", *"ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(tokens[:2])
    return backend


@pytest.mark.parametrize("kind", ["bytes", "bare", "wrapped", "folder", "python"])
def test_characters_come_out_whole_wherever_the_targets_begin(kind, tmp_path):
    tokenizer = {"bytes": "bytes", "bare": bytewise(), "python": transformers.ByT5Tokenizer()}.get(kind)
    tokenizer = tokenizer or transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise(), eos_token="</s>")
    if kind == "folder":
        tokenizer.save_pretrained(tmp_path)
        tokenizer = tmp_path
    text = "a é" + "日本🙂" * 3 + " b</s>"
    ids = infeed.load([{"text": text}], tokenizer=tokenizer)[0]["input_ids"]
    for first in range(1, len(ids), 1 + 9 * (kind == "folder")):
        batch = {"input_ids": ids[None], "labels": np.where(np.arange(len(ids)) < first, -100, ids)[None]}
        (line,) = texts(infeed.show(batch, tokenizer))
        assert line.replace("⟦", "", 1) == text + "⟧"


def test_an_id_that_the_tokenizer_lacks_is_spelt_out():
    assert texts(infeed.show({"input_ids": np.array([97, 999, 98])}, "bytes")) == ["a<id 999>b"]
    with pytest.raises(ValueError, match="no tokens to show"):
        infeed.show({"x": np.zeros((2, 2))}, "bytes")


def test_text_stays_text_in_a_terminal_and_on_a_page(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    rows = [{"prompt": "[bold]<script>&amp;\x1b[2J\r\u202e⟦", "response": "x\nRow 7"}]
    shown = infeed.show(first_batch(rows, infeed.Fixed(1), infeed.CausalLM()), "bytes")
    assert texts(shown) == [r"[bold]<script>&amp;\x1b[2J\r\u202e\u27e6⟦x\n", "Row 7⟧"]
    coloured, page = capsys.readouterr().out, shown._repr_html_()
    assert re.sub(r"\x1b\[[\d;]+m", "", coloured) == f"{shown}\n" != coloured
    assert set(re.findall(r"</?(\w+)", page)) == {"pre", "span"}
    assert unescape(re.sub("<[^>]*>", "", page)) == str(shown)


@pytest.mark.parametrize(
    ("options", "wanted", "note"),
    [
        ("", ["ab⟦cde⟧", "f⟦gh⟧", "ijk⟦l⟧"], "Example 2: 4 token(s), 1 target(s)"),
        ("--first 1 -n 1 --pack 8", ["f⟦gh⟧"], "Example 1: 3 token(s), 2 target(s)\n  | f⟦gh⟧\n  Padding: 5"),
        ("-n 1 --pack 3", ["ab⟦c⟧"], "⟧\n  Cut: 2 token(s) after"),
        ("-n 1 --max-length 4 --keep end", ["b⟦cde⟧"], "Cut: 1 token(s) before this\n  | b"),
    ],
)
def test_the_command_names_examples_and_shows_their_cuts(run, write, options, wanted, note):
    write("a.jsonl", ROWS)
    run("prepare a.jsonl --tokenizer bytes -o out")
    for data in ("a.jsonl --tokenizer bytes", "out", "out --tokenizer bytes"):
        status, output, _ = run(f"show {data} {options}")
        assert (status, texts(output)) == (0, wanted)
        assert note in output


def test_the_command_shows_pairs_and_aligned_fields_and_says_what_it_lacks(run, write):
    write("p.jsonl", [{"prompt": "a", "chosen": "bc", "rejected": "d"}])
    write("ids.jsonl", [{"input_ids": [104, 105], "labels": 1}])
    assert texts(run("show p.jsonl --tokenizer bytes --pack 4")[1]) == ["a⟦bc⟧", "a⟦d⟧"]
    assert texts(run("show p.jsonl --tokenizer bytes --tokenize prompt --tokenize chosen")[1]) == ["a", "bc"]
    assert texts(run("show ids.jsonl --tokenizer bytes")[1]) == ["hi"]
    assert "Pass --tokenizer" in run("show ids.jsonl")[2]
    assert "from 0 to 0" in run("show p.jsonl --tokenizer bytes --first 1")[2]
