"""Every released name, signature, command and flag is still there, and means the same."""

import pytest

import lastbit as lb
import surface
from released import stored

LISTING = stored("surface.json")
POSITIONAL = ("positional_only", "positional_or_keyword", "var_positional")


def signature_breaks(old, new, may_append):
    """A new parameter has a default. It is keyword-only, or else a record's last field."""
    before, after = ([p for p in x if p[1] in POSITIONAL] for x in (old, new))
    if [p[0] for p in before] != [p[0] for p in after[: len(before) if may_append else None]]:
        yield f"the positional parameters were {before}, and are {after}"
    now = {p[0]: p for p in new}
    for p in old:
        if now.pop(p[0], [])[: len(p)] != p:
            yield f"the parameter {p} is gone or has changed"
    for p in now.values():
        if len(p) == 2 and p[1] != "var_keyword":
            yield f"the new parameter {p[0]} has no default"


def breaks(old, new):
    """How `new`, an entry of a listing, could break a program that was written against `old`."""
    if new is None:
        yield "it is gone"
        return
    for key, was in old.items():
        now = new.get(key)
        if key == "parameters" and now is not None:
            yield from signature_breaks(was, now, may_append=old["kind"] == "class")
        elif key in ("bases", "choices") and was:
            if now is not None and not set(was) <= set(now):
                yield f"{key} were {was}, and are {now}"
        elif now != was and (key, now) != ("required", False):
            yield f"{key} was {was}, and is {now}"


def all_breaks(listing, prefix):
    released = {name: old for name, old in LISTING.items() if name.startswith(prefix)}
    assert released
    return [
        f"{name}: {x}" for name, old in released.items() for x in breaks(old, listing.get(name))
    ]


def test_names_and_signatures():
    assert all_breaks(surface.names(), "lastbit.") == []


def test_commands_and_flags():
    flags = surface.flags()
    assert all_breaks(flags, "lastbit ") == []
    commands = {name.rpartition(" ")[0] for name in LISTING}
    added = [name for name in flags.keys() - LISTING if name.rpartition(" ")[0] in commands]
    assert [name for name in added if flags[name]["required"]] == []


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, d=3, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1, d=3, *, c=2: 0, False),
        (lambda b, a=1, *, c=2: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, d=2: 0, False),
    ],
)
def test_the_comparison_tells_growth_from_a_break(changed, compatible):
    old, new = (
        {"kind": "function", "parameters": surface.parameters(fn)}
        for fn in (lambda a, b=1, *, c=2: 0, changed)
    )
    assert (list(breaks(old, new)) == []) == compatible


@pytest.mark.parametrize(("op", "words"), stored("declarations.json").items())
def test_the_words_of_a_declaration(op, words):
    for keyword, values in words.items():
        for value in values:
            assert callable(lb.checker.declare(op, **{keyword: value}))
