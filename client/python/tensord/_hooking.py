"""Putting a hook in the place of a library's function."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

Hook: TypeAlias = Callable[..., Any]
"""It gets the real function, and then the call's own arguments."""


def hook(owner: ModuleType | type, name: str, replacement: Hook) -> None:
    """A module's function is replaced in every module that has imported it, too."""
    found = inspect.getattr_static(owner, name)
    is_wrapped = isinstance(found, staticmethod | classmethod)
    real = found.__func__ if is_wrapped else found

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(real, *args, **kwargs)

    if not isinstance(owner, ModuleType):
        setattr(owner, name, type(found)(call) if is_wrapped else call)
        return
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Any usual look at a lazy module would import it.
            names = object.__getattribute__(module, "__dict__")
            names.update({key: call for key, value in names.copy().items() if value is real})


def by_name(
    real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of a call to `real`."""
    return dict(zip(_parameters(real), args, strict=False), **kwargs)


def takes(owner: object, name: str, *parameters: str) -> bool:
    """Whether there is such a function, with parameters of those names among its own."""
    function = getattr(owner, name, None)
    return callable(function) and set(parameters) <= set(_parameters(function))


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)
