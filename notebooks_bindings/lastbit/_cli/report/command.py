"""Prints the headline table: parity with HF eager, error against the oracle, and time. With --out
it also writes the error-analysis study, as report.html and report.json."""

import argparse
import shlex
import sys
import textwrap
import time
from pathlib import Path

from lastbit._base.files import make_folder
from lastbit._base.progress import Progress
from lastbit._cli import case_flag
from lastbit._evidence import headline

_STUDY_OPTIONS = ("config", "layer_type", "cases", "case", "kernel", "device", "plan", "seed")
_STUDY_SWITCHES = ("gradients", "no_survey")
_LOG_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder for the study")
    group = parser.add_argument_group("options of the study")
    add = group.add_argument
    add("--config", type=Path, metavar="PATH", help="an HF config.json, for the RoPE angles")
    add("--layer-type", metavar="NAME", help="which RoPE settings, if the config has several")
    case_flag.add_to(group)
    add(
        "--kernel",
        action="append",
        metavar="[OP=]KERNEL",
        help="module:function or file.py:function, as in `lastbit check`; once for each op",
    )
    add("--device", help="the torch device on which to call the kernels")
    add(
        "--plan",
        action="append",
        metavar="KEY=VALUE,...",
        help="a GDN plan to judge, such as operands=bfloat16,chunk_size=32; it may be repeated",
    )
    add("--gradients", action="store_true", help="also judge GDN's gradients, which takes longer")
    add("--seed", type=int, metavar="N", help="that of the generated inputs (default: 0)")
    add("--no-survey", action="store_true", help="study only your cases, plans and kernels")


def _command_line(arguments: argparse.Namespace) -> str:
    words = ["lastbit", "report"]
    for name in ("out", *_STUDY_OPTIONS):
        given = getattr(arguments, name)
        values = given if isinstance(given, list) else [given]
        words += [f"--{name.replace('_', '-')}={value}" for value in values if value is not None]
    words += [f"--{x.replace('_', '-')}" for x in _STUDY_SWITCHES if getattr(arguments, x)]
    return shlex.join(words)


def _prepare(directory: Path, names: tuple[str, ...]) -> None:
    """Finds out now, and not after the study, that it cannot be written."""
    make_folder("--out", directory)
    for name in names:
        if (directory / name).is_dir():
            raise IsADirectoryError(f"--out: got a folder at {directory / name}, wanted a file")


def _show(finding: str) -> None:
    for line in finding.split("\n"):
        printable = "".join(c if c.isprintable() else "?" for c in line)
        print(textwrap.fill(printable, 100, break_on_hyphens=False))
    print(flush=True)


def _announce(label: str) -> Progress:
    """A terminal gets a bar, and a log gets a line now and then."""
    print(label, file=sys.stderr, flush=True)
    last = time.monotonic()

    def log(done: float) -> None:
        nonlocal last
        if done < 1 and time.monotonic() - last >= _LOG_SECONDS:
            print(f"{label}: {done:.0%}", file=sys.stderr, flush=True)
            last = time.monotonic()

    return sys.stderr.isatty() or log


def run(arguments: argparse.Namespace) -> int:
    if arguments.out is None:
        for name in (*_STUDY_OPTIONS, *_STUDY_SWITCHES):
            if (given := getattr(arguments, name)) not in (None, []) and given is not False:
                raise ValueError(
                    f"--out: got none, wanted a folder beside --{name.replace('_', '-')}"
                )
        print(headline.format_table(headline.measure()))
        return 0

    from lastbit.studies import Study, _headline

    from . import document, request, sections  # they bring in matplotlib

    arguments.seed = arguments.seed or 0
    asked = request.read(arguments)
    _prepare(arguments.out, document.FILES)
    yours, survey = sections.yours(asked), {} if arguments.no_survey else sections.survey(asked)
    numbers = {key: number for number, key in enumerate(yours | survey, 1)}
    found: dict[str, Study] = {}

    def run_all(pending: dict[str, sections.Section]) -> None:
        for key, study in pending.items():
            found[key] = study(_announce(f"[{numbers[key]}/{len(numbers)}] {key}"))
            _show(found[key].finding)

    run_all(yours)
    rows = headline.measure() if survey else []
    if rows:
        print(headline.format_table(rows), end="\n\n", flush=True)
        found["headline"] = _headline.of_rows(rows)
    run_all(survey)
    found = sections.finished(found, asked)
    left_out = sections.left_out(asked, rows)
    report = document.Report(_command_line(arguments), asked.seed, found, left_out)
    document.write(report, arguments.out)
    for part in left_out:
        print(f"Left out: {part}")
    if "answer" in found:
        _show(f"The answer:\n{found['answer'].finding}")
    print("Wrote", " and ".join(str(arguments.out / name) for name in document.FILES))
    return 0
