"""The code that IREE generates for a GPU, and a stand-in for its runtime that hands each dispatch to an emulator."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from iree.compiler import ir
from reference import BLOCKS, error, gaussian, product, random_weights, same_bits

import ternq_iree as tq
from ternq_iree import dialect
from ternq_iree.compiler import build, pipeline
from ternq_iree.core.devices import device_named
from ternq_iree.core.options import Options
from ternq_iree.core.rotation import Rotation
from ternq_iree.frontend import tracing
from ternq_iree.passes.rewriting import ops_named
from ternq_iree.weights.array import with_rotation

_KINDS = {"bf": "bfloat", "f": "float", "ui": "uint", "i": "int"}


@dataclass
class Generated:
    stablehlo: str
    options: Options
    steps: tuple
    folder: Path
    parameters: dict

    def files(self, suffix, kernel=""):
        found = sorted(path for path in self.folder.glob(f"*{suffix}") if kernel in path.name)
        assert found
        return found

    def run(self, arguments, launch):
        """`launch(name, grid, threads, buffers, *constants)` runs one dispatch, of a function without branches."""
        with dialect.context():
            steps = [*pipeline.BEFORE_IREE, "ternq-simplify"]  # which folds the grids
            pipeline.run_steps(module := pipeline.parse(self.stablehlo), steps, self.options)
            block = ops_named(module, "func.func")[-1].regions[0].blocks[0]
            copies = (np.array(leaf, order="C") for leaf in jax.tree.leaves(arguments))
            values = dict(itertools.zip_longest(block.arguments, copies))  # the results' buffers come last
            for op in (op.operation for op in block.operations):
                operands = [values[operand] for operand in op.operands]
                if op.name == "func.return":
                    return operands
                if op.name == "util.global.load":
                    values[op.result] = np.array(self.parameters[op.attributes["global"].value])
                    continue
                results = _dispatch(module, op, operands, launch) if op.name == "flow.dispatch" else _host(op, operands)
                values.update(zip(op.results, results, strict=True))


def _unwritten(type):
    """Filled with a number that shows where a kernel left something out."""
    name = re.sub(r"^(bf|f|ui|i)", lambda kind: _KINDS[kind[1]], str(type.element_type))
    return np.full(type.shape, 7777).astype(jax.numpy.dtype("bool" if name == "int1" else name))


def _dispatch(module, op, operands, launch):
    name = op.attributes["entry_points"][0].value[0]
    source = ir.SymbolTable(module)[name]
    counts = ops_named(source, "hal.executable.export")[0].regions[0].blocks[0].operations[-1]
    grid = [count.owner.attributes["value"].value for count in counts.operands]
    threads = int(re.search(r"workgroup_size = \[(\d+)", str(source))[1])
    ties = [tie.value for tie in op.attributes["tied_operands"]] if "tied_operands" in op.attributes else []
    ties += [-1] * (len(op.results) - len(ties))
    results = [_unwritten(r.type) if tie < 0 else operands[tie] for r, tie in zip(op.results, ties, strict=True)]
    buffers = [operand for operand in operands if isinstance(operand, np.ndarray)]
    buffers += [result for result, tie in zip(results, ties, strict=True) if tie < 0]
    launch(name, grid, threads, buffers, *(operand for operand in operands if isinstance(operand, int)))
    return results


def _host(op, operands):
    """The results of an op between the dispatches."""
    if op.name in ("util.optimization_barrier", "hal.tensor.alias"):
        return operands[:1]
    if op.name == "arith.constant" and not isinstance(op.result.type, ir.RankedTensorType):
        return [int(op.attributes["value"].value)]
    result = _unwritten(op.result.type)
    if op.name == "arith.constant":
        value = op.attributes["value"]
        result[...] = value.get_splat_value().value if value.is_splat else np.array(value)
    elif op.name in ("flow.tensor.reshape", "flow.tensor.bitcast"):
        result = operands[0].reshape(-1).view(result.dtype).reshape(result.shape)
    elif op.name == "flow.tensor.slice":
        spans = zip(operands[1 : 1 + result.ndim], result.shape, strict=True)
        result[...] = operands[0][tuple(slice(start, start + size) for start, size in spans)]
    else:
        assert op.name in ("tensor.empty", "flow.tensor.empty"), op.name
    return [result]


def generate(function, arguments, target, arch, folder, kernel=None, adapted=lambda device: device):
    leaves, tree = jax.tree.flatten(arguments)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    traced = tracing.trace(lambda *flat: function(*tree.unflatten(flat)), shapes)
    options = Options(adapted(device_named(target, arch)), kernel=kernel)
    dumps = [f"--iree-hal-dump-executable-{what}-to={folder}" for what in ("binaries", "intermediates")]
    built = build.build(traced.located, options, "--iree-hal-link-executables=false", *dumps)
    return Generated(traced.located, options, built.steps, folder, traced.parameters)


def reductions(x):
    """Over each axis, with their results broadcast."""
    return (
        x - x.sum(0) * (x[0, 0, 0] * x[0, 0, 1]),
        x - x.max(1, keepdims=True),
        (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True),
    )


def check_jax_code(launcher, target, arch, folder):
    def function(x):
        return *reductions(x), jax.numpy.sin(x * 1000), jax.numpy.tile(x, (1, 2, 1)) @ x.transpose(0, 2, 1)[:, :, :32]

    code = generate(function, [x := gaussian(5, 33, 65)], target, arch, folder)
    with jax.default_device(jax.devices("cpu")[0]):
        for actual, expected in zip(code.run([x], launcher(code)), jax.jit(function)(x), strict=True):
            assert error(actual, np.float64(expected)) <= 1e-5


def check_family(launcher, target, arch, kernel, cases, folder):
    """Each (format, tokens) through one kernel family. `launcher` makes a `launch` of the generated code."""
    weights, dense = zip(*(random_weights(name, (37, 3 * BLOCKS[name][0])) for name, _ in cases), strict=True)
    arguments = [gaussian(tokens, w.shape[1]) for (_, tokens), w in zip(cases, weights, strict=True)], weights
    code = generate(lambda xs, ws: list(map(tq.matmul, xs, ws)), arguments, target, arch, folder, kernel)
    for x, w, values, y in zip(*arguments, dense, code.run(arguments, launcher(code)), strict=True):
        assert error(y, product(x, values, kernel, w.format)) <= 1e-5, w


def check_attention(launcher, target, arch, family, case, folder, **checks):
    code = generate(case.function, case.arguments(), target, arch, folder, adapted=case.on)
    assert f'kernel = "{family}"' in build.text_at(code.stablehlo, code.options, "dispatches")
    launch = launcher(code)
    case.check(lambda *arguments: code.run(arguments, launch)[0], **checks)


def check_delta_net(launcher, target, arch, layer, folder):
    code = generate(layer.function, (layer.inputs(18), np.int32(0), layer.new_state()), target, arch, folder)
    launch = launcher(code)
    layer.check(lambda *arguments: code.run(arguments, launch), 18, [2, 17])


def check_delta_net_chunks(launcher, target, arch, layer, folder, tokens, counts, extremes=False):
    code = generate(layer.function, (layer.inputs(tokens), np.int32(0), layer.new_state()), target, arch, folder)
    assert code.files("", "_scan")
    launch = launcher(code)
    layer.check(lambda *arguments: code.run(arguments, launch), tokens, counts)
    if extremes:
        layer.check_extremes(lambda *arguments: code.run(arguments, launch), tokens)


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
