"""``python -m dropout_ext info | check | bench``."""

import argparse
import sys

from ._cli.check import check
from ._cli.info import report
from ._core.text import printable
from .bench import _command as bench


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m dropout_ext")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="which backends work here, and why the others do not")
    commands.add_parser("check", help="compare every backend with the reference; exits with 1 on a mismatch")
    bench.add_arguments(commands.add_parser("bench", help="time our kernels beside PyTorch's"))
    options = parser.parse_args(arguments)
    try:
        if options.command == "check":
            return 0 if check() else 1
        if options.command == "info":
            print(report())
        else:
            bench.run(options)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        parser.exit(2, f"{parser.prog} {options.command}: {printable(str(error))}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"{parser.prog} {options.command}: interrupted\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
