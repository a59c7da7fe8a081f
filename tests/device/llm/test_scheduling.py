"""Each slot's state has each of its tokens once, however runs are batched, reused, drafted, stopped or dropped."""

import dataclasses
import random
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device.llm import tiny
from device.llm.summing import CONTEXT, WORDS, engine_of, greedy_answer, logits_after

import ternq_iree as tq
from ternq_iree.core.devices import TARGETS
from ternq_iree.llm.engine import decoding
from ternq_iree.llm.engine.draft_model import ModelDrafter
from ternq_iree.llm.engine.drafts import Drafter, NgramDrafter
from ternq_iree.llm.engine.run import Listener, Run
from ternq_iree.llm.engine.sampling import Sampling
from ternq_iree.llm.engine.scheduler import Scheduler
from ternq_iree.llm.engine.state import State
from ternq_iree.llm.model import artifact
from ternq_iree.llm.model.files.generation import Generation
from ternq_iree.llm.model.tokenizers import vocabulary
from ternq_iree.runtime.backends import Backend, Buffer, backend_for

SLOTS, CROWD, GREEDY, ROOMY = 2, 16, Sampling(temperature=0), 2**20
each_kind = pytest.mark.parametrize("is_recurrent", [False, True], ids=["cached", "recurrent"])


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(decoding, "CPU_STEPS_AHEAD", 8)
    monkeypatch.setattr(decoding, "QUEUING_TARGETS", TARGETS)


class Reader(Listener):
    """It stops after so many tokens, as at a stop string."""

    def __init__(self, count):
        self.left = count

    def take(self, token, logits):
        self.left -= 1
        return self.left > 0


class OnlyEven:
    def take(self, token):
        return token % 2 == 0

    def allowed(self):
        return np.arange(WORDS) % 2 == 0


class Guesser(Drafter):
    """It knows the answer, and errs at random."""

    def __init__(self, is_recurrent, chance):
        super().__init__()
        self.is_recurrent, self.chance = is_recurrent, chance

    def _start(self):
        pass

    def _guess(self, run, count):
        right = greedy_answer(run.tokens, self.chance.randint(0, count), self.is_recurrent)
        return [token + (self.chance.random() < 0.15) for token in right]


def answer_of(run):
    assert run.ending and not run.error
    return run.tokens[run.prompt_length :]


def completed(scheduler, prompt, count=3, **fields):
    scheduler.complete(run := Run(list(prompt), count, GREEDY, **fields))
    return run


def random_run(chance, earlier, is_recurrent):
    """With the answer that it must get. Its prompt often starts as an earlier sequence did."""
    start = chance.choice(earlier)[: chance.choice([0, 5, 40, 200, chance.randrange(200)])]
    prompt = start + chance.choices(range(WORDS), k=chance.choice([not start, 1, 8, 9, 32, 33, 70]))
    count, stops = chance.choice([0, 1, 2, 9, 12, 40]), chance.sample(range(WORDS), chance.choice([0, 2, 20]))
    changes = chance.choice([{}, {}, {"presence_penalty": 2}, {"suppressed": range(0, WORDS, 3)}])
    run = Run(list(prompt), count, Sampling(temperature=0, **changes), stops)
    if chance.random() < 0.2:
        run.constraint, changes = OnlyEven(), changes | {"allowed": range(0, WORDS, 2)}
    if chance.random() < 0.3:
        run.listener = Reader(read := chance.randint(1, 12))
        count = min(count, read)
    run.chooses_on_host = chance.random() < 0.1
    return run, greedy_answer(prompt, count, is_recurrent, stops, **changes)


def check_random_traffic(engine, seed, rounds, arrivals=(0, 0, 0, 0, 1, 3)):
    chance, is_recurrent = random.Random(seed), engine.layout.is_recurrent
    scheduler = Scheduler(engine, 3 * engine.layout.snapshot_bytes, Guesser(is_recurrent, chance))
    expected, earlier = {}, [[]]
    for _ in range(rounds):
        for _ in range(chance.choice(arrivals)):
            run, expected[run] = random_run(chance, earlier[-4:], is_recurrent)
            earlier.append(run.tokens)
            scheduler.add(run)
        if chance.random() < 0.1 and scheduler.seated:
            chance.choice(scheduler.seated).cancel()
        scheduler.step()
    scheduler.step_until(lambda: scheduler.is_idle)
    for run, answer in expected.items():
        assert answer_of(run) == (answer[: len(answer_of(run))] if run.is_cancelled else answer)
    return scheduler.counts


