"""Train a small speech recogniser from wav files, which are read and augmented only when a batch needs them."""

import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

import infeed
from infeed.integrations.transformers import step_loss

SLOWEST = 1.1


def record(folder, count):
    """Write clips in which each letter is a tone, and yield their manifest."""
    rng = np.random.default_rng(0)
    for i in range(count):
        letters = rng.integers(1, 5, rng.integers(1, 9))
        samples = 10_000 * np.sin(np.cumsum(np.repeat(0.15 * 2.0**letters, 400)))
        with wave.open(path := str(Path(folder, f"{i}.wav")), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(samples.astype("<i2").tobytes())
        yield {"path": path, "samples": len(samples), "labels": letters}


def read_and_augment(example, rng):
    with wave.open(example["path"]) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    times = np.linspace(0, len(audio) - 1, int(len(audio) * rng.uniform(0.9, SLOWEST)))
    audio = np.interp(times, np.arange(len(audio)), audio) + rng.normal(0, 0.01, len(times))
    return {"audio": audio.astype(np.float32), "labels": example["labels"]}


def main(folder):
    manifest = list(record(folder, 64))
    sizes = {
        "audio": [int(clip["samples"] * SLOWEST) for clip in manifest],  # an upper bound; masks follow the real length
        "labels": [len(clip["labels"]) for clip in manifest],
    }
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = infeed.Loader(
        infeed.load(manifest, sizes=sizes),
        infeed.Dynamic(16_000, cost=lambda audio, labels: audio),
        collate=infeed.Seq2Seq(),
        transform=read_and_augment,
        workers=2,
        to=device,
    )
    torch.manual_seed(0)
    front = {"conv_dim": (16, 16), "conv_kernel": (20, 8), "conv_stride": (10, 8), "feat_extract_norm": "layer"}
    body = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=5, mask_time_prob=0, **front, **body)).to(device)
    optimizer, means = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(3):
        losses = []
        for batch in loader:
            (loss := step_loss(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        means.append(np.mean(losses))
    print(f"Loss per letter: {means[0]:.3f} -> {means[-1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as clips:
        main(clips)
