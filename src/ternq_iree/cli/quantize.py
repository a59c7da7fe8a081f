"""`ternq-iree quantize IN OUT --format F`: a model as one GGUF file, with its matrices in another format."""

import argparse
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from ternq_iree.errors import TernqError
from ternq_iree.files.conversion import choose_formats, write_converted
from ternq_iree.files.disk import blaming
from ternq_iree.files.gguf_types import parse_type_ids
from ternq_iree.files.loading import is_gguf, locate, read_contents
from ternq_iree.files.model import Tensor
from ternq_iree.formats import FORMATS, Format, format_named
from ternq_iree.quantizers import Loss, describe_loss


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="a GGUF or safetensors file, any shard of one, or a model's folder")
    parser.add_argument("output", type=Path, help="the GGUF file to write")
    parser.add_argument("--format", required=True, help=f"one of {', '.join(FORMATS)}")
    parser.add_argument("--fallback", metavar="FORMAT", help="the format for matrices whose K does not suit --format")
    for option, metavar, text in (
        ("--include", "GLOB", "also convert these matrices, such as 'token_embd.*'"),
        ("--keep", "GLOB", "copy these tensors as they are"),
        ("--type-id", "FORMAT=ID", "a format's GGUF type id in both files, as in dt3=200"),
    ):
        parser.add_argument(option, action="append", default=[], metavar=metavar, help=f"{text}; repeatable")
    parser.add_argument("--force", action="store_true", help="replace the output file if it exists")


def run(options: argparse.Namespace) -> int:
    fmt = format_named(options.format)
    fallback = None if options.fallback is None else format_named(options.fallback)
    type_ids = parse_type_ids(options.type_id)
    source = locate(options.input)
    contents = read_contents(source, type_ids if is_gguf(source) else None)
    with blaming(options.output):
        if options.output.exists() and not options.output.is_file():
            raise TernqError("this is not a regular file; name the GGUF file to write")
        if options.output.exists() and any(options.output.samefile(path) for path in contents.paths):
            raise TernqError("this is a file of the input model; write to another path")
        if options.output.exists() and not options.force:
            raise TernqError("the file exists; pass --force to replace it")
    formats = choose_formats(contents, fmt, options.include, options.keep, fallback)
    errors = []

    def report(tensor: Tensor, target: Format, loss: Loss) -> None:
        outcome = f"relative error {loss.error:.3g}" if loss.error else "lossless"
        print(f"{tensor.name!r}: {tensor.type_name.upper()} -> {target.name.upper()}, {outcome}", flush=True)
        if loss.error:
            errors.append((loss.error, tensor.name, describe_loss(loss, target)))

    with _interruptible():
        write_converted(contents, options.output, formats, type_ids, report)
    for name, tensor in contents.tensors.items():
        if name not in formats and tensor.is_matrix:
            print(f"{name!r}: kept as {tensor.type_name.upper()}")
    print(f"wrote {options.output}: {len(formats)} of {len(contents.tensors)} tensors converted")
    if contents.container != "gguf":
        print("the tensors keep their safetensors names, so tq.load reads this file and llama.cpp does not")
    if errors:
        _, name, worst = max(errors)
        print(f"ternq-iree: warning: {len(errors)} tensors changed. The worst is {name!r}: {worst}", file=sys.stderr)
    return 0


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Make `kill` and a closed terminal unwind like Ctrl-C, so that the writer removes its partial file."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with contextlib.ExitStack() as handlers:
        for number in numbers if threading.current_thread() is threading.main_thread() else []:
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
                signal.signal(number, signal.default_int_handler)
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield
