"""Moving tensors into shared memory by their content, and telling which are there."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from . import _native
from ._checkpoint import Opener

_BATCH_BYTES = 64 << 20
"""How much is moved at once, and so is in memory twice."""

_TRIMMED_BYTES = 1 << 20
"""The allocator keeps what is freed until it is told not to, which is slow."""


class Report(NamedTuple):
    """Where a module's tensors on the CPU are. Memory that several of them use counts once."""

    shared_bytes: int
    private_bytes: int
    private: dict[str, int]
    """By name, the private bytes of each tensor that has any."""


@dataclasses.dataclass
class _Block:
    """Bytes of one storage, and the tensors that lie in them. No other of the tensors does."""

    storage: int
    """The address from which the tensors' offsets count."""
    begin: int
    end: int
    tensors: list[torch.Tensor]

    @property
    def span(self) -> tuple[int, int]:
        return self.storage + self.begin, self.end - self.begin


def named_tensors(module: torch.nn.Module, *, attributes: bool = True) -> dict[str, torch.Tensor]:
    """The parameters, the buffers and other tensor attributes, each under its first name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, each in module.named_modules():
        for members in (each._parameters, each._buffers, vars(each) if attributes else {}):
            for name, value in members.items():
                if issubclass(type(value), torch.Tensor) and id(value) not in found:
                    found[id(value)] = f"{prefix}.{name}" if prefix else name, value
    return dict(found.values())


def dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor or, of a wrapper such as a DTensor, those inside it, if in main memory."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from dense_parts(inner)
    elif (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
    ):
        yield tensor


def report(tensors: dict[str, torch.Tensor]) -> Report:
    total = shared = 0
    in_doubt: set[int] = set()
    for block in _blocks(tensors.values()):
        address, size = block.span
        in_place = _native.shared_bytes((address, size))
        total, shared = total + size, shared + in_place
        in_doubt.update(map(id, block.tensors) if in_place < size else ())
    private = {
        name: sum(_private_bytes(block) for block in _blocks([tensor]))
        for name, tensor in tensors.items()
        if not in_doubt.isdisjoint(map(id, dense_parts(tensor)))
    }
    return Report(shared, total - shared, {name: size for name, size in private.items() if size})


def share(tensors: Iterable[torch.Tensor], client: Opener) -> None:
    """Points those that are not wholly shared at the daemon's copy, a few at a time."""
    blocks = [each for each in _blocks(tensors) if all(map(can_move, each.tensors))]
    for batch in _batches(filter(_private_bytes, blocks)):
        _move(batch, client)
        if sum(block.span[1] for block in batch) >= _TRIMMED_BYTES:
            _native.trim_heap()


def unaliased(
    tensors: Iterable[torch.Tensor], known: Iterable[torch.Tensor] = ()
) -> list[torch.Tensor]:
    """Those whose memory nothing else uses, so that nothing can notice their moving.

    Args:
        known: Tensors that are to move with any whose memory they use.
    """
    by_storage: dict[int, dict[int, torch.Tensor]] = {}
    for part in (part for tensor in tensors for part in dense_parts(tensor)):
        by_storage.setdefault(part.untyped_storage()._cdata, {})[id(part)] = part
    for part in (part for tensor in known for part in dense_parts(tensor)):
        by_storage.get(part.untyped_storage()._cdata, {})[id(part)] = part
    free: list[torch.Tensor] = []
    for storage, parts in by_storage.items():
        bases = {id(part._base): part._base for part in parts.values() if part._base is not None}
        # Python's own object for the storage is one more user.
        if torch._C._storage_Use_Count(storage) <= len(parts | bases) + 1:
            free += parts.values()
    return free


def _blocks(tensors: Iterable[torch.Tensor]) -> list[_Block]:
    by_storage: dict[int, list[_Block]] = {}
    for tensor in {id(part): part for each in tensors for part in dense_parts(each)}.values():
        storage, width = tensor.untyped_storage().data_ptr(), tensor.itemsize
        begin = tensor.storage_offset() * width
        end = begin + (tensor.nbytes if tensor.is_contiguous() else _reach(tensor) * width)
        by_storage.setdefault(storage, []).append(_Block(storage, begin, end, [tensor]))

    blocks: list[_Block] = []
    for alone in by_storage.values():
        # A block starts where an element of any of its tensors could.
        widest = max(block.tensors[0].itemsize for block in alone)
        for block in sorted(alone, key=lambda block: block.begin):
            block.begin -= block.begin % widest
            if blocks and blocks[-1].storage == block.storage and block.begin < blocks[-1].end:
                blocks[-1].end = max(blocks[-1].end, block.end)
                blocks[-1].tensors += block.tensors
            else:
                blocks.append(block)
    return blocks


def _reach(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum(int((size - 1) * stride) for size, stride in steps)


def _private_bytes(block: _Block) -> int:
    return block.span[1] - _native.shared_bytes(block.span)


def can_move(tensor: torch.Tensor) -> bool:
    """Other processes, or a device, count on the very memory of a shared or pinned tensor."""
    is_plain = not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    is_pinned = torch.cuda.is_initialized() and tensor.is_pinned()
    return is_plain and tensor.grad_fn is None and not tensor.is_shared() and not is_pinned


def _batches(blocks: Iterable[_Block]) -> Iterator[list[_Block]]:
    batch: list[_Block] = []
    size = 0
    for block in blocks:
        if batch and size + block.span[1] > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += block.span[1]
    if batch:
        yield batch


def _move(blocks: list[_Block], client: Opener) -> None:
    shared = client._share([block.span for block in blocks], "torch")
    for block, moved in zip(blocks, shared, strict=True):
        for tensor in block.tensors:
            offset = tensor.storage_offset() - block.begin // tensor.itemsize
            point_at(tensor, moved.untyped_storage(), offset)


def point_at(tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int) -> None:
    """Changes where a tensor's elements are, and nothing else about it."""
    with torch.inference_mode(tensor.is_inference()):
        place = torch.empty(0, dtype=tensor.dtype, device="cpu")
        tensor.data = place.set_(storage, offset, tensor.shape, tensor.stride())
