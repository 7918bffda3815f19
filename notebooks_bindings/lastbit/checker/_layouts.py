"""Hands an array to a kernel: a copy, of its kind, on its device, and laid out in some way."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lastbit._base.arrays import Array, is_tensor, to_numpy, to_torch

FAR = 2**31
_MARGIN = 16  # keeps a slice aligned for vector loads
_GUARD = 256  # the elements on each side of a "guarded" array
_OFFSET = 3  # likewise for an "offset" one, which no vector load finds aligned
_ALIGNMENT = 64  # in bytes, as torch allocates
_MARKER = 777


class Changes(NamedTuple):
    """Where a kernel wrote."""

    inside: bool
    outside: bool


class _Geometry(NamedTuple):
    """An array's place in a flat buffer, in elements."""

    length: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, buffer: Array) -> Array:
        if is_tensor(buffer):
            return buffer.as_strided(self.shape, self.strides, self.offset)
        in_bytes = [stride * buffer.itemsize for stride in self.strides]
        return np.ndarray(self.shape, buffer.dtype, buffer, self.offset * buffer.itemsize, in_bytes)


@dataclass
class Placed:
    array: Array
    """What the kernel gets."""
    _buffer: Array
    _before: Array
    _geometry: _Geometry

    def changes(self) -> Changes:
        bits = f"u{self._before.itemsize}"
        changed = to_numpy(self._buffer).view(bits) != self._before.view(bits)
        inside = self._geometry.view(changed)
        written = bool(inside.any())
        inside[...] = False
        return Changes(written, bool(changed.any()))


def _laid_out(shape: tuple[int, ...], layout: str) -> _Geometry:
    if layout == "broadcast":
        return _Geometry(1, 0, shape, (0,) * len(shape))
    order = list(range(len(shape)))
    if layout == "swapped" and len(shape) == 4:
        order[1:3] = 2, 1
    elif layout == "columns":
        order[-2:] = order[-2:][::-1]
    margin = _MARGIN if layout == "sliced" else 0
    spare = int(layout == "gapped")
    strides = [0] * len(shape)
    step = 2 if layout in ("spaced", "column") else 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] + (2 * margin if axis == order[-1] else spare)
    guard = {"guarded": _GUARD, "offset": _OFFSET}.get(layout, 0)
    return _Geometry(step + 2 * guard, margin + guard, shape, tuple(strides))


def _aligned_copy(flat: Array) -> Array:
    memory = np.empty(flat.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + flat.nbytes].view(flat.dtype)
    copy[...] = flat
    return copy


def place(x: Array, layout: str, device: str | None) -> Placed:
    """A device of None asks for NumPy. A list of integers, such as offsets, is dense unless it is
    to be a "column" of a table."""
    integers = x.dtype.kind in "iu"
    if integers and x.ndim < 2 and layout != "column":
        layout = "dense"
    geometry = _laid_out(x.shape, layout)
    # A NaN shows a kernel that reads past an edge, and masks what it read by multiplying with 0.
    marker = np.nan if layout in ("gapped", "offset") and not integers else _MARKER
    before = np.full(geometry.length, 0 if layout == "column" else marker, x.dtype)
    geometry.view(before)[...] = x
    buffer = _aligned_copy(before)
    if device is not None:
        buffer = to_torch(buffer, device)
    return Placed(geometry.view(buffer), buffer, before, geometry)


def behind_zeros(x: Array, rows: int, device: str | None) -> Array:
    """x as the last rows of an array that has `rows` rows of zeros before them."""
    shape = (rows + len(x), *x.shape[1:])
    if device in (None, "cpu"):  # NumPy's zeros take no memory until they are touched
        whole = np.zeros(shape, x.dtype)
        whole[rows:] = x
        return whole if device is None else to_torch(whole, device)
    last = to_torch(x.copy(), device)
    whole = last.new_zeros(shape)
    whole[rows:] = last
    return whole
