"""The JAX primitives behind the ops. Operands are the codes, the scales, then x[M, K] and the ids where there are any.

On the platform "iree" each lowers to a StableHLO custom call, which the pass ternq-raise-stablehlo picks up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ternq_iree.array import QuantizedArray, decode_on_host
from ternq_iree.rotation import Rotation

PLATFORM = "iree"


@dataclass(frozen=True)
class Packing:
    """What a QuantizedArray knows besides its leaves."""

    format: str
    padding_rows: int
    rotation: Rotation | None

    def weight(self, codes: Any, scales: Any) -> QuantizedArray:
        return QuantizedArray(codes, scales, self.format, self.padding_rows, self.rotation)


def bind(primitive: Primitive, weight: QuantizedArray, *operands: Any, **parameters: Any) -> Any:
    packing = Packing(weight.format, weight._padding_rows, weight._rotation)
    return primitive.bind(weight._codes, weight._scales, *operands, packing=packing, **parameters)


def _primitive(name: str, result_shape: Any) -> Primitive:
    """`result_shape` takes the weights' shape and the other operands."""
    primitive = Primitive(f"ternq_{name}")

    def abstract(codes: Any, scales: Any, *operands: Any, packing: Packing, **parameters: Any) -> Any:
        shape = result_shape(packing.weight(codes, scales).shape, *operands)
        return jax.core.ShapedArray(shape, parameters.get("dtype", np.dtype(np.float32)))

    def lower(context: Any, *operands: Any, packing: Packing, dtype: Any = None, **fields: Any) -> Any:
        fields |= {"format": packing.format, "padding_rows": packing.padding_rows}
        if packing.rotation:
            fields["rotation"] = packing.rotation.fields()
        return jax.ffi.ffi_lowering(f"ternq.{name}")(context, *operands, **fields)

    def batch(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> tuple[Any, int]:
        size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
        if axes[0] is None and axes[1] is None:  # the batch joins the tokens: still one kernel
            batched = [batching.bdim_at_front(v, axis, size) for v, axis in zip(operands[2:], axes[2:], strict=True)]
            merged = [operand.reshape(-1, *operand.shape[2:]) for operand in batched]
            result = primitive.bind(*operands[:2], *merged, **parameters)
            return result.reshape(size, -1, *result.shape[1:]), 0

        def one(index: Any) -> Any:
            sliced = [
                operand if axis is None else jax.lax.dynamic_index_in_dim(operand, index, axis, keepdims=False)
                for operand, axis in zip(operands, axes, strict=True)
            ]
            return primitive.bind(*sliced, **parameters)

        return jax.lax.map(one, jnp.arange(size)), 0

    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    return primitive


matmul_p = _primitive("matmul", lambda shape, x: (x.shape[0], shape[-2]))
expert_matmul_p = _primitive("expert_matmul", lambda shape, x, ids: (*ids.shape, shape[-2]))
take_p = _primitive("take", lambda shape, ids: (*ids.shape, shape[-1]))
dequantize_p = _primitive("dequantize", lambda shape: (math.prod(shape[:-1]), shape[-1]))


@dequantize_p.def_impl
def _dequantize_on_host(codes: Any, scales: Any, *, packing: Packing) -> np.ndarray:
    dense = decode_on_host(packing.weight(codes, scales))
    return dense.reshape(-1, dense.shape[-1])


# An array that the function closed over, by name: see `tracing`.
parameter_p = Primitive("ternq_parameter")
parameter_p.def_abstract_eval(lambda name, shape, dtype: jax.core.ShapedArray(shape, dtype))
mlir.register_lowering(
    parameter_p, lambda context, name, **_: jax.ffi.ffi_lowering("ternq.parameter")(context, name=name)
)
