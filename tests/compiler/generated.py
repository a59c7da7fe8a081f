"""The code that IREE generates for a GPU, and a stand-in for its runtime that hands each dispatch to an emulator."""

import re
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from iree.compiler import ir
from reference import BLOCKS, error, gaussian, product, random_weights, same_bits

import ternq_iree as tq
from ternq_iree import dialect
from ternq_iree.array import with_rotation
from ternq_iree.devices import device_named
from ternq_iree.frontend import build, tracing
from ternq_iree.options import Options
from ternq_iree.passes import pipeline
from ternq_iree.passes.rewriting import ops_named
from ternq_iree.rotation import Rotation


@dataclass
class Generated:
    stablehlo: str
    options: Options
    steps: tuple
    folder: Path

    def files(self, suffix, kernel=""):
        found = sorted(path for path in self.folder.glob(f"*{suffix}") if kernel in path.name)
        assert found
        return found

    def run(self, arguments, launch):
        """`launch(name, grid, threads, buffers)` runs one dispatch. The function may hold nothing but ternq ops."""
        with dialect.context():
            pipeline.run_steps(module := pipeline.parse(self.stablehlo), pipeline.BEFORE_IREE, self.options)
            block = ops_named(module, "func.func")[-1].regions[0].blocks[0]
            values = dict(zip(block.arguments, map(np.ascontiguousarray, jax.tree.leaves(arguments)), strict=False))
            for op in (op.operation for op in block.operations):
                if op.name == "flow.dispatch":
                    name = op.attributes["entry_points"][0].value[0]
                    source, type = ir.SymbolTable(module)[name], op.result.type
                    counts = ops_named(source, "hal.executable.export")[0].regions[0].blocks[0].operations[-1]
                    grid = [count.owner.attributes["value"].value for count in counts.operands]
                    threads = int(re.search(r"workgroup_size = \[(\d+)", str(source))[1])
                    dtype = {"i32": np.int32, "f32": np.float32, "f16": np.float16}[str(type.element_type)]
                    values[op.result] = np.full(type.shape, 7777, dtype)
                    launch(name, grid, threads, [*(values[operand] for operand in op.operands), values[op.result]])
                elif op.name == "func.return":
                    return [values[operand] for operand in op.operands]
                elif op.name == "arith.constant":
                    values[op.result] = np.array(op.attributes["value"])
                else:
                    assert op.name == "util.optimization_barrier"


def generate(function, arguments, target, arch, folder, kernel=None):
    leaves, tree = jax.tree.flatten(arguments)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    stablehlo = tracing.trace(lambda *flat: function(*tree.unflatten(flat)), shapes).located
    options = Options(device_named(target, arch), kernel=kernel)
    dumps = [f"--iree-hal-dump-executable-{what}-to={folder}" for what in ("binaries", "intermediates")]
    built = build.build(stablehlo, options, "--iree-hal-link-executables=false", *dumps)
    return Generated(stablehlo, options, built.steps, folder)


def check_family(launcher, target, arch, kernel, cases, folder):
    """Each (format, tokens) through one kernel family. `launcher` makes a `launch` of the generated code."""
    weights, dense = zip(*(random_weights(name, (37, 3 * BLOCKS[name][0])) for name, _ in cases), strict=True)
    arguments = [gaussian(tokens, w.shape[1]) for (_, tokens), w in zip(cases, weights, strict=True)], weights
    code = generate(lambda xs, ws: list(map(tq.matmul, xs, ws)), arguments, target, arch, folder, kernel)
    for x, w, values, y in zip(*arguments, dense, code.run(arguments, launcher(code)), strict=True):
        assert error(y, product(x, values, kernel, w.format)) <= 1e-5, w


def check_other_ops(launcher, target, arch, folder):
    """Rows, experts, a rotation and 16-bit activations."""
    (w, dense), (other, other_dense) = (random_weights("ptq1_0", (20, 256), seed) for seed in range(2))
    rotation = Rotation(64, np.sign(gaussian(256)).astype(np.int8).tobytes())
    arguments = gaussian(2, 256), gaussian(2, 256).astype(np.float16), np.int32([19, 20]), np.int32([[1], [0]])
    arguments += w, tq.stack([w, other]), with_rotation(w, rotation)

    def ops(x, halves, ids, picks, w, stack, rotated):
        exact = [tq.matmul(*operands, precision="exact") for operands in ((halves, w), (x, rotated))]
        return tq.take(w, ids), tq.expert_matmul(x, stack, picks), *exact

    code, (x, halves, *_) = generate(ops, arguments, target, arch, folder), arguments
    rows, routed, narrow, turned = code.run(arguments, launcher(code))
    kernel = code.steps[-1].kernel
    assert same_bits(rows[0], dense[19])
    assert np.isnan(rows[1]).all()
    for token, values in enumerate((other_dense, dense)):
        assert error(routed[token], product(x[token : token + 1], values, kernel, "ptq1_0")) <= 1e-5
    assert error(narrow, product(halves, dense)) <= 1e-3
    assert error(turned, product(x, np.asarray(arguments[-1]))) <= 1e-5
