"""Fine-tune a DETR on images in buckets of like aspect ratio and area. Their boxes are padded, and not planned.

python examples/detection.py [MODEL]

The default model finds the rows and columns of tables. facebook/detr-resnet-50 takes the same inputs, but needs timm.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import infeed

MODEL = "microsoft/table-transformer-structure-recognition-v1.1-all"
SHORTEST, LONGEST = 96, 160  # limits on the sides of a resized image
TABLE, COLUMN, ROW = range(3)


def write_tables(folder, count):
    """Pictures of empty tables, and a file with their sizes and their boxes in COCO's form."""
    with (manifest := folder / "images.jsonl").open("w") as lines:
        for n, (rows, columns) in enumerate(np.random.default_rng(0).integers(1, [12, 6], (count, 2)).tolist()):
            width, height, path = 40 * columns, 16 * rows, str(folder / f"{n}.png")
            boxes = [(TABLE, [8, 8, width, height])]
            boxes += [(COLUMN, [8 + 40 * i, 8, 40, height]) for i in range(columns)]
            boxes += [(ROW, [8, 8 + 16 * i, width, 16]) for i in range(rows)]
            image = Image.new("RGB", (width + 16, height + 16), "white")
            for _, (x, y, w, h) in boxes:
                ImageDraw.Draw(image).rectangle([x, y, x + w, y + h], outline="black")
            image.save(path)
            objects = [{"category_id": kind, "bbox": box, "area": box[2] * box[3]} for kind, box in boxes]
            print(json.dumps({"path": path, "height": image.height, "width": image.width, "coco": objects}), file=lines)
    return manifest


def resized(side, columns):
    sides = columns["height"], columns["width"]
    return columns[side] * np.minimum(SHORTEST / np.minimum(*sides), LONGEST / np.maximum(*sides))


def loader_of(manifest, processor, device):
    def read(example, rng):
        image, coco = Image.open(example["path"]).convert("RGB"), {"image_id": 0, "annotations": example["coco"]}
        found = processor(image, coco, size={"shortest_edge": SHORTEST, "longest_edge": LONGEST})
        (labels,) = found["labels"]
        return {"pixels": found["pixel_values"][0], "boxes": labels["boxes"], "classes": labels["class_labels"]}

    data = infeed.load(
        manifest,
        sizes={side: partial(resized, side) for side in ("height", "width")},
        dims={"height": ["pixels:1"], "width": ["pixels:2"], "objects": ["boxes", "classes"]},
        fixed=["pixels"],
        unplanned=["objects"],
    )
    policy = infeed.Buckets(4 * SHORTEST * LONGEST, 3, cost=lambda height, width: height * width)
    return infeed.Loader(data, policy, transform=read, to=device)


def loss_of(model, batch):
    pixels, heights, widths, objects, classes, boxes = (
        batch[name][batch["example_mask"]]  # without the rows of filler
        for name in ("pixels", "height_mask", "width_mask", "objects_mask", "classes", "boxes")
    )
    labels = [{"class_labels": classes[i][real], "boxes": boxes[i][real]} for i, real in enumerate(objects)]
    return model(pixels, pixel_mask=(heights[:, :, None] & widths[:, None]).long(), labels=labels).loss


def main():
    name, device = sys.argv[1] if len(sys.argv) > 1 else MODEL, "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForObjectDetection.from_pretrained(name).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with tempfile.TemporaryDirectory() as folder:
        loader = loader_of(write_tables(Path(folder), 16), AutoImageProcessor.from_pretrained(name), device)
        print(f"Shapes: {loader.plan.shapes}, fill {loader.plan.report().fill:.2f}")
        with torch.no_grad():
            before = np.mean([loss_of(model.eval(), batch).item() for batch in loader])
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model.train(), batch).backward()
            optimizer.step()
        with torch.no_grad():
            after = np.mean([loss_of(model.eval(), batch).item() for batch in loader])
    print(f"Loss: {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
