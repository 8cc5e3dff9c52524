"""One version of a checkpoint, and its tensors."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from . import _native
from ._derived import Derived, for_native
from ._devices import Device, Gpu, from_gpu, other_device
from ._errors import warn_of_skipped
from ._frameworks import Array, DTypeLike, dtype_name, framework_named
from ._index import Index, index_text
from ._request import Globs, Request, Shard, ShardRules, make_filter


class TensorInfo(NamedTuple):
    """A tensor as it is stored."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    alias_of: str | None
    """The earlier tensor that this one is tied to."""


class QuantisedWeight(NamedTuple):
    """A weight that is stored as codes and scales, and is decoded for any request with a dtype."""

    name: str
    shape: tuple[int, ...]
    scheme: str
    parts: list[str]
    """The stored tensors that it stands for. The first has its codes."""
    refusal: str | None
    """Why it cannot be decoded, if it cannot."""


class Opener(Protocol):
    """The `Client` that opened a checkpoint, as far as the checkpoint's users need it."""

    timeout: float | None

    def open(
        self,
        checkpoint: str | os.PathLike[str],
        version: str | None = None,
        *,
        variant: str | None = None,
    ) -> "Checkpoint": ...

    def _limit(self, timeout: float | None) -> float | None: ...

    def _share(self, blocks: list[tuple[int, int]], framework: str) -> list[Array]: ...


def _destination(framework: str | None, device: Device) -> tuple[_native.Framework, Device]:
    name = framework or ("numpy" if device is None else "torch")
    return framework_named(name), other_device(device, name)


