"""Where a matmul kernel finds its weights and puts its results, with tails and expert ids handled once."""

from ternq_iree.kernels.lang import floats
from ternq_iree.kernels.lang.builder import Buffer, Builder, repeat, when
from ternq_iree.kernels.lang.values import F32, I16, Index, Value, as_value, from_lanes, minimum, select
from ternq_iree.kernels.matmul.epilogue import BoundEpilogue
from ternq_iree.kernels.matmul.problem import Matmul, MatmulSchedule
from ternq_iree.kernels.matmul.routes import run_at, wrapped_id


def checked_id(id: Value, count: int) -> tuple[Value, Value]:
    """An index that is safe to read, and whether `id` was in range. Negative ids count from the end."""
    wrapped = wrapped_id(id, count)
    valid = wrapped < count
    return select(valid, wrapped, 0), valid


class WeightAddresses:
    """In words, for the matrix that starts at `first_tile` of a stack."""

    def __init__(self, problem: Matmul, first_tile: Index = 0):
        self._problem, self._first_tile = problem, first_tile

    def tile(self, tile: Index) -> Index:
        """Where a row tile is in the weights. Tiles past the end repeat the last."""
        return minimum(tile, self._problem.tiles - 1) + self._first_tile

    def codes_at(self, tile: Index, block: Index, plane: int = 0) -> Index:
        layout = self._problem.layout
        return (
            tile * (self._problem.blocks * layout.cell_words) + block * layout.cell_words + plane * layout.plane_words
        )

    def scales_at(self, tile: Index, block: Index, plane: int = 0) -> Index:
        words = self._problem.layout.scale_words
        if not words:
            return tile * self._problem.blocks
        return (
            tile * (self._problem.blocks * words) + block * words + plane * (words // len(self._problem.format.planes))
        )


class Operands(WeightAddresses):
    """A slot is a row of the result: a token, or one of a token's experts. An expert's slot is `group_y`."""

    def __init__(self, k: Builder, problem: Matmul):
        super().__init__(problem)
        self._device = k.device
        self.slots = k.tokens * problem.picks
        self._result = k.bind("result", F32 if problem.output == "f32" else I16)
        self._residual = k.bind("residual", F32) if problem.residual else None
        self._epilogue = problem.epilogue and BoundEpilogue(k, problem.epilogue, problem.rows)
        self._valid: Value | None = None
        if problem.takes_slots_singly and problem.has_ids:
            expert, self._valid = checked_id(k.bind("ids").load(k.group_y), problem.experts)
            self._first_tile = expert * problem.tiles

    def token(self, slot: Index) -> Index:
        """The activations for a slot. Slots past the end repeat the last."""
        slot = self._unsorted(minimum(slot, self.slots - 1))
        return slot if self._problem.picks == 1 else slot // self._problem.picks

    def _unsorted(self, slot: Index) -> Index:
        return slot

    def checked(self, value: Value) -> Value:
        """NaN where the expert's id is out of range."""
        return value if self._valid is None else select(self._valid, value, floats.NAN)

    def store(self, slot: Index, row: Value, value: Value, residual: Value | None = None) -> None:
        """Write `value`, whose lanes are neighbouring rows, leaving out whatever is past the end.

        A kernel that has read the `residual` of one row early gives it.
        """
        problem, lanes = self._problem, max(value.type.lanes, 1)
        value = self.checked(value)
        at, whole = self._unsorted(slot) * problem.rows + row, problem.rows - problem.rows % lanes
        with when(as_value(slot) < self.slots):
            if self._device.is_cpu or problem.rows % lanes == 0:
                with when(row < whole):
                    self._write(at, row, value, residual)
                if whole < problem.rows:
                    with when(row.equals(whole)):
                        self._write(at, row, value.shuffle(range(problem.rows - whole)))
            else:  # rows of results are not aligned for a GPU's vector store
                for lane, scalar in enumerate(value.lanes()):
                    with when(row + lane < problem.rows):
                        self._write(at + lane, row + lane, scalar)

    def store_run(self, slot: Value, first_row: Value, totals: Buffer, first: Index, count: int) -> None:
        """Likewise for a CPU's scratch memory, in a plain loop, which LLVM vectorizes whatever the epilogue is."""
        start = self._unsorted(slot) * self._problem.rows

        def write(step: Index) -> None:
            self._write(start + first_row + step, first_row + step, self.checked(totals.load(first + step)))

        with when(slot < self.slots):
            repeat(minimum(self._problem.rows - first_row, count), write)

    def _write(self, at: Index, row: Index, value: Value, residual: Value | None = None) -> None:
        if self._residual:
            value += self._residual.load(at, value.type.lanes) if residual is None else residual
        if self._epilogue:
            lanes = [self._epilogue.apply(total, at + lane, row + lane) for lane, total in enumerate(value.lanes())]
            value = from_lanes(lanes) if value.type.lanes else lanes[0]
        elif self._problem.output != "f32":
            value = floats.narrow(self._device, value, self._problem.output)
        self._result.store(at, value)


class SortedOperands(Operands):
    """The workgroup's slots, from `number * width` on, stand for one run of `Routes`. `slots` is where they end."""

    def __init__(self, k: Builder, problem: Matmul, number: Value, width: int):
        super().__init__(k, problem)
        self._routes, self._first_slot = k.bind("ids"), number * width
        self._run = run_at(self._routes, number)
        expert, self._valid = checked_id(self._run.expert, problem.experts)
        self._first_tile, self.slots = expert * problem.tiles, self._first_slot + self._run.length

    def _unsorted(self, slot: Index) -> Index:
        return self._routes.load(self._run.start + minimum(slot - self._first_slot, self._run.length - 1))


def operands_of(k: Builder, problem: Matmul, schedule: MatmulSchedule) -> Operands:
    if problem.sorted_by_expert:
        return SortedOperands(k, problem, schedule.slot_group(k), schedule.width(problem))
    return Operands(k, problem)
