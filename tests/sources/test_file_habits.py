"""Numbers among words, lines, folders and compression: read rightly, or with a message that names the cause."""

import gzip
import json
import os
import sys
import warnings
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from corpora import ARROW_SORTS_KEYS

import infeed
from infeed.readers.records import MAX_RECORD

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def texts(source, name="input_ids"):
    return [bytes(example[name].tolist()).decode() for example in source]


def load(data, **options):
    return infeed.load(data, tokenizer="bytes", **options)


def sheet(write, cells, delimiter=",", name="y"):
    return write("a.csv", f"text{delimiter}{name}\n" + "".join(f"t{delimiter}{cell}\n" for cell in cells))


def test_nan_infinity_and_a_bare_point_are_numbers(write):
    column = load(sheet(write, ["1", "NaN", "-inf", ".5"])).column("y")
    np.testing.assert_array_equal(column, [1, np.nan, -np.inf, 0.5], strict=True)


@pytest.mark.parametrize(
    ("cells", "line", "held"),
    [
        (["0.5", "n/a"], 3, None),
        (["-", "NULL", "0.5"], 2, None),
        (["kg", "0.5", "2"], 2, "kg"),
        (["0.5", "2", "3 rows"], 4, "3 rows"),
    ],
)
def test_a_missing_number_or_a_word_among_labels_is_a_fault_of_its_row(cells, line, held, write):
    name = "y" if held is None else "label"
    source = load(sheet(write, cells, name=name))
    assert (source[cells.index("0.5")][name], source[line - 2][name]) == (0.5, held)
    with pytest.raises(ValueError, match=f"line {line}: field '{name}'"):
        source.column(name)


@pytest.mark.parametrize(("numbers", "words"), [(1, 50), (19, 30), (20, 30), (30, 30), (500, 1)])
def test_a_column_with_a_word_is_text_at_any_share_and_in_any_order(numbers, words, write):
    warnings.filterwarnings("ignore", ".*not a plain number")
    for order in (1, -1):
        cells = (["1.50"] * numbers + ["few"] * words)[::order]
        assert load(sheet(write, cells)).column("y").tolist() == cells


@pytest.mark.parametrize("title", ["", "Clips\n", "Made by,Ann\nFrom,radio\n\n"])
@pytest.mark.parametrize("rows", [1, 2, 60])
def test_the_header_is_found_without_a_known_name_and_no_row_of_data_is_taken_for_it(title, rows, write):
    source = infeed.load(write("a.csv", f"{title}path,kind,n\n" + "a.wav,text,3\n" * rows), sizes="n")
    assert source.sizes.tolist() == [3] * rows


@pytest.mark.parametrize(
    ("cells", "cause"), [(["0,5", "2"], "decimal comma"), (["5%", "7%"], "plain number"), (["1", "b"], "plain number")]
)
def test_what_may_be_numbers_stays_text_with_a_warning_also_from_the_cache(cells, cause, write):
    for _ in range(2):
        with pytest.warns(UserWarning, match=rf"a\.csv, line \d: column 'y'.*{cause}"):
            assert load(sheet(write, cells, "\t")).column("y").tolist() == cells


def test_a_number_with_separators_leaves_the_decimal_commas_beside_it_alone(write):
    with pytest.warns(UserWarning, match="line 3.*more than one way"):
        assert [example["y"] for example in load(sheet(write, ["0,5", "1.234,5", "2"], ";"))] == [0.5, "1.234,5", 2]


def test_a_large_whole_number_among_fractions_is_not_rounded(write):
    assert [example["y"] for example in load(sheet(write, [2**53 + 1, 0.5]))] == [2**53 + 1, 0.5]


@pytest.mark.parametrize("cells", [["007", "8", "9"], ["yes", "no", "1"], ["NA", "nan"]])
def test_names_and_words_are_text_without_a_warning(cells, write):
    assert load(sheet(write, cells)).column("y").tolist() == cells


def test_a_last_row_of_totals_is_a_bad_record_and_the_same_word_elsewhere_is_an_example(write):
    with pytest.warns(UserWarning, match="line 4: looks like a row of totals"):
        assert texts(load(write("a.csv", "text,y\na,1\nb,2\nTotal,3\n"), on_error="skip")) == ["a", "b"]
    assert texts(load(write("b.csv", "text,y\nTotal,3\na,1\n"))) == ["Total", "a"]
    assert texts(load(write("c.csv", "text,y\nsum,noun\ntotal,noun\n"))) == ["sum", "total"]
    assert texts(load(write("d.csv", "text\ntext\ntotal\n"))) == ["text", "total"]


