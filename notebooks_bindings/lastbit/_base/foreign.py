"""Names for the values whose types lastbit cannot know. No other module spells `Any`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Foreign: TypeAlias = Any
"""The user's own object, or one of a package without types: a model, or what a kernel returns."""

Function: TypeAlias = Callable[..., Foreign]
"""The user's kernel, a peer's, or one that stands in for such."""

Keywords: TypeAlias = dict[str, Foreign]
"""A call's arguments by name: the user's arrays, and options of any kind."""

Fields: TypeAlias = Mapping[str, Foreign]
"""What a user's config, file or declaration holds, before it is checked."""
