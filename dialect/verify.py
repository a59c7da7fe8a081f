"""The dialect's rules: IRDL's, checked by `iree-opt`, and those between shapes, which IRDL cannot state."""

import importlib.resources
import math
import re
import subprocess
from collections.abc import Callable
from typing import Any

from iree.compiler.tools.binaries import find_tool

from ternq_iree.dialect import ops
from ternq_iree.dialect.types import Int8Type, WeightType, activations_type, rotation_of, shape_of
from ternq_iree.errors import TernqError
from ternq_iree.kernels.decode import group_size
from ternq_iree.kernels.sources import ACTIVATIONS
from ternq_iree.layout import TILE_ROWS, layout_of
from ternq_iree.limits import GROUP_SIZES, HEAD_SIZES, MOST_TOP_K, NORM_MULTIPLE, PAIRS_MULTIPLE

_FLOATS = ("f32", "f16", "bf16")
_OWN_FILE = re.compile(r"[/\\](ternq_iree|jax)[/\\]")


def verify_definition(module: Any) -> None:
    """Check every ternq op and type in `module` against ternq.irdl.mlir."""
    with importlib.resources.as_file(importlib.resources.files(__package__) / "ternq.irdl.mlir") as definition:
        checked = subprocess.run(
            [find_tool("iree-opt"), f"--irdl-file={definition}", "--mlir-print-op-on-diagnostic=false"],
            input=module.get_asm(enable_debug_info=True),
            capture_output=True,
            encoding="utf-8",
        )
    if checked.returncode:
        raise TernqError(f"the IR breaks the ternq dialect's definition:\n{checked.stderr.strip()}")


def source_line(op: Any) -> str:
    """The innermost line of the user's own code that made `op`."""
    places = re.findall(r'"([^"]+)":(\d+)', str(op.location))
    own = [place for place in places if not _OWN_FILE.search(place[0])] or places
    return ":".join(own[0]) if own else "unknown location"


def verify_op(op: Any) -> None:
    if op.name in _RULES:
        _RULES[op.name](op)


def _require(holds: bool, rule: str, found: object) -> None:
    if not holds:
        raise TernqError(f"{rule}, got {found}")


def _tensor(type: Any, role: str, shape: tuple[int | None, ...], elements: tuple[str, ...]) -> None:
    wanted = "x".join("?" if size is None else str(size) for size in shape)
    fits = shape_of(type) == shape and str(type.element_type) in elements
    _require(fits, f"{role} must be {wanted} of {' or '.join(elements)}", type)


def _matrix(type: Any) -> tuple[int | None, int]:
    shape = shape_of(type)
    _require(len(shape) == 2 and shape[1] is not None and shape[0] != 0, "x must be [M, K] with M above 0", type)
    _tensor(type, "x", shape, _FLOATS)
    return shape[0], type.shape[1]


def _weight(value: Any, rank: int | None) -> WeightType:
    _require(ops.producer(value, ops.BIND) is not None, "weights must come straight from ternq.bind", value.type)
    weight = WeightType.of(value)
    _require(rank in (None, len(weight.shape)), f"the weights must have {rank} axes", list(weight.shape))
    return weight


def _bind(op: Any) -> None:
    weight, rotation = WeightType.of(op.result), rotation_of(op)
    *leading, rows, depth = weight.shape
    weight.format.check_depth(depth)
    shapes = layout_of(weight.format).shapes(rows, depth)
    for role, operand, shape in zip(("codes", "scales"), op.operands, shapes, strict=True):
        _tensor(operand.type, role, (*leading, *shape), ("i32",))
    if rotation:
        _require(len(rotation.signs) == depth, f"the rotation must have K = {depth} signs", len(rotation.signs))


