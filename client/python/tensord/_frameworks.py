"""How NumPy and PyTorch spell dtypes, and how each takes over a tensor."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from . import _native
from ._errors import InvalidArgumentError, UnsupportedError

Array: TypeAlias = Any
"""A numpy.ndarray or a torch.Tensor."""

DTypeLike: TypeAlias = Any
"""tensord's name for a dtype, such as "f32", or a dtype of NumPy or PyTorch."""

TORCH_NAMES = ("torch", "pt", "pytorch")
_NUMPY_NAMES = ("numpy", "np")

# NumPy, ml_dtypes and PyTorch agree on these names. Each lacks some of the dtypes.
_LONG_NAMES = {
    "bool": "bool",
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (32, 64, 128)},
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "f8_e4m3fnuz": "float8_e4m3fnuz",
    "f8_e5m2fnuz": "float8_e5m2fnuz",
    "f8_e8m0": "float8_e8m0fnu",
    "f8_e5m3fnu": "float8_e5m3fnu",
    "bc32": "bcomplex32",
    "f4": "float4_e2m1fn_x2",
}
_SHORT_NAMES = {long: short for short, long in _LONG_NAMES.items()}


def dtype_name(dtype: DTypeLike) -> str | None:
    """tensord's name for `dtype`. The client refuses one that it does not know."""
    if dtype is None:
        return None
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


@functools.cache
def framework_named(name: str) -> _native.Framework:
    if name in _NUMPY_NAMES:
        dtypes = {
            short: np.dtype(getattr(ml_dtypes, long, long))
            for short, long in _LONG_NAMES.items()
            if long in np.sctypeDict or hasattr(ml_dtypes, long)
        }
        return _native.Framework.through_buffer(np.ndarray, dtypes)
    if name in TORCH_NAMES:
        try:
            import torch
        except ImportError as error:
            raise UnsupportedError(f"the framework {name!r} needs PyTorch: {error}") from error
        dtypes = {
            short: vars(torch)[long] for short, long in _LONG_NAMES.items() if long in vars(torch)
        }
        return _native.Framework.through_dlpack(torch.from_dlpack, dtypes)
    raise InvalidArgumentError(f'the framework is "numpy" or "torch" (or "pt"), not {name!r}')