@pytest.mark.parametrize("queuing", [(), TARGETS], ids=["waiting", "queuing"])
@each_kind
def test_random_traffic(is_recurrent, queuing, monkeypatch):
    monkeypatch.setattr(decoding, "QUEUING_TARGETS", queuing)
    counts = check_random_traffic(engine_of(is_recurrent, SLOTS), 0, 800)
    assert 0 < counts["accepted_tokens"] < counts["drafted_tokens"]
    assert counts["reused_tokens"] > counts["prompt_tokens"] / 20


@pytest.mark.long
@pytest.mark.parametrize("slots", [1, 5])
@each_kind
def test_random_traffic_on_each_device(is_recurrent, slots, target):
    check_random_traffic(engine_of(is_recurrent, slots, target), slots, 300)


def counting_calls(engine):
    def function(name):
        calls[name] += 1
        return engine.function(name)

    calls = Counter()
    return dataclasses.replace(engine, function=function), calls


@pytest.mark.long
@each_kind
def test_random_bursts_are_read_in_groups(is_recurrent, target):
    engine, calls = counting_calls(engine_of(is_recurrent, CROWD, target))
    check_random_traffic(engine, 2, 200, arrivals=(*[0] * 8, CROWD))
    assert calls["prefill8x32"] > 0


@pytest.mark.parametrize(("users", "alone", "groups"), [(8, 8, 0), (9, 1, 1), (13, 0, 2)])
def test_short_prompts_share_a_pass_only_among_more_than_8(users, alone, groups):
    engine, calls = counting_calls(engine_of(False, CROWD))
    engine.layout = dataclasses.replace(engine.layout, prefills=(32, 512), most_padding=383)  # a GPU's
    scheduler, prompts = Scheduler(engine), [list(range(user, 2 * user + 2)) for user in range(users)]
    for run in (runs := [Run(list(prompt), 2, GREEDY) for prompt in prompts]):
        scheduler.add(run)
    scheduler.step_until(lambda: scheduler.is_idle)
    assert (calls["prefill32"], calls["prefill8x32"]) == (alone, groups)
    assert list(map(answer_of, runs)) == [greedy_answer(prompt, 2, False) for prompt in prompts]


def test_a_server_loads_each_function_before_any_answer_and_after_its_state():
    def loading(engine):
        fresh = dataclasses.replace(engine, has_run=False, load=lambda name: loaded.append((name, fresh.has_run)))
        return fresh

    engine, loaded = engine_of(False, SLOTS), []
    Scheduler(loading(engine), drafter=ModelDrafter(loading(engine))).load_all()
    assert loaded == 2 * [(name, True) for name in engine.layout.function_names]


def test_the_device_does_not_advance_past_a_stop_token():
    scheduler = Scheduler(engine_of(True, SLOTS))
    answer = greedy_answer(prompt := list(range(3, 14)), 7, True)
    assert answer_of(completed(scheduler, prompt, 20, stops={answer[-1]})) == answer[:-1]
    assert scheduler._state.tokens(0).tolist() == prompt + answer[:-1]


@each_kind
def test_a_chat_reads_only_its_next_turn_and_a_system_message_once(is_recurrent):
    scheduler, end = Scheduler(engine_of(is_recurrent, SLOTS), ROOMY), WORDS - 1
    system = [*range(47), end]
    first = completed(scheduler, [*system, *range(50, 80), end, 1, 2, 3], stops={end})
    other = completed(scheduler, [*system, *range(60, 120)], stops={end})
    second = completed(scheduler, [*first.tokens, 9, 9], stops={end})
    assert (first.reused, other.reused, second.reused) == (0, len(system), len(first.tokens) - 1)
    # As a template that drops the start of the answer.
    rewritten = completed(scheduler, [*first.tokens[: first.prompt_length - 2], 7, 7, 7], stops={end})
    assert first.prompt_length - 24 <= rewritten.reused <= first.prompt_length - 2
    for run in (first, other, second, rewritten):
        assert answer_of(run) == greedy_answer(run.tokens[: run.prompt_length], 3, is_recurrent)


@each_kind
def test_prompts_that_come_together_read_their_shared_start_once(is_recurrent):
    scheduler, end = Scheduler(engine_of(is_recurrent, SLOTS), ROOMY), WORDS - 1
    system = [*[5] * 303, end]
    for run in (runs := [Run([*system, *[question] * 10], 3, GREEDY, {end}) for question in (1, 2)]):
        scheduler.add(run)
    scheduler.step_until(lambda: scheduler.is_idle)
    assert [run.reused for run in runs] == [0, len(system)]
    assert answer_of(runs[1]) == greedy_answer([*system, *[2] * 10], 3, is_recurrent)


