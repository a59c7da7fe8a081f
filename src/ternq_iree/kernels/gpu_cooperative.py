"""Vulkan's cooperative matrices as a `Unit`. Which lane holds what is unknown, so the scales are matrices too."""

from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu

from ternq_iree.devices import Device
from ternq_iree.kernels.builder import Buffer, Builder, barrier
from ternq_iree.kernels.gpu_units import Tiles, Unit
from ternq_iree.kernels.operands import Operands
from ternq_iree.kernels.values import F32, I32, Index, Type, Value, constant, operation


@dataclass(frozen=True)
class _Matrix(Type):
    use: str = "C"
    height: int = 0
    width: int = 0

    @property
    def mlir(self) -> Any:
        element = f"{'f' if self.is_float else 'si' if self.bits == 8 else 'i'}{self.bits}"
        return ir.Type.parse(f'!gpu.mma_matrix<{self.height}x{self.width}x{element}, "{self.use}Op">')

    def filled(self, scalar: Value) -> Value:
        return operation("gpu.subgroup_mma_constant_matrix", self, scalar)

    def load(self, buffer: Buffer, at: Index, stride: int, by_columns: bool = False) -> Value:
        """With a `stride` of 0, one row or column fills the matrix."""
        stride //= max(buffer.width, 1)
        loaded = gpu.SubgroupMmaLoadMatrixOp(self.mlir, buffer.mlir, [buffer.index(at)], stride, transpose=by_columns)
        return Value(loaded.result, self)

    def by_element(self, name: str, *operands: Value) -> Value:
        return operation("gpu.subgroup_mma_elementwise", self, *operands, opType=f"#gpu.mma_element_wise<{name}>")

    def scaled(self, integers: Value, scales: Value) -> Value:
        """MLIR's `gpu` dialect cannot convert a matrix. Its first element stands in, until ternq-conform-spirv."""
        first = gpu.SubgroupMmaExtractThreadLocalOp(integers.mlir, [arith.constant(ir.IndexType.get(), 0)]).result
        return self.by_element("mulf", self.filled(Value(first, I32).to(F32)), scales)


class CooperativeUnit(Unit):
    """A matrix of sums has a row for each token, as the result does."""

    def __init__(self, device: Device):
        super().__init__(device, device.subgroup, device.matrix_shape)
        self._sums, self._totals = (_Matrix(kind, 32, 0, "C", self.tokens, self.rows) for kind in (False, True))

    def team(self, k: Builder) -> Value:
        return k.subgroup

    def weights(self, k: Builder, tiles: Tiles, row: Value, word: Index) -> list[Value]:
        type = _Matrix(False, 8, 0, "B", self.depth, self.rows)
        return [type.load(tiles.weights, row * tiles.pitch + word, tiles.pitch, by_columns=True)]

    def activations(self, k: Builder, tiles: Tiles, token: int, word: Index) -> Value:
        type = _Matrix(False, 8, 0, "A", self.tokens, self.depth)
        return type.load(tiles.activations, token * tiles.pitch + word, tiles.pitch)

    def no_sums(self) -> Value:
        return self._sums.filled(constant(0, I32))

    def multiply(self, weights: list[Value], activations: Value, sums: Value) -> Value:
        return operation("gpu.subgroup_mma_compute", self._sums, activations, weights[0], sums)

    def row_scales(self, k: Builder, tiles: Tiles, row: Value) -> Value:
        return self._totals.load(tiles.row_scales, row, 0)

    def token_scales(self, k: Builder, tiles: Tiles, token: int) -> Value:
        return self._totals.load(tiles.token_scales, token, 0, by_columns=True)

    def no_totals(self) -> Value:
        return self._totals.filled(constant(0, F32))

    def add_scaled(self, totals: Value, sums: Value, row_scales: Value, token_scales: Value) -> Value:
        term = self._totals.by_element("mulf", self._totals.scaled(sums, token_scales), row_scales)
        return self._totals.by_element("addf", totals, term)

    def store(
        self, k: Builder, tiles: Tiles, operands: Operands, slot: Value, first_row: Value, strip: dict[Value, Value]
    ) -> None:
        """Through shared memory, so that tails and 16-bit results are handled as in every other kernel."""
        width, results = k.threads, tiles.weights
        barrier()
        for row, totals in strip.items():
            gpu.SubgroupMmaStoreMatrixOp(totals.mlir, results.mlir, [results.index(row)], width // results.width)
        barrier()
        for first in range(0, self.tokens * width, 4 * width):
            at = k.thread * 4 + first
            operands.store(slot + at // width, first_row + at % width, results.load(at, 4).bitcast(F32))
