"""Loading chats with images and audio. The oracle is the processor, on each example alone."""

import base64
import copy
import http.server
import io
import json
import os
import tarfile
import threading
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import soundfile
import transformers
from PIL import Image, ImageFile, ImageOps

import infeed
from infeed import CausalLM, Fixed, Loader, Pack, Preference
from infeed.cli.app import main

if transformers.__version__ < "5":
    pytest.skip("Processors need Transformers 5.", allow_module_level=True)

from vision import ID, MODELS, SMOLVLM, chats, picture, processed, processor_of, says

QWEN = processor_of("qwen2_vl")
ONE, TWO = picture(1, 24, 12), picture(2, 8, 16)
CHAT = [says("user", None, "What?"), says("assistant", "A."), says("user", "And ", None), says("assistant", "B.")]
ROW = {"messages": CHAT, "images": [ONE, TWO]}
ASKS = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "A."}]


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def written(folder, rows, name="chats.jsonl"):
    folder.mkdir(exist_ok=True)
    ONE.save(folder / "one.png")
    TWO.save(folder / "two.png")
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def assert_as_processed(data, rows, processor=QWEN):
    batches = list(Loader(data, Fixed(1), collate=CausalLM(count=False), shuffle=False))
    assert len(batches) == len(rows)
    for batch, row in zip(batches, rows, strict=True):
        expected = processed(processor, row)
        assert batch.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_array_equal(batch[key], value, key, strict=key.startswith("pixel"))


@pytest.mark.parametrize("name", MODELS)
def test_an_example_and_its_batch_are_the_processors(name):
    rows, processor = chats(12), processor_of(name)
    data = infeed.load(rows, tokenizer=processor)
    assert data.sizes.tolist() == [processed(processor, row)["input_ids"].shape[1] for row in rows]
    assert_as_processed(data, rows, processor)
    (batch,) = Loader(data, Fixed(12), collate=CausalLM(), shuffle=False)
    texts = [processor.apply_chat_template(row["messages"]) for row in rows]
    options = {"padding": True, "padding_side": "right", "return_tensors": "np"}
    for key, value in processor(text=texts, images=[row["images"] for row in rows], **options).items():
        np.testing.assert_array_equal(batch[key], value, key)


def test_smolvlm_by_its_name(tmp_path):
    picture(0, 640, 200).save(tmp_path / "wide.jpg")
    row = {"messages": [says("user", None, "What?"), says("assistant", "A wren.")], "images": [tmp_path / "wide.jpg"]}
    (batch,) = Loader(infeed.load([row], tokenizer=SMOLVLM), Fixed(1), collate=CausalLM())
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    text = processor.apply_chat_template(row["messages"])
    for key, value in processor(text=[text], images=[[Image.open(row["images"][0])]], return_tensors="np").items():
        np.testing.assert_array_equal(batch[key], value, key)
    assert processor.decode(batch["labels"][batch["labels"] >= 0]) == " A wren.<end_of_utterance>"


