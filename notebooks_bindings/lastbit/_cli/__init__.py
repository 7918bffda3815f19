"""The `lastbit` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from lastbit import __version__
from lastbit._base.host import lenient_streams, unwinding_on_signals

# Each module has add_arguments(parser), and run(arguments), which returns the exit code.
_COMMANDS = {
    "report": (".report.command", "measure parity, error and time, and write the study"),
    "check": (".check", "say whether a kernel is right, and if not, why"),
    "cases": (".cases", "export cases for another back end, or verify its outputs"),
    "diff": (".diff", "find where two captures of the same tokens part"),
    "bench": (".bench.command", "time lastbit beside eager and its peers"),
    "doctor": (".doctor", "show the versions, the device and whether each profile holds here"),
}

USAGE_ERROR = 2
INTERRUPTED = 130


@unwinding_on_signals()
@lenient_streams()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lastbit",
        description="Oracles, bit-exact kernels and a checker for RoPE and GDN.",
        allow_abbrev=False,  # or each new flag could break a script that shortens an old one
    )
    parser.add_argument("--version", action="version", version=f"lastbit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    words = sys.argv[1:] if argv is None else list(argv)
    for name, (path, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if words[:1] == [name]:  # the others' imports are not paid for
            module = importlib.import_module(path, __package__)
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        code = int(arguments.run(arguments))
        sys.stdout.flush()
        return code
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"lastbit {arguments.command}: {error}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        print(f"lastbit {arguments.command}: interrupted", file=sys.stderr)
        return INTERRUPTED
