"""What the user declares about a kernel, and asks of it."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import ClassVar, Protocol

import numpy as np

from lastbit._base.arrays import dtype_name
from lastbit._base.foreign import Fields, Foreign, Keywords
from lastbit._ops.tables.hf_config import ConfigLike, text_model

from ._readings import Open, Reading

PRECISIONS = ("float32", "float16", "bfloat16")
"""The precision classes, tightest first. "float16" stands for TF32 too."""

EXACT_AS_FUNCTION = "function"
"""What a contract holds where `exact=` was another kernel, which cannot be stored."""

MAX_HEADS = 128


@dataclass(frozen=True)
class Contract:
    """`lastbit.check` describes the fields."""

    dtypes: tuple[str, ...] = ()
    sizes: tuple[tuple[int, int], ...] = ()
    heads: tuple[int, int] | None = None
    max_tokens: int | None = None
    token_multiple: int | None = None
    conventions: tuple[tuple[str, Hashable], ...] = ()
    supports: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    inplace: bool = False
    precision: str | None = None
    exact: bool | str = False
    seed: int = 0
    quick: bool = False

    def options(self) -> Keywords:
        """The keywords that give this contract again, fit for JSON."""
        options = asdict(self) | {"conventions": dict(self.conventions)}
        return options | {"sizes": self.sizes or None}


KEYWORDS = (*(field.name for field in fields(Contract)), "like")


class Terms(Protocol):
    """What an op's class says may be declared. `Op` describes each."""

    name: ClassVar[str]
    default_dtypes: ClassVar[tuple[str, ...]]
    limits: ClassVar[tuple[str, ...]]
    max_size: ClassVar[int]
    standard: ClassVar[Reading]
    conventions: ClassVar[Mapping[str, tuple[Hashable, ...] | Open]]
    features: ClassVar[Fields]
    recipes: ClassVar[Mapping[str, str]]

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]: ...


def one_of(name: str, value: Foreign, allowed: Iterable[object]) -> Foreign:
    choices = list(allowed)
    if value not in choices:
        wanted = f"one of {', '.join(map(str, choices))}" if choices else "none for this op"
        raise ValueError(f"{name}: got {value!r}, wanted {wanted}")
    return value


def _integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name}: got {value!r}, wanted an integer")
    if not low <= value <= high:
        raise ValueError(f"{name}: got {value}, wanted {low} to {high}")
    return int(value)


def _pair(name: str, value: object, high: int) -> tuple[int, int]:
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ValueError(f"{name}: got {value!r}, wanted an integer or a pair of them")
    return _integer(name, both[0], 1, high), _integer(name, both[1], 1, high)


def _several(name: str, value: object, *, empty: bool = True) -> list[Foreign]:
    """A lone value counts as a list of one."""
    values = list(value) if isinstance(value, tuple | list | set | frozenset | range) else [value]
    if not values and not empty:
        raise ValueError(f"{name}: got none, wanted at least one")
    return sorted(values, key=str) if isinstance(value, set | frozenset) else values


def _conventions(op: type[Terms], given: object) -> tuple[tuple[str, Hashable], ...]:
    if not isinstance(given, Mapping):
        raise TypeError(f"conventions: got {type(given).__name__}, wanted a dict")
    for name, value in given.items():
        allowed = op.conventions[one_of("conventions", name, op.conventions)]
        if not isinstance(allowed, Open):
            one_of(f"conventions[{name!r}]", value, allowed)
        elif not allowed.accepts(value):
            raise ValueError(f"conventions[{name!r}]: got {value!r}, wanted {allowed.wanted}")
    return tuple(sorted(item for item in given.items() if item[1] != op.standard[item[0]]))


def _dtype_of(config: ConfigLike) -> object:
    model = text_model(config).fields
    return model.get("dtype", model.get("torch_dtype"))


def contract_of(op: type[Terms], options: Fields) -> Contract:
    """Checks the user's keywords. None stands for the default."""
    for name in options:
        if name not in KEYWORDS:
            raise TypeError(f"got the keyword {name!r}, wanted one of {', '.join(KEYWORDS)}")
    given = {name: value for name, value in options.items() if value is not None}
    if (config := given.pop("like", None)) is not None:
        given = {"dtypes": _dtype_of(config) or op.default_dtypes} | op.like(config) | given
    dtypes = _several("dtypes", given.get("dtypes", op.default_dtypes), empty=False)
    given["dtypes"] = tuple(
        dict.fromkeys(one_of("dtypes", dtype_name(d), PRECISIONS) for d in dtypes)
    )
    if "sizes" in given:
        sizes = _several("sizes", given["sizes"], empty=False)
        given["sizes"] = tuple(dict.fromkeys(_pair("sizes", size, op.max_size) for size in sizes))
    if "heads" in given:
        given["heads"] = _pair("heads", given["heads"], MAX_HEADS)
    for name in ("max_tokens", "token_multiple"):
        if name in given:
            given[name] = _integer(name, given[name], 1, 2**20 if name == "max_tokens" else 1024)
    for name in ("sizes", "heads", "max_tokens", "token_multiple"):
        if name in given and name not in op.limits:
            raise ValueError(f"{name}: got {options[name]!r}, wanted None for {op.name}")
    given["conventions"] = _conventions(op, given.get("conventions", {}))
    for name in ("supports", "lacks"):
        listed = _several(name, given.get(name, ()))
        given[name] = tuple(sorted({one_of(name, feature, op.features) for feature in listed}))
    for feature in set(given["supports"]) & set(given["lacks"]):
        raise ValueError(f"lacks: got {feature!r}, wanted nothing that is also in supports")
    for name in ("inplace", "quick"):
        given[name] = bool(one_of(name, given.get(name, False), (True, False)))
    if "precision" in given:
        one_of("precision", given["precision"], PRECISIONS)
    if not isinstance(exact := given.get("exact", False), bool) and exact != EXACT_AS_FUNCTION:
        one_of("exact", exact, op.recipes)
    given["seed"] = _integer("seed", given.get("seed", 0), 0, 2**32 - 1)
    return Contract(**given)
