"""Which axes of which fields vary together. Decided from the schema, never from values that happen to agree."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from infeed.arrays.types import whole

TOKENS = "input_ids"
# For each token, the number of the response or assistant's turn that it is a target of, from 1; 0 if it is none.
TARGETS = "target_turns"
# A chat's images and audio, as `text/media/files.py` describes, and how many of its tokens stand for them.
MEDIA, MEDIA_TOKENS = "chat_media", "media_tokens"

# Fields with one entry for each token.
KIN = frozenset(
    {
        "assistant_masks",
        "attention_mask",
        "completion_mask",
        "labels",
        "loss_mask",
        "loss_weights",
        "offset_mapping",
        "position_ids",
        "special_tokens_mask",
        "token_type_ids",
        "tool_mask",
        TARGETS,
    }
)

ALWAYS_USED = KIN | {TOKENS}

INNER_MASK = "_inner_mask"  # after the name of a list of lists: the field that marks their entries
SPARSE_PARTS = ("indices", "values", "dense_shape")  # after its name and a dot: the fields that hold a sparse one

Axes: TypeAlias = tuple[str | None, ...]  # for each axis of a field, its dimension or None


class NothingToSize(ValueError):
    """The examples have no dimension."""


def as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _member(text: str) -> tuple[str, int]:
    """The field and the axis of "image" or "image:1"."""
    name, colon, axis = text.rpartition(":")
    return (name, int(axis)) if colon and axis.isdecimal() else (text, 0)


def _stand_ins(count: int) -> tuple[str, ...]:
    """Names for dimensions that neither a field nor an option names."""
    return ("size",) if count == 1 else tuple(f"size_{d}" for d in range(count))


def with_parents(name: str) -> list[str]:
    """ "a.b.c" gives itself, "a.b" and "a"."""
    parts = str(name).split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


@dataclass(frozen=True)
class Dimensions:
    """What is known of the dimensions before the fields are seen."""

    declared: dict[tuple[str, int], str] = field(default_factory=dict)  # (field, axis) -> dimension
    fixed: frozenset[str] = frozenset()  # fields whose first axis is not a dimension
    names: tuple[str, ...] | None = None  # all the planned dimensions, once that is settled
    count: int | None = None  # how many there are, if an array of sizes says so
    sized: tuple[str, ...] = ()  # dimensions with declared sizes, which need no field
    separate: frozenset[str] = frozenset()  # fields that have their own dimension, whatever their name
    picked: frozenset[str] = frozenset()  # fields that were asked for by name
    lenient: bool = False  # whether an irregular list that nothing names is metadata, and not a faulty dimension
    unplanned: dict[str, int | None] = field(default_factory=dict)  # dimensions that are only padded, to what length
    optional: frozenset[str] = frozenset()  # fields that an example may lack

    @classmethod
    def parse(
        cls,
        dims: Mapping[str, str | Iterable[str]] | None,
        fixed: str | Iterable[str],
        unplanned: str | Iterable[str] | Mapping[str, int | None] = (),
        optional: str | Iterable[str] = (),
    ) -> Self:
        if not isinstance(dims, Mapping | None):
            raise TypeError(f'dims maps names to fields, as in {{"frames": ["audio"]}}; got {dims!r}.')
        declared: dict[tuple[str, int], str] = {}
        for dim, members in (dims or {}).items():
            if not as_list(members):
                raise ValueError(f"dims[{dim!r}] is empty. List the fields that have this dimension.")
            for member in as_list(members):
                if declared.setdefault(key := _member(member), dim) != dim:
                    raise ValueError(f"dims puts {member!r} in both {declared[key]!r} and {dim!r}. Choose one.")
        lengths: dict[str, int | None] = {}
        for name in as_list(unplanned):
            length = unplanned[name] if isinstance(unplanned, Mapping) else None
            dim = name if name in declared.values() else declared.get(_member(name), name.removesuffix(":0"))
            lengths[dim] = None if length is None else whole(f"unplanned[{name!r}]", length)
            if _member(dim)[1]:
                declared[_member(dim)] = dim
        if needed := sorted(ALWAYS_USED.intersection(as_list(optional))):
            raise ValueError(
                f"{needed[0]!r} is never optional. Give it as an empty list, mark what is unknown with -100, or load "
                "it under another name with columns=."
            )
        apart = frozenset(lengths) - {TOKENS}
        return cls(
            declared,
            frozenset(as_list(fixed)),
            separate=apart,
            unplanned=lengths,
            optional=frozenset(as_list(optional)),
        )

    def apart(self, names: Iterable[str]) -> Self:
        """Keep these fields from joining the dimension of `input_ids`, unless `dims` says that they do."""
        return replace(self, separate=self.separate | set(names))

    def picking(self, names: Iterable[str] | None, lenient: bool) -> Self:
        return replace(self, picked=self.picked.union(names or ()), lenient=self.lenient or lenient)

    def without_planning(self, dim: str) -> Self:
        return self if self.is_unplanned(dim) else replace(self, unplanned=self.unplanned | {dim: None})

    def leader(self, name: str, fields: Collection[str]) -> str:
        """The one among `fields` whose dimensions this one has."""
        return TOKENS if name in KIN - self.separate and TOKENS in fields else name

    def declaring(self, axes: Mapping[tuple[str, int], str]) -> Self:
        """With these axes in these dimensions, unless `dims` has them in others."""
        return replace(self, declared=self.declared | dict(axes) | self.declared)

    def nesting(self, name: str, leader: str) -> Self:
        """With the field `name` as lists of lists. Their inner dimension is only padded, unless `dims` names it."""
        outer = self.declared.get((name, 0)) or self.declared.get((leader, 0), leader)
        inner = self.declared.get((name, 1)) or self.declared.get((leader, 1), f"{leader}:1")
        mask = name + INNER_MASK
        nested = self.declaring({(name, 0): outer, (name, 1): inner, (mask, 0): outer, (mask, 1): inner})
        return nested.without_planning(inner) if inner == f"{leader}:1" else nested

    def is_unplanned(self, dim: str) -> bool:
        """The lists in a dict are if the dict is."""
        return bool(self.unplanned) and any(name in self.unplanned for name in with_parents(dim))

    def planned(self, dims: Iterable[str]) -> tuple[str, ...]:
        return tuple(dim for dim in dims if not self.is_unplanned(dim))

    def length_of(self, dim: str) -> int | None:
        """What an unplanned dimension is always padded to, if that was stated."""
        return next((self.unplanned[name] for name in with_parents(dim) if name in self.unplanned), None)

    def is_optional(self, name: str) -> bool:
        """The fields in a dict are if the dict is."""
        return bool(self.optional) and not self.optional.isdisjoint(with_parents(str(name).removesuffix(INNER_MASK)))

    def mentions(self, name: str) -> bool:
        """Whether an option names this field as one with a dimension, a dict that it is in, or a part of it."""
        parts = (
            *self.fixed,
            *self.optional,
            *self.sized,
            *self.unplanned,
            *(self.names or ()),
            *dict(self.declared.keys()),
        )
        is_named = self.is_unplanned(name) or (name, 0) in self.declared
        return is_named or any(str(part).startswith(f"{name}.") for part in parts)

    def check_named(self, found: Collection[str]) -> None:
        """Raise for a name in `fixed`, `unplanned` or `optional` that is none of these fields and dimensions."""
        fixed = self.fixed - {name for name, _ in self.declared}
        for option, names in (("fixed", fixed), ("unplanned", self.unplanned), ("optional", self.optional)):
            if names and (unknown := sorted(set(names).difference(*map(with_parents, found)))):
                raise ValueError(f"{option} names {unknown}, but the fields and dimensions are {list(found)}.")

    @property
    def used(self) -> frozenset[str]:
        """The fields that are sure to be used, in which a faulty value is an error at once."""
        declared = (name for name, _ in self.declared)
        return ALWAYS_USED.union(declared, self.fixed, self.sized, self.separate, self.picked, self.optional)

    @property
    def declared_names(self) -> tuple[str, ...]:
        return self.planned(dict.fromkeys(self.declared.values()))

    def names_of(self, count: int) -> tuple[str, ...]:
        """For `count` columns of declared sizes, before any field is seen."""
        return names if len(names := self.names or self.declared_names) == count else _stand_ins(count)

    @property
    def of_tokens(self) -> str:
        return self.declared.get((TOKENS, 0), TOKENS)

    def bind(self, varies: Mapping[str, Sequence[bool]]) -> tuple[tuple[str, ...], dict[str, Axes]]:
        """Name the dimensions, the unplanned last, and each field's axes, given which the schema allows to vary."""
        for (name, axis), dim in self.declared.items():
            if name in varies and axis >= len(varies[name]):
                raise ValueError(
                    f"dims puts axis {axis} of {name!r} in {dim!r}, but that field has {len(varies[name])} "
                    "numeric axes. Axes count from 0."
                )
        axes = self._axes(varies, lists=[name for name, flags in varies.items() if flags and flags[0]])
        if not any(dim for dims in axes.values() for dim in dims) and not (self.count or self.sized):
            axes = self._axes(varies, lists=[name for name, flags in varies.items() if flags])
        found = [dim for dims in axes.values() for dim in dims if dim]
        names = self._settle(list(self.planned(found)), list(varies)) if self.names is None else self.names
        names += tuple(dict.fromkeys(dim for dim in found if self.is_unplanned(dim) and dim not in names))
        return names, {name: tuple(d if d in names else None for d in dims) for name, dims in axes.items()}

    def _axes(self, varies: Mapping[str, Sequence[bool]], lists: list[str]) -> dict[str, Axes]:
        def dimension(name: str, axis: int) -> str | None:
            if (name, axis) in self.declared or axis > 0 or name not in lists or name in self.fixed:
                return self.declared.get((name, axis))
            return dimension(TOKENS, 0) if name in KIN - self.separate and TOKENS in lists else name

        return {name: tuple(dimension(name, a) for a in range(len(flags))) for name, flags in varies.items()}

    def _settle(self, found: list[str], fields: list[str]) -> tuple[str, ...]:
        """Dimensions follow the order of the fields, except that declared ones keep the order of `dims`."""
        declared = self.declared_names
        if len(declared) == self.count:
            return declared
        found = list(dict.fromkeys([*found, *self.sized]))
        for dim in declared:
            if dim not in found:
                raise ValueError(f"dims[{dim!r}] names no field of the data, whose fields are {fields}.")
        in_order = iter(declared)
        names = tuple(next(in_order) if dim in declared else dim for dim in found)
        if self.count and not names:
            return _stand_ins(self.count)
        if not names and self.unplanned and any(map(self.is_unplanned, fields)):
            raise NothingToSize(f"All the lists among {fields} are unplanned. Leave one planned, or declare sizes=.")
        if not names:
            raise NothingToSize(
                f"None of the fields {fields} is a list of numbers, so there is nothing to size. For text, "
                "pass tokenizer= (--tokenizer); for data that a transform reads, declare sizes=."
            )
        if self.count not in (None, len(names)):
            raise ValueError(
                f"sizes has {self.count} column(s), but the data has the dimensions {list(names)}. Give a "
                "column for each, or a dict by dimension, or name lists of constant length in fixed=."
            )
        return names
