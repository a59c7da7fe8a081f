"""One run of tokens through a model: its attention cache, and the calls that extend it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ternq_iree.errors import TernqError
from ternq_iree.llm.sampling import Sampling, choose_on_host

# What one `decode` leaves for the next. Each has a row, so that it starts at an address that kernels can bind.
TOKEN, POSITION, KEY, RECENT = range(4)
STATE_SHAPE = 4, 16
_STEPS_AHEAD = 8  # that a GPU takes before the host looks at the tokens


@dataclass(frozen=True)
class Sizes:
    layers: int
    cache: tuple[int, ...]  # of one layer
    vocabulary: int
    prefills: tuple[int, ...]  # the token counts that have a function, from the smallest
    scorings: tuple[int, ...] = (8, 32)

    @property
    def context(self) -> int:
        return self.cache[2]

    @property
    def function_names(self) -> list[str]:
        return ["decode", *(f"prefill{n}" for n in self.prefills), *(f"score{n}" for n in self.scorings)]


class Sequence:
    """A chunk is padded to its function's size. Later tokens overwrite the padding before anything attends to it."""

    def __init__(self, sizes: Sizes, function: Callable[[str], Any]):
        self._sizes, self._function, self.position = sizes, function, 0
        self._caches: list[Any] = [np.zeros(sizes.cache, np.float16)] * sizes.layers

    def feed(self, tokens: np.ndarray) -> None:
        while len(tokens):
            # A large chunk is worth its padding from a quarter on.
            size = max((n for n in self._sizes.prefills if 4 * len(tokens) > n), default=self._sizes.prefills[0])
            self._caches, tokens = self._call(f"prefill{size}", size, tokens), tokens[size:]

    def score(self, tokens: np.ndarray) -> np.ndarray:
        """Feeds the tokens, and gives their logits."""
        logits = np.empty((len(tokens), self._sizes.vocabulary), np.float32)
        size = next((n for n in self._sizes.scorings if n >= len(tokens)), self._sizes.scorings[-1])
        for first in range(0, len(tokens), size):
            chunk, self._caches = self._call(f"score{size}", size, tokens[first:])
            logits[first : first + size] = np.asarray(chunk)[: len(tokens) - first]
        return logits

    def step(self, token: int) -> np.ndarray:
        """Feeds one token, and gives its logits."""
        return np.asarray(self._decode(self._state(token, 0), Sampling().knobs)[1])[0]

    def continuation(self, token: int, count: int, sampling: Sampling) -> Iterator[int]:
        """Feeds `token`, and then each that is chosen, `count` in all. It may run ahead of its reader."""
        choices = self._on_device if sampling.fits_device else self._on_host
        for chosen in choices(token, self.position + count, sampling.knobs, sampling.new_key()):
            if chosen < 0:
                raise TernqError("the model's logits are not finite: its weights are damaged, or overflow float16")
            yield chosen

    def _on_device(self, token: int, end: int, knobs: np.ndarray, key: int) -> Iterator[int]:
        decode = self._function("decode")
        state, knobs, ahead = self._state(token, key), decode.device_put(knobs), 1  # the first token waits for no other
        while (first := self.position) < end:
            for _ in range(min(ahead, end - first)):
                state = self._decode(state, knobs)[0]
            yield from np.asarray(state)[RECENT].take(range(first, self.position), mode="wrap").tolist()
            ahead = 1 if decode.target == "llvm-cpu" else _STEPS_AHEAD

    def _on_host(self, token: int, end: int, knobs: np.ndarray, key: int) -> Iterator[int]:
        for position in range(self.position, end):
            yield (token := choose_on_host(self.step(token), knobs, key, position))

    def _state(self, token: int, key: int) -> np.ndarray:
        state = np.zeros(STATE_SHAPE, np.int32)
        state[[TOKEN, POSITION, KEY], 0] = token, self.position, key
        return state

    def _decode(self, state: Any, knobs: Any) -> tuple[Any, Any]:
        state, logits, self._caches = self._function("decode")(state, knobs, self._caches)
        self.position += 1
        return state, logits

    def _call(self, name: str, size: int, tokens: np.ndarray) -> Any:
        chunk = np.asarray(tokens[:size], np.int32)
        result = self._function(name)(np.pad(chunk, (0, size - len(chunk))), np.int32(self.position), self._caches)
        self.position += len(chunk)
        return result
