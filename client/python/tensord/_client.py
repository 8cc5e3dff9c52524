"""Connecting to a daemon, and the calls that are not about one open checkpoint."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _native
from ._checkpoint import Checkpoint
from ._errors import InvalidArgumentError
from ._frameworks import Array, DTypeLike, dtype_name, framework_named

Path: TypeAlias = str | os.PathLike[str]


class LoadedFile(NamedTuple):
    """A version that the daemon has open, or has tensors of."""

    path: str
    version: str
    format: str
    aliases: list[str]
    size: int
    tensors: int
    resident_bytes: int
    """In the page cache."""
    decoded_bytes: int
    """In shared memory."""
    clients: int
    hub_id: str
    """Such as "org/name", if it is in a Hugging Face cache, and else empty."""
    outdated: bool
    """Whether its name leads to another version now, or to none."""
    pins: list[str]
    """The dtypes that it is pinned in, or "stored"."""


class Client:
    """A connection to a daemon, from `connect`. It is thread-safe, and reconnects by itself.

    Unpickled, it connects again with the same options. It goes on working in a forked child, except
    over gRPC: once a process has used gRPC, gRPC calls in its children raise UnsupportedError.
    """

    def __init__(self, timeout: float | None, *options: Any) -> None:
        self.timeout = timeout
        """The limit in seconds on each call that is given none, its checkpoints' calls too."""
        self._native = _native.connect(timeout, *options)

    @property
    def endpoint(self) -> str | None:
        """As given or as in the environment. None stands for the default sockets."""
        return os.fsdecode(self._native.options()[0]) or None

    def open(
        self,
        checkpoint: Path,
        version: str | None = None,
        *,
        variant: str | None = None,
        timeout: float | None = None,
    ) -> Checkpoint:
        """Reads a checkpoint's index.

        Args:
            checkpoint: A file, a shard index or a model folder, or an alias or a Hugging Face id.
                A relative path is looked for in the working folder, and then under the roots.
            version: A `Checkpoint.version` of this or another worker. By default, the current one.
            variant: Which of a folder's weights: "fp16" for model.fp16.safetensors.
        """
        path = os.fsencode(checkpoint)
        native = self._native.open(self._limit(timeout), path, version or "", variant or "")
        return Checkpoint(self, native)

    def share(
        self, arrays: Iterable[Array], *, read_only: bool = False, timeout: float | None = None
    ) -> list[Array]:
        """NumPy arrays equal to these, in shared memory, where equal bytes are stored once.

        Each keeps the order of its dimensions in memory. `read_only` is as in `Checkpoint.get`.
        """
        if isinstance(arrays, np.ndarray):
            raise TypeError("share takes a list of arrays. For one, write share([array])[0].")
        dense = [_without_gaps(np.asarray(array)) for array in arrays]
        blocks = [(array.ctypes.data, array.nbytes) for array in dense]
        shared = self._share(blocks, "numpy", read_only, timeout)
        return [
            np.ndarray(array.shape, array.dtype, block, strides=array.strides)
            for array, block in zip(dense, shared, strict=True)
        ]

    def checkpoints(self, *, timeout: float | None = None) -> list[str]:
        """The checkpoints under the roots, which are not opened, and the aliases."""
        return self._native.checkpoints(self._limit(timeout))

    def files(self, *, timeout: float | None = None) -> list[LoadedFile]:
        """The versions that the daemon has open, or has tensors of."""
        return list(map(LoadedFile._make, self._native.files(self._limit(timeout))))

    def stats(self, *, timeout: float | None = None) -> dict[str, int]:
        """The daemon's counters and gauges, as in `tensorctl stats`."""
        return dict(self._native.stats(self._limit(timeout)))

    def load(
        self, checkpoint: Path, alias: str | None = None, *, timeout: float | None = None
    ) -> Checkpoint:
        """Keeps a checkpoint open while nobody uses it, perhaps under another name. For admins."""
        path = os.fsencode(checkpoint)
        return Checkpoint(self, self._native.load(self._limit(timeout), path, alias or ""))

    def unload(self, checkpoint: Path, *, timeout: float | None = None) -> int:
        """Undoes `load`, and evicts the checkpoint. Returns the bytes freed. For admins."""
        return self._native.unload(self._limit(timeout), os.fsencode(checkpoint))

    def evict(self, checkpoint: Path | None = None, *, timeout: float | None = None) -> int:
        """Frees what no worker holds, of one checkpoint or all. Returns the bytes. For admins."""
        return self._native.evict(self._limit(timeout), os.fsencode(checkpoint or ""))

    def pin(
        self, checkpoint: Path, dtype: DTypeLike | None = None, *, timeout: float | None = None
    ) -> int:
        """Builds a checkpoint and keeps it, whatever its version. Returns its size. For admins."""
        return self._native.pin(self._limit(timeout), os.fsencode(checkpoint), dtype_name(dtype))

    def unpin(self, checkpoint: Path, *, timeout: float | None = None) -> None:
        """Undoes `pin`, in every dtype. For admins."""
        self._native.unpin(self._limit(timeout), os.fsencode(checkpoint))

    def reload(self, *, timeout: float | None = None) -> list[str]:
        """Has the daemon read its config again, and returns its warnings. For admins."""
        return self._native.reload(self._limit(timeout))

    def _share(
        self,
        blocks: list[tuple[int, int]],
        framework: str,
        read_only: bool = False,
        timeout: float | None = None,
    ) -> list[Array]:
        """A vector of uint8 for each address and size."""
        wanted = framework_named(framework)
        return self._native.share(self._limit(timeout), wanted, blocks, read_only)

    def _limit(self, timeout: float | None) -> float | None:
        return self.timeout if timeout is None else timeout

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.timeout, *self._native.options())

    def __repr__(self) -> str:
        return f"<tensord.Client of {self.endpoint or 'the default socket'}>"


def _without_gaps(array: Array) -> Array:
    if array.dtype.hasobject:
        raise InvalidArgumentError(
            f"an array of {array.dtype} holds pointers, and cannot be shared"
        )
    by_stride = array.transpose(np.argsort(array.strides, kind="stable")[::-1])
    return array if by_stride.flags.c_contiguous else array.copy(order="K")


def connect(
    endpoint: str | None = None,
    *,
    wait: float | None = None,
    timeout: float | None = None,
    token_file: Path | None = None,
    tls_ca: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
) -> Client:
    """Connects to a daemon, or raises UnavailableError, which names what was tried.

    Args:
        endpoint: "unix:FILE", "grpc://HOST:PORT", "grpcs://HOST:PORT", or "embedded:" for a store
            inside this process. By default $TENSORD_ENDPOINT, else this user's own daemon, else
            the system's.
        wait: For how many seconds to keep trying while no daemon answers, now and after a restart.
            By default $TENSORD_WAIT, else 5 for a daemon that was there, else 0.
        timeout: The limit in seconds on this call, and on each later one that is given none.
        token_file: The token to bring. By default $TENSORD_TOKEN_FILE.
        tls_ca: Who signed the daemon's certificate. By default $TENSORD_TLS_CA, else the system's
            authorities.
        tls_cert: A certificate to show. By default $TENSORD_TLS_CERT.
        tls_key: Its private key. By default $TENSORD_TLS_KEY.
    """
    files = (os.fsencode(file or "") for file in (token_file, tls_ca, tls_cert, tls_key))
    return Client(timeout, os.fsencode(endpoint or ""), wait, *files)
