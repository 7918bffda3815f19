"""Moved to `lastbit._base.eager`."""

from lastbit._base.eager import available

__all__ = ["available"]
