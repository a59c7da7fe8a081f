"""What tests on devices share."""

import os
import shutil
from pathlib import Path

import lavapipe
import numpy as np
import pytest
import reference

import ternq_iree as tq
from ternq_iree.runtime import detect

DATA = Path(__file__).parent / "data"


def skip_unless_required(target, reason):
    (pytest.fail if target in os.environ.get("TERNQ_REQUIRED_TARGETS", "").split(",") else pytest.skip)(reason)


def need(target, arch=None):
    """Skip without the device; fail instead if TERNQ_REQUIRED_TARGETS lists its target."""
    try:
        present = detect.require(target)
    except tq.TernqError as error:
        skip_unless_required(target, str(error))
    if arch and arch not in present.runs:
        if present.is_accelerator:  # no one GPU runs every architecture
            pytest.skip(f"{present.name} cannot run {arch}")
        skip_unless_required(target, f"{present.name} cannot run {arch}")
    if present.device.arch == "lavapipe":
        lavapipe.open_quietly()


def need_tool(name, target):
    """The path of a program that checks `target`'s code."""
    return shutil.which(name) or skip_unless_required(target, f"{name} is not installed")


def run_matmuls(cases, precision="int8", group=128, **options):
    """Multiply each (x, weights) in one compiled function. Gives each float32 result with its kernel family."""

    def products(xs, weights):
        pairs = zip(xs, weights, strict=True)
        return [
            tq.matmul(x, w, precision=precision, preferred_element_type=np.float32, group_size=group) for x, w in pairs
        ]

    function = tq.compile(products, **options)
    results = function([x for x, _ in cases], [w for _, w in cases])
    return [(np.asarray(y), step.kernel) for y, step in zip(results, function.explain(), strict=True)]


def check_matmuls(cases, precision="int8", group=128, **options):
    """Each (x, weights, values) is within 1e-5 of a reference that rounds as its kernel does. Gives the results."""
    results = run_matmuls([case[:2] for case in cases], precision, group, **options)
    for (x, w, dense), (y, kernel) in zip(cases, results, strict=True):
        assert precision == "int8" or "float" in kernel
        assert reference.error(y, reference.product(x, dense, kernel, w.format, group)) <= 1e-5, (kernel, x.shape, w)
    return [y for y, _ in results]