def test_a_data_file_is_read_whatever_it_is_called_and_notes_are_not(write, tmp_path):
    for name in ("desktop.jsonl", "license.jsonl", "readme.json", "thumbs.jsonl"):
        write(f"d/{name}", [{"text": name}])
    for name in ("README.md", "readme.txt", "LICENSE", "license.txt", "requirements.txt", "desktop.ini", "Thumbs.db"):
        write(f"d/{name}", "not data")
    for pattern in ("", "/*"):
        assert texts(load(f"{tmp_path}/d{pattern}")) == [
            "desktop.jsonl",
            "license.jsonl",
            "readme.json",
            "thumbs.jsonl",
        ]


@pytest.mark.parametrize(
    ("data", "other", "cause"),
    [
        ("corpus.jsonl", "corpus.csv", "same data"),
        ("corpus.jsonl", "corpus.jsonl.gz", "same data"),
        ("corpus.jsonl", "notes.txt", "beside records"),
        ("server.txt", "license.txt", "may be data or a note"),
        ("0.jsonl", "1.jsonl.7z", "cannot be read as it is"),
        ("0.jsonl", "1.jsonl.part", "cannot be read as it is"),
        ("index.json", "shard.00000.mds.zstd", r"format \.mds.*index\.json may only describe"),
        ("meta.json", "parts/0.npy", r"format \.npy"),
        ("offsets.jsonl", "0.npy", r"format \.npy"),
        ("0.jsonl", "part-00001", "part-00001 may be data"),
        ("0.jsonl", "1.jsonl.1", r"jsonl\.1 may be data"),
        ("0.jsonl", "more/1.xlsx", r"xlsx may be data"),
        ("0.jsonl", "1.zip", r"zip may be data"),
        ("one.txt", "two.md", r"two\.md may be data"),
        ("cat.txt", "cat.jpg", r"cat\.jpg may be data"),
        ("cat.json", "cat.jpg", r"cat\.jpg may be data"),
        ("train-00000-of-00003.jsonl", "train-00002-of-00003.jsonl", r"one of 3 shards, and only 2.*'train-\*'"),
        ("corpus.jsonl", "test.jsonl", "seems to be held out"),
        ("corpus.jsonl", "corpus_valid.jsonl", "seems to be held out"),
        ("part-0.jsonl", "dev/part-0.jsonl", "seems to be held out"),
        ("train.jsonl", "holdout.jsonl", "holds the splits"),
    ],
)
def test_a_folder_whose_data_is_in_doubt_is_refused_and_a_list_of_files_settles_it(data, other, cause, write):
    path = write(f"d/{data}", '"a"')
    write(f"d/{other}", "1")
    with pytest.raises(ValueError, match=cause):
        load(path.parent)
    assert len(load([path])) == 1


@pytest.mark.filterwarnings("error")
def test_what_goes_with_a_manifest_is_passed_over(write, tmp_path):
    write("d/manifest.jsonl", [{"text": "a"}])
    write("d/blood_test.jsonl", [{"text": "b"}])
    for name in ("features/0.npy", "clips/0.wav", "0.JPG", "make.py", "notes.md", "card.yaml", "Makefile", "MD5SUMS"):
        write(f"d/{name}", "")
    with zipfile.ZipFile(tmp_path / "d/download.zip", "w") as download:
        download.writestr("manifest.jsonl", "")
    (tmp_path / "d/newest.jsonl").symlink_to("manifest.jsonl")
    (tmp_path / "d/again").symlink_to("clips")
    assert texts(load(tmp_path / "d")) == ["b", "a"]


@pytest.mark.parametrize(
    "copy", ["parquet/data.parquet", "all (1).jsonl", "all-head.csv", "old/all.jsonl.gz", "all_copy.arrow"]
)
def test_a_folder_that_has_records_twice_is_refused_and_a_list_is_not(copy, write, tmp_path):
    rows = [{"input_ids": [n], "n": n} for n in range(5)]
    paths, table = (
        [write("d/all.jsonl", rows), write(f"d/{copy}", "input_ids,n\n0,0\n1,1\n")],
        pa.Table.from_pylist(rows),
    )
    if copy.endswith(".parquet"):
        pq.write_table(table, paths[1])
    elif copy.endswith(".arrow"):
        paths[0] = paths[0].rename(paths[0].with_suffix(".arrow"))
        for path in paths:
            feather.write_feather(table, path, compression="uncompressed")
    elif ".jsonl" in copy:
        paths[1].write_bytes((gzip.compress if copy.endswith(".gz") else bytes)(paths[0].read_bytes()))
    assert len(infeed.load(sorted(paths))) > 5
    with pytest.raises(ValueError, match=r"start with the same \d records"):
        infeed.load(tmp_path / "d")


def test_files_that_only_start_alike_are_no_copies(write, tmp_path):
    for name, lines in {"a": "xyz", "b": "xyq", "c": "x", "part-0": "mn", "part-1": "mn"}.items():
        write(f"d/{name}.txt", "\n".join(lines))
    assert "".join(texts(load(tmp_path / "d"))) == "xyzxyqxmnmn"


def test_many_records_in_common_are_a_copy_under_any_name(write, tmp_path):
    for name, count in {"full": 10_500, "sample": 10_000}.items():
        write(f"d/{name}.ids", "\n".join(map(str, range(count))))
    with pytest.raises(ValueError, match="same 10,000 records"):
        infeed.load(tmp_path / "d")


def test_a_header_that_comes_again_is_no_example_however_it_is_written(write):
    assert texts(load(write("a.csv", "text,n\na,1\nText, N\nb,2\n"))) == ["a", "b"]
    with pytest.raises(ValueError, match="line 3 is a header whose columns are in another order"):
        load(write("a.csv", "text,title\na,b\ntitle,text\nc,d\n"))


@pytest.mark.parametrize("sizes", ["duration * 1000", lambda columns: columns["duration"] * 1000])
def test_numbers_in_quotes_or_with_a_decimal_comma_give_sizes(sizes, write):
    quoted = [{"duration": text} for text in ("1.5", " 1.250", "2")]
    tabs, commas = "path\tduration\na\t1,5\nb\t1,250\nc\t2\n", 'path,duration\na,"1,5"\nb,"1,250"\nc,2\n'
    for data in (quoted, write("a.jsonl", quoted), write("a.tsv", tabs), write("a.csv", commas)):
        with warnings.catch_warnings(action="ignore"):
            assert infeed.load(data, sizes={"audio": sizes}).sizes.tolist() == [1500, 1250, 2000]
    mixed = write("b.jsonl", [{"duration": one} for one in (1.5, "2.5", "1.234,5", "1,234.5", "1 234")])
    assert infeed.load(mixed, sizes={"audio": sizes}).sizes.tolist() == [1500, 2500, 1234500, 1234500, 1234000]
    with pytest.raises(ValueError, match=r"'1,250'.*as in 1234\.5"):
        infeed.load([{"duration": "1,250"}, {"duration": "2"}], sizes={"audio": "duration"})


def test_blank_lines_that_shift_examples_are_warned_of(write):
    assert texts(load(write("end.txt", "a\nb\n\n"))) == ["a", "b"]
    path = write("a.txt", "a\n\nb\n")
    for data in (path, path, {"input_ids": path, "labels": path}):
        with pytest.warns(UserWarning, match=r"a\.txt, line 2 is blank"):
            assert texts(load(data)) == ["a", "b"]


def test_a_stray_carriage_return_is_warned_of_in_text_and_misaligns_no_files(write):
    with pytest.warns(UserWarning, match="carriage returns"):
        assert texts(load(write("a.txt", "a\rb\nc\n"))) == ["a", "b", "c"]
    source = load(
        {"en": write("en", "a\rb\nc\nd\n"), "de": write("de", "1\r\n2\r\n3\r4"), "fr": write("fr", "x\ry\rz\r")}
    )
    assert [texts(source, name) for name in source.dims] == [["a\rb", "c", "d"], ["1", "2", "3\r4"], ["x", "y", "z"]]


