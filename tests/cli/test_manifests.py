"""Planning straight from manifests of audio and tables of image sizes."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import infeed

SAMPLES = np.random.default_rng(0).integers(100, 2000, 200) * 160
SIDES = np.random.default_rng(0).choice([240, 333, 480, 640], (300, 2))


def cut(number, samples):
    """As Lhotse writes a MonoCut."""
    span, name = {"start": 0, "duration": samples / 16000, "channel": 0}, f"clip{number}"
    sources = [{"type": "file", "channels": [0], "source": f"{name}.wav"}]
    recording = {"id": name, "sources": sources, "sampling_rate": 16000, "num_samples": samples, "channel_ids": [0]}
    supervisions = [{"id": name, "recording_id": name, **span, "text": "YES"}]
    return {"id": name, **span, "supervisions": supervisions, "recording": recording, "type": "MonoCut"}


@pytest.fixture(autouse=True)
def files(write):
    write("nemo.json", [{"audio_filepath": "a.wav", "duration": n / 16000, "text": "yes"} for n in SAMPLES.tolist()])
    write("cuts.jsonl", [cut(*entry) for entry in enumerate(SAMPLES.tolist())])
    Path("cuts.jsonl.gz").write_bytes(gzip.compress(Path("cuts.jsonl").read_bytes()))
    Path("images.csv").write_text("height,width\n" + "".join(f"{height},{width}\n" for height, width in SIDES))


@pytest.mark.parametrize(
    "given",
    [
        "nemo.json --size duration*16000",
        "cuts.jsonl.gz --size audio=duration*recording.sampling_rate",
        "cuts.jsonl.gz --size recording.num_samples",
        "cuts.jsonl.gz --size audio=(supervisions.0.duration-start)/0.0000625",
    ],
)
def test_a_manifest_is_planned_as_its_samples_are(run, given):
    found = json.loads(run(f"plan {given} --dynamic --budget 1000000 --json")[1])
    assert vars(infeed.plan(SAMPLES, infeed.Dynamic(1_000_000)).report()).items() <= found.items()


def test_images_are_compared_by_area_and_the_printed_python_gives_those_batches(run):
    command = "plan images.csv --size height --size width --cost height*width --budget 2000000"
    lines, names = run(command)[1].splitlines(), {"infeed": infeed}
    exec(lines[-4], names)
    for entry, code in zip(json.loads(run(f"{command} --json")[1])["policies"], lines[-3:], strict=True):
        exec(code, names)
        emitted = sum(np.prod(shard.shape) for (shard,) in names["loader"].plan)
        assert entry["fill"] == pytest.approx(SIDES.prod(axis=1).sum() / emitted)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nemo.json", "--size"),
        ("nemo.json --size seconds*100", "needs the field 'seconds'"),
        ("nemo.json --size text*100", "needs a number in 'text', which is 'yes'"),
        ("nemo.json --size duration**2", "is no field and no formula"),
        ("nemo.json --size open('made','w')", "is no field and no formula"),
        ("nemo.json --size " + "(" * 5000, "is no field and no formula"),
        ("nemo.json --size 100", "names no field"),
        ("nemo.json --size duration/0", "Example 0 has the size inf"),
        ("nemo.json --size duration*2 --size duration*3", "'size' twice"),
        ("cuts.jsonl.gz --size supervisions.1.duration*100", "'supervisions.1.duration', which is null or missing"),
        ("nemo.json --size duration*100 --margin 0.01", "A margin is a whole number"),
        ("nemo.json --size duration*100 --margin 1 --margin size=2", "Give --margin once"),
        ("images.csv --size height --cost height*width", "--cost names 'width'"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_formula_is_explained(run, given, message):
    status, _, errors = run(f"plan {given}")
    assert (status, message in errors, Path("made").exists()) == (1, True, False)


def test_prepare_keeps_the_sizes_and_the_margin_for_plan_and_show(run):
    given = "--size audio=duration*16000 --margin 160 --tokenizer bytes --unplanned input_ids"
    assert run(f"prepare nemo.json -o clips {given}")[0] == 0
    assert infeed.load("clips").sizes.tolist() == (SAMPLES + 160).tolist()
    assert run("plan clips --json")[1] == run(f"plan nemo.json {given} --json")[1]
    assert json.loads(run("plan clips --margin audio=0 --dynamic --json")[1])["real_cells"] == SAMPLES.sum()
    assert "| yes" in run("show clips")[1]
