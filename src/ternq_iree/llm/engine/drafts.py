"""Drafts: guesses at a sequence's next tokens, which one pass of the model then checks."""

import abc

from ternq_iree.llm.engine.run import Run

_MOST_DOUBT = 6
_MATCHES = 32, 16, 8, 4, 3  # the lengths of n-grams that are looked for
_SURE_MATCH = 8


class Drafter(abc.ABC):
    """It serves one run at a time. Its doubt grows with each draft that did not pay for its pass."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._doubt = self._drafted_at = 0

    def draft(self, run: Run, count: int) -> list[int]:
        """Up to `count` tokens, or none where a draft seems not worth a pass."""
        if run is not self._run:
            self._run, self._doubt = run, 0
            self._start()
        if self._doubt and len(run.tokens) < self._drafted_at + self._rest():
            return []
        if guessed := self._guess(run, count):
            self._drafted_at = len(run.tokens)
        return guessed

    def load_all(self) -> None:  # noqa: B027
        """Any functions that it calls."""

    def learn(self, has_paid: bool) -> None:
        self._doubt = max(self._doubt - 1, 0) if has_paid else min(self._doubt + 1, _MOST_DOUBT)

    def _start(self) -> None:  # noqa: B027
        """On a new run."""

    def _rest(self) -> int:
        """The tokens from one draft to the next, in doubt."""
        return 0

    @abc.abstractmethod
    def _guess(self, run: Run, count: int) -> list[int]: ...


class NgramDrafter(Drafter):
    """What followed the sequence's last tokens when they came before. In doubt more must match, and then it rests."""

    def __init__(self, is_cpu: bool = False):
        """A CPU pays several steps for a pass, and prose repeats short runs of its own tokens by chance. So there a
        short match counts only where the answer quotes its prompt."""
        super().__init__()
        self._is_cpu = is_cpu

    def _start(self) -> None:
        self._text = ""  # a character for each token, which Python searches quickly

    def _rest(self) -> int:
        return 32 * max(self._doubt + 1 - len(_MATCHES), 0)

    def _guess(self, run: Run, count: int) -> list[int]:
        self._text = text = self._text + "".join(map(chr, run.tokens[len(self._text) :]))
        for length in _MATCHES[: max(len(_MATCHES) - self._doubt, 1)]:
            must_quote = self._is_cpu and length < _SURE_MATCH
            if length > len(text) - (run.prompt_length if must_quote else 1):
                continue
            if (found := text.rfind(text[-length:], 0, run.prompt_length - 1 if must_quote else -1)) >= 0:
                following = run.tokens[found + length : found + length + count]
                return (following * count)[:count]  # if it reaches the end, the sequence is repeating itself
        return []
