"""The resident kernel, against float64 and against the separate dispatches. It needs CUDA, real or emulated."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fused_layers
import jax
import numpy as np
import pytest
from device.llm.by_hand import decoded, prefilled
from device.llm.tiny import parts_of
from reference import LOW_BIT, error, gaussian, product, random_weights, same_bits
from support import DATA, need

import ternq_iree as tq
from ternq_iree.runtime import detect, load_artifact
from ternq_iree.runtime.program import Program

OTHER_MODELS = ("qwen3-random", 1), ("qwen35-random", 1), ("qwen3moe-random", 2)
SAMPLE = Path(__file__).parents[3] / "samples/decoder.py"


@pytest.fixture(autouse=True)
def asked_for(monkeypatch):
    need("cuda")
    if detect.require("cuda").device.capability < 90:
        pytest.skip("the resident kernel needs sm_90 or later")
    monkeypatch.setenv("TERNQ_RESIDENT", "1")


def separate(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TERNQ_RESIDENT")
        return tq.compile(function, target="cuda")


def replayed(compiled, *arguments):
    """The results of a replay, after calls that left other numbers in its buffers."""
    others = [x[..., ::-1].copy() for x in arguments]
    for _ in range(2):
        jax.tree.map(np.asarray, compiled(*others))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "_invoke", lambda *_: pytest.fail("the call was not replayed"))
        return jax.tree.map(np.asarray, compiled(*arguments))


def check_joined(function, *arguments):
    """Gives the results."""
    compiled = tq.compile(function, target="cuda")
    results = replayed(compiled, *arguments)
    [chain] = compiled.explain().chains
    assert chain.joined > 1 and chain.end in ("the function ends", "IREE's copy")
    assert all(
        jax.tree.leaves(jax.tree.map(same_bits, results, jax.tree.map(np.asarray, separate(function)(*arguments))))
    )
    return results


def in_a_new_process(function):
    command = [sys.executable, "-c", f"import test_resident; test_resident.{function.__name__}()"]
    paths = os.pathsep.join([*(str(Path(__file__).parents[up]) for up in (0, 2)), *sys.path])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths, "TERNQ_CACHE_DIR": ""}, check=True, timeout=600)


def feed_forward(name="q1_0", width=2304):
    """Its gate and up have enough rows that a task is several workgroups."""
    shapes = (width, 256), (width, 256), (256, width)
    weights, dense = zip(*(random_weights(name, shape, seed) for seed, shape in enumerate(shapes)), strict=True)

    def function(x):
        hidden = jax.nn.silu(tq.matmul(x, weights[0])) * tq.matmul(x, weights[1])
        return tq.matmul(hidden, weights[2])

    def expected(x):
        gate, up = (product(x, w, "cuda-mma", name) for w in dense[:2])
        return product(gate * fused_layers.sigmoid(gate) * up, dense[2], "cuda-mma", name)

    return function, expected


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name != "q1_0")) for name in LOW_BIT])
def test_a_feed_forward_block_gives_a_token_the_same_bits_alone_and_among_eight(name):
    (function, expected), x = feed_forward(name), gaussian(8, 256)
    alone, together = (check_joined(function, x[:count]) for count in (1, 8))
    assert error(together, expected(x)) <= fused_layers.ROUNDED
    assert same_bits(alone, together[:1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: fused_layers.experts(2),
        lambda: fused_layers.delta_net_inputs(1, is_rotated=True),
        lambda: fused_layers.gated_attention(1),
    ],
    ids=["experts", "rotated", "attention"],
)
def test_fused_layers(make):
    case = make()
    case.check(check_joined(case.function, *case.arguments), "cuda-mma")


def test_no_activation_passes_for_not_ready():
    x = gaussian(4, 256)
    x[:3] = np.uint32([[0xFFFFFFFF], [0x7FC00000], [0]]).view(np.float32)
    y = check_joined(feed_forward(width=256)[0], x)
    assert np.isnan(y[:2]).all() and not y[2].any() and np.isfinite(y[3]).all()


def test_weights_that_the_chain_computes_are_not_read_early():
    (first, dense), (second, other) = (random_weights("q1_0", (256, 256), seed) for seed in range(2))

    def function(x):
        y = tq.matmul(x, first)
        return tq.matmul(y, jax.tree.map(lambda a, b: jax.numpy.where(x[0, 0] > 0, a, b), first, second))

    x = gaussian(1, 256)
    x[0, 0], x[0, -1] = -1, 1
    y = check_joined(function, x)
    assert error(y, np.float64(x) @ dense.T @ other.T) <= 0.02


def test_explain_says_what_broke_a_chain_and_both_parts_run():
    (layer, _), cache = feed_forward(width=256), np.float16(gaussian(2, 1, 64, 64))

    def function(x):
        queries = jax.numpy.tile(layer(x).reshape(1, 4, 64), (64, 1, 1))
        return layer(tq.nn.attention(queries, cache, 0, precision="float16")[-1].reshape(1, 256))

    compiled, x = tq.compile(function, target="cuda"), gaussian(1, 256)
    assert same_bits(replayed(compiled, x), np.asarray(separate(function)(x)))
    before, after = compiled.explain().chains
    assert before.joined > 1 and after.joined > 1 and "it has barriers of its own" in before.end


@pytest.mark.parametrize(
    ("function", "tokens", "reason"),
    [
        (lambda layer, x: layer(x), 9, "up to 8 tokens"),
        (lambda layer, x: jax.lax.while_loop(lambda y: y[0, 0] > 1e9, layer, x), 1, "loops"),
    ],
)
def test_explain_says_why_nothing_was_joined(function, tokens, reason):
    layer, _ = feed_forward(width=256)
    [chain] = tq.compile(lambda x: function(layer, x), gaussian(tokens, 256), target="cuda").explain().chains
    assert not chain.joined and reason in chain.end


def test_an_artifact_carries_both(tmp_path, monkeypatch):
    (function, expected), x = feed_forward(width=256), gaussian(1, 256)
    tq.compile(function, x, target="cuda").save(tmp_path)
    monkeypatch.delenv("TERNQ_RESIDENT")
    loaded = load_artifact(tmp_path)
    first = np.asarray(loaded(x))
    assert error(first, expected(x)) <= fused_layers.ROUNDED
    assert same_bits(replayed(loaded, x), first)
    assert b"ternq_resident" in next(tmp_path.glob("*.vmfb")).read_bytes()


def test_the_sample_decoder_is_joined_and_says_what_it_says_without():
    joined, plain = (
        subprocess.check_output([sys.executable, SAMPLE, "--target", "cuda"], env=os.environ | flag, text=True)
        for flag in ({}, {"TERNQ_RESIDENT": "0"})
    )
    assert joined.splitlines()[-1] == plain.splitlines()[-1]
    *_, dispatches, chains, _ = joined.split("\n\n")
    [(count, *_)] = map(str.split, chains.splitlines()[1:])
    assert int(count) == sum(int(line.split()[0]) for line in dispatches.splitlines() if " ternq " in line)


@pytest.mark.parametrize(
    "name",
    ["qwen35-hadamard-Q2_0", *(pytest.param(f"{n}-Q{b}_0", marks=pytest.mark.long) for n, b in OTHER_MODELS)],
)
def test_a_whole_model_is_one_chain_and_matches_llama_cpp(name):
    recorded = np.load(DATA / f"models/{name}.logits.npz")
    engine = parts_of(DATA / f"models/{name}.gguf", 128, target="cuda")[0]
    assert error(decoded(prefilled(engine), recorded["tokens"][:12]), recorded["logits"][:12]) <= 0.06
    explanation = engine.function("decode1").explain()
    assert [chain.joined for chain in explanation.chains] == [sum(not d.is_stock for d in explanation.dispatches)]


def repeat_steps():
    """Two inputs take turns, so that no buffer holds its right numbers from the step before."""
    steps, width = (20, 256) if "emulated" in detect.require("cuda").name else (100_000, 17408)
    layer, _ = feed_forward(width=width)

    def layers(x):
        return functools.reduce(lambda y, _: y + layer(tq.nn.rms_norm(y, np.ones(256, np.float32))), range(4), x)

    def counting(x, expected, wrong):
        return wrong + (layers(x) != expected).sum()

    step, wrong = tq.compile(counting, target="cuda"), np.int32(0)
    cases = [[step.device_put(x), separate(layers)(x)] for x in gaussian(2, 1, 256)]
    for number in range(steps):
        wrong = step(*cases[number % 2], wrong)
    assert step.explain().chains[0].joined > 8 and np.asarray(wrong) == 0


@pytest.mark.long
def test_steps_repeat_bit_for_bit_in_two_processes_on_one_gpu():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(in_a_new_process, [repeat_steps] * 2))


def wait_for_ever():
    from ternq_iree.kernels.resident import kernel, plan
    from ternq_iree.passes.lower import join_dispatches

    kernel._MOST_POLLS = 100
    join_dispatches.plan = lambda *given: [stage._replace(awaited=10**9) for stage in plan.plan(*given)]
    with pytest.raises(tq.TernqError, match="the cuda device failed"):
        replayed(tq.compile(feed_forward(width=256)[0], target="cuda"), gaussian(1, 256))


def test_a_wait_that_cannot_end_is_an_error():
    in_a_new_process(wait_for_ever)  # it loses the device
