"""What `explain()` returns."""

from dataclasses import dataclass

from ternq_iree.tables import format_table


@dataclass(frozen=True)
class Step:
    """One ternq op of a compiled function."""

    op: str
    format: str
    shape: tuple[int, ...]  # of the weights
    tokens: int | None
    precision: str
    kernel: str
    tiling: dict[str, int]
    reason: str


class Explanation(tuple[Step, ...]):
    """The steps in order. Prints as a table."""

    def __repr__(self) -> str:
        rows = [
            (
                step.op,
                step.format,
                "x".join(map(str, step.shape)),
                step.tokens or "any",
                step.precision,
                step.kernel,
                " ".join(f"{name}={size}" for name, size in step.tiling.items()),
                step.reason,
            )
            for step in self
        ]
        return format_table(("op", "format", "weights", "M", "precision", "kernel", "tiling", "reason"), rows)
