"""Calls a kernel on seeded, hard cases, and says whether it is right and, if not, why."""

import argparse
import contextlib
import faulthandler
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from lastbit.checker import adapters
from lastbit.checker._check import check, declaration_of, replay
from lastbit.checker._kernel import parameters_of
from lastbit.checker._ops import OPS

from . import verdict_flags

_TELLTALES = {
    "cos": "rope",
    "config": "rope_tables",
    "beta": "gated_delta_rule",
    "l": "tri_inverse",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kernel", help=f"module:function, file.py:function, or one of {', '.join(adapters.__all__)}"
    )
    parser.add_argument("--op", choices=OPS, help="by default, told from the kernel's parameters")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one saved case alone")
    add = verdict_flags.add_contract(parser).add_argument
    add("--device", help="a torch device (default: cpu)")
    add("--arrays", choices=("torch", "numpy"), help="the kind of array that it takes")
    add("--inplace", action="store_const", const=True, help="it may overwrite its inputs")
    add("--max-tokens", type=int, metavar="N", help="the longest GDN call that it takes")
    add("--token-multiple", type=int, metavar="N", help="what a GDN length must be a multiple of")
    verdict_flags.add_output(parser)


def _module(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).resolve()
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def _kernel(text: str) -> Callable[..., Any]:
    source, _, name = (
        f"{adapters.__name__}:{text}" if text in adapters.__all__ else text
    ).rpartition(":")
    if not source or not name:
        raise ValueError(f"kernel: got {text!r}, wanted module:function or file.py:function")
    try:
        fn: Any = functools.reduce(getattr, name.split("."), _module(source))
    except (Exception, SystemExit) as error:  # the user's module may raise anything
        raise ImportError(
            f"kernel: got {text!r}, wanted one that loads ({type(error).__name__}: {error})"
        ) from None
    if not callable(fn):
        raise TypeError(f"kernel: got the {type(fn).__name__} {text!r}, wanted a function")
    kernel: Callable[..., Any] = fn
    return kernel


def _op_of(fn: Callable[..., Any]) -> str:
    parameters = parameters_of(fn)
    ops = [op for name, op in _TELLTALES.items() if name in parameters]
    if op := declaration_of(fn)[0] or (len(ops) == 1 and ops[0]):
        return op
    raise ValueError(f"--op: got none, wanted one of {', '.join(OPS)}")


def run(arguments: argparse.Namespace) -> int:
    if arguments.replay and arguments.case:
        raise ValueError("--case: got a file, wanted none beside --replay")
    verdict_flags.prepare_output(arguments)
    names = ("device", "arrays", "inplace", "max_tokens", "token_multiple")
    options = verdict_flags.contract_in(arguments) | {
        name: getattr(arguments, name) for name in names
    }
    if not faulthandler.is_enabled() and sys.__stderr__:
        faulthandler.enable(sys.__stderr__)  # a kernel that crashes the process leaves a traceback
    with contextlib.redirect_stdout(sys.stderr):  # what a kernel prints must not spoil the JSON
        fn = _kernel(arguments.kernel)
        if arguments.replay:
            verdict = replay(arguments.replay, fn, **options)
        else:
            op = arguments.op or _op_of(fn)
            verdict = check(op, fn, cases=arguments.case, save_to=arguments.save_to, **options)
    return verdict_flags.show(verdict, arguments)
