"""Requests, slices, shards and filters, and their translation for the C++ client."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple, SupportsIndex, TypeAlias

from . import _native
from ._errors import InvalidArgumentError
from ._frameworks import DTypeLike, dtype_name

_Item: TypeAlias = SupportsIndex | slice | EllipsisType
Index: TypeAlias = _Item | tuple[_Item, ...] | str
"""NumPy's basic indexing, as `np.s_[0:4, ::2]` or as the text "0:4, ::2"."""

Globs: TypeAlias = str | Iterable[str]

# More than any dimension, and within the client's 64 bits.
_FAR = 1 << 62


class Shard(NamedTuple):
    """One rank's share of a tensor that is split along `dim`.

    As in PyTorch's DTensor, each rank takes ceil(size / world_size) until none is left, so the last
    ranks may get less, or nothing.
    """

    dim: int
    rank: int
    world_size: int
    unit: int = 1
    """A run of this many indices, such as an attention head, is never split."""
    sections: Sequence[int] = ()
    """The sizes of the matrices fused along `dim`, such as Q, K and V. Each is split by itself."""


ShardRules: TypeAlias = Mapping[str, Shard] | Iterable[tuple[str, Shard]]


class Request(NamedTuple):
    """One tensor for `Checkpoint.get_many`. The fields are those of `Checkpoint.get`."""

    name: str
    dtype: DTypeLike = None
    index: Index | None = None  # type: ignore[assignment]  # It hides tuple.index.
    shard: Shard | None = None


def _number_text(number: SupportsIndex) -> str:
    return str(max(-_FAR, min(operator.index(number), _FAR)))


def _item_text(item: _Item) -> str:
    if isinstance(item, EllipsisType):
        return "..."
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        return ":".join("" if bound is None else _number_text(bound) for bound in bounds)
    # To NumPy and PyTorch these are masks and lists of indices, although they convert to integers.
    is_mask = isinstance(item, bool) or dtype_name(getattr(item, "dtype", None)) == "bool"
    if is_mask or getattr(item, "ndim", 0) != 0:
        raise TypeError
    return _number_text(item)


def index_text(index: Index | None) -> str:
    if index is None:
        return ""
    if isinstance(index, str):
        return index
    try:
        return ",".join(map(_item_text, index if isinstance(index, tuple) else (index,)))
    except TypeError:
        raise InvalidArgumentError(
            f'an index is integers, ranges and "...", not {index!r}. '
            "For any other, get the tensor and index that."
        ) from None


def make_filter(
    dtype: DTypeLike,
    include: Globs,
    exclude: Globs,
    shards: ShardRules,
    cast_integers: bool,
    drop_onnx_helpers: bool,
) -> _native.Filter:
    rules = list(shards.items() if isinstance(shards, Mapping) else shards)
    return _native.make_filter(
        dtype_name(dtype),
        _listed(include),
        _listed(exclude),
        rules,
        cast_integers,
        drop_onnx_helpers,
    )


def _listed(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)