@pytest.mark.parametrize(("snapshots", "reused"), [(None, 0), (0, 0), (1, 0), (2, 32)])
def test_snapshots_keep_to_their_budget(snapshots, reused):
    engine = engine_of(True, SLOTS)
    scheduler = Scheduler(engine, snapshots and snapshots * engine.layout.snapshot_bytes)
    runs = [completed(scheduler, range(first, first + 46)) for first in (0, 50, 0)]
    assert (runs[2].reused, answer_of(runs[2])) == (reused, answer_of(runs[0]))


def test_a_short_prompt_is_not_cut_for_a_snapshot():
    engine, calls = counting_calls(engine_of(True, SLOTS))
    completed(Scheduler(engine, ROOMY), range(33), stops={17})
    assert (calls["prefill32"], calls["snapshot"]) == (1, 0)


def test_a_long_prompt_stalls_no_answer():
    scheduler = Scheduler(engine_of(False, SLOTS))
    scheduler.add(long := Run([1] * (CONTEXT - 1), 1, GREEDY))
    scheduler.step()
    scheduler.add(short := Run([2, 3], 1, GREEDY))
    scheduler.step_until(lambda: short.ending)
    assert short.ending == "length" and scheduler._state.lengths[long.slot] < long.to_feed


def steps_of_rounds(scheduler):
    rounds = []
    while not scheduler.is_idle:
        scheduler.step()
        rounds += [scheduler._round.steps] if scheduler._round else []
    return rounds


def test_tokens_become_text_while_the_device_works_but_the_first_and_last_wait_for_nothing():
    class Watching(Listener):
        def take(self, token, logits):
            was_busy.append(scheduler._round is not None)
            return True

    scheduler, was_busy = Scheduler(engine_of(False, SLOTS)), []
    scheduler.add(Run([1, 2], 20, GREEDY, listener=Watching()))
    assert steps_of_rounds(scheduler) == [1, 8, 8, 3]
    assert was_busy == [False, *[True] * 16, *[False] * 3]


@pytest.mark.parametrize("refused_at", [None, 4])
def test_a_constraint_holds_the_batch_back_only_after_it_refuses_a_token(refused_at):
    class AllButOne:
        def take(self, token):
            return token in allowed

        def allowed(self):
            return np.isin(np.arange(WORDS), allowed)

    refused = None if refused_at is None else greedy_answer([1, 2], 9, False)[refused_at]
    scheduler, allowed = Scheduler(engine_of(False, SLOTS)), [token for token in range(WORDS) if token != refused]
    scheduler.add(constrained := Run([1, 2], 6, GREEDY, constraint=AllButOne()))
    scheduler.add(other := Run([5], 25, GREEDY))
    assert steps_of_rounds(scheduler) == ([1, 8, 8, 8] if refused is None else [1, 8, 1, 1, 8, 6])
    assert answer_of(constrained) == greedy_answer([1, 2], 6, False, allowed=allowed)
    assert answer_of(other) == greedy_answer([5], 25, False)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(presence_penalty=1)], ids=["plain", "penalized"])
def test_steps_keep_their_buffers_whatever_becomes_of_the_pool(sampling):
    """A GPU replays its commands only for buffers that it has met."""
    engine = engine_of(False, SLOTS)
    scheduler, calls = Scheduler(engine), engine.function("decode1")._latest.program._calls
    scheduler.add(run := Run([1], 100, sampling))
    scheduler.step_until(lambda: len(run.tokens) > 10)
    met = list(calls.values())
    backend_for("llvm-cpu").recycle(Buffer(None, Backend._POOL_BYTES))  # as a large snapshot does, it empties the pool
    scheduler.wait_for(run)
    assert met and list(calls.values()) == met


def test_a_failure_ends_its_own_run_alone():
    class Failing(Listener):
        def take(self, token, logits):
            raise OSError("its own")

    scheduler = Scheduler(engine_of(True, SLOTS))
    scheduler.add(failing := Run([5], 9, GREEDY, listener=Failing()))
    assert answer_of(completed(scheduler, [6], 9)) == greedy_answer([6], 9, True)
    assert str(failing.error) == "its own"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), tq.TernqError("the device failed")], ids=repr)
def test_a_call_that_is_cut_short_leaves_no_state_behind(error, monkeypatch):
    scheduler, decode = Scheduler(engine_of(True, SLOTS), ROOMY), State.decode

    def cut_short(*arguments):
        decode(*arguments)
        raise error

    scheduler.add(run := Run(list(range(20)), 20, GREEDY))
    scheduler.step_until(lambda: len(run.tokens) > 20)
    with monkeypatch.context() as patch:
        patch.setattr(State, "decode", cut_short)
        try:
            scheduler.step()
        except KeyboardInterrupt:
            assert not run.ending
    assert answer_of(completed(scheduler, range(20), 20)) == greedy_answer(range(20), 20, True)
    assert run.error is error if isinstance(error, Exception) else answer_of(run) == greedy_answer(range(20), 20, True)


