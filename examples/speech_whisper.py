"""Fine-tune Whisper from a NeMo manifest. A wav file is read only when a batch needs it.

python examples/speech_whisper.py [MANIFEST.json [MODEL]]

Each line of the manifest has `audio_filepath` (16 kHz, mono), `duration` in seconds and `text`.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import torch
from scipy.io import wavfile
from transformers import AutoProcessor, WhisperForConditionalGeneration

import infeed
from infeed.integrations.transformers import step_loss


def loader_for(manifest, processor, device, rows=8):
    def read(clip, rng):
        rate, audio = wavfile.read(clip["audio_filepath"])
        features = processor(audio.astype("float32") / 32768, sampling_rate=rate).input_features[0]
        return {"input_features": features, "text": clip["text"]}  # The text is token ids already.

    # The features are always those of 30 s, so only the transcript has a size. The rest of a longer clip would be cut.
    clips = infeed.load(manifest, tokenizer=processor.tokenizer, tokenize="text", fixed=["input_features"])
    clips = clips.select(clips.column("duration") <= 30)
    return infeed.Loader(clips, infeed.Fixed(rows), collate=infeed.Seq2Seq(), transform=read, workers=2, to=device)


def main(manifest, name="openai/whisper-tiny"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = loader_for(manifest, AutoProcessor.from_pretrained(name, language="en", task="transcribe"), device)
    model = WhisperForConditionalGeneration.from_pretrained(name).to(device).train()
    optimizer, means = torch.optim.AdamW(model.parameters(), 1e-5), []
    for _ in range(3):
        losses = []
        for batch in loader:
            (loss := step_loss(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
    print(f"Loss per token: {means[0]:.3f} -> {means[-1]:.3f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:  # Tunes stand in for a corpus.
        with tempfile.TemporaryDirectory() as folder:
            main(runpy.run_path(str(Path(__file__).with_name("speech_ctc.py")))["write_manifest"](folder))
