"""The command line, as its users run it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import infeed

SIZES = np.random.default_rng(0).integers(1, 200, 300)


@pytest.fixture(autouse=True)
def files(run):
    Path("texts.jsonl").write_text("".join(json.dumps({"text": "a" * n}) + "\n" for n in SIZES))
    np.save("sizes.npy", SIZES)


@pytest.mark.parametrize(
    ("options", "policy", "more"),
    [
        ("--pack 128 --oversize truncate", infeed.Pack(128, oversize="truncate"), {}),
        ("--pack 256 --budget 1024 --max-segments 2", infeed.Pack(256, 4, 2), {}),
        ("--pack 256 --rows 2 --shards 4 --remainder drop", infeed.Pack(256, 2), {"shards": 4, "remainder": "drop"}),
        ("--pack 128 --oversize truncate --keep end", infeed.Pack(128, oversize="truncate", keep="end"), {}),
        ("--dynamic --budget 900 --per-step 32 --shards 2", infeed.Dynamic(900), {"per_step": 32, "shards": 2}),
        ("--buckets 3 --budget 900 --rows 9", infeed.Buckets(900, 3, max_rows=9), {}),
        (
            "--dynamic --max-length 50 --oversize drop --seed 3",
            infeed.Dynamic(16384, max_length=50, oversize="drop"),
            {"seed": 3},
        ),
    ],
)
def test_json_is_the_report_of_the_plan_that_python_makes(run, options, policy, more):
    status, output, _ = run(f"plan texts.jsonl --tokenizer bytes --json {options}")
    found, plan = json.loads(output), infeed.plan(SIZES, policy, **more)
    assert (status, found["python"]) == (0, f"infeed.{policy!r}")
    assert vars(plan.report()).items() <= found.items()
    assert list(map(tuple, found["shape_list"])) == list(plan.shapes)


@pytest.mark.parametrize(
    "options", ["", "--budget 128 --oversize split --shards 2", "--rows 7 --budget 2048", "--per-step 50"]
)
def test_the_comparison_prints_python_that_gives_what_the_table_says(run, options):
    lines = run(f"plan texts.jsonl --tokenizer bytes {options}")[1].splitlines()
    policies = json.loads(run(f"plan texts.jsonl --tokenizer bytes --json {options}")[1])["policies"]
    assert [entry["policy"] for entry in policies] == ["Fixed", "Dynamic", "Buckets", "Pack"]
    names = {"infeed": infeed}
    exec(lines[-5], names)
    for entry, code in zip(policies, lines[-4:], strict=True):
        exec(code, names)
        report = names["loader"].plan.report()
        row = next(line.split() for line in lines if line.startswith(entry["policy"]))
        assert (report.fill, str(report.steps), str(report.shapes)) == (entry["fill"], row[2], row[3])
        assert entry["saving"] == pytest.approx(1 - policies[0]["fill"] / report.fill)


@pytest.mark.parametrize("sizes", [[0], [5], [0, 0, 0], [3, 70_000], [[3, 0], [9, 0]], [[300, 2], [7, 40_000]]])
def test_the_defaults_lose_nothing_of_any_data(run, sizes):
    np.save("odd.npy", sizes)
    for entry in json.loads(run("plan odd.npy --json")[1])["policies"]:
        assert entry["real_cells"] == np.sum(sizes)
    assert run("plan odd.npy")[0] == 0


def test_pack_shows_its_gap_to_the_lower_bound(run):
    report = infeed.plan(SIZES, infeed.Pack(200)).report()
    line = next(line for line in run("plan sizes.npy --pack 200")[1].splitlines() if line.startswith("Packing"))
    assert f"{report.rows} rows" in line
    assert "lower bound" in line
    assert str(report.rows_lower_bound) in line


def test_sizes_histograms_and_prepared_data_plan_alike(run):
    rows = "".join(f"{length};{count}\r\n" for length, count in enumerate(np.bincount(SIZES)))
    Path("H.CSV").write_bytes(f"\ufeffLengths of May\r\n\r\nLength;Count\r\n{rows}".encode())
    assert "300 examples" in run("prepare texts.jsonl --tokenizer bytes -o out")[1]
    found = [json.loads(run(f"plan {data} --buckets 4 --json")[1]) for data in ("sizes.npy", "H.CSV", "out")]
    assert {(entry["examples"], entry["fill"]) for entry in found} == {(300, found[0]["fill"])}


def test_columns_aligned_files_and_dimensions_can_be_named(run):
    Path("a.csv").write_text("q,a\nabc,de\n")
    Path("g.jsonl").write_text('{"x": [1, 2], "y": [3, 4], "box": [0, 0, 1]}\n')
    for data, dims, cells in [
        ("a.csv --tokenizer bytes --column prompt=q --column response=a", ["input_ids"], 5),
        ("a.csv --tokenizer bytes --tokenize q --tokenize a --pack 8,8", ["q", "a"], 5),
        ("en=a.csv.en de=a.csv.en --tokenizer bytes", ["en", "de"], 4),
        ("g.jsonl --dim nodes=x,y --fixed box", ["nodes"], 2),
    ]:
        Path("a.csv.en").write_text("hi\n")
        found = json.loads(run(f"plan {data} --json")[1])
        assert (found["dims"], found["real_cells"]) == (dims, cells)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan missing.jsonl", "There is no file or folder 'missing.jsonl'"),
        ("plan texts.jsonl", "--tokenizer"),
        ("plan texts.jsonl --tokenizer .", "Cannot open the tokenizer"),
        ("plan texts.jsonl --tokenizer bytes --fixed typo", "'typo'"),
        ("show texts.jsonl --tokenizer bytes --fixed typo", "'typo'"),
        ("plan sizes.npy --pack 8", "--oversize"),
        ("plan sizes.npy --buckets 2 --budget 4", "too small for one row"),
        ("plan sizes.npy --pack 8 --dynamic", "Give one of"),
        ("plan sizes.npy --pack 0", "--pack takes a length"),
        ("plan sizes.npy --pack 8,8", "1 dimension"),
        ("plan sizes.npy --oversize cut", "--oversize must be"),
        ("plan sizes.npy --keep end", "Add --oversize truncate"),
        ("plan sizes.npy --plot a.txt", ".png"),
        ("plan sizes.npy --tokenizer bytes", "sizes only"),
        ("plan pickled.npy", "pickled.npy is not an array of numbers"),
        ("plan empty.npy", "empty.npy is not an array of numbers"),
        ("plan negative.npy", "negative.npy: Example 1 has the size -1"),
        ("plan half.csv", "half.csv, line 3: count is '1.5'"),
        ("plan vast.csv", "more than the limit"),
        ("prepare texts.jsonl --tokenizer bytes -o .", "does not hold prepared data"),
        ("cache clear abc", "No entry"),
    ],
)
def test_bad_input_gives_one_message_and_a_failing_status(run, line, message):
    np.save("pickled.npy", np.array([{}]))
    np.save("negative.npy", [1, -1])
    Path("empty.npy").touch()
    Path("half.csv").write_text("length,count\n1,1\n2,1.5\n")
    Path("vast.csv").write_text("length,count\n1,2000000000\n")
    status, output, errors = run(line)
    assert (status, output) == (1, "")
    assert errors.startswith("Error: ")
    assert message in errors


def test_names_stay_text_on_the_terminal_and_in_the_plot(run):
    name, field = r"[bold]:smile:$\nope$.jsonl", "[/red]$\\x^$\x1b[2J"
    Path(name).write_text(json.dumps({field: [1, 2]}))
    output = run("plan --plot a.svg", name)[1]
    assert name in output
    assert "[/red]$\\x^$\\x1b[2J" in output
    assert name in run("cache")[1]
    assert name in Path("a.svg").read_text()


@pytest.mark.parametrize("options", ["", "--pack 100 --oversize truncate"])
def test_the_plot_has_its_three_panels(run, options):
    assert json.loads(run(f"plan sizes.npy --json --plot a.svg {options}")[1])["examples"] == 300
    picture = Path("a.svg").read_text()
    assert all(title in picture for title in ("Sizes", "Fill against the number of shapes", "Where the cells go"))


def test_the_cache_is_listed_and_cleared_without_touching_other_files(run, cache_folder):
    (cache_folder / "data").mkdir()
    (cache_folder / "data" / "mine.txt").write_text("mine")
    run(f"prepare texts.jsonl --tokenizer bytes -o {cache_folder}/kept")
    run("plan texts.jsonl --tokenizer bytes --dynamic")
    run("plan texts.jsonl --tokenizer bytes --tokenize text --dynamic")
    first, second = json.loads(run("cache --json")[1])
    assert (first["source"], first["examples"], first["tokenizer"]) == ("texts.jsonl", 300, "bytes")
    run("cache clear", first["key"][:12])
    assert json.loads(run("cache list --json")[1]) == [second]
    run("cache clear")
    assert json.loads(run("cache --json")[1]) == []
    assert (cache_folder / "data" / "mine.txt").exists()
    assert len(infeed.load(cache_folder / "kept")) == 300


def test_progress_goes_to_standard_error(run, monkeypatch):
    monkeypatch.setattr("infeed.readers.reporting._QUIET", 0)
    _, output, errors = run("plan texts.jsonl --tokenizer bytes --dynamic --json")
    assert "Preparing: 100%, 300 examples" in errors
    assert json.loads(output)["examples"] == 300


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "infeed", "--help"], capture_output=True, text=True
    )
    assert "prepare" in done.stdout
    assert not {"numpy", "numba", "pyarrow"} & set(done.stderr.split())


def test_the_demo_compares_the_policies_and_runs_an_epoch():
    demo = Path(__file__).parents[2] / "examples" / "demo.py"
    output = subprocess.run([sys.executable, demo], capture_output=True, text=True, check=True).stdout
    assert "Saving over Fixed" in output
    assert "tokens a second" in output


def test_split_and_the_options_of_chats_reach_the_data(run):
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    Path("set").mkdir()
    for name, count in [("train", 1), ("test", 5)]:
        Path(f"set/{name}.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * count)
    Path("t.jinja").write_text("{{ lead }}{% for m in messages %}{{ m.content }};{% endfor %}")
    line = "set --tokenizer bytes --split train --each-turn --chat-template t.jinja --chat-template-kwargs"
    assert run(f"prepare -o out {line}", '{"lead": "123"}')[0] == 0
    assert infeed.load("out").sizes.tolist() == [len("123a;a;"), len("123a;a;a;a;")]
    assert json.loads(run(f"plan --json --dynamic {line}", "{}")[1])["examples"] == 2
    status, _, errors = run(f"plan {line}", "[1]")
    assert (status, "takes a JSON object" in errors) == (1, True)


def test_a_line_break_in_a_name_adds_no_line_to_the_report(run):
    Path("a\nFill.ids").write_text("1 2\n")
    assert run("plan --dynamic", "a\nFill.ids")[1].startswith("a\\nFill.ids: 1 examples")


@pytest.mark.parametrize("command", ["plan --dynamic", "show", "prepare -o out"])
def test_a_bad_record_is_an_error_or_on_request_is_skipped_and_listed(run, command):
    Path("bad.jsonl").write_text('{"text": "ab"}\n{"text": \n{"text": "cd"}\n')
    assert run(f"{command} bad.jsonl --tokenizer bytes")[0] == 1
    status, _, errors = run(f"{command} bad.jsonl --tokenizer bytes --on-error skip")
    assert (status, errors.startswith("Warning"), "line 2" in errors) == (0, True, True)


def test_urls_and_options_reach_load_untouched_and_no_credential_is_printed(run, monkeypatch):
    calls, urls = [], ["memory://me:secret@bucket//a=1/*.jsonl?sig=secret", "memory://bucket/b/"]

    def load(*data, **options):
        calls.append((*data, options))
        return infeed.load([[1, 2]])

    monkeypatch.setattr("infeed.cli.inputs.load", load)
    for data in (urls[:1], urls, [f"web={urls[0]}", "--mix"]):
        status, output, errors = run("plan --dynamic --storage-options", '{"key": "secret"}', *data)
        assert (status, "secret" in output + errors) == (0, False)
        assert "storage_options=storage_options" in output
    assert calls == [(data, {"storage_options": {"key": "secret"}}) for data in (urls[0], urls, urls[0])]
    status, _, errors = run("plan texts.jsonl --storage-options", '{"key": "secret"')
    assert (status, "secret" in errors) == (1, False)


@pytest.mark.parametrize(
    "arguments",
    [
        ["URL"],
        ["cache", "URL"],
        ["cache", "list", "URL"],
        ["cache", "clear", "URL"],
        ["cache", "list", "JSON"],
        ["plan", "URL", "--budget", "URL"],
        ["plan", "URL", "--budget=JSON"],
        ["plan", "URL", "--pack", "URL"],
        ["plan", "URL", "--plot", "URL"],
        ["plan", "URL", "--chat-template", "URL"],
        ["plan", "a=URL", "URL"],
        ["plan", "a=URL", "--weight", "a" * 56 + "=URL"],
        ["plan", "URL", "--mix"],
        ["plan", "JSON"],
        ["plan", "JSON,"],
        ["show", "texts.jsonl", "--tokenizer", "bytes", "--column", "URL"],
        ["prepare", "texts.jsonl", "--engine", "JSON", "-o", "URL"],
    ],
)
@pytest.mark.parametrize("url", ["memory://me:opensesame@bucket/a.jsonl", "memory://bucket/a.jsonl?sig=opensesame"])
def test_no_mistake_prints_a_credential(run, arguments, url):
    status, output, errors = run(
        "", *(a.replace("URL", url).replace("JSON", '{"key": "opensesame"}') for a in arguments)
    )
    assert (bool(status), "Error" in errors, "Traceback" in errors) == (True, True, False)
    assert "open" not in output + errors


def test_a_traceback_and_the_log_of_a_library_show_no_credential(run, monkeypatch):
    def load(data, storage_options):
        print(f"Opening {data}", file=sys.stderr)
        raise RuntimeError(f"{data} refused {storage_options}")

    monkeypatch.setattr("infeed.cli.inputs.load", load)
    status, _, errors = run("plan memory://me:opensesame@bucket/a.jsonl --storage-options", '{"key": "swordfish"}')
    assert (status, "Traceback" in errors, errors.count("memory://bucket/a.jsonl")) == (1, True, 2)
    assert not any(secret in errors for secret in ("opensesame", "swordfish"))


def test_a_url_in_the_text_of_an_example_is_shown_as_it_is(run, write):
    write("links.jsonl", [{"text": "See https://me@example.org/find?q=tea"}])
    assert "https://me@example.org/find?q=tea" in run("show links.jsonl --tokenizer bytes")[1]


def test_data_is_prepared_at_a_url_and_then_planned_and_shown_there(run, tmp_path):
    here = tmp_path.as_uri()
    assert "engine" in run("prepare texts.jsonl --tokenizer bytes -o out --engine steam")[2]
    line = (
        f"prepare {here}/t*.jsonl {here}/texts.jsonl --tokenizer bytes -o {here}/out --engine local --storage-options"
    )
    status, output, errors = run(line, '{"key": "secret"}')
    assert (status, "600 examples" in output, "secret" in output + errors) == (0, True, False)
    assert json.loads(run(f"plan {here}/out --dynamic --json")[1])["real_cells"] == 2 * SIZES.sum()
    assert "a" * (SIZES[0] - 1) in run(f"show {here}/out --tokenizer bytes -n 1")[1]
    assert "300 examples" in run(f"plan {here}/texts.jsonl --tokenizer bytes")[1]
