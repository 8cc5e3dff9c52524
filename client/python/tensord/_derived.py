"""Tensors that the daemon makes of stored ones."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ._frameworks import DTypeLike, dtype_name
from ._index import Index, index_text

Step: TypeAlias = tuple[str, str | tuple[int, ...]]
"""An operation and its argument. It takes its inputs from a stack, and leaves its outcome there."""


@dataclasses.dataclass(frozen=True, slots=True)
class Derived:
    """Says how to make one tensor of stored ones. The daemon builds it once, for all who ask.

        qkv = Derived.concat(["q.weight", "k.weight", "v.weight"])
        fused = checkpoint.get(qkv.transpose(), dtype="f32")

    Each operation means what it means in PyTorch. Nothing is checked until the tensor is asked for.
    """

    steps: tuple[Step, ...]

    def __init__(self, name: str | tuple[Step, ...]) -> None:
        """The stored tensor of that name."""
        object.__setattr__(self, "steps", (("stored", name),) if isinstance(name, str) else name)

    @staticmethod
    def concat(inputs: Iterable[Derived | str], dim: int = 0) -> Derived:
        """Joins along a dimension of theirs. They need one dtype, unless the outcome is cast."""
        return _join("concat", inputs, dim)

    @staticmethod
    def stack(inputs: Iterable[Derived | str], dim: int = 0) -> Derived:
        """Joins along a new dimension."""
        return _join("stack", inputs, dim)

    def __getitem__(self, index: Index) -> Derived:
        """Integers, ranges with positive steps and `...`."""
        return Derived((*self.steps, ("slice", index_text(index))))

    # Python would otherwise iterate by index, for ever.
    __iter__ = None

    def transpose(self, first: int = -2, second: int = -1) -> Derived:
        """Swaps two dimensions."""
        return Derived((*self.steps, ("transpose", _numbers(first, second))))

    def permute(self, *dims: int | Sequence[int]) -> Derived:
        """Puts the dimensions in that order."""
        return Derived((*self.steps, ("permute", _numbers(*dims))))

    def reshape(self, *shape: int | Sequence[int]) -> Derived:
        """One size may be -1, for whatever is left."""
        return Derived((*self.steps, ("reshape", _numbers(*shape))))

    def cast(self, dtype: DTypeLike) -> Derived:
        """To f32, f16 or bf16. Each cast rounds."""
        return Derived((*self.steps, ("cast", dtype_name(dtype) or "")))


def _numbers(*items: int | Sequence[int]) -> tuple[int, ...]:
    flat = (each for item in items for each in (item if isinstance(item, Sequence) else (item,)))
    return tuple(map(operator.index, flat))


def _join(operation: str, inputs: Iterable[Derived | str], dim: int) -> Derived:
    if isinstance(inputs, str):
        raise TypeError(f"{operation} takes a list of tensors, not one name")
    tensors = [Derived(each) if isinstance(each, str) else each for each in inputs]
    steps = (step for tensor in tensors for step in tensor.steps)
    return Derived((*steps, (operation, _numbers(len(tensors), dim))))


def for_native(tensor: Derived | str) -> str | tuple[Step, ...]:
    return tensor.steps if isinstance(tensor, Derived) else tensor
