"""NumPy's basic indexing, as the text that the C++ client reads."""

import operator
from types import EllipsisType
from typing import SupportsIndex, TypeAlias

from ._errors import InvalidArgumentError
from ._frameworks import dtype_name

_Item: TypeAlias = SupportsIndex | slice | EllipsisType
Index: TypeAlias = _Item | tuple[_Item, ...] | str
"""NumPy's basic indexing, as `np.s_[0:4, ::2]` or as the text "0:4, ::2"."""

# More than any dimension, and within the client's 64 bits.
_FAR = 1 << 62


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
