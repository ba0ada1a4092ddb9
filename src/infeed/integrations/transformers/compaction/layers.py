"""Finding a model's layers, and running them on the flat row."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from transformers import PreTrainedModel

from infeed.arrays.types import Ints
from infeed.integrations.hooks import Method, setting
from infeed.integrations.hooks.modules import CHECKPOINTERS, attending_with, expect_any_size, inside_compiler
from infeed.integrations.transformers.attention import NAME, Mask
from infeed.integrations.transformers.compaction.flat_row import FlatRow, Index, SequenceBatch, take
from infeed.integrations.transformers.compaction.images import DistinctImages
from infeed.integrations.transformers.compaction.inputs import BOUNDARIES, CACHES, Inputs, Reader
from infeed.integrations.transformers.models import hiding_examples, marks_blocks, parameters_of

_OTHER_MEDIA = re.compile("video|audio|features|encoder_outputs")  # Tokens beside those are never shared.


class StandIn:
    """Passes for `module` in a model's code, but has `call` called instead. So it is outside the module's hooks."""

    def __init__(self, module: Any, call: Method) -> None:
        self._module, self._call = module, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    __class__ = property(lambda self: type(self._module))


@contextmanager
def shadowing(module: Any, name: str, value: Any) -> Iterator[None]:
    """A context in which an attribute has this value. The module's children, and so its state, stay as they are."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


class Stack:
    """The list of layers that `model` runs its tokens through, which is `parent`'s attribute `name`."""

    def __init__(self, model: Any, parent: Any, name: str) -> None:
        self.model, self.parent, self.name = model, parent, name
        self.findings: dict[bool, Any] = {}  # of the probe, without and with an encoder's states
        self.tower: dict[str, bool] = {}  # what calls with images have shown

    @staticmethod
    def of(model: Any) -> "Stack | None":
        """The largest list of `model`'s own that mixes tokens."""
        found = [Stack(model, *place) for place in _lists_in(model)] if "input_ids" in parameters_of(model) else []
        found = [stack for stack in found if any(map(_mixes, stack.layers.modules()))]
        return max(found, key=lambda stack: len(list(stack.layers.modules())), default=None)

    @property
    def layers(self) -> Any:
        return getattr(self.parent, self.name)


def _lists_in(module: Any) -> Iterator[tuple[Any, str]]:
    for name, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList):
            yield module, name
        elif not isinstance(child, PreTrainedModel):
            yield from _lists_in(child)


def _mixes(module: Any) -> bool:
    """What mixes tokens must know of padding or, to generate, of earlier tokens. So its arguments tell."""
    return any(name in CACHES or name.endswith("mask") for name in parameters_of(module))


def attends_by_name(module: Any) -> bool:
    """Whether any part of `module` takes its attention from Transformers' registry."""
    return any(_looks_up_attention(type(part).forward) for part in module.modules())


@cache
def _looks_up_attention(forward: Method) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())


