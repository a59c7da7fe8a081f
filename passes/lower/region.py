"""A ternq.dispatch, as the code that builds its kernel sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ternq_iree.core.devices import Device
from ternq_iree.dialect import ops
from ternq_iree.dialect.types import WeightType, activations_type, rotation_of, value_of
from ternq_iree.kernels.attention.heads import Heads
from ternq_iree.kernels.lang.builder import Kernel
from ternq_iree.kernels.lang.signature import numbered
from ternq_iree.kernels.lang.values import I32
from ternq_iree.kernels.matmul.epilogue import terms_of
from ternq_iree.kernels.matmul.merged import Products
from ternq_iree.kernels.prologue import on_cpu, on_gpu, staging
from ternq_iree.kernels.prologue.prologue import Prologue
from ternq_iree.kernels.prologue.sources import Glu, Joined, Plain, Source, Taken
from ternq_iree.kernels.prologue.thin import ThinMatmul
from ternq_iree.kernels.tiles.take import Take
from ternq_iree.passes.graph.attention_problems import heads_of
from ternq_iree.passes.graph.form_dispatches import TOKENS
from ternq_iree.passes.lower.dispatching import Dispatcher, Generator, Result, describe
from ternq_iree.passes.lower.fetch_ahead import Fetcher


@dataclass(frozen=True)
class _OnDevice:
    prologue: Prologue

    def kernel(self, device: Device) -> Kernel:
        return (on_cpu if device.is_cpu else on_gpu).kernel(self.prologue, device)


class Region:
    def __init__(self, op: Any, dispatcher: Dispatcher, fetcher: Fetcher):
        self._fetcher = fetcher
        block = op.regions[0].blocks[0]
        self._op, self._dispatcher, self.device = op, dispatcher, dispatcher.device
        self._outside = dict(zip(block.arguments, op.operands, strict=True))
        self.body = [inner.operation for inner in block.operations]
        self.root = self.body[-1]
        self.tokens: int | None = op.attributes[TOKENS].value if TOKENS in op.attributes else None

    def outside(self, value: Any) -> Any:
        """What the region is given for an operand of one of its ops."""
        return self._outside[value]

    def setting(self, name: str) -> Any:
        """An attribute of the root."""
        return value_of(self.root.attributes[name])

    def member(self, name: str) -> Any:
        return next((op for op in self.body if op.name == name), None)

    def dispatch(
        self, generator: Generator, operands: Mapping[str, Any], results: Sequence[Result] | None = None
    ) -> list[Any]:
        """By default the results are the region's."""
        results, count = results or list(self._op.results.types), self.tokens or self._op.operands[0]
        generator, operands = self._fetcher.added_to(self._op, generator, operands)
        dispatch = self._dispatcher.over_tokens(generator, operands, results, count, by_slot=operands.get("cache"))
        return describe(dispatch, self._op)

    def heads(self) -> tuple[Heads, dict[str, Any]]:
        """How the kernel reads the root's first operand, and the operands for that."""
        operands = {"x": self.outside(self.body[0].operands[0]), **self._gain()}
        if (rope := self.member(ops.ROPE)) is not None:
            operands["positions"], operands["turns"] = map(self.outside, list(rope.operands)[1:])
        return heads_of(self.body, self.root.operands[0]), operands

    def weights(self, weight: Any, *ids: Any) -> dict[str, Any]:
        """The operands for packed weights."""
        return dict(zip(("codes", "scales", "ids"), map(self.outside, (*weight.owner.operands, *ids)), strict=False))

    def unpacker(self, op: Any) -> tuple[Take, dict[str, Any]]:
        """The kernel for a ternq.take or a ternq.dequantize, and its operands."""
        weight, *ids = op.operands
        type = WeightType.of(weight)
        take = Take(type.format, type.shape[-2], type.shape[-1], count=self.tokens, has_ids=bool(ids))
        return take, self.weights(weight, *ids)

    def dispatch_products(self, products: Products, matmuls: Sequence[Any]) -> list[Any]:
        """`matmuls` are the ops of its problems."""
        first = next(op for op in self.body if op.name != ops.BIND)
        problems, given = products.problems, map(self.outside, first.operands)
        operands = dict(zip(products.schedule.activation_names(problems[0]), given, strict=False))
        for number, op in enumerate(matmuls):
            names = products.own_names(number)
            operands |= {names[role]: value for role, value in self.weights(op.operands[1]).items()}
            terms = zip(problems[number].term_names, terms_of(op), strict=True)
            operands |= {names[name]: self.outside(term) for name, term in terms}
        if problems[0].experts or problems[0].residual:
            operands["ids" if problems[0].experts else "residual"] = self.outside(matmuls[0].operands[2])
        if first.name == ops.RMS_NORM:
            operands["gain"] = self.outside(first.operands[1])
        return self.dispatch(products, operands)

    def dispatch_prologue(self) -> list[Any]:
        """Its result is the form that a ternq.stage names, or else float32. Any thin matmuls' come before it."""
        depth, is_staged = activations_type(self.root.result).shape[-1], self.root.name == ops.STAGE
        name, group = (self.setting("form"), self.setting("group")) if is_staged else ("Floats", staging.CHUNK)
        prologue, operands = self.prologue(getattr(staging, name)(depth, group))
        results = [*list(self._op.results.types)[:-1], (I32, prologue.staging.words)]
        return self.dispatch(_OnDevice(prologue), operands, results if is_staged else None)

    def prologue(self, form: staging.Staging) -> tuple[Prologue, dict[str, Any]]:
        """With its operands."""
        (source, operands), (thin, weights) = self.source(), self._thin_matmuls()
        operands |= self._gain() | weights
        rotation, inverse, norm = None, False, self.member(ops.RMS_NORM)
        if (rotate := self.member(ops.ROTATE)) is not None:
            rotation, inverse = rotation_of(rotate), rotate.attributes["inverse"].value
        eps = None if norm is None else norm.attributes["eps"].value
        prologue = Prologue(self.tokens, source, form, rotation, inverse, eps, thin)
        if rotation is not None:
            signs = ir.DenseElementsAttr.get(prologue.stored_signs(self.device))
            operands["signs"] = arith.ConstantOp(signs.type, signs).result
        return prologue, operands

    def dispatch_join(self, joined: Joined, parts: Any, depth: int) -> list[Any]:
        """The region's result, from attention's for parts of the context."""
        prologue = Prologue(self.tokens, joined, staging.Floats(depth, staging.CHUNK))
        return self.dispatch(_OnDevice(prologue), {"parts": parts})

    def _gain(self) -> dict[str, Any]:
        norm = self.member(ops.RMS_NORM)
        return {} if norm is None else {"gain": self.outside(norm.operands[1])}

    def source(self) -> tuple[Source, dict[str, Any]]:
        """Of the activations, with its operands."""
        if (take := self.member(ops.TAKE)) is not None:
            unpacker, operands = self.unpacker(take)
            return Taken(unpacker), operands
        first, gate = self.body[0], self.member(ops.GATE)
        joined = (
            Joined(first.result.type.shape[-1], first.attributes["splits"].value) if first.name == ops.JOIN else None
        )
        source: Source = joined or Plain(str(first.operands[0].type.element_type))
        given = [first.operands[0]]
        if gate is not None:
            source = Glu(gate.attributes["activation"].value, joined)
            given = [gate.operands[0], first.operands[0] if joined else gate.operands[1]]
        return source, dict(zip(source.inputs, map(self.outside, given), strict=True))

    def _thin_matmuls(self) -> tuple[tuple[ThinMatmul, ...], dict[str, Any]]:
        """With their operands."""
        matmuls, weights = [], []
        for op in (op for op in self.body if op.name == ops.THIN_MATMUL):
            x, given = op.operands
            bind = ops.producer(given, ops.BIND)
            fmt = None if bind is None else WeightType.of(given).format
            matmuls.append(ThinMatmul(op.result.type.shape[1], x.type.shape[1], fmt))
            weights.append(self.outside(given if bind is None else bind.operands[0]))
        return tuple(matmuls), dict(zip(numbered("weights", len(weights)), weights, strict=True))