class Checkpoint:
    """One version of a checkpoint, from `Client.open`.

    It goes on serving that version if the files are replaced or deleted, and raises ChangedError if
    one is written to. It is thread-safe. Unpickled, it is the same version, opened again.

    An array outlives its checkpoint, its client and the daemon. A write to it is seen by no other
    array and by no other process.
    """

    def __init__(self, client: Opener, native: _native.Checkpoint) -> None:
        self.client = client
        self._native = native

    @property
    def path(self) -> str:
        """The daemon's name for this checkpoint."""
        return self._native.path()

    @property
    def version(self) -> str:
        """For `Client.open` in other workers, so that all get the same weights."""
        return self._native.version()

    @property
    def format(self) -> str:
        """Such as "safetensors"."""
        return self._native.format()

    def keys(self, *, timeout: float | None = None) -> list[str]:
        """The names of the tensors, in the checkpoint's own order."""
        return self._native.names(self.client._limit(timeout))

    def tensors(self, *, timeout: float | None = None) -> list[TensorInfo]:
        """Each tensor's name, dtype and shape, in the order of `keys`."""
        return list(map(TensorInfo._make, self._native.tensors(self.client._limit(timeout))))

    def info(self, name: str, *, timeout: float | None = None) -> TensorInfo:
        """One tensor's dtype and shape."""
        return TensorInfo(*self._native.info(self.client._limit(timeout), name))

    def contains(self, name: str, *, timeout: float | None = None) -> bool:
        """The same as `name in checkpoint`."""
        return self._native.contains(self.client._limit(timeout), name)

    def quantised(self, *, timeout: float | None = None) -> list[QuantisedWeight]:
        """The quantised weights, with the names and shapes of the unquantised model."""
        return list(map(QuantisedWeight._make, self._native.quantised(self.client._limit(timeout))))

    def skipped(self, *, timeout: float | None = None) -> dict[str, str]:
        """The entries that cannot be served, each with the reason."""
        return dict(self._native.skipped(self.client._limit(timeout)))

    def metadata(self, *, timeout: float | None = None) -> dict[str, str]:
        """What the checkpoint holds besides tensors."""
        return self._native.metadata(self.client._limit(timeout))

    def get(
        self,
        name: str | Derived,
        index: Index | None = None,
        *,
        dtype: DTypeLike = None,
        shard: Shard | None = None,
        scaled: bool = True,
        framework: str | None = None,
        device: Device = None,
        read_only: bool = False,
        version: str | None = None,
        timeout: float | None = None,
    ) -> Array:
        """One tensor, or a slice of it, as an array that points into shared memory.

        Args:
            name: A stored tensor, or a derived one, to whose outcome the other arguments apply.
            index: Integers, ranges with positive steps and `...`, such as `np.s_[0:4, ::2]`.
            dtype: f32, f16 or bf16, to which any real dtype is cast. By default the stored one; a
                packed one that the framework lacks, such as q4_k, comes as its bytes.
            shard: One rank's share, instead of an index.
            scaled: With a dtype, apply a quantised weight's scales. If not, cast what is stored.
            framework: "numpy" or "torch". By default NumPy, unless there is a `device`.
            device: Such as "cuda:0". The tensor there is a private copy, unless it is `read_only`
                and the daemon was started with --gpu.
            read_only: Map the memory read-only instead of copy-on-write, so that it stays shared
                when it is locked or pinned. NumPy then refuses writes. PyTorch has no read-only
                tensors, so there a write kills the process with SIGSEGV, or ends its CUDA context.
            version: Another version than the one that was opened.
            timeout: In seconds. By default, the client's.
        """
        into, device = _destination(framework, device)

        def fetch(gpu: Gpu | None) -> Array:
            return self._native.get(
                self.client._limit(timeout),
                into,
                for_native(name),
                dtype_name(dtype),
                index_text(index),
                shard,
                read_only or gpu is not None,
                version or "",
                scaled,
                gpu,
            )

        if device is None:
            return fetch(None)
        found = from_gpu(self._native, device, read_only, fetch)
        return fetch(None).to(device) if found is None else found

    def get_many(
        self,
        requests: Iterable[Request | Derived | str],
        *,
        framework: str | None = None,
        device: Device = None,
        read_only: bool = False,
        timeout: float | None = None,
    ) -> list[Array]:
        """What `get` gives for each request or name, in order, in one round trip."""
        whole = (Request(each) if isinstance(each, str | Derived) else each for each in requests)
        items = [
            (for_native(r.name), dtype_name(r.dtype), index_text(r.index), r.shard, r.scaled)
            for r in whole
        ]
        into, device = _destination(framework, device)

        def fetch(gpu: Gpu | None, some: list[Any] = items) -> list[Array]:
            limit = self.client._limit(timeout)
            return self._native.get_many(limit, into, some, read_only or gpu is not None, gpu)

        if device is None:
            return fetch(None)
        found: list[Array] | None = from_gpu(self._native, device, read_only, fetch)
        # Each is let go once it is on the device, so the daemon need never hold them all.
        return [fetch(None, [item])[0].to(device) for item in items] if found is None else found

    def load(
        self,
        *,
        dtype: DTypeLike = None,
        include: Globs = (),
        exclude: Globs = (),
        shards: ShardRules = (),
        cast_integers: bool = False,
        drop_onnx_helpers: bool = False,
        scaled: bool = True,
        framework: str | None = None,
        device: Device = None,
        read_only: bool = False,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Many tensors by name, in one round trip. The last four arguments are those of `get`.

        A SkippedWarning names the entries that match but cannot be served.

        Args:
            dtype: f32, f16 or bf16, to which floating and quantised tensors are cast.
            include: Globs, of which a name must match one if there are any. `*` matches dots too.
            exclude: Globs, of which a name must match none.
            shards: From glob to Shard. The first that matches applies; other tensors come whole.
            cast_integers: Cast integers and bools too.
            drop_onnx_helpers: Leave out names that start with "/" or contain "Constant" or
                "Unsqueeze".
            scaled: With a dtype, give each quantised weight in place of its codes and scales.
        """
        wanted = make_filter(
            dtype, include, exclude, shards, cast_integers, drop_onnx_helpers, scaled
        )
        into, device = _destination(framework, device)

        def fetch(gpu: Gpu | None) -> dict[str, Array]:
            limit, is_fixed = self.client._limit(timeout), read_only or gpu is not None
            arrays, left_out = self._native.load(limit, into, wanted, is_fixed, gpu)
            warn_of_skipped(left_out)
            return arrays

        if device is None:
            return fetch(None)
        found: dict[str, Array] | None = from_gpu(self._native, device, read_only, fetch)
        if found is not None:
            return found
        arrays = fetch(None)
        return {name: arrays.pop(name).to(device) for name in list(arrays)}

    def warm(
        self,
        *,
        dtype: DTypeLike = None,
        include: Globs = (),
        exclude: Globs = (),
        shards: ShardRules = (),
        cast_integers: bool = False,
        drop_onnx_helpers: bool = False,
        scaled: bool = True,
        progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Has the daemon build what `load` would, for later workers. Returns its size in bytes.

        `progress` is called now and then with the bytes done and the total.
        """
        wanted = make_filter(
            dtype, include, exclude, shards, cast_integers, drop_onnx_helpers, scaled
        )
        return self._native.warm(self.client._limit(timeout), wanted, progress)

    def verify(self, *, timeout: float | None = None) -> None:
        """Raises BadCheckpointError if the data fails a checksum that its format has."""
        self._native.verify(self.client._limit(timeout))

    def _warn_of_skipped(self) -> None:
        """For a caller that is about to treat the tensors as all of the checkpoint."""
        warn_of_skipped(self._native.describe_skipped(self.client.timeout))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.contains(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.client).open, (self.client, self.path, self.version)

    def __repr__(self) -> str:
        return f"<tensord.Checkpoint {self.path!r}, version {self.version}>"
