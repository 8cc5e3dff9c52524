"""What PyTorch's operations do to a tensor that the daemon has yet to make.

Each function in RECORDERS takes plans where PyTorch takes tensors. It returns None if the daemon
cannot do the same, or if the arguments are wrong: then PyTorch gets the call, and has its own say.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._checkpoint import Checkpoint
from ._derived import Derived
from ._errors import InvalidArgumentError
from ._frameworks import dtype_name

TORCH_DTYPES = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (name := dtype_name(dtype)) and not name.startswith("q")
}
"""By tensord's names, the dtypes in which a tensor can arrive."""

CAST_TARGETS = (torch.float32, torch.float16, torch.bfloat16)

# Within the daemon's limits, with room for the steps that one operation adds.
_MAX_DEPTH = 28
_MAX_INPUTS = 16_384

Shape = tuple[int, ...]

CPU = torch.device("cpu")


@dataclasses.dataclass(eq=False, slots=True)
class Place:
    """Where a view lies in the memory of another plan. A write to either must show in the other."""

    owner: Plan
    strides: Shape
    offset: int


@dataclasses.dataclass(eq=False, slots=True)
class Plan:
    """The values that one or more deferred tensors stand for, and how to ask for them."""

    checkpoint: Checkpoint
    derived: Derived
    shape: Shape
    dtype: torch.dtype
    depth: int = 0
    """How many operations are nested in it. 0 for a stored tensor, and for nothing else."""
    inputs: int = 1
    place: Place | None = None
    """None for memory of its own, which is contiguous."""
    refusal: str | None = None
    """Why the daemon cannot serve it."""
    value: torch.Tensor | None = None
    is_scaled: bool = False
    """Whether its names are those of quantised weights, and not of stored tensors."""
    device: torch.device = CPU
    is_written: bool = False
    """Whether it is fetched to be written to, and so must be private on a GPU."""

    @property
    def owner(self) -> Plan:
        """The plan whose memory this is in: itself, unless it is a view."""
        return self.place.owner if self.place else self

    @property
    def is_fetched(self) -> bool:
        return self.value is not None or self.owner.value is not None

    @property
    def can_go_on(self) -> bool:
        """Whether to record more. Once fetched, values may be written to, unknown to the daemon."""
        return not self.is_fetched and self.refusal is None and self.depth < _MAX_DEPTH

    @property
    def is_contiguous(self) -> bool:
        return self.place is None or self.meta().is_contiguous()

    def meta(self) -> torch.Tensor:
        """A tensor that is laid out alike, and has no values."""
        if self.place is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return self.place.owner.meta().as_strided(self.shape, self.place.strides, self.place.offset)

    def then(self, derived: Derived, shape: Shape, dtype: torch.dtype | None = None) -> Plan:
        """A plan for new memory, one operation on."""
        made = Plan(
            self.checkpoint, derived, shape, dtype or self.dtype, self.depth + 1, self.inputs
        )
        made.is_scaled, made.device = self.is_scaled, self.device
        return made

    def viewed(self, derived: Derived, view: torch.Tensor) -> Plan:
        """`view` is what the operation has made of `meta()`."""
        plan = self.then(derived, tuple(view.shape))
        plan.place = Place(self.owner, view.stride(), view.storage_offset())
        return plan


