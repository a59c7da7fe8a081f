"""Elementary functions of float32, as polynomials: drivers' own differ, and some are poor for large arguments."""

import math
from collections.abc import Sequence
from typing import Any

from ternq_iree.core.devices import CUDA, Device
from ternq_iree.kernels.lang.floats import MAGIC, MAGIC_BITS
from ternq_iree.kernels.lang.values import F32, I32, Value, constant, fma, from_lanes, intrinsic, operation, select

LOG2_E = math.log2(math.e)
_LARGEST_EXPONENT = 125.0


def exp2(device: Device, x: Value) -> Value:
    """Within 2e-7 between 2**-125 and 2**125, and those bounds beyond. NaN stays."""
    if device.target == CUDA and not x.type.lanes:
        return intrinsic("nvvm.ex2.approx.ftz.f32", F32, select(x.above(_LARGEST_EXPONENT), _LARGEST_EXPONENT, x))
    return exp2_by_series(x)


def exp2_by_series(x: Value) -> Value:
    """Likewise, and rounded well near 0."""
    x = select(x.above(_LARGEST_EXPONENT), _LARGEST_EXPONENT, x)
    x = select(constant(-_LARGEST_EXPONENT, x.type).above(x), -_LARGEST_EXPONENT, x)
    whole = (x + MAGIC).bitcast(I32) - MAGIC_BITS
    series = _polynomial(x - whole.to(F32), [math.log(2) ** n / math.factorial(n) for n in range(7)])
    return series * (whole + 127 << 23).bitcast(F32)


def native_exp2(device: Device, x: Value) -> Value:
    """A GPU's own instruction, with 0 for very negative x. Vulkan promises only 3 + 2|x| ulp, and the others 2."""
    if device.is_spirv:
        return operation("spirv.GL.Exp2", F32, x)
    return intrinsic("nvvm.ex2.approx.ftz.f32" if device.target == CUDA else "amdgcn.exp2", F32, x)


def quick_sigmoid(device: Device, x: Value) -> Value:
    """By a GPU's approximate instructions."""
    if x.type.lanes:
        return from_lanes([quick_sigmoid(device, lane) for lane in x.lanes()])
    exponent = x * -LOG2_E
    if device.target == CUDA:
        return _quick_reciprocal(native_exp2(device, exponent) + 1.0)
    exponent = select(exponent.above(_LARGEST_EXPONENT), _LARGEST_EXPONENT, exponent)  # for Vulkan's division
    return 1.0 / (native_exp2(device, exponent) + 1.0)


def softplus(device: Device, x: Value) -> Value:
    """log(1 + e**x), by way of log(1 + y) = 2 atanh(y / (2 + y))."""
    small = exp2_by_series(larger(x, 0.0 - x) * -LOG2_E)
    ratio = small * _quick_reciprocal(small + 2.0) if device.target == CUDA else small / (small + 2.0)
    series = _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(8)])
    return fma(ratio, series, select(x.above(0.0), x, 0.0))


def sine_of_turns(phase: Value) -> Value:
    """Of an int32 in which 2**32 is a whole turn, so that large angles wrap exactly."""
    mirrored = select(phase + (1 << 30) >= 1 << 31, (1 << 31) - phase, phase)
    angle = mirrored.to(F32) * (math.tau / 2**32)
    return angle * _polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])


def norm_factor(squares: Value, count: int, eps: Any) -> Value:
    """RMSNorm's, from the sum of `count` squares."""
    return operation("math.rsqrt", F32, fma(squares, 1 / count, eps))


def larger(a: Value, b: Value) -> Value:
    return select(a.above(b), a, b)


def larger_number(device: Device, a: Value, b: Value) -> Value:
    """`larger` in one instruction of a GPU, for where it does not matter what a NaN gives."""
    return operation("spirv.GL.FMax" if device.is_spirv else "arith.maxnumf", F32, a, b)


def _quick_reciprocal(x: Value) -> Value:
    """Within 1 ulp. CUDA's exact division branches, and holds up all around it."""
    return intrinsic("nvvm.rcp.approx.ftz.f", F32, x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total
