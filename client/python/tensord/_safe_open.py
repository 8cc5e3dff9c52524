"""The interface of safetensors' `safe_open`, over any checkpoint."""

import functools
from typing import Any, Self

from . import _native
from ._checkpoint import Checkpoint, QuantisedWeight
from ._client import Client, Path
from ._devices import Device, is_gpu, other_device
from ._errors import InvalidArgumentError
from ._frameworks import Array, DTypeLike, dtype_name, framework_named
from ._index import Index
from ._paths import open_path
from ._read_ahead import ReadAhead
from ._request import Request


class _Delivery:
    """The framework, the device and the dtype that tensors are wanted in."""

    def __init__(self, framework: str, device: Device, dtype: DTypeLike, read_only: bool) -> None:
        framework_named(framework)
        self.framework = framework
        self.dtype = dtype_name(dtype)
        self.device = other_device(device, framework)
        self.read_only = read_only
        self.weights: dict[str, QuantisedWeight] = {}
        """Those that take the place of their codes and scales, as they do in a batch."""

    def cast_for(self, checkpoint: Checkpoint, name: str) -> str | None:
        """As in a batch, integers and bools are left alone."""
        is_cast = self.dtype is not None and (
            name in self.weights or _native.is_weight(checkpoint.info(name).dtype)
        )
        return self.dtype if is_cast else None

    def names(self, checkpoint: Checkpoint) -> list[str]:
        checkpoint._warn_of_skipped()
        if not self.weights:
            return checkpoint.keys()
        real = {part: each.name for each in self.weights.values() for part in each.parts}
        return list(dict.fromkeys(real.get(name, name) for name in checkpoint))

    def uses_gpu(self, checkpoint: Checkpoint) -> bool:
        """Whether the daemon is to be asked for memory on the device."""
        is_asked = self.read_only or checkpoint._native.has_gpus()
        return is_asked and self.device is not None and is_gpu(self.device)

    def fetch(
        self, checkpoint: Checkpoint, name: str, index: Index | None = None, device: Device = None
    ) -> Array:
        return checkpoint.get(
            name,
            index,
            dtype=self.cast_for(checkpoint, name),
            framework=self.framework,
            device=device,
            read_only=self.read_only,
        )

    def to_device(self, array: Array) -> Array:
        return array if self.device is None else array.to(self.device)

    def get(self, checkpoint: Checkpoint, name: str, index: Index | None = None) -> Array:
        return self.fetch(checkpoint, name, index, self.device)

    def load(self, checkpoint: Checkpoint) -> dict[str, Array]:
        how: dict[str, Any] = {"framework": self.framework, "read_only": self.read_only}
        if self.device is None:
            return checkpoint.load(dtype=self.dtype, **how)
        names = self.names(checkpoint)
        if not self.uses_gpu(checkpoint):
            # Each is let go once it is on the device, so the daemon need never hold them all.
            return {name: self.get(checkpoint, name) for name in names}
        requests = [Request(name, self.cast_for(checkpoint, name)) for name in names]
        tensors = checkpoint.get_many(requests, device=self.device, **how)
        return dict(zip(names, tensors, strict=True))


class TensorSlice:
    """A tensor that has not been read yet. Indexing it reads that slice alone."""

    def __init__(self, checkpoint: Checkpoint, name: str, delivery: _Delivery) -> None:
        self._checkpoint = checkpoint
        self._info = delivery.weights.get(name) or checkpoint.info(name)
        self._delivery = delivery

    def get_shape(self) -> list[int]:
        """The shape of the whole tensor."""
        return list(self._info.shape)

    def get_dtype(self) -> str:
        """The dtype that indexing gives, as safetensors spells it: "F32", "BF16" and so on."""
        name = self._info.name
        cast = self._delivery.cast_for(self._checkpoint, name)
        return (cast or self._checkpoint.info(name).dtype).upper()

    def __getitem__(self, index: Any) -> Array:
        name = self._info.name
        items = index if isinstance(index, tuple) else (index,)
        try:
            return self._delivery.get(self._checkpoint, name, items)
        except InvalidArgumentError:
            # What is more than basic indexing is left to the framework, as safetensors leaves it.
            # But a packed dtype's array is indexed by bytes, which would give other elements.
            whole = self._delivery.get(self._checkpoint, name)
            if tuple(whole.shape) != self._info.shape:
                raise
            return whole[index]


class safe_open:
    """Opens a checkpoint of any format, as `safetensors.safe_open` opens one of its own.

    Args:
        filename: A path as this process sees it. If there is no such file here, it goes to the
            daemon as it is, and may be relative to a root or an alias.
        framework: "pt" or "numpy".
        device: Tensors on the CPU point into shared memory. For any other device they are copied
            one at a time, so the model may be larger than the daemon's budget, unless they are
            shared there.
        backend: Has no effect: it is the daemon that reads the file.
        dtype: f32, f16 or bf16, to which floating and quantised tensors are cast.
        variant: Which of a folder's weights: "fp16" for model.fp16.safetensors.
        read_only: As in `Checkpoint.get`. Only such tensors are shared on a GPU.
        client: By default, `tensord.connect()`.
    """

    def __init__(
        self,
        filename: Path,
        framework: str,
        device: Device = "cpu",
        *,
        backend: str = "mmap",
        dtype: DTypeLike = None,
        variant: str | None = None,
        read_only: bool = False,
        client: Client | None = None,
    ) -> None:
        self._delivery = _Delivery(framework, device, dtype, read_only)
        checkpoint = open_path(filename, client, variant)
        if dtype is not None:
            self._delivery.weights = {each.name: each for each in checkpoint.quantised()}
        get_one = functools.partial(self._delivery.fetch, checkpoint)
        self._opened: ReadAhead | None = ReadAhead(
            checkpoint, framework, self._delivery.dtype, get_one
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened = None

    @property
    def _reader(self) -> ReadAhead:
        if self._opened is None:
            raise InvalidArgumentError("the file is closed. Use it inside its `with` block.")
        return self._opened

    @property
    def _checkpoint(self) -> Checkpoint:
        return self._reader.checkpoint

    def keys(self) -> list[str]:
        """The names of the tensors, sorted."""
        names = self.offset_keys()
        names.sort()
        return names

    def offset_keys(self) -> list[str]:
        """The names of the tensors, in the checkpoint's own order."""
        return self._delivery.names(self._checkpoint)

    def metadata(self) -> dict[str, str] | None:
        """What the checkpoint holds besides tensors, or None."""
        return self._checkpoint.metadata() or None

    def get_tensor(self, name: str) -> Array:
        """One whole tensor."""
        # What is read ahead is stored tensors, in main memory, that can be written to.
        delivery = self._delivery
        if delivery.weights or delivery.read_only or delivery.uses_gpu(self._checkpoint):
            return delivery.get(self._checkpoint, name)
        return self._delivery.to_device(self._reader.get(name))

    def get_tensors(self) -> dict[str, Array]:
        """Every tensor, by name."""
        return self._delivery.load(self._checkpoint)

    def get_slice(self, name: str) -> TensorSlice:
        """A tensor to be indexed, which stays usable after the file is closed."""
        return TensorSlice(self._checkpoint, name, self._delivery)