def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the daemon does as PyTorch. It goes through f32, and so rounds an f64 twice."""
    rounds_twice = source == torch.float64 and target != torch.float32
    return target in CAST_TARGETS and not source.is_complex and not rounds_twice


def compute(plan: Plan, stored: Callable[[str], torch.Tensor]) -> torch.Tensor:
    """What the daemon would give for a plan that has memory of its own, made in this process."""
    stack: list[torch.Tensor] = []
    argument: Any
    for operation, argument in plan.derived.steps:
        if operation == "stored":
            stack.append(stored(argument))
        elif operation in ("concat", "stack"):
            count, dim = argument
            stack[-count:] = [getattr(torch, operation)(stack[-count:], dim)]
        elif operation == "cast":
            stack[-1] = stack[-1].to(TORCH_DTYPES[argument], copy=True)
        elif operation == "slice":
            stack[-1] = stack[-1][tuple(map(_parse_item, filter(None, argument.split(","))))]
        else:
            stack[-1] = getattr(stack[-1], operation)(argument)
    if plan.depth == 0 or operation in ("concat", "stack", "cast"):
        return stack[0].contiguous()
    return stack[0].clone(memory_format=torch.contiguous_format)


def _parse_item(text: str) -> Any:
    if ":" in text:
        return slice(*(int(bound) if bound else None for bound in text.split(":")))
    return ... if text == "..." else int(text)


def _on_meta(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None


def _alias(plan: Plan) -> Plan:
    return plan


def _index(plan: Plan, index: Any) -> Plan | None:
    if index is Ellipsis:
        return plan
    if index is None or isinstance(index, str):
        return None
    try:
        derived = plan.derived[index]
    except InvalidArgumentError:
        return None
    view = _on_meta(plan.meta().__getitem__, index)
    if view is None:
        return None
    return plan if view.shape == plan.shape else plan.viewed(derived, view)


def _along(plan: Plan, dim: int, item: int | slice) -> Plan | None:
    return _index(plan, (*[slice(None)] * (dim % len(plan.shape)), item))


def _narrow(plan: Plan, dim: int, start: int, length: int) -> Plan | None:
    if _on_meta(plan.meta().narrow, dim, start, length) is None or start < 0:
        return None
    return _along(plan, dim, slice(start, start + length))


def _select(plan: Plan, dim: int, index: int) -> Plan | None:
    return None if _on_meta(plan.meta().select, dim, index) is None else _along(plan, dim, index)


def _unbind(plan: Plan, dim: int = 0) -> tuple[Plan | None, ...] | None:
    views = _on_meta(plan.meta().unbind, dim)
    return None if views is None else tuple(_along(plan, dim, at) for at in range(len(views)))


def _splitter(function: Callable[..., Any]) -> Callable[..., Any]:
    def record(plan: Plan, *args: Any, **kwargs: Any) -> tuple[Plan | None, ...] | None:
        if (views := _on_meta(function, plan.meta(), *args, **kwargs)) is None:
            return None
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        ends = itertools.accumulate((view.shape[dim] for view in views), initial=0)
        return tuple(_along(plan, dim, slice(*bounds)) for bounds in itertools.pairwise(ends))

    return record


def _reshaper(function: Callable[..., Any]) -> Callable[..., Any]:
    def record(plan: Plan, *args: Any, **kwargs: Any) -> Plan | None:
        meta = plan.meta()
        result = _on_meta(function, meta, *args, **kwargs)
        if result is None or result.dtype != plan.dtype:
            return None
        derived = plan.derived.reshape(result.shape)
        if result.untyped_storage() is not meta.untyped_storage():
            return plan.then(derived, tuple(result.shape))
        return plan if result.shape == plan.shape else plan.viewed(derived, result)

    return record


def _view_as(plan: Plan, other: torch.Tensor) -> Any:
    return RECORDERS[torch.Tensor.view](plan, other.shape)


def _permuted(plan: Plan, dims: Sequence[int]) -> Plan:
    return plan.viewed(plan.derived.permute(dims), plan.meta().permute(dims))


def _permuter(function: Callable[..., Any]) -> Callable[..., Any]:
    def record(plan: Plan, *args: Any, **kwargs: Any) -> Plan | None:
        # Each size of this tensor tells where its dimension came from.
        marked = torch.empty(tuple(range(len(plan.shape))), device="meta")
        result = _on_meta(function, marked, *args, **kwargs)
        return None if result is None else _permuted(plan, result.shape)

    return record


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))


def copy(plan: Plan, dtype: torch.dtype, memory_format: Any = None) -> Plan | None:
    """New memory, laid out as PyTorch would lay it out."""
    derived = plan.derived
    if dtype != plan.dtype:
        if not can_cast(plan.dtype, dtype):
            return None
        derived = derived.cast(dtype)
    made = plan.then(derived, plan.shape, dtype)
    memory_format = memory_format or torch.preserve_format
    if memory_format == torch.contiguous_format or (
        memory_format == torch.preserve_format and plan.place is None
    ):
        return made
    like = plan.meta()
    keeps_strides = memory_format == torch.preserve_format and (
        like.permute(_memory_order(like)).is_contiguous()
    )
    if not keeps_strides:
        like = _on_meta(torch.empty_like, like, memory_format=memory_format)
    if like is None:
        return None
    if like.stride() == made.meta().stride():
        return made
    order = _memory_order(like)
    memory = made.then(derived.permute(order), tuple(plan.shape[dim] for dim in order))
    made.place = Place(memory, like.stride(), 0)
    return made


def moved(plan: Plan, device: torch.device, dtype: torch.dtype) -> Plan | None:
    return copy(plan if device == plan.device else dataclasses.replace(plan, device=device), dtype)


def _clone(plan: Plan, *, memory_format: Any = None) -> Plan | None:
    return copy(plan, plan.dtype, memory_format)


def _contiguous(plan: Plan, memory_format: Any = torch.contiguous_format) -> Plan | None:
    if memory_format == torch.contiguous_format and plan.is_contiguous:
        return plan
    if plan.meta().is_contiguous(memory_format=memory_format):
        return plan
    return copy(plan, plan.dtype, memory_format)


def _join(plans: Sequence[Plan], dim: int, is_stack: bool) -> Plan | None:
    first = plans[0]
    rank = len(first.shape) + is_stack
    if not isinstance(dim, int) or not -rank <= dim < rank:
        return None
    dim %= rank
    shapes = [
        (*each.shape[:dim], 1, *each.shape[dim:]) if is_stack else each.shape for each in plans
    ]
    kinds = {
        (
            each.checkpoint,
            each.dtype,
            each.is_scaled,
            each.device,
            len(shape),
            shape[:dim],
            shape[dim + 1 :],
        )
        for each, shape in zip(plans, shapes, strict=True)
    }
    inputs = sum(each.inputs for each in plans)
    may_be_channels_last = rank >= 4 and not any(each.is_contiguous for each in plans)
    if len(kinds) > 1 or inputs > _MAX_INPUTS or may_be_channels_last:
        return None
    derived = (Derived.stack if is_stack else Derived.concat)((each.derived for each in plans), dim)
    shape = (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])
    joined = first.then(derived, shape)
    joined.depth, joined.inputs = 1 + max(each.depth for each in plans), inputs
    return joined


def _forms(names: str) -> list[Callable[..., Any]]:
    """The methods and the functions of those names, and the getters of such properties."""
    found = [
        getattr(owner, name, None) for name in names.split() for owner in (torch.Tensor, torch)
    ]
    return [each if callable(each) else each.__get__ for each in found if each is not None]


_BY_NAMES: dict[str, Callable[..., Any]] = {
    "detach data": _alias,
    "__getitem__": _index,
    "narrow": _narrow,
    "select": _select,
    "unbind": _unbind,
    "view_as": _view_as,
    "clone": _clone,
    "contiguous": _contiguous,
    "cat concat concatenate": lambda plans, dim=0: _join(plans, dim, is_stack=False),
    "stack": lambda plans, dim=0: _join(plans, dim, is_stack=True),
}

RECORDERS: dict[Any, Callable[..., Any]] = {
    **{each: record for names, record in _BY_NAMES.items() for each in _forms(names)},
    **{each: _splitter(each) for each in _forms("chunk split split_with_sizes")},
    **{
        each: _reshaper(each) for each in _forms("view reshape flatten unflatten squeeze unsqueeze")
    },
    **{each: _permuter(each) for each in _forms("t T mT transpose swapaxes permute movedim")},
}
