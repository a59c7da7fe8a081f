"""`softmax(f(q @ k.T)) @ v` -> ternq.softmax_attention, which a GPU computes without storing the scores.

f is any elementwise code, such as a scale, a bias or a mask, and becomes the op's region as it was written. So nothing
is assumed about masks or their fill values. The softmax must subtract its row's maximum, as `jax.nn.softmax` does. The
float sums are reordered, and a 16-bit softmax is computed in float32.
"""

import itertools
import math
from typing import Any

from iree.compiler import ir

from ternq_iree.core.devices import Device
from ternq_iree.core.options import Options
from ternq_iree.dialect import ops
from ternq_iree.kernels.fusions import elementwise
from ternq_iree.kernels.fusions.attention import FLOATS, Sizes, tiling_for
from ternq_iree.kernels.fusions.attributes import DotAxes, integers
from ternq_iree.passes import hlo
from ternq_iree.passes.graph.fuse_gates import is_all
from ternq_iree.passes.rewriting import erase_unused, ops_named, users_of
from ternq_iree.passes.stablehlo.named_axes import Named, Names, spread

_DOT, _TRANSPOSE = "stablehlo.dot_general", "stablehlo.transpose"
_MOST_OPS, _MOST_TERMS = 24, 12  # of f, and the arrays that it reads


