"""The speech examples give the losses of Transformers' own recipes, on the pretrained models."""

import json
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy.io import wavfile

import infeed
from infeed.integrations.transformers import step_loss

WAV2VEC2, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return import_module


@pytest.fixture
def manifest(example, tmp_path):
    return example("speech_ctc").write_manifest(tmp_path, 3)


def usual_batch(manifest, ids, processor, key):
    """Each clip is processed alone, and the collator pads the inputs and the labels apart."""
    clips = [json.loads(line) for line in manifest.read_text().splitlines()]
    audio = [wavfile.read(clips[i]["audio_filepath"])[1] / 32768 for i in ids]
    inputs = [{key: processor.feature_extractor(one, sampling_rate=16000)[key][0]} for one in audio]
    labels = processor.tokenizer.pad([processor.tokenizer(clips[i]["text"]) for i in ids], return_tensors="pt")
    batch = processor.feature_extractor.pad(inputs, return_tensors="pt")
    return {key: batch[key], "labels": labels.input_ids.masked_fill(labels.attention_mask == 0, -100)}


@torch.no_grad()
def test_the_ctc_loss_is_that_of_the_usual_recipe(example, manifest):
    ctc, processor = example("speech_ctc"), transformers.AutoProcessor.from_pretrained(WAV2VEC2)
    model = transformers.AutoModelForCTC.from_pretrained(WAV2VEC2).eval()
    ((ids, batch),) = ctc.loader_for(manifest, processor, "cpu").with_ids()
    usual = usual_batch(manifest, ids.tolist(), processor, "input_values")
    assert sorted(ids.tolist()) == [0, 1, 2]
    assert torch.isclose(ctc.loss_of(model, batch), model(**usual).loss / (usual["labels"] >= 0).sum(), rtol=1e-4)


@torch.no_grad()
def test_whispers_loss_is_that_of_the_usual_recipe(example, manifest):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER, language="en", task="transcribe")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    with manifest.open("a") as lines:
        print(json.dumps({"audio_filepath": "long.wav", "duration": 31, "text": "DO"}), file=lines)
    ((ids, batch),) = example("speech_whisper").loader_for(manifest, processor, "cpu", rows=3).with_ids()
    usual = usual_batch(manifest, ids.tolist(), processor, "input_features")
    assert (usual["labels"][:, 0] == model.config.decoder_start_token_id).all()
    usual["labels"] = usual["labels"][:, 1:]  # The model puts it back as it shifts them.
    assert torch.isclose(step_loss(model, batch), model(**usual).loss, rtol=1e-4)


def test_clips_that_share_a_file_get_their_own_parts_of_it(example, tmp_path):
    wavfile.write(path := tmp_path / "talk.wav", 16000, np.repeat(np.array([0, 8192, 16384], np.int16), 8000))
    clips = [{"offset": 0.5, "duration": 0.5}, {"offset": 1, "duration": 0.25}, {"duration": 1.5}]
    lines = (json.dumps(clip | {"audio_filepath": str(path), "text": "DO"}) for clip in clips)
    (tmp_path / "talk.json").write_text("\n".join(lines))
    found = map(example("speech_ctc").samples_of, infeed.load(tmp_path / "talk.json", sizes="duration * 16000"))
    assert [(len(audio), audio.mean()) for audio in found] == [(8000, 0.25), (4000, 0.5), (24000, 0.25)]


def small_wav2vec2():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    steady = {f"{part}_dropout": 0 for part in ("hidden", "activation", "attention", "final")} | {"layerdrop": 0}
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=(8,) * 7, **sizes, **steady))


def small_whisper():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    both = {f"{side}_{name}": size for name, size in sizes.items() for side in ("encoder", "decoder")}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(d_model=16, **both))


@pytest.mark.parametrize(
    ("name", "pretrained", "small"),
    [("speech_ctc", WAV2VEC2, small_wav2vec2), ("speech_whisper", WHISPER, small_whisper)],
)
def test_the_example_learns(example, manifest, tmp_path, capsys, name, pretrained, small):
    torch.manual_seed(0)
    for part in (transformers.AutoProcessor.from_pretrained(pretrained), small()):
        part.save_pretrained(tmp_path / "small")
    example(name).main(manifest, tmp_path / "small")
    first, last = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert last < first
