"""The memory's way through the chunks. A `Unit` holds its transpose as float32 sums, with a value feature in each row.

Rows do not depend on each other, so several workgroups share a head. Each row is held over a power of two that keeps it
within float16. That comes from a bound on its length, which needs no look at the row: a chunk's erasing never lengthens
it, so the bound fades with it and grows by the magnitudes of its news.
"""

from dataclasses import dataclass

from ternq_iree.core.devices import CUDA, Device
from ternq_iree.kernels.attention.tiled.tiles import Tile
from ternq_iree.kernels.attention.tiled.unit import Share
from ternq_iree.kernels.isa import cuda_isa
from ternq_iree.kernels.lang import floats
from ternq_iree.kernels.lang.builder import Builder, Kernel, barrier, loop, when
from ternq_iree.kernels.lang.fragment import Fragment, FragmentLayout
from ternq_iree.kernels.lang.signature import KernelSignature
from ternq_iree.kernels.lang.values import F32, Index, Value, ceil_div, fma, maximum, minimum
from ternq_iree.kernels.recurrent.chunk_units import MemoryUnit
from ternq_iree.kernels.recurrent.chunks import CHUNK, ERASERS, SEEKERS, Records
from ternq_iree.kernels.recurrent.delta_net import DeltaNet, Head

_BOUND_EXPONENT = 13  # in float16, whose largest is 15
_LEAST_EXPONENT = -80  # of a bound, so that its scale and the inverse are normal numbers
_AHEAD = 3  # chunks
_FETCHED_WORDS = 16  # by one thread
_TILES = 3  # the erasers, the seekers and the keys