def _rotate(op: Any) -> None:
    shape, rotation = _matrix(op.operands[0].type), rotation_of(op)
    assert rotation is not None  # IRDL requires the attribute
    _require(len(rotation.signs) == shape[1], f"the rotation must have K = {shape[1]} signs", len(rotation.signs))
    _tensor(op.result.type, "the result", shape, ("f32",))


def _quantize(op: Any) -> None:
    source, rounded = op.operands[0].type, Int8Type.of(op.result)
    assert rounded is not None  # IRDL requires the type
    _require(rounded.source == source, f"the result must be rounded from {source}", rounded.source)
    depth = _matrix(source)[1]
    fits = rounded.group in (32, 64, 128) and depth % rounded.group == 0
    _require(fits, f"the group must be 32, 64 or 128 and divide K = {depth}", rounded.group)


def _product(op: Any) -> None:
    x, has_experts = op.operands[0], op.name == ops.EXPERT_MATMUL
    weight, (tokens, depth) = _weight(op.operands[1], 2 + has_experts), _matrix(activations_type(x))
    _require(depth == weight.shape[-1], f"x must have the weights' K = {weight.shape[-1]}", depth)
    if rounded := Int8Type.of(x):
        groups, precision = (
            sorted({group_size(weight.format, most) for most in GROUP_SIZES}),
            op.attributes["precision"].value,
        )
        _require(ops.producer(x, ops.QUANTIZE) is not None, "rounded activations must come from ternq.quantize", x.type)
        _require(precision == "int8", 'rounded activations need precision "int8"', precision)
        _require(
            rounded.group in groups,
            f"{weight.format.name} needs activations in groups of {' or '.join(map(str, groups))}",
            rounded.group,
        )
    if "group_size" in op.attributes:
        asked = getattr(op.attributes["group_size"], "value", None)
        _require(asked in GROUP_SIZES, f"group_size must be one of {GROUP_SIZES}", op.attributes["group_size"])
    slots: tuple[int | None, ...] = (tokens,)
    if has_experts:
        slots = (tokens, op.operands[2].type.shape[-1] if op.operands[2].type.rank else 1)
        _tensor(op.operands[2].type, "ids", slots, ("i32",))
    _tensor(op.result.type, "the result", (*slots, weight.shape[-2]), _FLOATS)
    if not has_experts and len(op.operands) > 2:
        for role, value in (("the residual", op.operands[2]), ("the result", op.result)):
            _tensor(value.type, role, (tokens, weight.shape[-2]), ("f32",))


def _transposed(op: Any) -> None:
    dy, weight, *ids = op.operands
    (*_, rows, depth), tokens = _weight(weight, 2 + len(ids)).shape, _matrix(dy.type)[0]
    _tensor(dy.type, "dy", (tokens, rows + -rows % TILE_ROWS), _FLOATS)
    for given in ids:
        _tensor(given.type, "ids", (tokens,), ("i32",))
    _tensor(op.result.type, "the result", (tokens, depth), ("f32",))


def _take(op: Any) -> None:
    weight, ids = _weight(op.operands[0], 2), op.operands[1].type
    count = shape_of(ids)[:1] or (1,)
    _tensor(ids, "ids", count, ("i32",))
    _tensor(op.result.type, "the result", (*count, weight.shape[-1]), ("f32",))


def _dequantize(op: Any) -> None:
    *rows, depth = _weight(op.operands[0], None).shape
    _tensor(op.result.type, "the result", (math.prod(rows), depth), ("f32",))


def _rms_norm(op: Any) -> None:
    shape = _matrix(op.operands[0].type)
    _require(shape[1] % NORM_MULTIPLE == 0, f"K must be a multiple of {NORM_MULTIPLE}", shape[1])
    _tensor(op.operands[1].type, "the gain", shape[1:], ("f32",))
    _tensor(op.result.type, "the result", shape, ("f32",))


