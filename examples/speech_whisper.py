"""Fine-tune Whisper from a NeMo manifest. A wav file is read only when a batch needs it.

python examples/speech_whisper.py [MANIFEST.json [MODEL]]

The manifest is like that of speech_ctc.py, and its `text` may be in any case.
"""

import sys
import tempfile

import torch
from speech_ctc import RATE, samples_of, write_manifest
from transformers import AutoProcessor, WhisperForConditionalGeneration

import infeed
from infeed.integrations.transformers import step_loss


def loader_for(manifest, processor, device, rows=8):
    def read(clip, rng):
        features = processor(samples_of(clip), sampling_rate=RATE).input_features[0]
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
            main(write_manifest(folder))
