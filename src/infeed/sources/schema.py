"""What is known of a source without reading any example, and the one place where that is settled.

`infer` settles a schema from some examples, and `conform` then holds any others to it. Data that is at hand whole, in
columns, needs no sample: `settle` does both at once.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from infeed.arrays.types import Array
from infeed.errors import Place, example_number
from infeed.readers.reporting import Skipped
from infeed.store.binding import LabelsDiffer
from infeed.store.column import Measured
from infeed.store.dimensions import KIN, TARGETS, TOKENS, Dimensions, with_parents
from infeed.store.from_python import is_typed, measure_records
from infeed.store.table import Field, Record, Table, typed_fields
from infeed.store.unfolding import unfold_and_bind
from infeed.text.records import TextInfo

T = TypeVar("T")
End: TypeAlias = Literal["opening", "closing", "appended"]


@dataclass(frozen=True)
class Schema:
    """The fields and dimensions of a source, and how its examples may be read and planned."""

    dimensions: Dimensions
    fields: Mapping[str, Field] = field(default_factory=dict)  # those held in columns, which kernels can gather
    dims: tuple[str, ...] = ()  # a name for each column of the sizes; a stand-in such as "size" until one is known
    complete: bool = False  # whether examples have no other fields, which only reading them would show
    unheld: frozenset[str] = frozenset()  # those other fields, if every example was read to measure it
    exact: bool = False  # whether the sizes are those of the columns, and not declared bounds
    remote: bool = False  # whether examples are fetched by blocks, so that a rank should keep to its own
    group_by: str | None = None  # a field of which a shard holds one value
    unique_by: tuple[str, ...] | None = None  # and those of which it holds no value twice
    margin: Mapping[str, int | str] = field(default_factory=dict)  # by which each dimension's sizes were widened
    text: TextInfo = field(default_factory=TextInfo)
    # A digest of the text that was tokenised and of the options given for that. It covers all of the input, unless
    # `tokenised` names the fields that were made of that text: then the other fields count by their own digests.
    input_digest: str | None = None
    tokenised: tuple[str, ...] = ()
    # Why `labels` has a dimension of its own though nobody asked for one. An error, except to a collate that would.
    objection: str = ""
    skipped: tuple[Skipped, ...] = ()  # the records that `on_error="skip"` left out

    @property
    def has_targets(self) -> bool:
        """Whether any example is known to say which of its tokens are learnt."""
        return TARGETS in self.fields or TARGETS in self.unheld

    @property
    def counted(self) -> Array:
        """A mask of the dimensions whose cells are tokens. Without any of those, it marks all."""
        names, tokens = self.dimensions.names or self.dimensions.sized, self.dimensions.of_tokens
        return np.array([name == tokens for name in names] if tokens in names else [True] * len(self.dims))

    def check_fixed(self, made: Collection[str] = ()) -> None:
        """Raise for a name in `fixed` that is neither a field of the data nor one that a transform has `made`.

        `load` cannot tell, since it does not know whether a transform will follow.
        """
        if self.complete:
            Dimensions(self.dimensions.declared, self.dimensions.fixed).check_named([*self.fields, *made])

    def of_table(self, table: Table) -> "Schema":
        """For data that has the fields of `table`, and no others."""
        dimensions, dims = self.dimensions, self.dimensions.planned(table.dims)
        if dimensions.planned(table.measured_dims):  # Otherwise a transform's fields are free to name them.
            dimensions = replace(dimensions, names=dims)
        return replace(self, dimensions=dimensions, fields=table.fields, dims=dims, complete=True)


def with_labels_apart(attempt: Callable[[Dimensions], T], known: Schema) -> tuple[T, Schema]:
    """`attempt`, and again with `labels` in a dimension of their own if any example's have a length of their own.

    A translation's labels are not as long as its `input_ids`. Only a collate can tell whether that is meant, so the
    schema keeps the error for those that do not take it so.
    """
    try:
        return attempt(known.dimensions), known
    except LabelsDiffer as error:
        if ("labels", 0) in known.dimensions.declared:
            raise
        known = replace(known, dimensions=known.dimensions.apart(["labels"]), objection=str(error))
    return attempt(known.dimensions), known


def settle(
    measured: Mapping[str, Measured], count: int, known: Schema, place: Place, like: Mapping[str, Field] | None = None
) -> tuple[Table, Schema]:
    """The table and the schema of `count` examples, which are all that there are.

    A later window of a stream must be `like` the fields of its first.
    """

    def attempt(dimensions: Dimensions) -> tuple[Table, Dimensions]:
        return unfold_and_bind(measured, count, dimensions, place, like)

    if like:
        table, dimensions = attempt(known.dimensions)
    else:
        (table, dimensions), known = with_labels_apart(attempt, known)
    return table, replace(known, dimensions=dimensions).of_table(table)


def infer(
    sample: Sequence[Record], known: Schema, place: Place = example_number, *, apart: Collection[str] = ()
) -> Schema:
    """The schema of examples that are read one by one, and perhaps transformed, from a `sample` that `shows_types`.

    `known` is the schema of their source. The planned dimensions come in the order of its sizes. A list that has no
    sizes there is unplanned, unless `fixed` names it. The fields in `apart` never share the dimension of the tokens.
    """
    measured = measure_records(sample, place)
    table, dimensions = unfold_and_bind(measured, len(sample), _with_new_lists(known, measured, apart), place)
    known.check_fixed([name for name in table.fields if name not in known.fields])
    dims = _as_planned(table, dimensions, known)
    unheld = frozenset([TARGETS] if known.has_targets or TARGETS in table.fields else [])
    fields = typed_fields(table.fields)
    return replace(known, dimensions=replace(dimensions, names=dims), fields=fields, dims=dims, unheld=unheld)


def conform(records: Sequence[Record], schema: Schema, place: Place = example_number, *, borrow: bool = False) -> Table:
    """`records`, of which there may be none, as a table with the fields that `infer` gave. Raises BadExample.

    A table that is used up before the records could change may `borrow` their large arrays.
    """
    measured = measure_records(records, place, schema.fields, borrow)
    return unfold_and_bind(measured, len(records), schema.dimensions, place, schema.fields)[0]


def shows_types(records: Sequence[Record], known: Schema) -> bool:
    """Whether each field, and each optional one, has a value in some record, other than an empty list."""
    names = dict.fromkeys(chain(*records, known.dimensions.optional))
    return bool(records) and all(any(_shows_type(record, name) for record in records) for name in names)


def _shows_type(record: Mapping[str, Any], name: str) -> bool:
    if name not in record and "." in str(name):
        head, rest = name.split(".", 1)
        return isinstance(inner := record.get(head), Mapping) and _shows_type(inner, rest)
    return is_typed(record.get(name))


def _with_new_lists(known: Schema, measured: Mapping[str, Measured], apart: Collection[str]) -> Dimensions:
    """Tokens that a transform hands on as `labels` keep their sizes. Other new lists are only padded."""
    dimensions = known.dimensions
    tokens, names = dimensions.of_tokens, dimensions.names or dimensions.sized
    has_tokens = tokens in names or dimensions.is_unplanned(tokens)
    if has_tokens and "labels" not in names and "labels" in measured and TOKENS not in measured:
        dimensions = replace(dimensions, declared={("labels", 0): tokens} | dimensions.declared)
    held = {*measured, *(dim for (name, _), dim in dimensions.declared.items() if name in measured)}
    if not names or any(held.isdisjoint(with_parents(name)) for name in names):
        return dimensions  # A list may be a planned dimension under another name.
    old = {*names, *dimensions.fixed, *known.fields, *known.unheld, TARGETS}
    for name, (column, shape) in measured.items():
        follows_tokens = name in KIN and TOKENS in measured and name not in apart
        is_new = not (name in old or (name, 0) in dimensions.declared or follows_tokens)
        if is_new and shape and not column.faulty:
            dimensions = dimensions.without_planning(name).apart({name} - {TOKENS})
    return dimensions


def _as_planned(table: Table, dimensions: Dimensions, known: Schema) -> tuple[str, ...]:
    """The planned dimensions in the order of the sizes: by name, and those that a transform has renamed by order."""
    planned, dims = dimensions.names or dimensions.sized, dimensions.planned(table.dims)
    if not planned and known.complete:
        planned = known.dims
    if not planned:
        return dims
    held = {axis for field in table.fields.values() for axis in field.axes}
    found = [dim for dim in dims if dim in held or len(dims) == len(planned)]
    if len(found) != len(planned):
        raise ValueError(
            f"Transformed examples have the dimensions {found}, but sizes are known for {list(planned)}. Declare an "
            "upper bound for each with load(..., sizes={...}), name those that need only be padded in unplanned=, or "
            "name lists of constant length in fixed=."
        )
    renamed = (dim for dim in found if dim not in planned)
    return tuple(dim if dim in found else next(renamed) for dim in planned)
