"""How a chain's workgroups are dealt out as numbered tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ternq_iree.core.devices import Device
from ternq_iree.kernels.resident.stages import ALIGNMENT, CONTROL_BYTES, THREADS, Code

_MOST_TEAMS = 15  # each takes a barrier, besides that of all threads


@dataclass(frozen=True)
class Launch:
    """A dispatch, but for its buffers. Equal ones share their code in the resident kernel."""

    code: Code
    grid: tuple[int, int, int]
    constants: tuple[int, ...]
    weights: tuple[int, ...]  # those of `code`, unless the chain writes one of them

    @property
    def team_bytes(self) -> int:
        return -(-self.code.shared_bytes // ALIGNMENT) * ALIGNMENT

    def teams(self, device: Device) -> int:
        """The workgroups of a task, which run side by side: as few as give every multiprocessor one task."""
        room = (device.shared_bytes - CONTROL_BYTES) // max(self.team_bytes, 1)
        return min(-(-math.prod(self.grid) // device.units), THREADS // self.code.threads, room, _MOST_TEAMS)

    def tasks(self, device: Device) -> int:
        return -(-math.prod(self.grid) // self.teams(device))


class Link(NamedTuple):
    """A chain's dispatch."""

    launch: Launch
    follows_barrier: bool


class Stage(NamedTuple):
    launch: Launch
    tasks: range
    awaited: int  # so many tasks come before the last barrier


def plan(chain: Sequence[Link], device: Device) -> list[Stage]:
    stages, first, awaited = [], 0, 0
    for link in chain:
        awaited = first if link.follows_barrier else awaited
        stages.append(Stage(link.launch, range(first, first := first + link.launch.tasks(device)), awaited))
    return stages
