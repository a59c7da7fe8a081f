"""`ternq-iree bench`: time matmuls, check their results, and compare with the memory limit and llama.cpp."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from ternq_iree.bench import bandwidth
from ternq_iree.bench.peer import Peer
from ternq_iree.bench.timing import precompile, time_matmul
from ternq_iree.cli import arguments
from ternq_iree.devices import CPU, CUDA
from ternq_iree.options import Options
from ternq_iree.runtime import detect
from ternq_iree.runtime.backends import usable_cores
from ternq_iree.tables import format_table
from ternq_iree.tuning import tuning_with


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_workloads(parser, tokens=[1])
    arguments.add_device(parser)
    parser.add_argument("--tuning", metavar="FILE", help="from `ternq-iree tune`")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="llama.cpp's shared libraries, to time it too")
    parser.add_argument("--json", action="store_true", help="print the measurements as JSON")


def run(options: argparse.Namespace) -> None:
    device = detect.resolve_device(options.target, options.arch)
    detect.require_able_to_run(device)
    settings, threads = Options(device, tuning_with(options.tuning), options.kernel), options.threads or usable_cores()
    peer = options.llama_cpp and Peer(options.llama_cpp, not device.is_cpu, threads)
    cases = list(itertools.product(arguments.workloads(options, device), options.tokens))
    precompile([(workload, tokens, options.precision, settings) for workload, tokens in cases])
    budget, results = {CPU: 1.0, CUDA: 0.1}.get(device.target, 0.4), []
    while cases:
        workload, tokens = cases.pop(0)  # so that a finished workload's copies are freed
        ours = time_matmul(workload, tokens, options.precision, settings, threads, budget)
        theirs = peer and peer.time_matmul(workload, tokens, budget)
        assert ours.step is not None
        results.append(
            {
                "format": workload.weights.format,
                "shape": workload.weights.shape,
                "tokens": tokens,
                "kernel": ours.step.kernel,
                "microseconds": ours.microseconds,
                "bytes_per_second": workload.weights.nbytes / ours.microseconds * 1e6,
                "error": ours.error,
                "fits_in_cache": workload.fits_in_cache,
                "llama_cpp_microseconds": theirs and theirs.microseconds,
                "llama_cpp_error": theirs and theirs.error,
            }
        )
    report = {
        "device": detect.require(device.target).name,
        "target": device.target,
        "arch": device.arch,
        "threads": threads if device.is_cpu else None,
        "precision": options.precision,
        "memory_bytes_per_second": bandwidth.bytes_per_second(device.target, threads),
        "llama_cpp": peer and peer.summary,
        "results": results,
    }
    print(json.dumps(report, indent=1) if options.json else _as_text(report))


def _as_text(report: dict[str, Any]) -> str:
    memory = report["memory_bytes_per_second"]
    header = ["format", "N x K", "M", "kernel", "us", "GB/s", "of memory", "error"]
    rows = []
    for result in report["results"]:
        rate, ours, theirs = result["bytes_per_second"], result["microseconds"], result["llama_cpp_microseconds"]
        shape = "x".join(map(str, result["shape"])) + " *" * result["fits_in_cache"]
        row = [result["format"], shape, result["tokens"], result["kernel"], f"{ours:.1f}", f"{rate / 1e9:.1f}"]
        row += [f"{rate / memory:.0%}", f"{result['error']:.1e}"]
        if report["llama_cpp"]:
            row += (
                [f"{theirs:.1f}", f"{result['llama_cpp_error']:.1e}", f"{theirs / ours:.2f}x"] if theirs else ["-"] * 3
            )
        rows.append(row)
    title = f"{report['device']}: {report['target']}, {report['arch']}"
    title += f", {report['threads']} threads" * bool(report["threads"]) + f"; memory delivers {memory / 1e9:.1f} GB/s"
    if report["llama_cpp"]:
        header += ["llama.cpp us", "its error", "speed-up"]
        title += f"; llama.cpp with {report['llama_cpp']}"
    note = "\n* so small that its copies may stay in the cache" * any(r["fits_in_cache"] for r in report["results"])
    return f"{title}\n{format_table(header, rows)}{note}"
