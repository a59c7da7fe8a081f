"""`ternq-iree generate`: stream a model's answer. The text goes to standard output, and all else to standard error."""

import argparse
import os
import sys
import time
import warnings
from typing import Any

from ternq_iree.devices import TARGETS
from ternq_iree.errors import TernqError
from ternq_iree.llm import Model
from ternq_iree.llm.sampling import Sampling


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a GGUF file, a safetensors folder, an artifact, or owner/name on Hugging Face")
    parser.add_argument("-p", "--prompt", required=True, help="the text, or - for standard input")
    parser.add_argument("--system", help="a system message before it")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("-n", "--max-tokens", type=int, help="by default until the model stops or the context is full")
    parser.add_argument("--temperature", type=float, default=Sampling.temperature, help="0 is greedy (%(default)s)")
    parser.add_argument("--top-k", type=int, default=Sampling.top_k, help="0 keeps all (%(default)s)")
    parser.add_argument("--top-p", type=float, default=Sampling.top_p, help="(%(default)s)")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--context", type=int, help="the most tokens of prompt and answer together (4096)")
    parser.add_argument("--target", help=f"one of {', '.join(TARGETS)}; by default the best device present")
    parser.add_argument("--threads", type=int, help="CPU cores (all)")
    parser.add_argument("--precision", choices=("int8", "exact"), default="int8")
    parser.add_argument("--tuning", metavar="FILE", help="from `ternq-iree tune`")
    parser.add_argument("--type-id", action="append", metavar="FORMAT=ID", help="what a GGUF type id means: dt3=200")


def run(options: argparse.Namespace) -> None:
    def report(message: object, *_: object) -> None:
        print(f"[{time.perf_counter() - start:.1f} s] {message}", file=sys.stderr, flush=True)

    start, given = time.perf_counter(), vars(options)
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # JAX only traces here, and would reserve most of a GPU's memory
    sampling = Sampling(*(given[name] for name in ("temperature", "top_k", "top_p", "seed")))
    try:
        prompt: Any = sys.stdin.buffer.read().decode("utf-8-sig") if options.prompt == "-" else options.prompt
    except UnicodeDecodeError as error:
        raise TernqError(f"the prompt on standard input is not UTF-8: {error}") from None
    if options.system is not None:
        if options.raw:
            raise TernqError("--system needs the chat template; leave out --raw")
        prompt = [{"role": "system", "content": options.system}, {"role": "user", "content": prompt}]
    settings = {name: given[name] for name in ("context", "target", "threads", "precision", "tuning")}
    if options.type_id:
        from ternq_iree.files.gguf_types import parse_type_ids  # which imports JAX, and an artifact needs none

        settings["type_ids"] = parse_type_ids(options.type_id)
    model = Model.load(options.model, progress=report, **settings)
    with warnings.catch_warnings(record=True) as notes:
        chat = False if options.raw else None
        for piece in model.stream(prompt, max_tokens=options.max_tokens, chat=chat, **vars(sampling)):
            print(piece, end="", flush=True)
    print(flush=True)
    for note in notes:
        report(note.message)
