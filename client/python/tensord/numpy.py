"""In place of `safetensors.numpy`."""

from typing import Any

from numpy.typing import NDArray

from ._client import Client, Path
from ._frameworks import DTypeLike
from ._safe_open import safe_open

__all__ = ["load_file"]


def load_file(
    filename: Path,
    *,
    backend: str = "mmap",
    dtype: DTypeLike = None,
    variant: str | None = None,
    client: Client | None = None,
) -> dict[str, NDArray[Any]]:
    """Every tensor of a checkpoint of any format. The arguments are those of `safe_open`."""
    file = safe_open(
        filename, "numpy", backend=backend, dtype=dtype, variant=variant, client=client
    )
    return file.get_tensors()