def test_bare_lists_of_messages_are_chats(write):
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}] for reply in "ab"]
    expected = texts(load([{"messages": chat} for chat in chats]))
    for data in (chats, write("a.jsonl", chats), write("a.json", json.dumps(chats))):
        assert texts(load(data)) == expected


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*.jsonl"])
def test_sparks_unfinished_output_is_refused_and_its_leavings_are_passed_over(pattern, write, tmp_path):
    done = write("out/part-0.jsonl", [{"text": "done"}])
    write("out/_temporary/0/part-0.jsonl", [{"text": "failed"}])
    with pytest.raises(ValueError, match="no _SUCCESS"):
        load(f"{tmp_path}/out{pattern}")
    assert texts(load([done])) == ["done"]
    write("out/_SUCCESS", "")
    assert texts(load(f"{tmp_path}/out{pattern}")) == ["done"]
    assert texts(load(f"{tmp_path}/out/_temporary/*")) == ["failed"]


@pytest.mark.parametrize("pattern", ["", "/*", "/*/*.jsonl"])
def test_a_delta_table_is_refused(pattern, write, tmp_path):
    part = write("table/day=1/part-0.jsonl", [{"text": "a"}])
    write("table/_delta_log/0.json", [{"add": {}}])
    with pytest.raises(ValueError, match="is a Delta table"):
        load(f"{tmp_path}/table{pattern}")
    assert texts(load([part])) == ["a"]


def test_the_names_of_partitions_are_fields(tmp_path, examples):
    rows = [{"input_ids": [1], "lang": "d/e", "year": 2020}, {"input_ids": [2], "lang": "en", "year": None}]
    root = tmp_path / "lr=3"
    pq.write_to_dataset(pa.Table.from_pylist(rows), root, partition_cols=["lang", "year"])
    assert examples(infeed.load(root)) == examples(infeed.load(f"{root}/**/*.parquet")) == rows
    assert infeed.load(root, columns={"input_ids": "input_ids", "l": "lang"}).column("l").tolist() == ["d/e", "en"]
    (root / "lang=en").rename(root / "lang=fr")
    assert infeed.load(root)[1]["lang"] == "fr"


@pytest.mark.parametrize(
    "name", ["data/{}-00000-of-00001.jsonl", "{}/0.jsonl", "wiki_{}2.jsonl", "split={}/0.jsonl", "{}set.jsonl"]
)
def test_a_folder_of_splits_is_refused_and_split_picks_one(name, write, tmp_path):
    for split in ("train", "test", "dev", "contest"):
        write("set/" + name.format(split), [{"text": split}])
    with pytest.raises(ValueError, match=r"splits \['train', 'validation', 'test'\].*split='train'"):
        load(tmp_path / "set")
    assert len(load(tmp_path / "set", split="*")) == 4
    for split, text in [("train", "train"), ("test", "test"), ("validation", "dev")]:
        assert texts(load(tmp_path / "set", split=split)) == [text]
    if "set" not in name:
        assert texts(load(tmp_path / "set", split="contest")) == ["contest"]
    with pytest.raises(ValueError, match=r"split 'other'. Those found are \['train', "):
        load(tmp_path / "set", split="other")


def test_split_picks_from_saved_datasets_and_is_refused_where_it_cannot_apply(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"input_ids": [[n]]}) for n, name in enumerate(["train", "test"])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    folder = infeed.prepare(tmp_path / "saved", tmp_path / "out", split="test")
    assert infeed.load(folder)[0]["input_ids"].tolist() == [1]
    for data in (folder, [[1]], splits["train"]):
        with pytest.raises(ValueError, match="split"):
            infeed.load(data, split="train")


def test_a_long_zstd_window_is_read(write):
    def frame(content):  # A window of 2**31 bytes, and one raw block.
        return b"\x28\xb5\x2f\xfd\x00\xa8" + (len(content) << 3 | 1).to_bytes(3, "little") + content

    assert texts(load(write("a.txt.zst", frame(b"a\n") + frame(b"b\n")))) == ["a", "b"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs such names")
def test_a_name_that_is_not_utf8_or_has_a_line_break_is_read_and_shown_on_one_line(write, tmp_path):
    stem = os.fsdecode(b"caf\xe9\n")
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"text": ["b"]}), sink)
    write(f"d/{stem}2.parquet", sink.getvalue().to_pybytes())
    write(f"d/{stem}.jsonl", [{"text": "a"}])
    assert texts(load(tmp_path / "d")) == ["a", "b"]
    for extension in ("jsonl", "arrow"):
        with pytest.raises(ValueError, match=r"caf\\udce9\\n\."):
            load(write(f"{stem}.{extension}", "{"))


