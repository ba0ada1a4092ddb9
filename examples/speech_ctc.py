"""Fine-tune wav2vec2 with a CTC loss, from a NeMo manifest. A wav file is read only when a batch needs it.

python examples/speech_ctc.py [MANIFEST.json [MODEL]]

Each line of the manifest has `audio_filepath` (16 kHz, 16 bits, mono), `duration` in seconds and `text`, in
capitals. If clips share a file, `offset` says in seconds where each starts.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile
from transformers import AutoModelForCTC, AutoProcessor

import infeed
from infeed.integrations.transformers import step_loss

RATE, HERTZ = 16_000, {"DO": 262, "RE": 294, "MI": 330, "SOL": 392}


def samples_of(clip):
    """The part of its file that a line of the manifest means, from -1 to 1."""
    rate, audio = wavfile.read(clip["audio_filepath"], mmap=True)
    if (rate, audio.dtype, audio.ndim) != (RATE, np.int16, 1):
        raise ValueError(f"Convert {clip['audio_filepath']} to 16 kHz, 16 bits and mono")
    if clip.get("offset") is not None:
        start = round(clip["offset"] * rate)
        audio = audio[start : start + round(clip["duration"] * rate)]
    return audio.astype("float32") / 32768


def loader_for(manifest, processor, device, seconds=60):
    def read(clip, rng):
        normalised = processor(samples_of(clip), sampling_rate=RATE).input_values[0]
        return {"input_values": normalised, "labels": processor(text=clip["text"]).input_ids}

    # The margin is 10 ms, for durations that were rounded.
    clips = infeed.load(manifest, sizes={"input_values": f"duration * {RATE}"}, margin=160, unplanned=["labels"])
    policy = infeed.Dynamic(seconds * RATE)
    return infeed.Loader(clips, policy, collate=infeed.Seq2Seq(), transform=read, workers=2, to=device)


def loss_of(model, batch):
    if model.config.feat_extract_norm == "group":  # Such models were trained on zeros for padding, without a mask.
        batch["input_values"] = batch["input_values"][:, : batch.pop("attention_mask").sum(1).max()]
    return step_loss(model, batch)


def main(manifest, name="facebook/wav2vec2-base-960h"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = loader_for(manifest, AutoProcessor.from_pretrained(name), device)
    model = AutoModelForCTC.from_pretrained(name, ctc_loss_reduction="sum", mask_time_prob=0).to(device).train()
    model.freeze_feature_encoder()
    optimizer, means = torch.optim.AdamW(model.parameters(), 5e-5), []
    for _ in range(3):
        losses = []
        for batch in loader:
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
    print(f"Loss per letter: {means[0]:.3f} -> {means[-1]:.3f}")


def write_manifest(folder, count=4):
    """Stands in for a corpus: short tunes, with the names of their notes for transcripts."""
    rng, manifest = np.random.default_rng(0), Path(folder, "manifest.json")
    with manifest.open("w") as lines:
        for number in range(count):
            notes, path = rng.choice(list(HERTZ), 2 + number % 3), str(Path(folder, f"{number}.wav"))
            pitch = np.repeat([HERTZ[note] for note in notes], rng.integers(3000, 4000, len(notes)))
            wavfile.write(path, RATE, (10_000 * np.sin(2 * np.pi * np.cumsum(pitch) / RATE)).astype(np.int16))
            clip = {"audio_filepath": path, "duration": round(len(pitch) / RATE, 2), "text": " ".join(notes)}
            print(json.dumps(clip), file=lines)
    return manifest


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*sys.argv[1:] or [write_manifest(folder)])
