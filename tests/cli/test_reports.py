"""What `infeed plan` says of targets, of prefixes and of mixtures."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers

import infeed

TOML = """total = 1e15
tokenizer = "bytes"
[sources.web]
data = "web.jsonl"
weight = 3
[sources.code]
data = ["bod*"]
weight = 1
columns = { text = "body" }
"""


def planned(run, line):
    status, output, errors = run(f"plan --json {line}")
    assert status == 0, errors
    return json.loads(output)


@pytest.fixture
def sources(write):
    write("web.jsonl", [{"text": "w" * (5 + i % 11)} for i in range(220)])
    write("code.jsonl", [{"text": "c" * 30}] * 10)
    write("bodies.jsonl", [{"body": "c" * 30}] * 10)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("--pack 16 --no-eos", (5, 5 / 13, 0, 2, 2)),
        ("--pack 16", (7, 7 / 15, 0, 2, 0)),
        ("--pack 5 --no-eos --oversize truncate", (3, 3 / 10, 1, 1, 1)),
        ("--pack 5 --eos --oversize truncate --keep end", (6, 6 / 10, 0, 2, 0)),
    ],
)
def test_targets_and_replies_without_a_stop_are_counted(run, write, options, wanted):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "</s>": 1}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained("tokenizer")
    write("a.jsonl", [{"prompt": "aa", "response": "aaaa"}, {"prompt": "aaaaaa", "response": "a"}])
    line = f"a.jsonl --tokenizer tokenizer {options}"
    found = planned(run, line)
    keys = "targets", "target_share", "examples_without_targets", "replies", "replies_without_stop"
    assert tuple(found[key] for key in keys) == wanted
    words = " ".join(run(f"plan {line}")[1].split())
    assert f"{wanted[1]:.2%} of the tokens" in words
    assert f"Examples without targets {wanted[2]} Replies without a stop token {wanted[4]} of {wanted[3]}" in words


def test_repeated_prefixes_are_counted_wherever_they_are_in_the_file(run, write):
    write("a.jsonl", [{"text": text} for text in ("abcx", "zz", "abcy", "ab")])
    assert planned(run, "a.jsonl --tokenizer bytes")["repeated_prefix_share"] == 5 / 12
    assert "Repeated prefixes: 41.67% of the tokens\n" in run("plan a.jsonl --tokenizer bytes --dynamic")[1]


def test_both_sides_of_a_pair_count_for_repeated_prefixes(run, write):
    write(
        "a.jsonl", [{"prompt": "abc", "chosen": "x", "rejected": "yz"}, {"prompt": "a", "chosen": "1", "rejected": "2"}]
    )
    assert planned(run, "a.jsonl --tokenizer bytes --no-eos --dynamic")["repeated_prefix_share"] == 5 / 13


def test_of_a_large_file_the_report_says_how_much_was_compared(run, write, monkeypatch):
    monkeypatch.setattr("infeed.cli.report._MOST_COMPARED_TOKENS", 13)
    write("a.jsonl", [{"input_ids": [1, 2, at]} for at in range(9)])
    assert "50.00% of the tokens of the first 4 examples" in run("plan a.jsonl --dynamic")[1]


@pytest.mark.parametrize("record", [{"frames": [1, 2]}, {"input_ids": [0.5, 1.5]}])
def test_data_without_tokens_has_no_count_of_prefixes(run, write, record):
    write("a.jsonl", [record])
    assert planned(run, "a.jsonl --dynamic")["repeated_prefix_share"] is None


def test_nested_fields_are_named_with_dots(run, write):
    write("a.jsonl", [{"translation": {"de": "Hallo", "en": "Hi"}, "meta": {"body": "abc"}}])
    both = planned(run, "a.jsonl --tokenizer bytes --tokenize translation.en --tokenize translation.de --dynamic")
    one = planned(run, "a.jsonl --tokenizer bytes --column text=meta.body --dynamic")
    assert (both["real_cells"], one["real_cells"]) == (7, 3)


def test_data_for_a_classifier_has_no_count_of_targets(run, write):
    write("a.jsonl", [{"input_ids": [1, 2], "labels": 1}])
    assert planned(run, "a.jsonl --dynamic")["target_share"] is None


@pytest.mark.parametrize(
    "options", ["--pack 64", "--pack 12 --oversize truncate", "--dynamic --by examples --total 500"]
)
def test_a_mixture_is_reported_as_the_printed_python_runs_it(run, sources, options):
    line = f"web=web.jsonl code=code.jsonl --weight web=0.8 --weight code=0.2 --total 4e3 --tokenizer bytes {options}"
    found, output, names = planned(run, line), run(f"plan {line}")[1], {"infeed": infeed}
    exec(output[output.index("data = ") :], names)
    list(names["loader"])
    for source in found["sources"]:
        consumed = names["loader"].consumed()[source["name"]]
        assert source["tokens"] == pytest.approx(consumed.tokens, rel=0.03)
        assert source["passes"] == pytest.approx(consumed.examples / source["examples"], rel=0.03)
        assert f"{source['tokens']:,}" in next(
            row for row in output.splitlines() if row.startswith(source["name"] + " ")
        )
    assert "first window" in output


def test_a_file_gives_the_same_mixture_as_arguments_however_long_it_is(run, sources):
    Path("mix.toml").write_bytes(("\ufeff" + TOML).replace("\n", "\r\n").encode())
    listed = {"web": {"data": "web.jsonl", "weight": 3}, "code": {"data": "code.jsonl", "weight": 1}}
    Path("mix.json").write_text(json.dumps({"total": 10**15, "sources": listed}))
    found = planned(run, "mix.toml --pack 64")
    assert [(one["share"], one["tokens"]) for one in found["sources"]] == [(0.75, 75 * 10**13), (0.25, 25 * 10**13)]
    assert (found["covers"], found["dropped"]) == ("first window", 0)
    assert planned(run, "mix.json --mix --tokenizer bytes --pack 64") == found
    assert len(planned(run, "web=web.jsonl code=code.jsonl --mix --tokenizer bytes")["policies"]) == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight = 3", "wieght = 3", "source 'web', has the unknown key 'wieght'. Write weight"),
        ("weight = 3", 'weight = "75%"', "has a text for 'weight'. Make it a number"),
        ("weight = 3", "weight = 0,7", "not valid TOML"),
        ("weight = 3", "", "differs in ['web']"),
        ("web.jsonl", "lost.jsonl", "In the source 'web': There is no file"),
        ('data = "web.jsonl"', "", "source 'web', needs 'data'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_fault(run, sources, old, new, message):
    Path("mix.toml").write_text(TOML.replace(old, new))
    status, output, errors = run("plan mix.toml")
    assert (status, output) == (1, "")
    assert message in errors