def _outermost(module: Any, is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    for child in module.children():
        yield from [child] if is_wanted(child) else _outermost(child, is_wanted)


class Recipe:
    """How a stack takes the flat row. Its *mixers* are the parts that get whole sequences instead.

    With `flat_attention`, infeed's attention works on the flat row, and the mixers are the recurrent and convolutional
    parts. Without, the model keeps its attention and its masks, and that is a mixer too, in the caller's own rows.
    """

    def __init__(self, stack: Stack, flat_attention: bool) -> None:
        self.stack, self.flat_attention = stack, flat_attention
        configs = [vars(module).get("config") for module in stack.model.modules()] if flat_attention else []
        self.configs = list({id(config): config for config in configs if hasattr(config, "sub_configs")}.values())
        self.layers = list(stack.layers)
        self.mixers = [list(_outermost(_bare(layer), self._is_mixer)) for layer in self.layers]
        self.needs_mask = [flat_attention and attends_by_name(layer) for layer in self.layers]

    def current(self) -> "Recipe":
        """Layers may have been wrapped, added or removed since."""
        return self if self.layers == list(self.stack.layers) else Recipe(self.stack, self.flat_attention)

    @contextmanager
    def attending(self) -> Iterator[None]:
        """A context in which the model makes the masks, and its layers use the attention, that this recipe needs."""
        with ExitStack() as undo:
            for config in self.configs:
                undo.enter_context(attending_with(config, NAME))
            yield

    def _is_mixer(self, module: Any) -> bool:
        return _mixes(module) and not (self.flat_attention and attends_by_name(module))


def _bare(layer: Any) -> Any:
    """The layer inside any wrappers that shard, checkpoint or compile it."""
    return next((module for module in layer.modules() if _mixes(module)), layer)


class FlatRun:
    """One call of a stack on the flat row. Nothing of it stays in the model.

    With media, the `row` shares nothing at first. Once the images are known, tokens are shared by those and the `keys`.
    """

    def __init__(
        self, recipe: Recipe, inputs: Inputs, row: FlatRow, compiler: Any = None, keys: list[Ints] | None = None
    ) -> None:
        self._recipe, self._inputs, self.row, self._compiler = recipe.current(), inputs, row, compiler
        self._keys, self._reads_between_layers = keys, False
        self._flattened: dict[int, tuple[Any, Any]] = {}  # by id: an argument, and what the layers get for it
        self.has_run = False
        self.on_padding: Callable[[Any], None] | None = None  # gets the gradient at the cells that were left out

    def call(self, forward: Method) -> Any:
        """What the backbone's plain `forward` returns, as a `ModelOutput` without a cache."""
        stack, backbone = self._recipe.stack, self._inputs.backbone
        given = {name: value for name, value in self._inputs.given.items() if name not in BOUNDARIES}
        given |= {} if given.get("return_dict", backbone.config.return_dict) else {"return_dict": True}
        given |= {"use_cache": False} if "use_cache" in parameters_of(backbone) else {}
        if self.row.starts is not None and marks_blocks(backbone, given):
            given = hiding_examples(given)
        layers = [StandIn(layer, partial(self._run_layer, number)) for number, layer in enumerate(stack.layers)]
        with self._recipe.attending(), shadowing(stack.parent, stack.name, layers), ExitStack() as undo:
            if self._inputs.media:
                self._watch_media(undo)
            elif self._inputs.embeddings is not None:
                self._check_embeddings(None, None, self._inputs.embeddings)
            elif self.row.is_shared:
                undo.enter_context(backbone.get_input_embeddings().register_forward_hook(self._check_embeddings))
            output = forward(**given)
        self._flattened.clear()
        for name in [name for name in output if "hidden_state" in name or "router" in name]:
            output[name] = self._in_cells(output[name])
        return output

    def _watch_media(self, undo: ExitStack) -> None:
        backbone, stack, images = self._inputs.backbone, self._recipe.stack, None
        if hasattr(backbone, "get_image_features") and not any(map(_OTHER_MEDIA.search, self._inputs.media)):
            images = DistinctImages(backbone, backbone.get_image_features, stack.tower)
            undo.enter_context(shadowing(backbone, "get_image_features", images))

        def begin(model: Any, args: Any, given: dict[str, Any]) -> None:
            inner = Inputs(model, given | {"attention_mask": None}, Reader(model, None))
            self._reads_between_layers = not inner.are_understood  # Qwen3-VL adds to the states of its images there.
            numbers = None if images is None else images.of_cells(self._inputs.ids)
            if self._keys is not None and numbers is not None and inner.embeddings is not None:
                self.row = FlatRow(self.row.real, self.row.read, self.row.starts, [*self._keys, numbers])
                self._check_embeddings(None, None, inner.embeddings)

        undo.enter_context(stack.model.register_forward_pre_hook(begin, with_kwargs=True))

    def _check_embeddings(self, module: Any, args: Any, embeddings: Any) -> None:
        """Equal tokens are not equal to the layers if noise was added to them, as by NEFTune."""
        index = self.row.index
        if self.row.is_shared and embeddings.shape[:2] == index.shape and not index.loses_nothing(embeddings):
            self.row = self.row.unshared()

    def _in_cells(self, states: Any) -> Any:
        """Hidden states, or a tuple of them, in the caller's shape."""
        if isinstance(states, tuple | list):
            return type(states)(map(self._in_cells, states))
        index = self.row.index
        if torch.is_tensor(states) and states.ndim == 2 and len(states) == index.size:  # as a router's logits are
            return index.spread(states[None]).flatten(0, 1)
        axis = _axis(states, (1, index.size))
        if axis is None:
            return states
        # Zeros on padding could hide from the gradient that a loss reads them.
        cells, on_padding = index.spread(states, axis, zeros=False), self.on_padding
        if cells.requires_grad and on_padding is not None and not axis and index.leaves_out:
            left_out = (index.places_on(cells.device) < 0).view(*index.shape, *[1] * (cells.ndim - 2))
            cells.register_hook(lambda gradient: None if gradient is None else on_padding(gradient * left_out))
        return cells

    def _run_layer(self, number: int, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        states, args, kwargs = _split_off_states(args, kwargs)
        masks = [value for value in (*args, *kwargs.values()) if isinstance(value, Mask)]
        if self.row.is_shared and any(
            id(mask) not in self._flattened and _sees_others(mask, self.row) for mask in masks
        ):
            states, self.row = self._in_cells(states), self.row.unshared()
            self._flattened.clear()
        index = self.row.index
        axis = _axis(states, index.shape)
        is_described = all(mask.reach is not None for mask in masks) and (masks or not self._recipe.needs_mask[number])
        if not is_described or (axis is None and _axis(states, (1, index.size)) is None):
            return layer(self._in_cells(states), *args, **kwargs)  # The model has a rule of its own for this call.
        if self._recipe.flat_attention:
            args, kwargs = tuple(map(self._flat, args)), {name: self._flat(value) for name, value in kwargs.items()}
        states, self.has_run = states if axis is None else index.gather(states, axis), True
        if self._compiler:
            expect_any_size(states, (axis or 0) + 1)
        with _FlatLayer(self._recipe, number, self.row, self._inputs.attends_across).entered():
            output = inside_compiler(self._compiler, layer, states, *args, **kwargs)
        if number + 1 == len(self._recipe.mixers) or self._reads_between_layers:
            return _with_first(output, self._in_cells(_first(output)))
        if isinstance(output, tuple):  # What one layer hands to the next is flat already.
            self._flattened |= {id(part): (part, part) for part in output[1:]}
        return output

    def _flat(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._flat, value))
        if id(value) not in self._flattened:
            index, starts, flat = self.row.index, self.row.starts, value
            if isinstance(value, Mask):
                device = value.reach.first.device  # type: ignore[union-attr]
                flat = value.flattened(
                    index.places_on(device), None if starts is None else torch.tensor(starts).to(device)
                )
                if self._compiler:
                    expect_any_size(flat.reach.describe(), 1)  # type: ignore[union-attr]
            elif (axis := _axis(value, index.shape, (1, index.shape[1]))) is not None:
                flat = index.gather(value, axis)
                if self._compiler:
                    expect_any_size(flat, axis + 1)
            self._flattened[id(value)] = value, flat
        return self._flattened[id(value)][1]


class _FlatLayer:
    """One layer in a `FlatRun`. A checkpoint keeps it, as the backward pass runs the layer anew after the call."""

    def __init__(self, recipe: Recipe, number: int, row: FlatRow, attends_across: bool) -> None:
        self._recipe, self._number, self._row, self._attends_across = recipe, number, row, attends_across
        self.is_entered = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self._recipe.attending(), setting(self, is_entered=True), ExitStack() as undo:
            for mixer in self._recipe.mixers[self._number]:
                undo.enter_context(shadowing(mixer, "forward", partial(self._mix, mixer, mixer.forward)))
            for module in self._recipe.layers[self._number].modules() if torch.is_grad_enabled() else ():
                for name in vars(module).keys() & CHECKPOINTERS:
                    undo.enter_context(shadowing(module, name, partial(self._checkpoint, vars(module)[name])))
            yield

    def _checkpoint(self, checkpoint: Method, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(self._run_entered, function), *args, **kwargs)

    def _run_entered(self, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_entered:
            return function(*args, **kwargs)
        with self.entered():
            return function(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _mix(self, mixer: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Run a mixer on whole sequences. Its projections, which mix nothing, still run on distinct tokens."""
        states, args, kwargs = _split_off_states(args, kwargs)
        sequences, outputs = self._row.sequences if self._recipe.flat_attention else self._row.rows, []
        names = parameters_of(mixer)[1 : 1 + len(args)]
        for group in sequences.groups:
            whole, distinct = partial(self._whole, group), group.distinct
            # In other cases an input of the batch's shape could be an encoder's states, or a table of positions.
            is_plain = 1 < distinct.shape[0] != distinct.shape[1] and not self._attends_across
            reads_gaps = group.has_gaps and self._recipe.flat_attention  # A recurrence sees a projection's bias there.
            with ExitStack() as undo:
                if distinct.is_worth_copies and is_plain and not reads_gaps:
                    for part in _outermost(mixer, lambda module: hasattr(module, "in_features")):
                        undo.enter_context(shadowing(part, "forward", partial(_project, distinct, part.forward)))
                rest = {name: whole(name, value) for name, value in kwargs.items()}
                outputs.append(forward(whole("states", states), *map(whole, names, args), **rest))
        return _with_first(outputs[0], sequences.join(list(map(_first, outputs))))

    def _whole(self, group: SequenceBatch, name: str, value: Any) -> Any:
        """A mixer's argument for one group of sequences."""
        if type(value) is tuple:
            return tuple(self._whole(group, name, part) for part in value)
        is_flat = self._recipe.flat_attention or name in ("states", "residual")
        axis = _axis(value, (1, self._row.index.size)) if is_flat else None
        return value if axis is None else take(value.squeeze(axis), group.places_on(value.device), axis, zeros=True)


def _project(index: Index, forward: Method, states: Any, *args: Any, **kwargs: Any) -> Any:
    if states.shape[:-1] != index.shape:
        return forward(states, *args, **kwargs)
    return index.spread(forward(index.gather(states), *args, **kwargs))


def _sees_others(mask: Mask, row: FlatRow) -> bool:
    """Whether the cells of a shared token see ahead, to different tokens. Those inside an image see the same."""
    if mask.reach is None:
        return True
    last = mask.reach.last
    if not (last > torch.arange(last.shape[1], device=last.device)).any():
        return False
    places = row.index.places_on(last.device)
    seen = places.gather(1, last.expand_as(places))
    return bool(((seen < 0) & (places >= 0)).any()) or not row.index.loses_nothing(seen)


def _axis(value: Any, *shapes: tuple[int, ...]) -> int | None:
    """At which axis a tensor has one of these pairs of sizes. Rotary planes or parallel streams may come first."""
    if not torch.is_tensor(value):
        return None
    has_planes = value.ndim == (4 if value.is_floating_point() or value.is_complex() else 3)
    return next((axis for axis in ((1, 0) if has_planes else (0,)) if value.shape[axis : axis + 2] in shapes), None)


def _split_off_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if args:
        return args[0], args[1:], kwargs
    return kwargs["hidden_states"], (), {name: value for name, value in kwargs.items() if name != "hidden_states"}


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _with_first(output: Any, first: Any) -> Any:
    return (first, *output[1:]) if isinstance(output, tuple | list) else first