def other_processors():
    def changed(name, **settings):
        processor = copy.deepcopy(processor_of(name))
        processor.image_processor = type(processor.image_processor).from_dict(
            processor.image_processor.to_dict() | settings
        )
        return processor

    llava = processor_of("llava")
    tiles = {"image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]], "size": {"shortest_edge": 8}, "crop_size": 8}
    options = {"chat_template": llava.chat_template, "patch_size": 2, "vision_feature_select_strategy": "full"}
    yield transformers.LlavaNextProcessor(transformers.LlavaNextImageProcessorPil(**tiles), llava.tokenizer, **options)
    yield changed("smolvlm", size={"longest_edge": 20})
    yield changed("smolvlm", do_image_splitting=False)
    yield changed("llava", do_center_crop=False)
    yield processor_of("smolvlm")
    yield QWEN


@pytest.mark.parametrize("processor", list(other_processors()), ids=lambda one: type(one).__name__)
def test_sizes_hold_for_any_shape_and_setting(processor):
    shapes = np.random.default_rng(0).integers(5, 70, (40, 2)).tolist()
    rows = [{"messages": CHAT[:2], "images": [picture(0, *shape)]} for shape in shapes]
    assert_as_processed(infeed.load(rows, tokenizer=processor), rows, processor)


def inline(one, two):
    return [
        {"role": "user", "content": [one, {"type": "text", "text": "What?"}]},
        CHAT[1],
        {"role": "user", "content": [{"type": "text", "text": "And "}, two]},
        CHAT[3],
    ]


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


FILES = ["one.png", "two.png"]
LAYOUTS = {
    "TRL": {"messages": CHAT, "images": FILES},
    "parts": {"messages": inline({"type": "image", "image": "one.png"}, {"type": "image", "path": "two.png"})},
    "OpenAI": {"messages": inline(*({"type": "image_url", "image_url": {"url": data_url(i)}} for i in (ONE, TWO)))},
    "no types": {"messages": inline({"image": "one.png"}, {"image": "two.png"})},
    "numbered": {"messages": inline(*({"type": "image", "index": n} for n in (1, 0))), "images": FILES[::-1]},
    "LLaVA": {"conversations": sharegpt("<image>\nWhat?", "A.", "And \n<image>", "B."), "image": FILES},
    "LLaMA-Factory": {"conversations": sharegpt("<image>What?", "A.", "And <image>", "B."), "images": FILES},
    "its own marker": {"messages": sharegpt("<|image_pad|>What?", "A.", "And <image>", "B."), "images": FILES},
    "columns": {"messages": CHAT, "image_1": "one.png", "image_2": "two.png", "image_url": "https://a.invalid/b"},
    "as text": {"messages": json.dumps(CHAT), "images": json.dumps(FILES)},
    "twice": {"messages": inline(*({"type": "image", "url": name} for name in FILES)), "images": FILES},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same(layout, tmp_path):
    assert_as_processed(infeed.load(written(tmp_path / "data", [LAYOUTS[layout]] * 2), tokenizer=QWEN), [ROW] * 2)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ASKS, "image": "one.png"},
        {"messages": [ASKS[0] | {"images": ["one.png"]}, ASKS[1]]},
        {"prompt": "What?", "completion": "A.", "images": ["one.png"]},
        {"prompt": CHAT[:1], "completion": CHAT[1:2], "images": ["one.png"]},
        {"instruction": "<image>What?", "output": "A.", "images": ["one.png"]},
    ],
)
def test_an_image_without_a_place_opens_the_question(row, tmp_path):
    data = infeed.load(written(tmp_path, [row]), tokenizer=QWEN)
    assert_as_processed(data, [{"messages": CHAT[:2], "images": [ONE]}])


def tar_of(path, mode="w"):
    members = {"json": json.dumps(LAYOUTS["TRL"]).encode(), "0.png": encoded(ONE), "1.png": encoded(TWO)}
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(f"sample.{name}")).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def holders(folder):
    paths = [written(folder, []).with_name(name) for name in FILES]
    contents = [path.read_bytes() for path in paths]
    for images in (
        paths,
        list(map(str, paths)),
        contents,
        [ONE, TWO],
        map(Image.open, paths),
        map(np.array, (ONE, TWO)),
    ):
        yield [{"messages": CHAT, "images": (images := list(images))}]
        yield [{"messages": inline(*({"type": "image", "image": image} for image in images))}]
    table = datasets.Dataset.from_list([ROW])
    table.to_parquet(folder / "chats.parquet")
    yield from (table, folder / "chats.parquet", pd.read_parquet(folder / "chats.parquet"))
    yield datasets.Dataset.from_list([ROW | {"images": list(map(str, paths))}]).cast_column(
        "images", [datasets.Image()]
    )
    yield from (tar_of(folder / "chats.tar"), tar_of(folder / "chats.tar.gz", "w:gz"))


def test_an_image_may_be_held_in_any_way(tmp_path):
    for data in holders(tmp_path):
        assert_as_processed(infeed.load(data, tokenizer=QWEN), [ROW])


