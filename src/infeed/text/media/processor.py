"""A processor of Transformers: the tokens that it puts for an image or a clip, and the arrays that it makes of those.

It is run on a few blank inputs, while we note what it asks of its tokenizer and of its *preprocessor*, which is its
image processor or feature extractor. That shows a rule for the tokens, and a `Recipe` by which the preprocessor alone
makes a batch's arrays. A recipe is JSON, so prepared data and worker processes need neither processor nor tokenizer.

This is tested with Transformers 5.25 to 5.27. Its one private name is `_get_num_multimodal_tokens`, for which there is
no public way. Without it, the processor is run once for each size.
"""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.types import Array
from infeed.errors import BadExample
from infeed.store.dimensions import TOKENS
from infeed.text.extras import bad_part
from infeed.text.media.files import Medium, samples_at

Size: TypeAlias = tuple[int, ...]  # an image's height and width, or a clip's samples at the preprocessor's rate

_PREPROCESSORS = {"image": ("image_processor",), "audio": ("feature_extractor", "audio_processor")}
# The sizes of the blank inputs. Thin images make few tiles.
_TRIED: dict[str, list[Size]] = {"image": [(60, 250), (1300, 330)], "audio": [(9_000,), (41_000,)]}
_APART = "zq"  # stands around the markers of a trial


@dataclass(frozen=True)
class Recipe:
    """How to get what a processor would give for the media of one kind."""

    module: str  # of the preprocessor's class
    name: str
    settings: dict[str, Any]
    arguments: dict[str, Any]  # of its call
    is_nested: bool  # whether it takes a list for each example
    outputs: dict[str, str]  # from each key of the processor to that of the preprocessor
    marks: dict[str, list[list[int]]]  # for keys such as `token_type_ids`: each id that is not 0 there, and its value

    @property
    def rate(self) -> int:
        return int(self.settings.get("sampling_rate", 0))

    def arrays(self, examples: list[list[Any]]) -> dict[str, Array]:
        """`examples` has the decoded media of each."""
        if not self.settings.get("do_convert_rgb", bool(self.rate)):
            examples = [[image.convert("RGB") for image in own] for own in examples]
        given = examples if self.is_nested else [medium for own in examples for medium in own]
        made = self._class().from_dict(self.settings)(given, **self.arguments | {"return_tensors": "np"})
        return {key: np.asarray(made[own]) for key, own in self.outputs.items()}

    def _class(self) -> Any:
        """Stored data may name any class, so none is imported but Transformers' own."""
        import transformers

        def below(kind: Any) -> Iterator[Any]:
            for subclass in kind.__subclasses__():
                yield from (subclass, *below(subclass))

        bases = transformers.ImageProcessingMixin, transformers.FeatureExtractionMixin
        if self.module.startswith("transformers."):
            found: list[Any] = [getattr(transformers, self.name, None)]
        else:
            found = [kind for base in bases for kind in below(base)]
            found = [kind for kind in found if (kind.__module__, kind.__qualname__) == (self.module, self.name)]
        if not (found and isinstance(found[-1], type) and issubclass(found[-1], bases)):
            raise ValueError(
                f"The data's media need {self.module}.{self.name}, which this process does not have. Import it first, "
                "and give the Loader threads and not processes."
            )
        return found[-1]


def recipes_in(description: str | None) -> dict[str, Recipe]:
    """By kind, from what `Processor.description` gave."""
    return {kind: Recipe(**recipe) for kind, recipe in json.loads(description or "{}").items()}


class _Noting:
    """Passes for a part of a processor, and notes its latest call."""

    def __init__(self, part: Any) -> None:
        self._part = part

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        made = self._part(*args, **kwargs)
        self.given = args[0] if args else kwargs.pop(next(iter(kwargs)))
        self.arguments, self.made = kwargs, dict(made)
        return made


class _Trial(NamedTuple):
    expansions: list[str]  # the text in the place of each marker
    output: Mapping[str, Any]
    preprocessor: _Noting


def _blank(size: Size) -> Any:
    if len(size) == 1:
        return np.zeros(size, np.float32)
    from PIL import Image

    return Image.new("RGB", (size[1], size[0]), (90, 120, 150))


