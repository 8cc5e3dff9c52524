"""Requests, shards and filters, and their translation for the C++ client."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from . import _native
from ._derived import Derived
from ._frameworks import DTypeLike, dtype_name
from ._index import Index

Globs: TypeAlias = str | Iterable[str]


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

    name: str | Derived
    dtype: DTypeLike = None
    index: Index | None = None  # type: ignore[assignment]  # It hides tuple.index.
    shard: Shard | None = None
    scaled: bool = True


def make_filter(
    dtype: DTypeLike,
    include: Globs,
    exclude: Globs,
    shards: ShardRules,
    cast_integers: bool,
    drop_onnx_helpers: bool,
    scaled: bool,
) -> _native.Filter:
    rules = list(shards.items() if isinstance(shards, Mapping) else shards)
    return _native.make_filter(
        dtype_name(dtype),
        _listed(include),
        _listed(exclude),
        rules,
        cast_integers,
        drop_onnx_helpers,
        scaled,
    )


def _listed(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)
