"""PyTorch's distributed tensors, whose slow import is left to programs that have one."""

import sys

import torch


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this process holds of any tensor."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def select_part(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """This rank's part of `whole`, were it distributed as `like` is. No rank waits for another."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = like.device_mesh, like.placements
    is_block = all(type(placement) in (Shard, Replicate) for placement in placements)
    if not is_block or mesh.get_coordinate() is None:
        return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None).to_local()
    sizes, starts = compute_local_shape_and_global_offset(like.shape, mesh, placements)
    return whole[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))]


def from_part(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The DTensor of which `part` is what `select_part` gave."""
    return type(like).from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
