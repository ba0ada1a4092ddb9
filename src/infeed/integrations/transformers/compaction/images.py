"""Running a vision tower once for each distinct image of a call, and telling which tokens stand for the same one."""

import inspect
from typing import Any

import numpy as np
import torch

from infeed.arrays.types import Ints
from infeed.integrations.hooks import Method
from infeed.integrations.transformers.models import is_sharded, media_in, mixing_of_rows

_BY_LAYER = "deepstack_features"  # Qwen3-VL adds features of the images after some of its layers too.
_UNUSED = ("last_hidden_state", "hidden_states", "attentions")  # what else a tower gives, which no layer gets
_SAMPLE = 4096  # values of an image that are summed, so that few images have to be compared whole


def _classes(entries: list[tuple[Any, ...]]) -> Ints:
    """A number for each entry, which equal ones share. They count up from 0."""
    flat = [entry[0].flatten() for entry in entries]
    sums = torch.stack([one[:: 1 + len(one) // _SAMPLE].float().sum() for one in flat]).tolist()
    firsts: list[int] = []
    classes = np.zeros(len(entries), np.int64)
    for at, entry in enumerate(entries):
        alike = (number for number, first in enumerate(firsts) if sums[first] == sums[at])
        classes[at] = next((n for n in alike if all(map(torch.equal, entry, entries[firsts[n]]))), len(firsts))
        firsts += [at] * int(classes[at] == len(firsts))
    return classes


def _lists_in(output: Any) -> list[Any]:
    return [getattr(output, "pooler_output", None), *(getattr(output, _BY_LAYER, None) or ())]


def _is_by_entry(output: Any, count: int) -> bool:
    """Whether it has the features of each entry apart, and nothing else that the layers may get."""
    is_known = hasattr(output, "keys") and set(output.keys()) <= {"pooler_output", _BY_LAYER, *_UNUSED}
    return is_known and all(features is not None and len(features) == count for features in _lists_in(output))


def _picked(features: Any, classes: Ints) -> Any:
    if torch.is_tensor(features):
        return features[torch.from_numpy(classes).to(features.device)]
    return type(features)(features[number] for number in classes.tolist())


class DistinctImages:
    """Stands in for `get_image_features` of `backbone` in one call.

    An *entry* is what that gives features for: an image, a tile, or all the tiles of an example. `known` is kept
    between calls, and says whether this backbone has given them by entry.
    """

    def __init__(self, backbone: Any, plain: Method, known: dict[str, bool]) -> None:
        self._backbone, self._plain, self._known = backbone, plain, known
        self._found: list[Ints | None] = []  # of each call: for each token of the images, the class of its entry

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._found.append(None)
        names = list(inspect.signature(self._plain).parameters)
        given = dict(zip(names, args, strict=False)) | kwargs
        if (entries := self._entries(given, names)) is None:
            return self._plain(*args, **kwargs)
        classes = _classes(list(zip(*entries.values(), strict=True)))
        firsts = np.unique(classes, return_index=True)[1].tolist()
        # The ranks of a sharded tower must call it equally often, so there it is not tried before it is known.
        if len(firsts) < len(classes) and self._known.get("is_by_entry", not is_sharded(self._backbone)):
            distinct = {name: torch.cat([parts[at] for at in firsts]) for name, parts in entries.items()}
            if _is_by_entry(output := self._plain(**given | distinct), len(firsts)):
                output.pooler_output, *by_layer = (_picked(features, classes) for features in _lists_in(output))
                if by_layer:
                    output[_BY_LAYER] = by_layer
                return self._noted(output, classes)
        return self._noted(self._plain(*args, **kwargs), classes)

    def _entries(self, given: dict[str, Any], names: list[str]) -> dict[str, tuple[Any, ...]] | None:
        """The tensors of these `names`, each cut into its entries. None unless those are known to be independent."""
        tensors = {name: value for name, value in given.items() if name in names and torch.is_tensor(value)}
        grid = next((value for name, value in tensors.items() if name.endswith("grid_thw")), None)
        pixels = tensors.get("pixel_values")
        if pixels is None or pixels.requires_grad or mixing_of_rows(self._backbone.config, self._backbone):
            return None
        if media_in(given).keys() - tensors.keys():  # It is about all of them, in another form.
            return None
        sizes = [1] * len(pixels) if grid is None else grid.prod(-1).tolist()
        others = {name: value for name, value in tensors.items() if value is not pixels}
        if sum(sizes) != len(pixels) or any(value.shape[:1] != (len(sizes),) for value in others.values()):
            return None
        return {"pixel_values": pixels.split(sizes)} | {name: value.split(1) for name, value in others.items()}

    def _noted(self, output: Any, classes: Ints) -> Any:
        is_by_entry = _is_by_entry(output, len(classes))
        if len(classes) > 1:
            self._known["is_by_entry"] = is_by_entry
        if is_by_entry:
            self._found[-1] = classes.repeat([features.shape[:-1].numel() for features in output.pooler_output])
        return output

    def of_cells(self, ids: Any) -> Ints | None:
        """A number for each cell, which those of one entry share and those of text too. None if that is not known."""
        if ids is None or len(self._found) != 1 or (classes := self._found[0]) is None:
            return None
        cells = (ids == getattr(self._backbone.config, "image_token_id", -1)).cpu().numpy()
        if cells.sum() != len(classes):
            return None
        numbers = np.zeros(cells.shape, np.int64)
        numbers[cells] = 1 + classes
        return numbers
