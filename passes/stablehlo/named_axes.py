"""Follows a tensor's axes back through transposes, broadcasts and reshapes, for the passes that recognise formulas."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ternq_iree.dialect import ops
from ternq_iree.kernels.fusions.attributes import integers
from ternq_iree.passes import hlo

_TRANSPOSE, _BROADCAST = "stablehlo.transpose", "stablehlo.broadcast_in_dim"

Names = tuple[Hashable, ...]


class Named(NamedTuple):
    """A tensor with a name for each axis, by which axes are followed through transposes. Those of size 1 have none."""

    value: Any
    names: Names

    @classmethod
    def of(cls, value: Any, names: Sequence[Hashable]) -> "Named":
        return cls(
            value, tuple(None if size == 1 else name for name, size in zip(names, value.type.shape, strict=True))
        )

    @property
    def long(self) -> Names:
        return self.at(range(len(self.names)))

    @property
    def element(self) -> str:
        return str(self.value.type.element_type)

    def at(self, axes: Sequence[int]) -> Names:
        return tuple(self.names[axis] for axis in axes if self.names[axis] is not None)

    def sizes(self, names: Names) -> list[int]:
        return [self.value.type.shape[self.names.index(name)] for name in names]

    def operands(self) -> list["Named"]:
        """Of an elementwise op. A select's condition may be a scalar."""
        return [Named(each, self.names if each.type.rank else ()) for each in self.value.owner.operands]

    def unmoved(self) -> "Named | None":
        """The operand of a transpose, a broadcast, or a reshape that only adds and drops axes of size 1."""
        if (op := ops.producer(self.value, _TRANSPOSE, _BROADCAST, ops.RESHAPE)) is None:
            return None
        source, shape = op.operands[0], op.operands[0].type.shape
        if op.name == _TRANSPOSE:
            order = integers(op, "permutation")
            return Named.of(source, [self.names[order.index(axis)] for axis in range(len(shape))])
        if op.name == _BROADCAST:
            return Named.of(source, [self.names[axis] for axis in integers(op, "broadcast_dimensions")])
        if [size for size in shape if size != 1] != self.sizes(self.long):
            return None
        return Named(source, spread(self.long, shape))

    def arranged(self, *groups: Names) -> Any:
        """With one axis for each group."""
        order = [self.long.index(name) for group in groups for name in group]
        moved = hlo.transpose(hlo.reshape(self.value, self.sizes(self.long)), order)
        return hlo.reshape(moved, [math.prod(self.sizes(group)) for group in groups])


def spread(names: Names, shape: Sequence[int]) -> Names:
    """Over the axes that are longer than 1."""
    given = iter(names)
    return tuple(None if size == 1 else next(given) for size in shape)