@dataclass(frozen=True)
class Scan:
    problem: DeltaNet
    unit: type[MemoryUnit]

    @property
    def signature(self) -> KernelSignature:
        inputs = "tiles", "news", "fades", "qkv", *self.problem.numbers
        return KernelSignature(inputs, ("state", "recalled"), in_place=True)

    def kernel(self, device: Device) -> Kernel:
        """Four subgroups give each scheduler of a multiprocessor one, and the 27B's heads 96 workgroups."""
        problem, rows = self.problem, self.unit.rows(device)
        fitting = (
            count for count in (4, 2) if 4 * (self.starts(device, count)[-1] + count * rows) <= device.shared_bytes
        )
        subgroups = next(count for count in fitting if count * device.subgroup <= 2 * problem.size)

        def grid(tokens: Index) -> tuple[Index, Index]:
            return problem.heads * (problem.size // (subgroups * rows)), problem.shape(tokens)[0]

        def body(k: Builder) -> None:
            _Workgroup(k, self, subgroups).emit()

        threads = subgroups * device.subgroup
        return Kernel(f"{problem.name}_scan", self.signature, problem.tokens, grid, body, threads, device.subgroup)

    def starts(self, device: Device, subgroups: int) -> tuple[int, int, int]:
        """In words of shared memory, after the tiles: of the queries, of the subgroups' scratch, and the end."""
        rows, queries = self.unit.rows(device), _TILES * CHUNK * Tile.pitch(self.problem.size)
        scratch = queries + self.unit.query_words(subgroups * rows, self.problem.size)
        end = scratch + subgroups * self.unit.scratch_words(rows, CHUNK)
        return queries, scratch, max(end, self.unit.passing_words(subgroups * rows, self.problem.size))


class _Workgroup:
    def __init__(self, k: Builder, scan: Scan, subgroups: int):
        problem, size, rows = scan.problem, scan.problem.size, scan.unit.rows(k.device)
        self._k, self._size, self._records = k, size, Records(problem)
        parts, sequence = size // (subgroups * rows), 0 if problem.sequences == 1 else k.group_y
        self._number, self._first_feature = k.group_x // parts, k.group_x % parts * (subgroups * rows)
        self._head, self._features = Head(k, problem, 0, self._number, sequence), subgroups * rows
        self._first_record, self._chunks = sequence * self._records.chunks(k.tokens), ceil_div(self._head.count, CHUNK)

        (queries, scratch, end), subgroup = scan.starts(k.device, subgroups), scan.unit.subgroup(k)
        shared, own_scratch = k.scratch(end, lanes=4), subgroup * scan.unit.scratch_words(rows, CHUNK) + scratch
        self._tiles = [Tile(shared, number * CHUNK * Tile.pitch(size), CHUNK, size) for number in range(_TILES)]
        self._unit = scan.unit(k, Share(Tile(shared, queries, subgroups * rows, size), subgroup, 0, CHUNK, own_scratch))
        self._first_own = self._first_feature + subgroup * rows

    def emit(self) -> None:
        k, head, unit = self._k, self._head, self._unit
        with when(head.advances):
            fetched, layout = self._fetch(0), unit.results_layout
            places = self._places(layout, head.memory)
            memory = Fragment(layout, list(map(head.remembered, places)))
            bounds = self._magnitudes(memory)
            sums = unit.sums_of(memory.map(Value.__mul__, layout.by_row([_scale(bound, -1) for bound in bounds])))
            rows, held = len(bounds), len(bounds) + len(sums)

            def take(chunk: Index, carried: list[Value]) -> list[Value]:
                return self._take_chunk(chunk, carried[:rows], carried[rows:held], carried[held:])

            carried = loop(self._chunks, take, [*bounds, *sums, *fetched])
            memory = unit.results(carried[rows:held]).map(Value.__mul__, layout.by_row([*map(_scale, carried[:rows])]))
            for at, number in zip(places, memory.registers, strict=True):
                head.state.store(at, number)
            with when(k.thread < self._features):
                head.advance_history(self._first_feature + k.thread)

    def _places(self, layout: FragmentLayout, start: Index) -> list[Value]:
        """Of a fragment's numbers, in a matrix that has the value features as its columns."""
        lane = self._unit.lane
        own = self._first_own + layout.rows.index(lane) + layout.columns.index(lane) * self._size + start
        return [own + (row + column * self._size) for row in layout.rows.offsets for column in layout.columns.offsets]

    def _magnitudes(self, fragment: Fragment) -> list[Value]:
        return fragment.map(floats.magnitude_bits).bitcast(F32).reduce_rows(self._k.device, Value.__add__)

    def _fetch(self, chunk: Index) -> list[Value]:
        """A chunk's fade, the lane's news and the thread's pieces of the tiles. They arrive during the chunk before."""
        k, records, record = self._k, self._records, self._first_record + minimum(self._chunks - 1, chunk)
        row = records.row(record, self._number)
        news = [k.bind("news", F32).load(at) for at in self._places(self._unit.layout, row * self._size)]
        starts = [records.tile(record, self._number, which) for which in (ERASERS, SEEKERS)]
        starts.append(records.keys(record, self._head.key_head))
        words = [
            start + k.thread * 4 + turn for start in starts for turn in range(0, records.tile_words, 4 * k.threads)
        ]
        fade = k.bind("fades", F32).load(row + (CHUNK - 1))
        return [fade, *news, *(k.bind("tiles", lanes=4).load(word, 4) for word in words)]

    def _prefetch(self, chunk: Index) -> None:
        """Into the L2, which does not hold all records: a trip to DRAM takes longer than a chunk."""
        k, records, record = self._k, self._records, self._first_record + minimum(self._chunks - 1, chunk)
        word = k.thread * _FETCHED_WORDS % (2 * records.tile_words)
        cuda_isa.prefetch(k.bind("news").address(records.row(record, self._number) * self._size + word))
        cuda_isa.prefetch(k.bind("tiles").address(records.tile(record, self._number, ERASERS) + word))
        cuda_isa.prefetch(k.bind("tiles").address(records.keys(record, self._head.key_head) + word // 2))

    def _take_chunk(self, chunk: Index, bounds: list[Value], sums: list[Value], fetched: list[Value]) -> list[Value]:
        unit, layout, (erasers, seekers, keys) = self._unit, self._unit.layout, self._tiles
        fade, news, pieces = (
            fetched[0],
            Fragment(layout, fetched[1:][: layout.registers]),
            fetched[1 + layout.registers :],
        )
        barrier()
        targets = [(tile, tile.at(*place)) for tile in self._tiles for place in self._records.pieces(self._k)]
        for (tile, at), words in zip(targets, pieces, strict=True):
            tile.shared.store(at, words)
        unit.offer(sums)
        fetched = self._fetch(chunk + 1)
        if self._k.device.target == CUDA:
            self._prefetch(chunk + _AHEAD)
        barrier()
        memory, scales = unit.offered(sums), [_scale(bound) for bound in bounds]
        erased, recalled = unit.scores(memory, erasers), unit.scores(memory, seekers)
        bounds = [fma(bound, fade, growth) for bound, growth in zip(bounds, self._magnitudes(news), strict=True)]
        inverses = [_scale(bound, -1) for bound in bounds]
        fades = [fade * scale * inverse for scale, inverse in zip(scales, inverses, strict=True)]
        news = news.map(Value.__mul__, layout.by_row(inverses))
        sums = unit.add(sums, fades, erased.map(fma, layout.by_row([0.0 - each for each in fades]), news), keys)
        places = self._places(layout, self._records.row(self._first_record + chunk, self._number) * self._size)
        for at, number in zip(places, recalled.map(Value.__mul__, layout.by_row(scales)).registers, strict=True):
            self._k.bind("recalled", F32).store(at, number)
        return [*bounds, *sums, *fetched]


def _scale(bound: Value, power: int = 1) -> Value:
    """What a row with this bound is held over, or with a `power` of -1 its inverse."""
    biased = maximum(floats.magnitude_bits(bound) >> 23, 127 + _LEAST_EXPONENT) - _BOUND_EXPONENT
    return ((biased if power == 1 else 2 * 127 - biased) << 23).bitcast(F32)