def test_an_error_that_is_kept_does_not_keep_the_failed_state(monkeypatch):
    scheduler, states = Scheduler(engine_of(True, SLOTS), ROOMY), []

    def call(state):
        states.append(weakref.ref(state))
        raise RuntimeError("out of memory")

    def failing(state, *_):
        try:
            call(state)
        except RuntimeError:
            raise tq.TernqError("the device failed") from None

    monkeypatch.setattr(State, "decode", failing)
    run = completed(scheduler, range(20))
    assert str(run.error) == "the device failed" and states[0]() is None


def test_threads_share_the_batch():
    scheduler = Scheduler(engine_of(True, SLOTS), ROOMY)
    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(lambda first: completed(scheduler, range(first, 60), 30), range(24)))
    assert list(map(answer_of, runs)) == [greedy_answer(range(first, 60), 30, True) for first in range(24)]


def test_scoring_in_padded_chunks():
    tokens, scores = list(range(3, 40)), np.empty((37, WORDS), np.float32)
    completed(Scheduler(engine_of(True, SLOTS)), tokens, 0, scores=scores)
    np.testing.assert_allclose(scores, [logits_after(tokens[:end], True) for end in range(1, 38)], atol=1e-5)


@pytest.mark.parametrize("draft_is_right", [True, False])
def test_a_draft_model_is_asked_less_once_it_fails(draft_is_right):
    scheduler = Scheduler(engine_of(True, SLOTS), drafter=ModelDrafter(engine_of(draft_is_right, SLOTS)))
    assert answer_of(completed(scheduler, range(20), 296)) == greedy_answer(range(20), 296, True)
    drafted, accepted = scheduler.counts["drafted_tokens"], scheduler.counts["accepted_tokens"]
    assert drafted == accepted == 7 * 37 if draft_is_right else drafted <= 7 * 6


def test_a_draft_models_failure_ends_only_the_answer_that_asked():
    small = dataclasses.replace(engine_of(False, SLOTS), function={}.__getitem__)
    scheduler = Scheduler(engine_of(False, SLOTS), drafter=ModelDrafter(small))
    scheduler.add(short := Run([1, 2], 9, GREEDY))
    assert answer_of(completed(scheduler, [3] * 300, 1)) == greedy_answer([3] * 300, 1, False)
    assert "the draft model failed" in str(short.error)


def test_ngrams_continue_the_longest_match_and_ask_for_more_in_doubt():
    drafter, run = NgramDrafter(), Run([9, 1, 2, 3, 4, 5, 1, 2, 3, 6, 7, 9, 1, 2, 3], 9)
    assert drafter.draft(run, 3) == [4, 5, 1]
    drafter.learn(has_paid=False)
    drafter.learn(has_paid=False)
    assert drafter.draft(run, 3) == []
    assert drafter.draft(Run([1, 2, 1, 2, 1], 9), 5) == [2, 1, 2, 1, 2]


def test_ngrams_rest_when_even_the_longest_match_fails():
    drafter, run, asked = NgramDrafter(), Run([1, 2] * 20, 300), []
    for step in range(200):
        if drafter.draft(run, 7):
            asked.append(step)
            drafter.learn(has_paid=False)
        run.tokens.append(run.tokens[-2])
    assert asked == [0, 1, 2, 3, 4, 36, 100, 164]


@pytest.mark.parametrize(
    ("answer", "draft"),
    [([1, 2, 3], [4, 5]), ([2, 3], []), ([7, 8, 9, 0, 7, 8, 9], []), ([*range(10, 20), *range(10, 18)], [18, 19])],
    ids=["a quote", "partly the prompt's own end", "its own short repeat", "its own long repeat"],
)
def test_on_a_cpu_a_short_match_must_quote_the_prompt(answer, draft):
    run = Run([1, 2, 3, 4, 5, 6, 1], 40)
    run.tokens += answer
    assert NgramDrafter(is_cpu=True).draft(run, 2) == draft


def test_an_artifact_does_all_of_it(tmp_path):
    parts = engine_of(True, SLOTS), lambda: vocabulary.from_gguf(tiny.tokenizer_keys()), Generation
    artifact.write(tmp_path / "summing.ternq", parts, lambda _: None)
    Scheduler(engine := artifact.read(tmp_path / "summing.ternq")[0]).load_all()
    assert all(engine.function(name)._program._loaded_on for name in engine.layout.function_names)
    check_random_traffic(engine, 1, 300)
    with pytest.raises(tq.TernqError, match="count of slots was fixed"):
        artifact.read(tmp_path / "summing.ternq", slots=SLOTS + 1)
