"""Moves between torch and NumPy, and between devices. torch is imported only when asked for."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import ml_dtypes
import numpy as np
import numpy.typing as npt

from .foreign import Foreign

NumpyArray: TypeAlias = npt.NDArray[Foreign]

if TYPE_CHECKING:
    import torch

    Tensor: TypeAlias = torch.Tensor
    Device: TypeAlias = torch.device
    DType: TypeAlias = torch.dtype
    Array: TypeAlias = NumpyArray | Tensor
else:  # names for annotations and help(), without importing torch
    Tensor, Device, DType, Array = (
        type(name, (), {"__module__": "builtins"})  # so help() shows the bare name
        for name in ("Tensor", "Device", "DType", "Array")
    )


DTypeLike: TypeAlias = npt.DTypeLike | DType | None
"""A torch dtype, a NumPy dtype, or the name of one."""

FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")


def is_tensor(x: object) -> TypeGuard[Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def dtype_name(dtype: DTypeLike, argument: str = "dtype") -> str:
    """The name of a float dtype, however it is spelled."""
    name = str(dtype).removeprefix("torch.")
    if name not in FLOAT_DTYPES and dtype is not None:
        try:
            spelled = np.dtype(dtype)
            name = "bfloat16" if spelled == np.dtype("V2") else spelled.name
        except TypeError:
            pass
    if name not in FLOAT_DTYPES:
        raise TypeError(f"{argument}: got {dtype!r}, wanted one of {', '.join(FLOAT_DTYPES)}")
    return name


def numpy_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    name = dtype_name(dtype)
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def to_cpu(x: Array) -> Array:
    """A tensor's values on the CPU, off its graph. Anything else comes back as it is."""
    return x.detach().cpu() if is_tensor(x) and not x.is_meta else x


def on_device_of(like: Array, x: Array) -> Array:
    return x.to(like.device) if is_tensor(x) and is_tensor(like) else x


def to_numpy(x: Array) -> NumpyArray:
    """The same bits as a NumPy array; it shares a CPU tensor's memory."""
    if not is_tensor(x):
        array = np.asarray(x)
        return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array
    torch = sys.modules["torch"]
    x = x.detach().cpu()
    if x.dtype == torch.bfloat16:
        return np.asarray(x.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(x.numpy())


def to_torch(x: Array, device: Device | str = "cpu") -> Tensor:
    """The same bits as a tensor; on the CPU it shares an array's memory."""
    import torch

    if is_tensor(x):
        return x.to(device)
    array = to_numpy(x)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def empty_like(x: Tensor, dtype: str | None = None, shape: Sequence[int] | None = None) -> Tensor:
    """An uninitialised tensor beside `x`: with its layout or, given a `shape`, row-major."""
    torch = sys.modules["torch"]
    element = dtype and getattr(torch, dtype)
    if shape is None:
        return torch.empty_like(x, dtype=element)
    return x.new_empty(shape, dtype=element)


def indices(like: Array, values: Array | Sequence[object] | None, name: str) -> Array:
    """A list of integers as an array beside `like`. Anything else comes back as it is."""
    if not isinstance(values, (list, tuple, range)):
        return values
    if is_tensor(like) and sys.modules["torch"].compiler.is_compiling():
        return sys.modules["torch"].tensor(list(values), device=like.device)
    try:
        array = np.array(values, dtype=None if len(values) else np.int64)
    except ValueError:
        raise ValueError(
            f"{name}: got rows of unequal length, wanted an array of integers"
        ) from None
    if array.dtype.kind != "i":
        raise TypeError(f"{name}: got a list of {array.dtype}, wanted integers")
    return to_torch(array, like.device) if is_tensor(like) else array
