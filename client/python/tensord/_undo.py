"""Putting a module back as it was, without a copy of its weights."""

import collections
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ._dtensor import is_dtensor, local_part
from ._sharing import named_tensors


def has_extra_state(module: torch.nn.Module) -> bool:
    """Of the module itself, and not of those inside it."""
    return type(module).set_extra_state is not torch.nn.Module.set_extra_state


def can_repoint(tensor: torch.Tensor) -> bool:
    """Whether one dense array is all that a tensor holds in this process."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_dtensor(tensor) or (
        is_plain and tensor.layout == torch.strided and not tensor.is_quantized
    )


def repoint(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Gives a tensor the memory, dtype and device of `data`. It stays the same object."""
    if is_dtensor(tensor):
        tensor._local_tensor, tensor._spec = data._local_tensor, data._spec
    if (tensor.device.type, tensor.is_inference()) == (data.device.type, data.is_inference()):
        tensor.data = data
        return
    # Python's side of a tensor has its autograd hooks, and setting them tells the new C++ side.
    hooks = {name: getattr(tensor, name) for name in _AUTOGRAD_HOOKS}
    with torch.inference_mode(data.is_inference()):
        torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))
    for name, registered in hooks.items():
        if registered is not None:
            setattr(tensor, name, registered)


_AUTOGRAD_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Undo(TorchDispatchMode):  # type: ignore[misc]
    """If its block raises, restores a module's attributes, tensors and extra state.

    A tensor's memory is only held on to, unless the block writes to it: then it is copied first.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        modules = list(module.modules())
        self._extra_states = [
            (each, copy.deepcopy(each.get_extra_state()))
            for each in modules
            if has_extra_state(each)
            and type(each).get_extra_state is not torch.nn.Module.get_extra_state
        ]
        self._containers = [(each, each.copy()) for each in _containers(modules)]
        tensors = named_tensors(module).values()
        self._tensors = [(each, type(each), each.data) for each in tensors if can_repoint(each)]
        self._memory = {_memory_key(data) for _, _, data in self._tensors}
        self._memory.update(_memory_key(each) for each in tensors if not can_repoint(each))
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch imports its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function._schema.is_mutable:
            for tensor in _written(function._schema, args, kwargs):
                if not tensor.is_meta and _memory_key(tensor) in self._memory:
                    part = local_part(tensor)
                    place = part.detach() if can_repoint(part) else part
                    self._overwritten.append((place, part.to("cpu", copy=True)))
        return function(*args, **kwargs)

    def __exit__(self, kind: Any, *exception: Any) -> None:
        super().__exit__(kind, *exception)
        if kind is None:
            return
        with torch.no_grad():
            for place, values in reversed(self._overwritten):
                place.copy_(values)
            for tensor, tensor_class, data in self._tensors:
                if torch.nn.parameter.is_lazy(tensor):  # It is untouched, and refuses most calls.
                    continue
                repoint(tensor, data)
                tensor.__class__ = tensor_class  # A lazy parameter changes class as it loads.
            for module, state in self._extra_states:
                module.set_extra_state(state)
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def _containers(modules: list[torch.nn.Module]) -> Iterator[Any]:
    """Each module's attributes, and those of them that hold its parameters, hooks and the like."""
    for module in modules:
        yield vars(module)
        for value in vars(module).values():
            if type(value) in (dict, collections.OrderedDict, list, set):
                yield value


def _memory_key(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views."""
    part = local_part(tensor)
    return int(part.untyped_storage()._cdata) if can_repoint(part) else id(part)


def _written(schema: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for position, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