class _Modality:
    """What a processor does with media of one kind. Raises ValueError if that cannot be had from its preprocessor."""

    def __init__(self, processor: Any, kind: str, attribute: str, marker: str, added: Collection[str]) -> None:
        self._processor, self._kind, self._attribute, self._marker = processor, kind, attribute, marker
        self.preprocessor = getattr(processor, attribute)
        self._known: dict[tuple[Size, bool], str] = {}
        self._rules: dict[bool, Callable[[Size], str] | None] = {}  # for one that is alone in its example, or not
        sizes = _TRIED[kind]
        trials = [self._trial([size]) for size in sizes]
        self.recipe = self._recipe(trials)
        again = self.recipe.arrays([[_blank(sizes[0])]])
        if not all(np.array_equal(again[key], trials[0].output[key]) for key in again):
            raise ValueError(f"its {attribute} gives other values once it is saved")
        found = [trial.expansions[0] for trial in trials]
        for make in (partial(self._by_count, found[0], added), self._by_tiles):
            with suppress(Exception):  # A processor that has no such rule may raise anything.
                if list(map(rule := make(), sizes)) == found:
                    self._rules[True] = rule
                    break

    def _trial(self, sizes: Sequence[Size]) -> _Trial:
        processor, blanks = copy.copy(self._processor), list(map(_blank, sizes))
        tokenizer, preprocessor = _Noting(processor.tokenizer), _Noting(self.preprocessor)
        vars(processor).update({"tokenizer": tokenizer, self._attribute: preprocessor})
        media = {"images": [blanks]} if self._kind == "image" else {"audio": blanks}
        text = _APART + (self._marker + _APART) * len(sizes)
        output = processor(text=[text], **media, add_special_tokens=False, return_tensors="np")
        before, *expansions, after = tokenizer.given[0].split(_APART)
        if before or after or len(expansions) != len(sizes):
            raise ValueError("it changes the text around its markers")
        return _Trial(expansions, output, preprocessor)

    def _recipe(self, trials: list[_Trial]) -> Recipe:
        (_, output, call), kind = trials[0], type(self.preprocessor)
        outputs, marks = dict[str, str](), dict[str, list[list[int]]]()
        for key in sorted(output.keys() - {TOKENS, "attention_mask"}):
            if np.shape(output[key]) == output[TOKENS].shape:
                pairs = [{*zip(*(one.output[k][0].tolist() for k in (TOKENS, key)), strict=True)} for one in trials]
                marked = [sorted([*pair] for pair in some if pair[1]) for some in pairs]
                if marked[0] != marked[1] or len(dict(pairs[0])) < len(pairs[0]):
                    raise ValueError(f"its {key!r} does not follow from the tokens")
                marks |= {key: marked[0]} if marked[0] else {}
            elif same := [own for own in (key, *call.made) if np.array_equal(call.made.get(own, ()), output[key])]:
                outputs[key] = same[0]
            else:
                raise ValueError(f"its {self._attribute} does not make its {key!r}")
        settings, arguments = json.loads(self.preprocessor.to_json_string()), json.loads(json.dumps(call.arguments))
        is_nested = isinstance(call.given[0], list | tuple)
        return Recipe(kind.__module__, kind.__qualname__, settings, arguments, is_nested, outputs, marks)

    def _by_count(self, tried: str, added: Collection[str]) -> Callable[[Size], str]:
        """The rule of one token that is repeated, with the same text around it."""

        def count(size: Size) -> int:
            given = {"image_sizes": [size]} if self._kind == "image" else {"audio_lengths": size}
            return int(self._processor._get_num_multimodal_tokens(**given)[f"num_{self._kind}_tokens"][0])

        token = max(filter(str.strip, added), key=tried.count)
        before, after = re.split(f"(?:{re.escape(token)})+", tried)
        more = tried.count(token) - count(_TRIED[self._kind][0])
        return lambda size: before + token * (count(size) + more) + after

    def _by_tiles(self) -> Callable[[Size], str]:
        """The rule of tiles by row and column. Their count is exact only for images that are scaled to whole tiles."""
        if self.preprocessor.size["longest_edge"] % self.preprocessor.max_image_size["longest_edge"]:
            raise ValueError

        def expansion(size: Size) -> str:
            _, rows, columns = self.preprocessor.get_number_of_image_patches(*size, {})
            return str(self._processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, image_idx=0))

        return expansion

    def expansion(self, size: Size, is_alone: bool) -> str:
        """Some processors give an image fewer tokens if its example has others."""
        if (size, is_alone) not in self._known:
            if not is_alone and False not in self._rules:
                rule, tried = self._rules.get(True), _TRIED[self._kind]
                self._rules[False] = rule if rule and self._trial(tried).expansions == list(map(rule, tried)) else None
            rule = self._rules.get(is_alone)
            self._known[size, is_alone] = rule(size) if rule else self._trial([size] * (2 - is_alone)).expansions[0]
        return self._known[size, is_alone]


