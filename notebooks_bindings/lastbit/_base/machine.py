"""What a measurement ran on."""

import importlib.metadata
import importlib.util
import platform

from lastbit import _core


def gpu_name() -> str | None:
    """The GPU that lastbit's kernels would run on, if there is one."""
    if not _core.built_with_cuda or importlib.util.find_spec("torch") is None:
        return None
    import torch

    return str(torch.cuda.get_device_name()) if torch.cuda.is_available() else None


def versions(*packages: str) -> dict[str, str]:
    """Those of lastbit, Python and each of the packages that is installed."""
    found = {"lastbit": _core.version, "python": platform.python_version()}
    for name in packages:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found
