"""Compute symbolic sizes on the host, and rewrite the ops that take them into ones that IREE can compile.

JAX passes each symbol as an argument and builds shapes as small tensors, which IREE would compute on the device.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, linalg, tensor

from ternq_iree.errors import TernqError
from ternq_iree.options import Options
from ternq_iree.passes.rewriting import apply_patterns, at_source_line, dynamic_sizes, public_functions, walk

_ARITHMETIC = {
    "stablehlo.add": arith.addi,
    "stablehlo.subtract": arith.subi,
    "stablehlo.multiply": arith.muli,
    "stablehlo.divide": arith.divsi,
    "stablehlo.maximum": arith.maxsi,
    "stablehlo.minimum": arith.minsi,
}
_REARRANGING = ("tensor.from_elements", *(f"stablehlo.{name}" for name in ("concatenate", "reshape", "convert")))
# Besides the elementwise ops, and those that are rewritten here.
_KNOWN = {"custom_call", "reduce", "dot_general", "transpose", "concatenate", "slice", "dynamic_slice", "pad", "gather"}
_KNOWN |= {"while", "case", "if", "return"}


def run(module: Any, options: Options) -> None:
    if not options.symbols:
        return
    _measure_symbols(public_functions(module)[0], {name: place for name, *place in options.symbols})
    patterns = {
        "stablehlo.dynamic_reshape": _reshape,
        "stablehlo.dynamic_broadcast_in_dim": _broadcast,
        "stablehlo.dynamic_iota": _iota,
        "stablehlo.dynamic_gather": _gathered_slice,
        "stablehlo.real_dynamic_slice": _slice,
        "stablehlo.dynamic_update_slice": _update,
    }
    apply_patterns(module, patterns)
    for op in walk(module):
        at_source_line(op.operation, _check_known)


def _check_known(op: Any) -> None:
    """IREE's lowering crashes on some ops with symbolic sizes, and would take this process with it."""
    dialect, _, name = op.name.partition(".")
    types = [value.type for value in (*op.operands, *op.results) if isinstance(value.type, ir.RankedTensorType)]
    if dialect not in ("stablehlo", "chlo") or all(type.has_static_shape for type in types) or name in _KNOWN:
        return
    is_elementwise = not op.regions and len({tuple(type.shape) for type in types if type.rank}) == 1
    if not is_elementwise or name in ("fft", "cholesky", "triangular_solve"):
        raise TernqError("IREE cannot compile it with symbolic sizes; use fixed sizes, or keep it out of the function")


def _measure_symbols(function: Any, places: dict[str, list[int]]) -> None:
    entry, attributes = function.regions[0].blocks[0], list(function.attributes["arg_attrs"])
    names = [given["jax.global_constant"].value for given in attributes if "jax.global_constant" in given]
    with ir.InsertionPoint.at_block_begin(entry), function.location:
        for symbol, name in zip(entry.arguments, names, strict=False):
            position, axis = places[name]
            size = arith.index_cast(symbol.type.element_type, _size(entry.arguments[len(names) + position], axis))
            symbol.replace_all_uses_with(tensor.from_elements(symbol.type, [size]))
    for _ in names:
        entry.erase_argument(0)
    results = function.attributes["function_type"].value.results
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(entry.arguments.types, results))
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes[len(names) :])


def _index(number: int) -> Any:
    return arith.constant(ir.IndexType.get(), number)


def _size(value: Any, axis: int) -> Any:
    return tensor.dim(value, _index(axis))


def _on_host(value: Any) -> list[Any]:
    """The elements of a tensor of integers that has at most one axis, as indices."""
    if not isinstance(value.type, ir.RankedTensorType):
        return [arith.index_cast(ir.IndexType.get(), value)]
    op, count = value.owner.operation if isinstance(value, ir.OpResult) else None, (value.type.shape or [1])[0]
    if op is not None and op.name == "stablehlo.constant":
        numbers = op.attributes["value"]
        return [_index(numbers.get_splat_value().value if numbers.is_splat else numbers[i]) for i in range(count)]
    if op is not None and all(map(_is_small_integer, op.operands)):
        if op.name in _ARITHMETIC:
            return list(map(_ARITHMETIC[op.name], *map(_on_host, op.operands)))
        if op.name in _REARRANGING or (op.name == "stablehlo.broadcast_in_dim" and count == 1):
            return list(itertools.chain.from_iterable(map(_on_host, op.operands)))
    return [_on_host(tensor.extract(value, [_index(i)] * value.type.rank))[0] for i in range(count)]


def _is_small_integer(value: Any) -> bool:
    return str(getattr(value.type, "element_type", value.type)) in ("i32", "i64") and getattr(value.type, "rank", 0) < 2


