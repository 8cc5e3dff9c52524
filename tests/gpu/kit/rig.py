"""The GPU that the tests and the benchmark run on: the real one, or the stand-in for its driver.

PyTorch cannot use the stand-in. With it, the device "cpu:0" takes the place of "cuda:0", and its
tensors point at the stand-in's own view of the memory, where a write to shared weights is a crash.
"""

import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path

import torch

from tensord import _devices
from tensord._hooking import hook

STAND_IN = os.environ.get("TENSORD_STAND_IN")
"""The folder that has its library. Without it, the GPU is real."""

DEVICE = torch.device("cpu:0" if STAND_IN else "cuda:0")

if STAND_IN:
    os.environ.setdefault("STAND_IN_GPUS", f"rig{os.getpid()}:2048")
    os.environ["LD_LIBRARY_PATH"] = STAND_IN

_driver = ctypes.CDLL(os.path.join(STAND_IN or "", "libcuda.so.1"))


class _DLTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int))


def _in_view(real, capsule):
    get = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)
    tensor = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents
    if tensor.device_type == 2:
        _driver.stand_in_view.restype = ctypes.c_void_p
        tensor.data = _driver.stand_in_view(ctypes.c_uint64(tensor.data or 0), ctypes.c_size_t(1))
        tensor.device_type = 1
    return real(capsule)


def _move(real, module, *args, **kwargs):
    """PyTorch forgets a CPU's number, and would copy what is on the device already."""
    return module if args == (DEVICE,) else real(module, *args, **kwargs)


if STAND_IN:
    hook(torch.nn.Module, "to", _move)
    hook(_devices, "is_gpu", lambda _, device: device == DEVICE)
    hook(_devices, "numbered", lambda _, device: device)
    torch.from_dlpack = functools.partial(_in_view, torch.from_dlpack)


def used_bytes():
    """Of the GPU, by all processes, as the driver counts."""
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    results = [
        _driver.cuInit(0),
        _driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
        _driver.cuCtxPushCurrent_v2(context),
        _driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)),
        _driver.cuCtxPopCurrent_v2(ctypes.byref(context)),
    ]
    assert not any(results), results
    return total.value - free.value


def synchronise():
    """The first call also starts CUDA."""
    torch.zeros(1, device=DEVICE).cpu()
    if not STAND_IN:
        torch.cuda.synchronize()


def start(*arguments, before=()):
    """A fresh Python that can import what this one can."""
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])
    return subprocess.Popen(
        [*before, sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
