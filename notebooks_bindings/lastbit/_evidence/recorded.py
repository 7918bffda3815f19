"""What real HF eager and FLA gave on a Hopper GPU, as hashes that scripts/record.py makes."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np

from lastbit import _core
from lastbit._base.arrays import Array, to_numpy

from .trials import Trial

FORMAT = {"format": "lastbit-recording", "version": 1}
_FOLDER = resources.files(__package__) / "recordings"
RECORDED_PROFILES = [name for name in _core.profiles if (_FOLDER / f"{name}.json").is_file()]


def digest(arrays: Iterable[Array]) -> str:
    """A hash of dtypes, shapes and bits, in which all NaNs are one."""
    state = hashlib.sha256()
    for array in map(to_numpy, arrays):
        bits = np.ascontiguousarray(array).view(f"<u{array.itemsize}")
        if (nans := np.isnan(array)).any():
            bits = np.where(nans, np.iinfo(bits.dtype).max, bits).astype(bits.dtype)
        state.update(f"{array.dtype.name}{array.shape}".encode())
        state.update(bits.data)
    return state.hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    trial: Trial
    profile: str
    results: list[str]
    """A digest of each result."""
    large: bool
    """Whether it takes seconds."""

    def holds(self, device: str | None = None) -> bool:
        """Whether lastbit gives the recorded bits: with NumPy arrays, or tensors on `device`."""
        return self.matches(self.trial.ours(self.trial.inputs(device), self.profile))

    def matches(self, results: Iterable[Array]) -> bool:
        return [digest([x]) for x in results] == self.results


@dataclass(frozen=True)
class Recording:
    versions: dict[str, str]
    """The GPU, and the releases of torch, CUDA and the packages that were recorded."""
    entries: list[Entry]


@cache
def load(profile: str) -> Recording:
    stored = json.loads((_FOLDER / f"{profile}.json").read_bytes())
    entries = [
        Entry(Trial(row["op"], row["case"], row["options"]), profile, row["results"], row["large"])
        for row in stored["entries"]
    ]
    return Recording(stored["versions"], entries)