def _dynamic(type: Any, sizes: Sequence[Any]) -> list[Any]:
    return [size for axis, size in enumerate(sizes) if type.is_dynamic_dim(axis)]


def _sizes(value: Any) -> list[Any]:
    return [_size(value, axis) for axis in range(value.type.rank)]


def _reshape(op: Any) -> Any:
    (source, shape), type = op.operands, op.result.type
    sizes = dynamic_sizes(source), _dynamic(type, _on_host(shape))
    return flow.TensorReshapeOp(type, source, *sizes).result


def _generate(type: Any, shape: Any, sources: dict[Any, list[Any]], element: Callable[..., Any]) -> Any:
    """A tensor of `element(...)`. `sources` are tensors with the affine expressions that index them."""
    sizes = [size if type.is_dynamic_dim(axis) else type.shape[axis] for axis, size in enumerate(_on_host(shape))]
    maps = [*(ir.AffineMap.get(type.rank, 0, axes) for axes in sources.values()), ir.AffineMap.get_identity(type.rank)]
    loops = [ir.Attribute.parse("#linalg.iterator_type<parallel>")] * type.rank
    op = linalg.GenericOp(
        [type], list(sources), [tensor.empty(sizes, type.element_type)], maps, ir.ArrayAttr.get(loops)
    )
    with ir.InsertionPoint(body := op.regions[0].blocks.append(*[type.element_type] * (len(sources) + 1))):
        linalg.YieldOp([element(*list(body.arguments)[:-1])])
    return op.result


def _broadcast(op: Any) -> Any:
    source, shape = op.operands
    pairs = zip(source.type.shape, op.attributes["broadcast_dimensions"], strict=True)
    axes = [ir.AffineConstantExpr.get(0) if size == 1 else ir.AffineDimExpr.get(axis) for size, axis in pairs]
    return _generate(op.result.type, shape, {source: axes}, lambda element: element)


def _iota(op: Any) -> Any:
    element = op.result.type.element_type

    def position() -> Any:
        index = linalg.IndexOp(op.attributes["iota_dimension"].value).result
        if isinstance(element, ir.IntegerType):
            return arith.index_cast(element, index)
        return arith.sitofp(element, arith.index_cast(ir.IntegerType.get_signless(32), index))

    return _generate(op.result.type, op.operands[0], {}, position)


def _clamped(whole: Any, starts: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    """StableHLO moves a slice that would stick out."""
    limits = map(arith.subi, _sizes(whole), sizes)
    return [arith.maxsi(arith.minsi(start, limit), _index(0)) for start, limit in zip(starts, limits, strict=True)]


def _window(part: Any, starts: list[Any], sizes: list[Any], strides: list[Any]) -> tuple[Any, ...]:
    """As MLIR's ops on slices take it, for a slice of the type `part`."""
    unknown = [ir.ShapedType.get_dynamic_stride_or_offset()] * part.rank
    return starts, _dynamic(part, sizes), strides, unknown, part.shape, unknown


def _slice(op: Any) -> Any:
    starts, stops, strides = map(_on_host, list(op.operands)[1:])
    sizes = list(map(arith.ceildivsi, map(arith.subi, stops, starts), strides))
    return tensor.ExtractSliceOp(
        op.result.type, op.operands[0], *_window(op.result.type, starts, sizes, strides)
    ).result


def _gathered_slice(op: Any) -> Any:
    """JAX writes `x[:, a:b]` as a gather of one slice. Other gathers are left to IREE."""
    (source, starts, sizes), type = op.operands, op.result.type
    numbers = str(op.attributes["dimension_numbers"])

    def axes(name: str) -> list[int]:
        listed = numbers.partition(f"{name} = [")[2].partition("]")[0]
        return [int(axis) for axis in listed.split(",") if axis]

    if starts.type.rank != 1 or len(axes("offset_dims")) != type.rank:
        return None
    given, sizes, kept = (
        dict(zip(axes("start_index_map"), _on_host(starts), strict=True)),
        _on_host(sizes),
        iter(type.shape),
    )
    shape = [1 if axis in axes("collapsed_slice_dims") else next(kept) for axis in range(source.type.rank)]
    starts = _clamped(source, [given.get(axis) or _index(0) for axis in range(len(shape))], sizes)
    window = _window(ir.RankedTensorType.get(shape, type.element_type), starts, sizes, [_index(1)] * len(shape))
    return tensor.ExtractSliceOp(type, source, *window).result


def _update(op: Any) -> Any:
    whole, part, *starts = op.operands
    if whole.type.has_static_shape and part.type.has_static_shape:
        return None
    starts = _clamped(whole, [_on_host(start)[0] for start in starts], sizes := _sizes(part))
    return tensor.InsertSliceOp(part, whole, *_window(part.type, starts, sizes, [_index(1)] * len(sizes))).result
