"""Hands an array to a kernel: a copy, of its kind, on its device, and laid out in some way."""

from dataclasses import dataclass

import numpy as np

from lastbit._base.arrays import Array, is_tensor, to_numpy, to_torch

LAYOUTS = {
    "swapped": "the head and token axes swapped in memory",
    "sliced": "inputs that are slices of wider buffers",
    "spaced": "a last axis of stride 2",
    "columns": "the last two axes swapped in memory",
    "broadcast": "a gradient of stride 0",
    "far": "rows that lie past 2^31 elements",
}
FAR = 2**31
_MARGIN = 16  # keeps a slice aligned for vector loads
_MARKER = 777


@dataclass
class Placed:
    array: Array
    """What the kernel gets."""
    _buffer: Array
    _before: Array
    _inside: Array

    def changes(self) -> tuple[bool, bool]:
        """Whether the array was written, and whether the memory around it was."""
        bits = f"u{self._before.itemsize}"
        changed = to_numpy(self._buffer).view(bits) != self._before.view(bits)
        if not changed.any():
            return False, False
        return bool(changed[self._inside].any()), bool(changed[~self._inside].any())


def _laid_out(shape: tuple[int, ...], layout: str) -> tuple[int, int, tuple[int, ...]]:
    """The buffer's length, and the array's offset and strides in it, in elements."""
    if layout == "broadcast":
        return 1, 0, (0,) * len(shape)
    order = list(range(len(shape)))
    if layout == "swapped" and len(shape) == 4:
        order[1:3] = 2, 1
    elif layout == "columns":
        order[-2:] = order[-2:][::-1]
    margin = _MARGIN if layout == "sliced" else 0
    strides = [0] * len(shape)
    step = 2 if layout == "spaced" else 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] + (2 * margin if axis == order[-1] else 0)
    return step, margin, tuple(strides)


def place(x: Array, layout: str, device: str | None) -> Placed:
    """A device of None asks for NumPy. Integers, such as offsets, are always dense."""
    integers = x.dtype.kind in "iu"
    length, offset, strides = _laid_out(x.shape, "dense" if integers and x.ndim < 2 else layout)

    def view(buffer: Array) -> Array:
        if is_tensor(buffer):
            return buffer.as_strided(x.shape, strides, offset)
        in_bytes = [stride * buffer.itemsize for stride in strides]
        return np.ndarray(x.shape, buffer.dtype, buffer, offset * buffer.itemsize, in_bytes)

    before = np.full(length, _MARKER, x.dtype)
    inside = np.zeros(length, bool)
    view(before)[...] = x
    view(inside)[...] = True
    buffer = before.copy() if device is None else to_torch(before.copy(), device)
    return Placed(view(buffer), buffer, before, inside)


def behind_zeros(x: Array, rows: int, device: str | None) -> Array:
    """x as the last rows of an array that has `rows` rows of zeros before them."""
    shape = (rows + len(x), *x.shape[1:])
    if device is None:
        whole = np.zeros(shape, x.dtype)
    else:
        x = to_torch(x.copy(), device)
        whole = x.new_zeros(shape)
    whole[rows:] = x
    return whole