def test_prepared_data_and_streams_need_no_more(tmp_path):
    file = written(tmp_path / "data", [LAYOUTS["TRL"]])
    for number, data in enumerate([file, tar_of(tmp_path / "chats.tar"), datasets.Dataset.from_list([ROW])]):
        assert_as_processed(infeed.load(infeed.prepare(data, tmp_path / str(number), tokenizer=QWEN)), [ROW])
    assert_as_processed(infeed.load(infeed.prepare(infeed.load([ROW], tokenizer=QWEN), tmp_path / "view")), [ROW])
    rows, llava = [chats()[2]] * 3 + chats(), processor_of("llava")
    assert_as_processed(infeed.stream(lambda: rows, window=2, tokenizer=llava), rows, llava)


def test_a_stored_folder_still_opens():
    assert_as_processed(infeed.load(Path(__file__).parents[1] / "fixtures" / "prepared_media_v1_3"), [ROW])


@pytest.fixture
def decodings(monkeypatch):
    """The threads on which a file's pixels were decoded."""
    threads, plain = [], ImageFile.ImageFile.load

    def load(image):
        threads.extend([threading.current_thread()] * bool(image.tile))
        return plain(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    return threads


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_is_turned_upright_by_its_header(format, tmp_path, decodings):
    (exif := Image.Exif())[0x0112] = 6
    (path := tmp_path / "turned").write_bytes(encoded(ONE, format, exif=exif))
    data = infeed.load([{"messages": CHAT[:2], "images": [path]}], tokenizer=processor_of("smolvlm"))
    assert len(decodings) == (format == "TIFF")
    upright = ImageOps.exif_transpose(Image.open(path))
    assert upright.size == ONE.size[::-1]
    assert_as_processed(data, [{"messages": CHAT[:2], "images": [upright]}], processor_of("smolvlm"))


def test_images_stay_where_they_are_and_are_decoded_once_an_epoch_by_the_workers(tmp_path, decodings):
    for source in (written(tmp_path, [LAYOUTS["TRL"]] * 5), tar_of(tmp_path / "chats.tar")):
        data = infeed.load(source, tokenizer=QWEN)
        assert not decodings
        assert b"PNG" not in data[0]["chat_media"]
        list(Loader(data, Pack(128), collate=CausalLM(), workers=2, prefetch=0))
        assert len(decodings) == 2 * len(data)
        assert threading.current_thread() not in decodings
        decodings.clear()


def test_worker_processes_give_the_same(tmp_path):
    data = infeed.load(written(tmp_path, [LAYOUTS["TRL"]] * 5), tokenizer=QWEN)
    with Loader(data, Pack(128), collate=CausalLM(), workers=1, processes=True) as loader:
        np.testing.assert_equal(list(loader), list(Loader(data, Pack(128), collate=CausalLM())))


def test_a_changed_image_is_noticed(tmp_path, cache_folder):
    load = partial(infeed.load, written(tmp_path, [LAYOUTS["TRL"]]), tokenizer=QWEN)
    before, entries = load(), sorted(cache_folder.glob("data/*"))
    assert (load().fingerprint, sorted(cache_folder.glob("data/*"))) == (before.fingerprint, entries)
    (other := picture(3, 24, 12)).save(tmp_path / "one.png")
    with pytest.raises(ValueError, match=r"line 1.*one\.png' has changed.*Load or prepare the data again"):
        list(Loader(before, Fixed(1), collate=CausalLM()))
    assert_as_processed(load(), [ROW | {"images": [other, TWO]}])
    assert_as_processed(infeed.load(written(tmp_path / "copy", [LAYOUTS["TRL"]]), tokenizer=QWEN), [ROW])


def huge():
    content = bytearray(encoded(ONE, "BMP"))
    content[18:26] = np.array([60_000, 60_000], "<i4").tobytes()
    return bytes(content)


LARGE = picture(0, 200, 200)
FAULTS = {
    "is missing": ({"images": ["one.png", "none.png"]}, None),
    "is damaged": ({"images": ["one.png", "bad"]}, b"<html>404</html>"),
    "is damaged.*truncated": ({"images": ["one.png", "bad"]}, encoded(LARGE, "JPEG")[:-4000]),
    "damaged.*truncated": ({"images": ["one.png", "bad"]}, encoded(LARGE)[:-4000]),
    "more than the limit of 89,478,485 pixels": ({"images": ["one.png", "bad"]}, huge()),
    "does not take an image of 2000 by 2": ({"images": ["one.png", "bad"]}, encoded(picture(0, 2000, 2))),
    "2 marker.*has 1": ({"images": ["one.png"]}, None),
    "2 marker.*has 3": ({"images": [*FILES, "one.png"]}, None),
    "1 marker.*has 0": ({"messages": sharegpt("<image>What?", "A."), "images": []}, None),
    "not fetched unasked.*fetch_urls=True": ({"images": ["one.png", "http://127.0.0.1:9/two.png"]}, None),
    "'videos' holds video": ({"videos": ["wren.mp4"]}, None),
    "message 0 holds video": ({"messages": inline({"type": "video", "path": "a.mp4"}, {"type": "image"})}, None),
    "has audio, for which Qwen2 has no token": ({"audio": "one.png"}, None),
    "a reply that is learnt has a medium": ({"messages": [CHAT[0], says("assistant", "A", None)]}, None),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_record_is_named_or_skipped(message, tmp_path):
    changes, content = FAULTS[message]
    file = written(tmp_path, [LAYOUTS["TRL"], LAYOUTS["TRL"] | changes, LAYOUTS["TRL"]])
    (tmp_path / "bad").write_bytes(content or b"")
    with pytest.raises(ValueError, match=f"chats.jsonl, line 2.*{message}"):
        infeed.load(file, tokenizer=QWEN)
    with pytest.warns(UserWarning, match="line 2"):
        assert_as_processed(infeed.load(file, tokenizer=QWEN, on_error="skip"), [ROW] * 2)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_an_image_that_was_missing_is_taken_once_it_is_there(tmp_path):
    file = written(tmp_path, [LAYOUTS["TRL"], LAYOUTS["TRL"] | {"images": ["one.png", "late.png"]}])
    assert len(infeed.load(file, tokenizer=QWEN, on_error="skip")) == 1
    os.link(tmp_path / "two.png", tmp_path / "late.png")
    assert len(infeed.load(file, tokenizer=QWEN, on_error="skip")) == 2


def test_a_chat_may_be_about_the_tag_of_html():
    row = {"messages": [says("user", "Is <image> a tag?"), says("assistant", "<image> is.")], "images": []}
    assert infeed.load([{"messages": row["messages"]}], tokenizer=QWEN).sizes == processed(QWEN, row)["labels"].numel()


def test_an_address_is_fetched_when_asked_and_images_beside_remote_data_always(tmp_path):
    pytest.importorskip("aiohttp")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=written(tmp_path, [LAYOUTS["TRL"]]).parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        asked = infeed.load([ROW | {"images": [f"{url}/{name}" for name in FILES]}], tokenizer=QWEN, fetch_urls=True)
        beside = infeed.load(f"{url}/chats.jsonl", tokenizer=QWEN)
        server.shutdown()
    assert_as_processed(infeed.concat([asked, beside]), [ROW] * 2)


def test_each_turn_has_the_images_before_it():
    first, second = Loader(
        infeed.load([ROW], tokenizer=QWEN, each_turn=True), Fixed(1), collate=CausalLM(), shuffle=False
    )
    for batch, row, reply in [(first, ROW | {"messages": CHAT[:2]}, "A.<end>"), (second, ROW, "B.<end>")]:
        for key in ("input_ids", "pixel_values"):
            np.testing.assert_array_equal(batch[key], processed(QWEN, row)[key])
        assert QWEN.decode(batch["labels"][batch["labels"] >= 0]) == reply


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("keep", ["start", "end"])
@pytest.mark.filterwarnings("ignore:Truncation leaves")
def test_truncation_takes_an_image_whole(keep, train_on):
    data, whole, image = infeed.load([ROW, chats()[2]], tokenizer=QWEN), processed(QWEN, ROW), ID["<|image_pad|>"]
    ids, grids = whole["input_ids"][0].tolist(), whole["image_grid_thw"].tolist()
    for length in range(14, len(ids)):
        policy = Fixed(1, max_length=length, oversize="truncate", keep=keep)
        batch, other = Loader(data, policy, collate=CausalLM(train_on), shuffle=False, shards=2)
        kept = batch["input_ids"][batch["attention_mask"] > 0].tolist()
        found = batch.get("image_grid_thw", np.zeros((0, 3))).tolist()
        assert (kept, found) == (
            (ids[: len(kept)], grids[: len(found)]) if keep == "start" else (ids[-len(kept) :], grids[2 - len(found) :])
        )
        assert len(kept) == length or ids[len(kept) if keep == "start" else -len(kept) - 1] == image
        assert 4 * kept.count(image) == len(batch.get("pixel_values", ())) == sum(map(np.prod, found))
        assert batch["num_items_in_batch"] == sum((one["labels"] != -100).sum() for one in (batch, other))
        assert image not in batch["labels"]


def test_what_cannot_keep_the_images_is_refused():
    data = infeed.load([ROW], tokenizer=QWEN)
    with pytest.raises(ValueError, match=r"Example 0 has media, so it cannot be split"):
        Loader(data, Pack(16, oversize="split"), collate=CausalLM())
    with pytest.raises(ValueError, match="only CausalLM and Preference"):
        list(Loader(data, Fixed(1), collate=infeed.Encoder()))
    with pytest.raises(ValueError, match="Run a process for each device"):
        list(Loader(data, Fixed(1), collate=CausalLM(), shards=infeed.Shards(devices=2)))
    with pytest.raises(ValueError, match="processors that differ"):
        infeed.concat([data, infeed.load([ROW], tokenizer=processor_of("llava"))])
    with pytest.raises(ValueError, match="pass the model's processor as tokenizer="):
        infeed.load([ROW], tokenizer=QWEN.tokenizer, chat_template=QWEN.chat_template)


def test_a_transform_does_not_lose_the_images():
    data = infeed.concat([infeed.load([[5, 6, 7]]), infeed.load([ROW], tokenizer=QWEN)])
    only_ids = lambda example, rng: {"input_ids": example["input_ids"]}  # noqa: E731
    text, chat = Loader(data, Fixed(1), collate=CausalLM(), transform=only_ids, shuffle=False)
    assert "pixel_values" not in text
    np.testing.assert_array_equal(chat["pixel_values"], processed(QWEN, ROW)["pixel_values"])


@pytest.mark.parametrize("in_file", [False, True])
def test_a_cost_evens_out_the_towers_work(in_file, tmp_path):
    rows = [
        {"messages": sharegpt("?" * (1 + n % 7 + 18 * (n % 2)), "A."), "images": ["one.png"] * (1 - n % 2)}
        for n in range(240)
    ]
    file = written(tmp_path, rows)
    rows = [row | {"images": [ONE] * len(row["images"])} for row in rows]
    data = infeed.load(file if in_file else rows, tokenizer=QWEN, sizes={"media_tokens": "media_tokens"})

    def imbalance(cost):
        steps = list(Loader(data, Pack(256, cost=cost), collate=CausalLM(), shards=4).steps())[:-1]
        patches = np.array([[len(batch.get("pixel_values", ())) for batch in step] for step in steps])
        return patches.max(1).sum() / patches.mean(1).sum()

    assert data.dims == ("input_ids", "media_tokens")
    assert imbalance(lambda tokens, media: tokens + 4 * media) < 1.15 < imbalance(None)


@pytest.mark.parametrize("policy", [Fixed(2), Pack(200)], ids=repr)
@pytest.mark.parametrize("implicit", [False, True])
def test_both_sides_of_a_pair_get_its_images(policy, implicit, decodings):
    replies, images = {"chosen": [says("assistant", "Yes.")], "rejected": [says("assistant", "No")]}, [ONE, TWO]
    rows = [
        {side: CHAT[:1] + reply for side, reply in replies.items()} if implicit else {"prompt": CHAT[:1]} | replies
    ] * 2
    data = infeed.load([row | {"images": [encoded(i)]} for row, i in zip(rows, images, strict=True)], tokenizer=QWEN)
    ((ids, batch),) = Loader(data, policy, collate=Preference(), shuffle=False).with_ids()
    assert len(decodings) == 2
    order = [
        (i, side)
        for row in ids.reshape(-1 if policy.packs else 2, 2 if policy.packs else 1)
        for side in replies
        for i in row
    ]
    alone = [processed(QWEN, {"messages": CHAT[:1] + replies[side], "images": [images[i]]}) for i, side in order]
    real = batch["segment_ids"] > 0
    for key in ("input_ids", "labels", "mm_token_type_ids"):
        assert batch[key][real].tolist() == [value for one in alone for value in one[key][0].tolist()]
    np.testing.assert_array_equal(batch["pixel_values"], np.concatenate([one["pixel_values"] for one in alone]))


def test_audio_goes_the_same_way(tmp_path):
    processor, rng = processor_of("qwen2_audio"), np.random.default_rng(0)
    clips = [rng.uniform(-0.5, 0.5, count).astype(np.float32) for count in (5000, 31_111)]
    soundfile.write(tmp_path / "stereo.wav", np.stack([clips[1]] * 2, 1), 16_000, "FLOAT")
    soundfile.write(tmp_path / "slow.flac", clips[0], 8_000)
    chat = [{"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": "What?"}]}, CHAT[1]]
    given = [clips[0], {"array": clips[0].tolist(), "sampling_rate": 16_000}, tmp_path / "stereo.wav"]
    data = infeed.load([{"messages": chat, "audio": one} for one in given], tokenizer=processor)
    assert_as_processed(data, [{"messages": chat, "audios": [clips[n]]} for n in (0, 0, 1)], processor)
    slow = infeed.load(
        [{"messages": sharegpt("<audio>What?", "A."), "audios": [tmp_path / "slow.flac"]}], tokenizer=processor
    )
    (batch,) = Loader(slow, Fixed(1), collate=CausalLM())
    twice = processed(processor, {"messages": chat, "audios": [np.tile(clips[0], 2)]})
    for key in ("input_ids", "feature_attention_mask"):
        np.testing.assert_array_equal(batch[key], twice[key])
    with pytest.raises(ValueError, match=r"Example 0.*a clip of 4 s but for its first 3 seconds"):
        infeed.load([{"messages": chat, "audio": np.zeros(64_000)}], tokenizer=processor)


def test_the_commands_mark_images_and_give_their_share(tmp_path, capsys):
    processor_of("smolvlm").save_pretrained(tmp_path / "model")
    arguments = [str(written(tmp_path, [LAYOUTS["TRL"]])), "--tokenizer", str(tmp_path / "model")]
    data = infeed.load(arguments[0], tokenizer=arguments[2])

    def printed(*command):
        with pytest.raises(SystemExit, match="0"):
            main([*command, *arguments])
        return capsys.readouterr().out

    assert "[image 24 x 12, 46 tokens]What?" in printed("show")
    share = json.loads(printed("plan", "--json"))["media_token_share"]
    assert share == pytest.approx(data[0]["media_tokens"] / data.sizes[0])
    assert f"Images and audio: {share:.2%} of the tokens" in printed("plan")
    (batch,) = Loader(infeed.load([ROW] * 2, tokenizer=QWEN), Pack(128), collate=CausalLM())
    shown = str(infeed.show(batch, QWEN))
    assert (shown.count("<open>[<|image_pad|>, 18 tokens]<close>What?"), "Segment 2" in shown) == (2, True)
