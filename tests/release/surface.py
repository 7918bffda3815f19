"""Lists the public Python names and the command's flags. Run it to print a release's listing."""

import argparse
import dataclasses
import importlib
import inspect
import json
import runpy
import sys
import typing
from unittest import mock

COMMANDS = ("bench", "cases", "check", "diff", "doctor", "report")


def parameters(fn):
    """Each is [name, kind], with the repr of its default if it has one."""
    return [
        [p.name, p.kind.name.lower()] + ([] if p.default is p.empty else [repr(p.default)])
        for p in inspect.signature(fn).parameters.values()
    ]


def of_class(name, cls):
    found = {"kind": "class", "bases": [b.__name__ for b in cls.__mro__ if is_builtin(b)]}
    if issubclass(cls, tuple):
        found["fields"] = list(cls._fields)
    elif dataclasses.is_dataclass(cls):
        found["parameters"] = parameters(cls)
    yield name, found

    for base in (b for b in cls.__mro__ if not is_builtin(b)):
        for member in (*inspect.get_annotations(base), *vars(base)):
            value = getattr(cls, member, None)
            if member.startswith("_") and member not in PROTOCOLS:
                continue
            if inspect.isfunction(value):
                yield f"{name}.{member}", {"kind": "function", "parameters": parameters(value)}
            else:
                yield f"{name}.{member}", {"kind": "attribute"}


PROTOCOLS = ("__bool__", "__enter__", "__exit__", "_repr_html_")


def is_builtin(cls):
    return cls.__module__ == "builtins"


def of_module(name):
    module = importlib.import_module(name)
    yield name, {"kind": "module"}
    for member in module.__all__:
        value, path = getattr(module, member), f"{name}.{member}"
        if inspect.ismodule(value):
            yield from of_module(path)
        elif inspect.isclass(value):
            yield from of_class(path, value)
        elif callable(value):
            yield path, {"kind": "function", "parameters": parameters(value)}
        else:
            yield path, {"kind": "attribute"}


def names():
    import lastbit

    # These two classes are public, though no module exports them.
    patch = typing.get_type_hints(lastbit.patch)["return"]
    parting, _ = typing.get_args(typing.get_type_hints(lastbit.diff_captures)["return"])
    returned = [*of_class("lastbit.patch()", patch), *of_class("lastbit.diff_captures()", parting)]
    return dict([*of_module("lastbit"), *returned])


def parser_for(command):
    """The parser that `python -m lastbit COMMAND` builds."""
    with (
        mock.patch.object(sys, "argv", ["lastbit", command]),
        mock.patch.object(
            argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
        ) as parse,
    ):
        try:
            runpy.run_module("lastbit", run_name="__main__")
        except SystemExit:
            return parse.call_args.args[0]


def of_parser(name, parser):
    position = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                yield from of_parser(f"{name} {word}", subparser)
            continue
        found = {
            "action": type(action).__name__.strip("_"),
            "nargs": action.nargs,
            "required": action.required,
            "default": repr(action.default),
            "choices": action.choices and list(action.choices),
        }
        position += not action.option_strings
        for flag in action.option_strings or [f"<{position}>"]:
            yield f"{name} {flag}", found


def flags():
    return dict(item for word in COMMANDS for item in of_parser("lastbit", parser_for(word)))


if __name__ == "__main__":
    rows = (f"{json.dumps(key)}: {json.dumps(x)}" for key, x in sorted((names() | flags()).items()))
    print("{\n" + ",\n".join(rows) + "\n}")
