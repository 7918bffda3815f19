"""Where the C and C++ headers are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def get_include() -> str:
    """The folder to give a compiler's -I, for `#include <lastbit/kernel.h>`."""
    in_wheel, in_checkout = _PACKAGE / "include", _PACKAGE.parents[1] / "include"
    return str(in_wheel if in_wheel.is_dir() else in_checkout)
