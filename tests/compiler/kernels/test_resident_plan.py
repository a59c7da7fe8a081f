"""The resident kernel's tasks, on random chains, and its PTX at a real model's shapes."""

import dataclasses
import math
import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from compiler.passes.test_dispatch_counts import BLOCKS, decoding
from support import need_tool

from ternq_iree.compiler import build
from ternq_iree.core.devices import device_named
from ternq_iree.core.options import Options
from ternq_iree.frontend import tracing
from ternq_iree.kernels.isa.cuda_isa import INPUTS_MARK
from ternq_iree.kernels.resident.plan import Launch, Link, plan
from ternq_iree.kernels.resident.stages import CONTROL_BYTES, THREADS, Code
from ternq_iree.runtime import resources

H100 = dataclasses.replace(device_named("cuda", "sm_90"), joins_dispatches=True)


def random_link(random):
    buffers, threads = int(random.integers(1, 17)), 32 * int(random.integers(1, 17))
    code = Code("", "kernel", threads, int(random.integers(200_000) >> random.integers(12)), (False,) * buffers)
    grid = int(random.integers(1, 3000)), int(random.integers(1, 9)), 1
    return Link(Launch(code, grid, (), tuple(range(random.integers(buffers)))), bool(random.integers(2)))


@pytest.mark.parametrize("seed", range(20))
def test_tasks_cover_each_grid_and_await_the_last_barrier(seed):
    random = np.random.default_rng(seed)
    chain, barrier = [random_link(random) for _ in range(30)], 0
    for link, stage in zip(chain, plan(chain, H100), strict=True):
        teams, barrier = link.launch.teams(H100), stage.tasks.start if link.follows_barrier else barrier
        assert (len(stage.tasks) - 1) * teams < math.prod(link.launch.grid) <= len(stage.tasks) * teams
        assert teams * link.launch.code.threads <= THREADS
        assert CONTROL_BYTES + teams * link.launch.code.shared_bytes <= H100.shared_bytes
        assert stage.awaited == barrier


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("ld.param.b64 %a, [p];\nMARK 1 2\nld.global.b32 %b, [%a];", (1, 2)),
        ("ld.global.relaxed.cta.L1::no_allocate.b32 %b, [%a];\nMARK 1", (1,)),
        ("ld.global.nc.b32 %b, [%a];\nMARK 1 2", ()),
        ("@%p bra $other;\nMARK 1\nbra.uni $end;\n$other:\nMARK 2\n$end:\nst.global.b32 [%a], %b;", (1, 2)),
        ("@%p bra $end;\nMARK 1\n$end:\nst.global.b32 [%a], %b;", ()),
    ],
)
def test_a_stage_starts_early_only_if_no_path_touches_memory_before_a_mark(body, weights):
    assert Code(body.replace("MARK", INPUTS_MARK), "kernel", 32, 0, ()).weights == weights


@pytest.mark.long
@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_of_the_large_models_is_one_chain_that_hardly_spills(name, is_rotated, tmp_path):
    advance, leaves = decoding(BLOCKS[name], is_rotated)
    built = build.build(tracing.trace(advance, leaves).located, Options(H100, donated=(len(leaves) - 1,)))
    assert [chain.joined for chain in built.steps.chains] == [sum(not d.is_stock for d in built.steps.dispatches)]
    [executable] = resources._executables(built.vmfb, "resident", "cuda_nvptx_fb")
    (path := tmp_path / "resident.ptx").write_text(resources.cuda_code(executable)[0])
    ptxas = need_tool(Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvcc/bin/ptxas"), "cuda")
    report = subprocess.run([ptxas, "-v", "-arch=sm_90a", path, "-o", tmp_path / "out"], capture_output=True, text=True)
    assert report.returncode == 0, report.stderr
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report.stderr))) <= 64
