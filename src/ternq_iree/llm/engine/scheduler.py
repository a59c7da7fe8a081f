"""Continuous batching: runs come and go between rounds, and each round reads some of the prompts and then decodes."""

import functools
import itertools
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable

import numpy as np

from ternq_iree.llm.engine import decoding
from ternq_iree.llm.engine.decoding import Decoding, Round
from ternq_iree.llm.engine.drafts import Drafter
from ternq_iree.llm.engine.layout import PASS
from ternq_iree.llm.engine.prefixes import Prefixes, last_mark
from ternq_iree.llm.engine.run import Run
from ternq_iree.llm.engine.state import Engine, State

# The drafted tokens that must be right for a pass to pay. It costs 1.6 steps on an H100, and up to 5 on a CPU.
_CPU_PAYING, _GPU_PAYING = 3, 1


class Scheduler:
    """It has no thread of its own: whoever waits for a run steps all of them."""

    def __init__(self, engine: Engine, snapshot_bytes: int | None = None, drafter: Drafter | None = None):
        self._engine, self._layout, self._snapshot_bytes, self._drafter = engine, engine.layout, snapshot_bytes, drafter
        self.waiting: deque[Run] = deque()
        self.seated: list[Run] = []
        self.counts: Counter[str] = Counter()
        self._idle = list(range(self._layout.slots))  # from the least recently used
        self._round: Round | None = None
        self._turn, self._is_stepping = threading.Condition(), False

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.seated)

    def add(self, run: Run, may_wait: bool = True) -> bool:
        """From any thread. Gives whether it was taken, which needs a free slot unless it `may_wait`."""
        with self._turn:
            others = (other for other in (*self.seated, *self.waiting) if not other.is_cancelled and not other.ending)
            if not may_wait and sum(1 for _ in others) >= self._layout.slots:
                return False
            self.waiting.append(run)
            return True

    def prepare_for(self, runs: list[Run]) -> None:
        """Compiles side by side what they are likely to need, where rounds would compile one function at a time."""
        layout = self._layout
        keeps_snapshots = layout.is_recurrent and self._snapshot_bytes
        cuts = [(run, last_mark(run) if keeps_snapshots else 0) for run in runs]
        counts = [count for run, cut in cuts for count in (cut, run.to_feed - cut)]
        names = [f"prefill{size}" for count in counts for size in layout.prefill_chunks(count)]
        names += [layout.group_name] if layout.group and len(runs) > PASS else []
        widths = [width for width in layout.widths if width < 2 * len(runs)]
        names += [f"decode{width}" for width in widths]
        if any(run.sampling.changes_logits for run in runs):
            names += [f"choose{width}" for width in widths]
        names += [f"score{PASS}", "verify"] if self._drafter else []
        names += ["snapshot"] if keeps_snapshots or (layout.is_recurrent and self._drafter) else []
        self._engine.prepare(names)

    def load_all(self) -> None:
        """So that no answer waits for the compiler or the driver. Nothing may be stepping."""
        self._engine.prepare(self._layout.function_names)
        _ = self._decoding  # first, since the check of the state's room counts the weights as yet to come
        for name in self._layout.function_names:
            self._engine.load(name)
        if self._drafter:
            self._drafter.load_all()

    def step_until(self, condition: Callable[[], object]) -> None:
        """From any thread."""
        while True:
            with self._turn:
                self._turn.wait_for(lambda: condition() or not self._is_stepping)
                if condition():
                    return
                self._is_stepping = True
            try:
                self.step()
            finally:
                with self._turn:
                    self._is_stepping = False
                    self._turn.notify_all()

    def complete(self, run: Run) -> None:
        self.add(run)
        self.wait_for(run)

    def wait_for(self, run: Run) -> None:
        """Which has been added. If the wait is cut short, so is the run."""
        try:
            self.step_until(lambda: run.ending)
        finally:
            run.cancel()

    def step(self) -> None:
        """One round, on one thread at a time. If the device fails, so do the runs that have a slot.

        A device with a queue is left at work on the round, while the tokens of the one before become text.
        """
        try:
            self._collect()
            if urgent := [run for run in self.seated if run.has_urgent_news]:
                self._tell(urgent)  # and return, so that it waits for no prompt
            else:
                self._clear_away()
                self._read_prompts()
                self._decode()
                if self._engine.placement.device.target not in decoding.QUEUING_TARGETS:
                    self._collect()
                self._tell(self.seated)
            self._clear_away()
        except BaseException as error:
            self._start_again(error)
            if not isinstance(error, Exception):
                raise

    @functools.cached_property
    def _state(self) -> State:
        return State(self._engine)

    @functools.cached_property
    def _decoding(self) -> Decoding:
        return Decoding(self._state)

    @functools.cached_property
    def _prefixes(self) -> Prefixes:
        return Prefixes(self._state, self._snapshot_bytes)

    def _start_again(self, error: BaseException) -> None:
        """Nothing is known of a state whose call was cut short. After Ctrl-C, the runs read their tokens again."""
        for name in ("_state", "_decoding", "_prefixes"):
            vars(self).pop(name, None)
        self._round = None
        self._tell(self.seated)
        cause: BaseException | None = error
        while cause is not None:  # whoever keeps the error would keep the old state, and a new one might not fit
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        with self._turn:
            unfinished, self.seated = [run for run in self.seated if not run.ending], []
            self._idle = list(range(self._layout.slots))
            for run in reversed(unfinished):
                if isinstance(error, Exception):
                    run.finish("error", error)
                else:
                    self.waiting.appendleft(run)

    def _collect(self) -> None:
        if started := self._round:
            self._round = None
            self._decoding.collect(started)

    def _tell(self, runs: list[Run]) -> None:
        self.counts["generated_tokens"] += sum(run.tell() for run in runs)

    def _clear_away(self) -> None:
        with self._turn:
            for run in (*self.seated, *self.waiting):
                if run.is_cancelled and not run.ending:
                    run.finish("cancelled")
            self._idle += [run.slot for run in self.seated if run.ending]
            self.seated = [run for run in self.seated if not run.ending]
            self.waiting = deque(run for run in self.waiting if not run.ending)

    def _read_prompts(self) -> None:
        """Up to the largest chunk for the prompts that are under way, and as much for new ones, so that a short prompt
        never waits for a long one. Among up to `PASS` runs, the chunks of a prompt do not depend on the others."""
        with self._turn:
            next_up = list(itertools.islice(self.waiting, len(self._idle)))
        in_groups = self._layout.group > 0 and len(self.seated) + len(next_up) > PASS
        budget = self._layout.prefills[-1]
        for run in sorted(self.seated, key=lambda run: run.to_feed - self._state.lengths[run.slot]):
            budget = self._read(run, budget, in_groups)
        budget = self._layout.prefills[-1]
        for run in next_up:
            if budget > 0 and not any(self._prefixes.is_reading_for(other, run) for other in self.seated):
                with self._turn:
                    self.seated.append(run)
                    self.waiting.remove(run)
                self._seat(run)
                budget = self._read(run, budget, in_groups)
        if in_groups:
            self._state.release()

    def _seat(self, run: Run) -> None:
        run.chooses_on_host |= self._engine.only_decodes and not run.sampling.is_plain
        run.tallied = 0
        self._prefixes.seat(run, self._idle)
        self._idle.remove(run.slot)
        self.counts.update(prompt_tokens=len(run.tokens), reused_tokens=run.reused)

    def _read(self, run: Run, budget: int, in_groups: bool) -> int:
        """Gives what is left of the budget."""
        state, layout = self._state, self._layout
        while (first := state.lengths[run.slot]) < run.to_feed and budget > 0 and not run.is_cancelled:
            count = (run.marks or [run.to_feed])[0] - first
            if run.scores is not None:
                size = next((n for n in layout.scorings if n >= len(run.tokens)), layout.scorings[-1])
                logits = state.score(run.slot, run.tokens[first : first + size], size)
                run.scores[first : first + size] = np.asarray(logits)[:count]
            elif count <= PASS and (run.is_draft or len(run.tokens) > run.prompt_length):
                # What a failed draft left unfed must get the bits that decoding gives.
                state.score(run.slot, run.tokens[first : first + count], size := PASS)
            elif in_groups and layout.suits_group(count):
                state.hold(run.slot, run.tokens[first : first + min(size := layout.prefills[0], count)])
            else:
                size = next(layout.prefill_chunks(count))
                state.prefill(run.slot, run.tokens[first : first + min(size, count)], size)
            if run.marks[:1] == [state.lengths[run.slot]]:
                self._prefixes.remember(run.slot)
                del run.marks[0]
            budget -= size
        return budget

    def _decode(self) -> None:
        runs = [run for run in self.seated if self._state.lengths[run.slot] == run.to_feed and not run.is_cancelled]
        for run in runs:
            if run.scores is not None:
                self._state.rewind(run.slot, 0)  # its rows have other bits than a prompt's
            if not run.left:
                run.finish("length")
            elif len(run.tokens) == run.prompt_length:
                run.when_read()
        if not (runs := [run for run in runs if not run.ending]):
            return
        if self._drafter and len(runs) == 1 and (draft := self._draft_for(runs[0], self._drafter)):
            right = self._decoding.verify(runs[0], draft)
            paying = _CPU_PAYING if self._engine.placement.device.is_cpu else _GPU_PAYING
            self._drafter.learn(right == len(draft) or right >= paying * (1 + self._layout.is_recurrent))
            self.counts.update(drafted_tokens=len(draft), accepted_tokens=right)
        elif not runs[0].ending:  # as it has if its draft model failed
            self._round = self._decoding.start(runs)

    def _draft_for(self, run: Run, drafter: Drafter) -> list[int]:
        """Another model may know tokens that this one does not."""
        draft = drafter.draft(run, min(PASS, run.left) - 1) if run.left > 1 else []
        return list(itertools.takewhile(lambda token: token < self._layout.vocabulary, draft))
