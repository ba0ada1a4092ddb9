"""The examples of detection and of molecules give the losses of their libraries' usual recipes."""

import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch_geometric.loader import DataLoader
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import infeed


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py")))


def test_molecules_have_the_loss_and_gradient_of_pytorch_geometrics_loader():
    torch.manual_seed(0)
    molecules = example("molecules")
    dataset, model = list(molecules.random_molecules(60)), molecules.Model()
    loader = infeed.Loader(dataset, infeed.Pack((128, 256)), collate=infeed.Graphs("pyg"), to="torch")
    ids, batches = zip(*loader.with_ids(), strict=True)
    for ours, theirs in zip(batches, DataLoader(dataset, batch_sampler=[i[i >= 0].tolist() for i in ids]), strict=True):
        labelled = theirs.y == theirs.y
        assert not labelled.all()
        logits = model(theirs.x, theirs.edge_index, theirs.batch)
        losses = molecules.loss_of(model, ours), torch.nn.BCEWithLogitsLoss()(logits[labelled], theirs.y[labelled])
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(loss, model.parameters()) for loss in losses))


def test_the_example_of_molecules_learns(capsys):
    example("molecules").main()
    before, after = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert after < 0.3 * before


@torch.no_grad()
def test_bucketed_images_have_the_loss_of_the_image_processors_own_padding(tmp_path):
    detection = example("detection")
    model, processor = (
        kind.from_pretrained(detection.MODEL) for kind in (AutoModelForObjectDetection, AutoImageProcessor)
    )
    manifest, size = (
        detection.write_tables(tmp_path, 9),
        {"shortest_edge": detection.SHORTEST, "longest_edge": detection.LONGEST},
    )
    records = list(map(json.loads, manifest.read_text().splitlines()))
    records[4]["coco"] = []
    manifest.write_text("\n".join(map(json.dumps, records)))
    seen, shapes = [], set()
    for ids, batch in detection.loader_of(manifest, processor, "cpu").with_ids():
        seen += (ids := ids[ids >= 0].tolist())
        shapes.add(shape := batch["pixels"].shape[2:])
        images = [Image.open(records[i]["path"]) for i in ids]
        inputs = processor(
            images, size=size, pad_size=dict(zip(("height", "width"), shape, strict=True)), return_tensors="pt"
        )
        # Unpadded, boxes are fractions of their own image, as the model's positions are.
        annotations = [{"image_id": i, "annotations": records[i]["coco"]} for i in ids]
        labels = [
            processor(*pair, size=size, return_tensors="pt")["labels"][0]
            for pair in zip(images, annotations, strict=True)
        ]
        assert detection.loss_of(model, batch).item() == pytest.approx(
            model(**inputs, labels=labels).loss.item(), rel=1e-5
        )
    assert sorted(seen) == list(range(9))
    assert {height > width for height, width in shapes} == {True, False}
