"""The command line: `mklpack info`, `mklpack convert` and `mklpack bench`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import mklpack
from mklpack import _convert_command
from mklpack.bench import arguments, onnx_command


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would print the whole usage first."""
        self.exit(2, f"{self.prog}: error: {' '.join(message.splitlines())}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # it may lack the letters of a name
    parser = _Parser(prog="mklpack", description="Recurrent networks on a CPU, with packed weights.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the processor, instruction set, backend and threads")
    convert = commands.add_parser("convert", help="write a faster ONNX file to ship", allow_abbrev=False)
    _convert_command.declare(convert)
    bench = commands.add_parser(
        "bench",
        help="time mklpack beside other runtimes",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    arguments.declare(bench)
    options = parser.parse_args(argv)

    if options.command == "info":
        for name, value in mklpack.info().items():
            if value is not None:
                print(f"{name}: {value}")
        return 0

    if options.command == "convert":
        try:
            _convert_command.run(options)
        except KeyboardInterrupt:
            return 130
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
            convert.error(str(error) or repr(error))
        return 0

    try:
        if onnx_command.is_wanted(options):
            return onnx_command.run(options)
        plan = arguments.to_plan(options)
    except KeyboardInterrupt:
        return 130
    except (ValueError, ImportError, OSError) as error:
        bench.error(str(error))

    from mklpack.bench.command import run  # imports rich, which `info` can do without

    try:
        return run(plan)
    except KeyboardInterrupt:
        return 130
    except (OSError, MemoryError) as error:
        bench.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
