"""The `ternq-iree` command. Each subcommand is a module with `configure(parser)` and `run(options)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ternq_iree.errors import TernqError

COMMANDS = {
    "generate": "answer a prompt with a language model",
    "inspect": "list a model file's tensors and check them",
    "quantize": "write a model file in another format",
    "compile": "save a JAX function or a language model as an artifact",
    "run": "call a function of an artifact",
    "bench": "time a matmul, beside llama.cpp if given",
    "tune": "find the fastest tilings for some shapes on this device",
    "devices": "list the devices present and the architectures known, or check the devices",
    "opt": "run passes on an MLIR file",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(prog="ternq-iree", description="Fast ternary and 1-bit matmuls.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # only the chosen command pays for its imports
            command = importlib.import_module(f"{__name__}.{name}")
            command.configure(subparser)
    options = parser.parse_args(arguments)
    try:
        return command.run(options) or 0
    except TernqError as error:
        print(f"ternq-iree: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
