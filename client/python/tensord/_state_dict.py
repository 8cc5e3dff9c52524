"""The state dict that `torch.load` would have given for a module, made of deferred tensors."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ._checkpoint import Checkpoint
from ._deferred import Recorder, make_plain
from ._errors import InvalidArgumentError, UnsupportedError
from ._names import some
from ._pickle_values import EXTRA_STATE, Values, read_values, restore
from ._undo import has_extra_state


class StateDict(collections.OrderedDict[str, Any]):
    """A checkpoint's entries, under the module's names."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._metadata: dict[str, dict[str, Any]] = {}
        self.left_out: list[str] = []
        """Entries whose names, after renaming, belong to other entries."""
        self.optional: set[str] = set()
        """Values other than tensors, which a hook may want and nothing else misses."""


def state_dict_for(
    module: torch.nn.Module,
    checkpoint: Checkpoint,
    recorder: Recorder,
    prefix: str,
    rename: Callable[[str], str] | None,
    memory_of: Callable[[object], int],
) -> StateDict:
    """The arguments are those of `load_into`, and `memory_of` is the same for tied tensors."""
    entries: dict[str, Any] = recorder.tensors(checkpoint)
    prefix = _checked_prefix(prefix, checkpoint, list(entries))
    own = module.state_dict(keep_vars=True)
    if quantised := [name for name, value in own.items() if _is_quantised(value)]:
        raise UnsupportedError(
            f"the daemon cannot give PyTorch's quantised tensors, which the module has: "
            f"{some(quantised)}. Load it with torch.load and load_state_dict."
        )
    stored_names = {name: prefix + (rename(name) if rename else name) for name in own}

    # A weight that cannot be served is not missed if it is tied to one that can.
    if skipped := checkpoint.skipped():
        served = {memory_of(own[name]) for name in own if stored_names[name] in checkpoint}
        for name, stored in stored_names.items():
            if stored in skipped and memory_of(own[name]) in served:
                entries.pop(stored, None)

    state = StateDict()
    values = _values_for(module, checkpoint, stored_names)
    wanted = set(stored_names.values())
    for stored, value in values.plain.items():
        if stored in wanted:
            entries[stored] = restore(value, stored, entries)
        elif stored.startswith(prefix) and not stored.endswith(EXTRA_STATE):
            entries[stored] = value
            state.optional.add(stored.removeprefix(prefix))

    state.update((name, entries[at]) for name, at in stored_names.items() if at in entries)
    for stored, value in entries.items():
        if stored.startswith(prefix) and stored not in wanted:
            name = stored.removeprefix(prefix)
            if name in own:
                state.left_out.append(name)
            else:
                state[name] = value
    make_plain([value for name, value in state.items() if name in own and _is_extra_state(name)])
    for name, stored in _stored_modules(module, prefix, stored_names).items():
        state._metadata[name] = dict(values.metadata.get(stored, {}))
    return state


def _is_quantised(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.is_quantized for leaf in tree_leaves(value))


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == EXTRA_STATE


def _checked_prefix(prefix: str, checkpoint: Checkpoint, names: list[str]) -> str:
    """With the dot after it, if that was left out."""
    if not prefix:
        return prefix
    for candidate in (f"{prefix}.", prefix):
        if any(name.startswith(candidate) for name in names):
            return candidate
    starts = dict.fromkeys("".join(name.partition(".")[:2]) for name in names)
    raise InvalidArgumentError(
        f'no name in {checkpoint.path} starts with "{prefix}". They start with {some(starts)}'
    )


def _values_for(
    module: torch.nn.Module, checkpoint: Checkpoint, stored_names: dict[str, str]
) -> Values:
    """What the file holds besides tensors, if the module could tell. Raises rather than guess."""
    if checkpoint.format != "pytorch" or not any(map(_has_own_loader, module.modules())):
        return Values({}, {})
    if (values := read_values(checkpoint)) is not None:
        return values
    needed = [
        f'"{stored}"'
        for name, stored in stored_names.items()
        if _is_extra_state(name) and stored not in checkpoint
    ]
    # PyTorch's own layers load today's files without knowing their version.
    needed += dict.fromkeys(
        f"the version of {kind.__name__}"
        for each in module.modules()
        for kind in type(each).__mro__
        if "_version" in vars(kind) and not kind.__module__.startswith("torch.")
    )
    if needed:
        raise UnsupportedError(
            f"the daemon serves only the tensors of {checkpoint.path}, but the module needs "
            f"{some(needed)} too. This process reads that itself, from a saved state dict at the "
            "same path, and found none of that version."
        )
    return Values({}, {})


def _has_own_loader(module: torch.nn.Module) -> bool:
    kind, usual = type(module), torch.nn.Module
    return (
        has_extra_state(module)
        or bool(module._load_state_dict_pre_hooks)
        or kind._load_from_state_dict is not usual._load_from_state_dict
        or kind.load_state_dict is not usual.load_state_dict
    )


def _stored_modules(
    module: torch.nn.Module, prefix: str, stored_names: dict[str, str]
) -> dict[str, str]:
    """From each module's name to how its entries start in the checkpoint."""
    starts = {
        name: f"{prefix}{name}." if name else prefix
        for name, _ in module.named_modules(remove_duplicate=False)
    }
    # `rename` is only asked about tensors. Their modules are taken to be renamed with them.
    for name, stored in stored_names.items():
        parts = name.split(".")
        for depth in range(len(parts)):
            if f".{stored}".endswith(f".{(rest := '.'.join(parts[depth:]))}"):
                starts[".".join(parts[:depth])] = stored.removesuffix(rest)
    return starts