class Processor:
    """`original` is the processor, or the error that opening it gave. `added` are its tokenizer's added tokens."""

    def __init__(self, original: Any, added: Collection[str]) -> None:
        self._original, self._added = original, added
        self._modalities: dict[str, _Modality] = {}
        markers = {kind: getattr(original, f"{kind}_token", None) for kind in _PREPROCESSORS}
        self.markers = {kind: str(marker) for kind, marker in markers.items() if marker and self._attribute(kind)}

    def _attribute(self, kind: str) -> str:
        return next((name for name in _PREPROCESSORS[kind] if vars(self._original).get(name) is not None), "")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_modalities": {}}

    def identity(self) -> str:
        """Everything that decides its tokens and arrays."""
        if not self.markers:
            return ""
        defaults = [getattr(self._original, name, None) for name in ("images_kwargs", "audio_kwargs")]
        parts = [type(getattr(self._original, self._attribute(kind))).__name__ for kind in self.markers]
        return json.dumps([self._original.to_dict(), defaults, parts], sort_keys=True, default=str)

    def _modality(self, kind: str) -> _Modality:
        name = type(self._original).__name__
        if isinstance(self._original, Exception):
            cause = str(self._original).strip().partition("\n")[0]
            raise ValueError(f"The data has media, but the model's processor cannot be opened: {cause}")
        if kind not in self.markers:
            cause = f"the chat has {kind}, for which {name} has no token"
            raise bad_part(f"the processor takes no {kind}", cause, "Remove it, or use another model's processor.")
        if kind not in self._modalities:
            try:
                modality = _Modality(self._original, kind, self._attribute(kind), self.markers[kind], self._added)
            except (ValueError, TypeError, AttributeError, KeyError, IndexError) as error:
                raise ValueError(
                    f"infeed cannot batch the {kind} of {name}, since {error}. Load the data without tokenizer=, and "
                    "give the Loader a function as collate= that runs the processor."
                ) from error
            self._modalities[kind] = modality
        return self._modalities[kind]

    def rate(self, kind: str) -> int:
        """Of the samples that it takes, or 0 for images. Raises if it takes no media of this kind."""
        return self._modality(kind).recipe.rate

    def expansion(self, medium: Medium, is_alone: bool) -> str:
        """The text that it puts in the place of a marker. Raises BadExample."""
        modality = self._modality(medium.kind)
        size = tuple(medium.size) if medium.kind == "image" else (samples_at(medium.size, modality.recipe.rate),)
        try:
            text = modality.expansion(size, is_alone)
        except ValueError as error:
            raise _refused(medium, f"({error})") from None
        most = getattr(modality.preprocessor, "n_samples", None)  # Whisper's cuts off what is longer, in silence.
        if medium.kind == "audio" and most and size[0] > most and modality.expansion((2 * most,), is_alone) == text:
            raise _refused(medium, f"but for its first {most / modality.recipe.rate:g} seconds")
        return text

    def description(self) -> str | None:
        """Its recipes, for `recipes_in`. A kind that has none has been refused wherever it came."""
        recipes = {}
        for kind in self.markers:
            with suppress(ValueError):
                recipes[kind] = asdict(self._modality(kind).recipe)
        return json.dumps(recipes, sort_keys=True) if recipes else None


def _refused(medium: Medium, why: str) -> BadExample:
    first, second = medium.size
    what = f"an image of {second} by {first} pixels" if medium.kind == "image" else f"a clip of {first / second:g} s"
    cause = f"the processor does not take {what} {why}"
    return bad_part(f"the processor does not take the {medium.kind}", cause, "Cut it, or remove the example.")