def _gate(op: Any) -> None:
    shape, name = shape_of(op.result.type), op.attributes["activation"].value
    _require(name in ACTIVATIONS, f"the activation must be one of {ACTIVATIONS}", name)
    fits = bool(shape) and None not in shape and op.result.type.shape[-1] % NORM_MULTIPLE == 0
    _require(fits, f"the shape must be known, and end in a multiple of {NORM_MULTIPLE}", op.result.type)
    for role, value in zip(("gate", "up", "the result"), (*op.operands, op.result), strict=True):
        _tensor(value.type, role, shape, ("f32",))


def _heads(value: Any, role: str) -> tuple[Any, ...]:
    shape = shape_of(value.type)
    fits = len(shape) == 3 and shape[0] != 0 and bool(shape[1]) and shape[2] in HEAD_SIZES
    _require(fits, f"{role} must be [M, heads, size] with a size in {HEAD_SIZES}", value.type)
    _tensor(value.type, role, shape, ("f32",))
    return shape


def _cache(cache: Any, position: Any, size: int) -> tuple[Any, ...]:
    shape = shape_of(cache.type)
    _require(len(shape) == 4 and all(shape), "the cache must be [2, heads, context, size], all known", cache.type)
    _require(math.prod(cache.type.shape) < 2**31, "the cache must have under 2**31 elements", cache.type)
    _tensor(cache.type, "the cache", (2, *shape[1:3], size), ("f16",))
    _tensor(position.type, "the position", (), ("i32",))
    return shape


def _rope(op: Any) -> None:
    (x, positions, steps), pairs = op.operands, op.attributes["pairs"].value
    tokens, _, size = shape = _heads(x, "x")
    allowed = range(PAIRS_MULTIPLE, size // 2 + 1, PAIRS_MULTIPLE)
    _require(pairs in allowed, f"the pairs must be one of {list(allowed)}", pairs)
    _tensor(positions.type, "the positions", (tokens,)[: positions.type.rank], ("i32",))
    _tensor(steps.type, "the steps", (size,), ("i32",))
    _tensor(op.result.type, "the result", shape, ("f32",))


def _update_cache(op: Any) -> None:
    keys, values, position, cache = op.operands
    _, heads, size = shape = _heads(keys, "the keys")
    _tensor(values.type, "the values", shape, ("f32",))
    whole = _cache(cache, position, size)
    _require(whole[1] == heads, f"the cache must have the keys' {heads} heads", whole[1])
    _tensor(op.result.type, "the result", whole, ("f16",))


def _attention(op: Any) -> None:
    queries, cache, position = op.operands
    _, heads, size = shape = _heads(queries, "the queries")
    key_heads = _cache(cache, position, size)[1]
    _require(heads % key_heads == 0, f"the cache's heads must divide the queries' {heads}", key_heads)
    _tensor(op.result.type, "the result", shape, ("f32",))


def _top_k(op: Any) -> None:
    (rows, length), count = _matrix(op.operands[0].type), op.attributes["count"].value
    _tensor(op.operands[0].type, "x", (rows, length), ("f32",))
    _require(1 <= count <= min(length, MOST_TOP_K), f"the count must be from 1 to {min(length, MOST_TOP_K)}", count)
    for role, result, element in zip(("the values", "the ids"), op.results, ("f32", "i32"), strict=True):
        _tensor(result.type, role, (rows, count), (element,))


_RULES: dict[str, Callable[[Any], None]] = {
    ops.BIND: _bind,
    ops.ROTATE: _rotate,
    ops.QUANTIZE: _quantize,
    ops.MATMUL: _product,
    ops.EXPERT_MATMUL: _product,
    ops.TRANSPOSED_MATMUL: _transposed,
    ops.RMS_NORM: _rms_norm,
    ops.GATE: _gate,
    ops.ROPE: _rope,
    ops.UPDATE_CACHE: _update_cache,
    ops.ATTENTION: _attention,
    ops.TOP_K: _top_k,
    ops.TAKE: _take,
    ops.DEQUANTIZE: _dequantize,
}
