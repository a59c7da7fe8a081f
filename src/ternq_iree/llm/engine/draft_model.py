"""Drafts from a smaller model."""

from ternq_iree.core.errors import TernqError
from ternq_iree.llm.engine.drafts import Drafter
from ternq_iree.llm.engine.run import Run
from ternq_iree.llm.engine.scheduler import Scheduler
from ternq_iree.llm.engine.state import Engine

_SNAPSHOTS = 3  # of a recurrent one, which goes back after each draft that fails


class ModelDrafter(Drafter):
    """It answers with the run's own settings and random numbers. In doubt, it rests for longer and longer."""

    def __init__(self, engine: Engine):
        super().__init__()
        self._layout, self._scheduler = engine.layout, Scheduler(engine, _SNAPSHOTS * engine.layout.snapshot_bytes)

    def load_all(self) -> None:
        self._scheduler.load_all()

    def _rest(self) -> int:
        return 4 << self._doubt

    def _guess(self, run: Run, count: int) -> list[int]:
        length, count = len(run.tokens), min(count, self._layout.context - len(run.tokens))
        if count < 1 or max(run.tokens) >= self._layout.vocabulary:
            return []
        own = Run(list(run.tokens), count, run.sampling, run.stops, key=run.key, is_draft=True)
        self._scheduler.complete(own)
        if own.error:  # if it were raised, it would pass for the device's, and end the other runs too
            (error := TernqError(f"the draft model failed: {own.error}")).__cause__ = own.error
            run.finish("error", error)
            return []
        return own.tokens[length:]