@pytest.mark.parametrize(("start", "unit"), [("[[", "1,"), ('{"a": [', '{"b": "]\\"}"},\n')])
def test_an_endless_json_value_is_refused(start, unit, write):
    member = gzip.compress(unit.encode() * (MAX_RECORD // 16 // len(unit)), 1)
    with pytest.raises(ValueError, match="line 1 is longer than the limit"):
        infeed.load(write("a.json.gz", gzip.compress(start.encode()) + member * 256))


# For each, the files and the state after one step that the first release saved.
RELEASED = json.loads((Path(__file__).parents[1] / "fixtures" / "file_states_v1.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_state_resumes(name, write, tmp_path, monkeypatch):
    if name == "corrected order of keys" and ARROW_SORTS_KEYS:
        pytest.skip("This pyarrow sorts keys, so under it the release saved no such state.")
    case = RELEASED[name]
    for path, content in case["files"].items():
        write(path, content)
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source = load(case["data"], split="*" if name == "splits" else None)
        loader = infeed.Loader(source, infeed.Fixed(2))
        if name.startswith("corrected"):  # Only the readers of that time could tell that it is the same data.
            with pytest.raises(ValueError, match=f"same_data='{case['state']['source']}'"):
                loader.load_state_dict(case["state"])
            loader = infeed.Loader(source, infeed.Fixed(2), same_data=case["state"]["source"])
        loader.load_state_dict(case["state"])
    assert (source.fingerprint != case["state"]["source"]) == name.startswith("corrected")
    rest = [id for ids, _ in loader.with_ids() for id in ids.ravel().tolist() if id >= 0]
    assert sorted(case["seen"] + rest) == list(range(len(source)))


@pytest.mark.parametrize(
    "names",
    [
        ["train_val.jsonl"],
        ["dev-test-0.jsonl", "dev-test-1.jsonl"],
        ["contest-1.jsonl", "latest.jsonl", "training_notes.jsonl"],
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
    ],
)
def test_a_clone_with_one_split_loads_whatever_its_files_are_called(names, write, tmp_path):
    paths = [write(f"d/{name}", [{"text": name}]) for name in names]
    for name in ("README.md", "LICENSE", ".gitattributes", ".git/objects/pack/a.idx"):
        write(f"d/{name}", "not data")
    assert texts(load(tmp_path / "d")) == texts(load(paths)) == names


@pytest.mark.parametrize("other", ["vocab.txt", "test.txt", "test.csv", "test.npy", "test-1.jsonl.part"])
def test_files_that_split_leaves_out_are_no_reason_to_refuse_a_folder(other, write, tmp_path):
    for split in ("train", "test"):
        write(f"d/{split}.jsonl", [{"text": split}])
    write(f"d/{other}", "1")
    assert texts(load(tmp_path / "d", split="train")) == ["train"]


@pytest.mark.parametrize("mark", "|;\t")
@pytest.mark.parametrize("plain", [0, 5])
def test_lists_in_cells_are_not_taken_for_the_table(mark, plain, write):
    genres = ["drama"] * plain + [mark.join("abcde")] * 3
    source = infeed.load(write("a.csv", "n,genres\n" + "".join(f"3,{some}\n" for some in genres)), sizes="n")
    assert source.column("genres").tolist() == genres


def test_a_small_table_above_the_header_is_a_title(write):
    path = write("a.csv", "Made by,Ann\nYear,2020\npath,kind,n\n" + "a.wav,talk,3\n" * 2)
    assert infeed.load(path, sizes="n").sizes.tolist() == [3, 3]


def test_a_topic_that_is_named_like_a_note_is_read_under_an_extension_of_its_own(write, tmp_path):
    for name in ("notice.en", "server.en", "README.en", "license.md", "changelog"):
        write(f"d/{name}", name)
    assert texts(load(tmp_path / "d", format="text")) == ["notice.en", "server.en"]


def test_braces_in_the_name_of_a_folder_are_part_of_a_glob(write, tmp_path):
    write("{a,b}/0.jsonl", [{"text": "a"}])
    assert texts(load(f"{tmp_path}/{{a,b}}/*.jsonl")) == ["a"]


def test_a_column_holds_labels_by_the_name_that_columns_gives_it(write):
    cells = ["a", "b", "c", "1"]
    source = load(sheet(write, cells, name="label"), columns={"text": "text", "kind": "label"})
    assert source.column("kind").tolist() == cells
    with pytest.raises(ValueError, match="line 4: field 'label'"):
        load(sheet(write, ["0", "1", "unsure"]), columns={"text": "text", "label": "y"})
