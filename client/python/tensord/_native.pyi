"""The C++ client. Every call that may wait takes its timeout first."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ._request import Shard

_Timeout: TypeAlias = float | None
_Info: TypeAlias = tuple[str, str, tuple[int, ...], str | None]
_File: TypeAlias = tuple[str, str, str, list[str], int, int, int, int, int]
_Options: TypeAlias = tuple[bytes, float, bytes, bytes, bytes, bytes]

VERSION: str

class Framework:
    @staticmethod
    def through_buffer(make: Callable[..., Any], dtypes: dict[str, Any], /) -> Framework: ...
    @staticmethod
    def through_dlpack(make: Callable[..., Any], dtypes: dict[str, Any], /) -> Framework: ...

class Filter: ...

class Checkpoint:
    def path(self) -> str: ...
    def version(self) -> str: ...
    def format(self) -> str: ...
    def names(self, timeout: _Timeout, /) -> list[str]: ...
    def metadata(self, timeout: _Timeout, /) -> dict[str, str]: ...
    def contains(self, timeout: _Timeout, name: str, /) -> bool: ...
    def verify(self, timeout: _Timeout, /) -> None: ...
    def info(self, timeout: _Timeout, name: str, /) -> _Info: ...
    def tensors(self, timeout: _Timeout, /) -> list[_Info]: ...
    def skipped(self, timeout: _Timeout, /) -> list[tuple[str, str]]: ...
    def describe_skipped(self, timeout: _Timeout, /) -> str: ...
    def get(
        self,
        timeout: _Timeout,
        framework: Framework,
        name: str,
        dtype: str | None,
        slice: str,
        shard: Shard | None,
        read_only: bool,
        version: str,
        /,
    ) -> Any: ...
    def get_many(
        self,
        timeout: _Timeout,
        framework: Framework,
        requests: Sequence[tuple[str, str | None, str, Shard | None]],
        read_only: bool,
        /,
    ) -> list[Any]: ...
    def get_small(
        self,
        timeout: _Timeout,
        framework: Framework,
        names: Sequence[str],
        dtype: str | None,
        bytes_each: int,
        bytes_in_all: int,
        /,
    ) -> dict[str, Any]: ...
    def load(
        self, timeout: _Timeout, framework: Framework, filter: Filter, read_only: bool, /
    ) -> tuple[dict[str, Any], str]: ...
    def warm(
        self, timeout: _Timeout, filter: Filter, progress: Callable[[int, int], object] | None, /
    ) -> int: ...

class Client:
    def options(self) -> _Options: ...
    def open(self, timeout: _Timeout, path: bytes, version: str, variant: str, /) -> Checkpoint: ...
    def checkpoints(self, timeout: _Timeout, /) -> list[str]: ...
    def files(self, timeout: _Timeout, /) -> list[_File]: ...
    def stats(self, timeout: _Timeout, /) -> list[tuple[str, int]]: ...
    def load(self, timeout: _Timeout, path: bytes, alias: str, /) -> Checkpoint: ...
    def unload(self, timeout: _Timeout, path: bytes, /) -> int: ...
    def evict(self, timeout: _Timeout, path: bytes, /) -> int: ...

def connect(
    timeout: _Timeout,
    endpoint: bytes,
    wait: float,
    token_file: bytes,
    tls_ca: bytes,
    tls_cert: bytes,
    tls_key: bytes,
    /,
) -> Client: ...
def make_filter(
    dtype: str | None,
    include: Sequence[str],
    exclude: Sequence[str],
    shards: Sequence[tuple[str, Shard]],
    cast_integers: bool,
    drop_onnx_helpers: bool,
    /,
) -> Filter: ...
def is_weight(dtype: str, /) -> bool: ...
