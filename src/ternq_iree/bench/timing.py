"""Times our matmul, activation rounding included, in a chain where each one waits for the one before."""

import dataclasses
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ternq_iree.bench.workload import Workload
from ternq_iree.devices import CUDA, VULKAN
from ternq_iree.errors import TernqError
from ternq_iree.frontend.compiled import Compiled
from ternq_iree.frontend.explanation import Step
from ternq_iree.frontend.ops import matmul
from ternq_iree.options import Options
from ternq_iree.runtime import detect
from ternq_iree.runtime.backends import backend_for, usable_cores

_ERROR_BOUNDS = {"int8": 1e-2, "exact": 1e-5}
_MOST_WORKERS = 16  # each opens the device


@dataclass(frozen=True)
class Timing:
    microseconds: float
    error: float
    step: Step | None = None


def median_seconds(submit: Callable[[], object], wait: Callable[[], object], budget: float, most: int = 16) -> float:
    """For one `submit`. Each sample queues up to `most`, so that the host's delay in waking up does not count."""

    def sample(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            submit()
        wait()
        return (time.perf_counter() - start) / count

    estimate = sample(1)
    if estimate < 1:  # the next calls may still record a graph
        sample(2)
        estimate = sample(1)
    count = max(1, min(most, int(budget / 5 / estimate)))
    return statistics.median(sample(count) for _ in range(max(3, min(15, int(budget / estimate / count)))))


def chain(precision: str, options: Options, threads: int | None) -> Compiled:
    """Each matmul has activations of its own, so none shares the cost of rounding them."""

    def matmuls(xs: list[Any], weights: list[Any]) -> list[Any]:
        return [matmul(x, weights[number % len(weights)], precision=precision) for number, x in enumerate(xs)]

    return Compiled(matmuls, dataclasses.replace(options, serial=True), threads)


def time_matmul(
    workload: Workload, tokens: int, precision: str, options: Options, threads: int | None, budget: float
) -> Timing:
    """Raises if the result is wrong."""
    if options.device.target == VULKAN and detect.find(CUDA):
        backend_for(CUDA)  # without a CUDA context, NVIDIA's driver lowers the clock between such short runs
    function, length = chain(precision, options, threads), workload.chain_length(tokens)
    program, arguments = function._program(
        [function.device_put(workload.activations(tokens))] * length, workload.copies
    )
    results, again = program.repeater(arguments)
    most = 64 if function.target == VULKAN else 16  # the turn from the CUDA context takes half a millisecond
    seconds = median_seconds(again, backend_for(function.target).wait, budget, most)
    error, step = workload.error(np.asarray(results[-1])), function.explain()[0]
    if not error <= _ERROR_BOUNDS[precision] * (1 if results[-1].size >= 1000 else 3):
        raise TernqError(f"{step.kernel} {step.tiling} is off by {error:.1e} on {workload.weights}; please report it")
    return Timing(seconds / length * 1e6, error, step)


def precompile(cases: Sequence[tuple[Workload, int, str, Options]]) -> None:
    """All cores fill the compile cache and the driver's for these arguments of `time_matmul`, ahead of any timing."""
    jobs = []
    for workload, tokens, precision, options in cases:
        weights = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), workload.weights)
        xs = [jax.ShapeDtypeStruct((tokens, workload.weights.shape[1]), np.float32)] * workload.chain_length(tokens)
        jobs.append((precision, options, xs, [weights] * workload.copy_count))
    workers = min(usable_cores(), _MOST_WORKERS, len(jobs) // 2)
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_build, *zip(*jobs, strict=True)))


def _build(precision: str, options: Options, xs: list[Any], weights: list[Any]) -> None:
    chain(precision, options, 1)._program(xs, weights)[0].load()