class _NoMatch(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _NoMatch


def run(module: Any, options: Options) -> None:
    if options.device.is_cpu:
        return
    for dot in ops_named(module, _DOT):
        for side in (0, 1):
            try:
                match = _Match(dot, side, options.device)
            except _NoMatch:
                continue
            with ir.InsertionPoint(dot), dot.location:
                match.replace()
            break
    erase_unused(module)


class _Match:
    """From the second product back to the first. `side` is the operand that holds the weights."""

    def __init__(self, dot: Any, side: int, device: Device):
        self._dot, self._taken = dot, set[Any]()
        _require(_is_plain_product(dot))
        own, other = (DotAxes.of(dot)[each] for each in (side, 1 - side))
        weights = Named.of(dot.operands[side], range(dot.operands[side].type.rank))
        self._batch, self._rows, self._positions = map(weights.at, (own.batch, own.free, own.contracted))
        shared = dict(zip(other.batch + other.contracted, own.batch + own.contracted, strict=True))
        rank = dot.operands[1 - side].type.rank
        self._values = Named.of(dot.operands[1 - side], [shared.get(axis, ("feature", axis)) for axis in range(rank)])
        self._features = self._values.at(other.free)
        self._element = weights.element if weights.element == self._values.element else "f32"
        sides = (self._rows, self._features) if side == 0 else (self._features, self._rows)
        self._result = Named(dot.result, spread(self._batch + sides[0] + sides[1], dot.result.type.shape))

        self._scores = self._before_softmax(weights)
        self._first: tuple[Named, Named, Named, Names] | None = None  # the product, q, k, and their depth's names
        self._steps: dict[Named, bool] = {}  # in order: whether each value comes from the first product
        _require(self._comes_from_product(self._scores, 0))
        _require(sum(self._steps.values()) <= 2 * _MOST_OPS and len(self._terms()) <= _MOST_TERMS)
        # Scores or weights that other code reads are stored anyway.
        inside = self._taken | {dot}
        _require(all(op.block == dot.block and inside.issuperset(users_of(op)) for op in self._taken))

        assert self._first is not None
        _, queries, _, depth = self._first
        counts = [weights.sizes(names) for names in (self._batch, self._rows, self._positions)]
        counts += [queries.sizes(depth), self._values.sizes(self._features)]
        _require(tiling_for(Sizes(*map(math.prod, counts)), device))

    def _source(self, x: Named, *elements: str) -> Named:
        """Before any moves, and any casts from those types to others of them."""
        earlier = x.unmoved()
        if ops.producer(x.value, "stablehlo.convert") and {x.element, x.operands()[0].element} <= set(elements):
            earlier = x.operands()[0]
        if earlier is None:
            return x
        self._taken.add(x.value.owner.operation)
        return self._source(earlier, *elements)

    def _made_by(self, x: Named, name: str) -> Any:
        _require(op := ops.producer(x.value, f"stablehlo.{name}"))
        self._taken.add(op)
        return op

    def _before_softmax(self, weights: Named) -> Named:
        """Only a rounding to the type in which the second product is taken may be left out."""
        elements = "f32", self._element
        self._made_by(quotient := self._source(weights, *elements), "divide")
        powers, totals = (self._source(each, *elements) for each in quotient.operands())
        _require(self._source(self._reduced(totals, "add", 0), *elements) == powers)
        self._made_by(powers, "exponential")
        self._made_by(difference := self._source(powers.operands()[0], *elements), "subtract")
        _require({quotient.element, powers.element, difference.element} <= set(elements))

        scores, peaks = difference.operands()
        exact = "f32", scores.element
        peaks = self._source(peaks, *exact)
        if ops.producer(peaks.value, "stablehlo.maximum"):
            self._made_by(peaks, "maximum")
            others = [each for each in peaks.operands() if not is_all(each.value, -math.inf)]
            _require(len(others) == 1)
            peaks = self._source(others[0], *exact)
        _require(self._source(self._reduced(peaks, "maximum", -math.inf), *exact) == self._source(scores, *exact))
        return self._source(scores)

    def _reduced(self, totals: Named, reducer: str, start: float) -> Named:
        """The operand of a reduction over the positions."""
        op = self._made_by(totals, "reduce")
        body, axes, source = op.regions[0].blocks[0], integers(op, "dimensions"), op.operands[0]
        _require(len(op.results) == 1 and len(body.operations) == 2)
        step, end = body.operations
        _require(step.name == f"stablehlo.{reducer}" and set(step.operands) == set(body.arguments))
        _require(end.operands[0] == step.result and is_all(_before_casts(op.operands[1]), start))
        sizes = [source.type.shape[axis] for axis in sorted(axes)]
        _require(source.type.has_static_shape and [n for n in sizes if n != 1] == self._values.sizes(self._positions))
        kept, reduced = iter(totals.names), iter(spread(self._positions, sizes))
        return Named(source, tuple(next(reduced if axis in axes else kept) for axis in range(source.type.rank)))

    def _comes_from_product(self, x: Named, depth: int) -> bool:
        if x not in self._steps:
            op = ops.producer(x.value, _DOT, *elementwise.NAMES)
            if depth > _MOST_OPS:
                found = False
            elif (earlier := x.unmoved()) is not None:
                found = self._comes_from_product(earlier, depth + 1)
            elif op is not None and op.name != _DOT:
                found = sum(self._comes_from_product(each, depth + 1) for each in x.operands()) > 0
            else:
                found = op is not None and self._first is None and self._takes_as_first(x)
            if found:
                self._taken.add(x.value.owner.operation)
            self._steps[x] = found
        return self._steps[x]

    def _takes_as_first(self, product: Named) -> bool:
        dot = product.value.owner.operation
        if not _is_plain_product(dot):
            return False
        given, axes, factors = iter(product.names), DotAxes.of(dot), []
        batch = list(itertools.islice(given, len(axes[0].batch)))
        for operand, own in zip(dot.operands, axes, strict=True):
            names = dict(zip(own.batch, batch, strict=True)) | {axis: next(given) for axis in own.free}
            names |= {axis: ("depth", number) for number, axis in enumerate(own.contracted)}
            factors.append(Named.of(operand, [names[axis] for axis in sorted(names)]))
        depth = factors[0].at(axes[0].contracted)
        for queries, keys in (factors, factors[::-1]):
            wanted = ({*self._batch, *own, *depth} for own in (self._rows, self._positions))
            if [set(queries.long), set(keys.long)] == list(wanted):
                self._first = product, queries, keys, depth
        return self._first is not None

    def _computed(self) -> list[Named]:
        """The results of f's elementwise ops, in order."""
        return [x for x, found in self._steps.items() if found and x.value.owner.name in elementwise.NAMES]

    def _terms(self) -> list[Named]:
        return list(dict.fromkeys(each for x in self._computed() for each in x.operands() if not self._steps[each]))

    def replace(self) -> None:
        assert self._first is not None
        (product, queries, keys, depth), terms, batch = self._first, self._terms(), self._batch
        operands = [
            queries.arranged(batch, self._rows, depth),
            keys.arranged(batch, self._positions, depth),
            hlo.convert(self._values.arranged(batch, self._positions, self._features), self._element),
        ]
        shape = [*operands[0].type.shape[:2], operands[1].type.shape[1]]
        for term in terms:
            is_scalar = not term.value.type.rank
            operands.append(
                hlo.broadcast(term.value, shape, []) if is_scalar else term.arranged(batch, self._rows, self._positions)
            )
        result, outer = self._transposed_result(), batch + self._rows
        order = tuple(name for name in result.long if name in outer)
        op = hlo.create(
            ops.SOFTMAX_ATTENTION,
            [hlo.tensor([*result.sizes(order), operands[2].type.shape[2]], result.element)],
            operands,
            regions=1,
            permutation=[outer.index(name) for name in order],
        )
        self._write_function(op.regions[0], [product, *terms])
        made = Named(hlo.reshape(op.result, result.sizes(order + self._features)), order + self._features)
        result.value.replace_all_uses_with(hlo.reshape(made.arranged(*zip(result.long)), result.value.type.shape))

    def _transposed_result(self) -> Named:
        """The kernel stores its rows in the order in which they are wanted."""
        result = self._result
        while len(users := users_of(result.value.owner)) == 1 and users[0].name == _TRANSPOSE:
            result = Named(users[0].result, tuple(result.names[axis] for axis in integers(users[0], "permutation")))
        return result

    def _write_function(self, region: Any, arguments: list[Named]) -> None:
        block = region.blocks.append(*(hlo.tensor([], each.element) for each in arguments))
        known = dict(zip(arguments, block.arguments, strict=True))

        def scalar(x: Any) -> Any:
            return known[x] if x in known else scalar(x.unmoved())

        with ir.InsertionPoint(block):
            for x in self._computed():
                op, operands = x.value.owner.operation, list(map(scalar, x.operands()))
                attributes = {name: op.attributes[name] for name in op.attributes}
                known[x] = hlo.create(op.name, [hlo.tensor([], x.element)], operands, **attributes).result
            hlo.create(ops.YIELD, [], [scalar(self._scores)])


def _is_plain_product(dot: Any) -> bool:
    types = [each.type for each in (*dot.operands, dot.result)]
    return all(t.has_static_shape and 0 not in t.shape and str(t.element_type) in FLOATS for t in types)


def _before_casts(value: Any) -> Any:
    cast = ops.producer(value, "stablehlo.convert")
    return value if cast is None else _before_casts(cast.operands[0])
