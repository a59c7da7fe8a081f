"""The carry: what one decoding step leaves for the next, so that the device takes several with no word from the host.

It is int32, with a column for each sequence, which is called its lane.
"""

import functools
import operator
from typing import Any

import numpy as np

from ternq_iree.llm.blocks.batch import PADDING

MOST_AHEAD, MOST_STOPS = 8, 16
# The token to feed with its position and slot, the random key, the position at which the answer ends, and how many
# tokens the repeat penalty looks back. Then rows for the last tokens that were chosen, and those that end the answer.
TOKEN, POSITION, SLOT, KEY, END, WINDOW, RECENT = range(7)
STOPS = RECENT + MOST_AHEAD
ROWS = STOPS + MOST_STOPS


def advanced(carry: Any, chosen: Any) -> Any:
    """NumPy's or JAX's. Once an answer has ended, its lane is padding, and stays as it is."""
    xp = carry.__array_namespace__()
    rows = xp.arange(ROWS, dtype=np.int32)[:, None]
    is_newest = rows == RECENT + (carry[POSITION] & (MOST_AHEAD - 1))
    following = xp.where((rows == TOKEN) | is_newest, chosen, carry + (rows == POSITION))
    # Row by row, since a reduction would take a dispatch of its own.
    is_stop = functools.reduce(operator.or_, (carry[row] == chosen for row in range(STOPS, ROWS)))
    has_ended = is_stop | (carry[POSITION] + 1 >= carry[END])
    following = xp.where((rows == SLOT) & has_ended, PADDING, following)
    return xp.where(carry[SLOT] == PADDING, carry, following)


def chosen_since(lane: list[int], position: int) -> list[int]:
    """The tokens that a lane has chosen since it was at `position`."""
    return [lane[RECENT + at % MOST_AHEAD] for at in range(position, lane[POSITION])]
