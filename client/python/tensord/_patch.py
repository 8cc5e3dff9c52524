"""`patch`: the switch, and the installing of each library's hooks as that library is imported."""

import contextvars
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_HOOKS = {
    "torch": "._torch_hooks",
    "safetensors.torch": "._safetensors_hooks",
    "transformers.modeling_utils": "._transformers_hooks",
    "diffusers.models.modeling_utils": "._diffusers_hooks",
}
"""For each of a library's modules, ours that has an `install` for it."""

_patches: list["Patch"] = []

is_suspended = contextvars.ContextVar("is_suspended", default=False)
"""Set while a hook runs a library's own loader as its fallback."""


class Patch:
    """What `patch` returns. As a context manager, it ends with its block."""

    def __init__(self, share_gpu: bool) -> None:
        self.share_gpu = share_gpu

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        if self in _patches:
            _patches.remove(self)


def patch(*, share_gpu: bool = False) -> Patch:
    """From now on, and in all threads, the usual loaders give weights in shared memory.

    Those are transformers' and diffusers' `from_pretrained`, safetensors' `load_file`, `torch.load`
    and `load_state_dict`, and so whatever calls them. They may be imported before or after. Where
    the daemon cannot help, a model loads as it would have, with one PrivateCopyWarning.

    Args:
        share_gpu: Share the weights that a loader puts on a GPU too. They are read-only there: a
            write to one ends the process's CUDA context. The daemon needs --gpu.
    """
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for name in _HOOKS:
        if (module := sys.modules.get(name)) is not None:
            _install(module)
    _patches.append(new := Patch(share_gpu))
    return new


def is_patched() -> bool:
    """Hooks stay installed, and do nothing while this is false."""
    return bool(_patches) and not is_suspended.get()


def shares_gpu() -> bool:
    """The innermost patch decides."""
    return is_patched() and _patches[-1].share_gpu


def _install(module: ModuleType) -> None:
    if hooks := _HOOKS.get(module.__name__):
        importlib.import_module(hooks, __package__).install(module)


class _Finder:
    """Has the other finders find a module, and installs its hooks once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_install(module: ModuleType) -> None:
                run(module)
                _install(module)

            spec.loader.exec_module = run_and_install  # type: ignore[method-assign]
        return spec
