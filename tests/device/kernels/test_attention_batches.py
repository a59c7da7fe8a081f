"""Attention, its cache and RoPE on batches of sequences, against float64."""

import jax
import numpy as np
import pytest
import reference
from batch_cases import DECODING, PREFILL, BatchCase
from fused_layers import WRITING
from reference import error, gaussian, same_bits
from support import need

import ternq_iree as tq
from ternq_iree.core.devices import TARGETS
from ternq_iree.core.options import Options
from ternq_iree.frontend.compiled import Compiled
from ternq_iree.runtime import detect


@pytest.mark.parametrize("case", [*DECODING, *PREFILL, pytest.param(WRITING, marks=pytest.mark.long)], ids=str)
@pytest.mark.parametrize("way", [*TARGETS, "jit"])
def test_a_layer(way, case):
    if way == "jit":
        return case.check(jax.jit(case.function))
    need(way)
    function = Compiled(case.function, Options(case.on(detect.require(way).device)))
    case.check(function)


@pytest.mark.parametrize("cache", ["float16", "int8"])
def test_a_token_has_the_same_bits_alone_and_in_any_slot(target, cache):
    case = BatchCase(8, 1, 10, 2, 64, 600, cache, units=5)
    function = Compiled(case.function, Options(case.on(detect.require(target).device)))
    before, *heads, position, slots, count = case.arguments([599, 0, 63, 64, 300, 31, 256, 511])
    together, after = map(np.asarray, function(before, *heads, position, slots, count))
    for b, slot in enumerate(slots):
        y, own = function(before[slot], *(x[b] for x in heads), position[b], None, None)
        assert same_bits(y, together[b])
        assert same_bits(own, after[slot])


def test_sequences_may_share_a_slot(target):
    """A draft gives the same as 4 tokens of one sequence, and as 4 sequences of one token."""
    case = BatchCase(1, 4, 4, 2, 64, 300)
    function, (cache, *heads, _, slots, _) = tq.compile(case.function, target=target), case.arguments([126])
    as_one = function(cache, *heads, np.int32([126]), slots, None)
    as_four = function(cache, *(x.swapaxes(0, 1) for x in heads), np.arange(126, 130), slots.repeat(4), None)
    assert same_bits(np.asarray(as_four[0]).swapaxes(0, 1), as_one[0])
    assert same_bits(as_four[1], as_one[1])


def test_a_lone_sequence_takes_a_slot_and_a_count(target):
    def lone(cache, *arguments):
        y, cache = case.function(cache, *(x[0] for x in arguments))
        return y[None], cache

    case = BatchCase(1, 3, 2, 1, 64, 70)
    case.check_call(tq.compile(lone, target=target), *case.arguments([62], [1], [2]))


@pytest.mark.parametrize("symbolic", ["sequences", "tokens", "slots"])
def test_symbolic_sizes(target, symbolic):
    """The context is long enough to be split."""

    def with_own_slots(cache, *arguments):
        return case.function(cache, *arguments[:4], None, arguments[5])

    case, [size] = BatchCase(3, 2, 2, 1, 64, 300), jax.export.symbolic_shape("n")
    shapes = [list(x.shape) for x in case.arguments()]
    for shape in {"sequences": shapes[1:], "tokens": shapes[1:4], "slots": shapes}[symbolic]:
        shape[symbolic == "tokens"] = size
    examples = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, case.arguments(), strict=True)]
    function = tq.compile(with_own_slots if symbolic == "slots" else case.function, *examples, target=target)
    for count in (1, 3, 11):
        if symbolic == "slots":
            sized = case._replace(sequences=count, spare_slots=0)
            sized.check_call(function, *sized.arguments(slots=np.arange(count)))
        else:
            sized = case._replace(**{symbolic: count if symbolic == "tokens" else min(count, 2)})
            sized._replace(spare_slots=case.slots - sized.sequences).check(function)


def turned(x, positions):
    return reference.rope(x, positions, 1e4 ** (-np.arange(32) / 32))


def test_rope_takes_each_sequences_position_or_each_tokens(target):
    x, firsts, each = (
        gaussian(2, 3, 4, 2, 64),
        np.arange(6).reshape(2, 3) * 50,
        np.arange(24).reshape(2, 3, 4) ** 2 % 97,
    )
    forms = [7, firsts, firsts[:1], each]
    results = tq.compile(lambda x, forms: [tq.nn.rope(x, form) for form in forms], target=target)(x, forms)
    for y, form in zip(results, forms, strict=True):
        positions = form if np.ndim(form) == 3 else np.broadcast_to(form, (2, 3))[..., None] + np.arange(4)
        assert error(y, turned(x.reshape(-1, 2, 64), positions.ravel()).reshape(x.shape)) <= 1e-6


def test_rope_may_cut_the_tokens_into_other_sequences_than_attention(target):
    def attend(q, cache, position):
        forms = (
            tq.nn.rope(q, 5),
            tq.nn.rope(q.reshape(3, 2, 1, 64), np.int32([5, 7, 9])),
            tq.nn.rope(q, np.arange(5, 11)),
        )
        return [tq.nn.attention(x.reshape(2, 3, 1, 64), cache, position) for x in forms]

    q, cache, position = gaussian(6, 1, 64), gaussian(2, 2, 1, 9, 64).astype(np.float16), np.int32([6, 2])
    sequences = zip(turned(q, np.arange(5, 11)).reshape(2, 3, 1, 64), cache, position, strict=True)
    expected = np.stack([reference.attention(x, *slot, first) for x, slot, first in sequences])
    assert all(error(y, expected) <= 1e-5 for y in tq.compile(attend, target=target)(q, cache, position))


def test_vmap_keeps_a_heads_norm_in_attentions_dispatch():
    def attend(q, gain):
        return tq.nn.attention(tq.nn.rope(tq.nn.rms_norm(q, gain), 3), cache, 3)

    q, gains, cache = gaussian(3, 2, 1, 64), gaussian(3, 64, seed=2), gaussian(2, 1, 9, 64).astype(np.float16)
    for gain, axis in ((gains, 0), (gains[0], None)):
        function = tq.compile(jax.vmap(attend, (0, axis)), target="llvm-cpu")
        normed = reference.rms_norm(q, gain.reshape(-1, 1, 1, 64), 1e-6)
        expected = np.stack([reference.attention(turned(x, np.arange(3, 5)), *cache, 3) for x in normed])
        assert error(function(q, gain), expected) <= 1e-5
    assert "norm_rope_attention_1x64" in [dispatch.kernel for dispatch in function.explain().dispatches]


def step(cache, q, k, position, slots=None):
    cache = tq.nn.update_cache(cache, tq.nn.rope(k, position), k, position, slots=slots)
    return tq.nn.attention(tq.nn.rope(q, position), cache, position, slots=slots), cache


@pytest.mark.parametrize(
    "batched",
    [step, jax.vmap(step), jax.vmap(jax.vmap(step))],
    ids=["axes", "vmap", "vmap-of-vmap"],
)
def test_more_batch_axes_and_vmap_reach_the_kernels(target, batched):
    cache, position = gaussian(2, 3, 2, 1, 20, 64).astype(np.float16), np.int32([[0, 18, 7], [3, 3, 11]])
    q, k = gaussian(2, 3, 2, 4, 64, seed=2), gaussian(2, 3, 2, 1, 64, seed=3)
    function = tq.compile(batched, target=target, donate_argnums=0)
    y, after = map(np.asarray, function(cache.copy(), q, k, position))
    kernels = ["rope_cache_1x64", "rope_attention_4x64"] if target == "llvm-cpu" else ["cache_rope_attention_4x64"]
    assert [d.kernel for d in function.explain().dispatches if not d.is_stock] == kernels
    for at in np.ndindex(2, 3):
        places = position[at] + np.arange(2)
        cache[at][:, 0, places] = turned(k[at], places)[:, 0], k[at][:, 0]
        assert error(y[at], reference.attention(turned(q[at], places), *after[at], position[at])) <= 1e-5
    assert error(after, np.float64(cache)) <= 1e-4


@pytest.mark.parametrize("axes", [(0, 1, None, 0, 0), (None, 0, 0, None, 0), (1, None, None, None, None)], ids=str)
def test_vmap_over_some_arguments_gives_what_a_loop_gives(axes):
    def attend(cache, q, k, position, slots):
        return step(cache, q, k, position, slots), tq.nn.attention(q, cache[:2], position)

    arguments = gaussian(3, 3, 2, 1, 9, 64).astype(np.float16), gaussian(3, 2, 2, 2, 64), gaussian(3, 2, 2, 1, 64)
    arguments += np.int32([[0, 7], [4, 4], [6, 1]]), np.int32([[2, -1], [3, 0], [1, 2]])
    given = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(arguments, axes, strict=True)]
    results = jax.tree.leaves(tq.compile(jax.vmap(attend, axes), target="llvm-cpu")(*given))
    for call in range(3):
        own = [x[0 if axis is None else call] for x, axis in zip(arguments, axes, strict=True)]
        for actual, expected in zip(results, jax.tree.leaves(jax.jit(attend)(*own)), strict=True):
            assert error(np.asarray(actual)[call], np.float64(expected)) <= 1e-4


def test_a_batch_has_the_gradients_of_its_sequences_and_padding_has_none():
    def loss(q, k, position, slots):
        return (step(np.zeros((3, 2, 1, 6, 64), np.float16), q, k, position, slots)[0] * weights).sum()

    def own_loss(q, k):
        turned = [tq.nn.rope(x, 0) for x in (q, k)]
        return (jax.nn.dot_product_attention(*turned, k, is_causal=True) * weights[::2]).sum()

    q, k, weights = gaussian(3, 4, 2, 64), gaussian(3, 4, 1, 64, seed=2), gaussian(3, 4, 2, 64, seed=3) * 1e-9
    q[1] = k[1] = np.nan
    gradients = jax.jit(jax.grad(loss, (0, 1)))(q, k, np.int32([0, 0, 0]), np.int32([2, -1, 0]))
    for actual, expected in zip(gradients, jax.jit(jax.grad(own_loss, (0, 1)))(q[::2], k[::2]), strict=True):
        assert error(actual[::2], np.float64(expected)) <= 1e-3
        assert not np.asarray(actual[1]).any()


@pytest.mark.long
def test_a_cache_of_more_than_4_gb(target):
    shape, q, k = (34, 2, 8, 32768, 128), gaussian(2, 2, 8, 128), gaussian(2, 2, 8, 128, seed=2)
    arguments = q, k, np.int32([0, 0]), np.int32([33, 1])  # 4 GB apart
    if (device := detect.require(target).device).is_spirv:
        with pytest.raises(tq.TernqError, match="at most 2147483648 bytes, got 34 slots"):
            tq.compile(step, jax.ShapeDtypeStruct(shape, np.float16), *arguments, target=target, arch=device.arch)
        return
    y, after = map(
        np.asarray, tq.compile(step, target=target, donate_argnums=0)(np.zeros(shape, np.float16), *arguments)
    )
    for b, slot in enumerate((33, 1)):
        assert same_bits(after[slot, 1, :, :2], np.float16(k[b]).swapaxes(0, 1))
        queries = reference.rope(q[b], np.arange(2), 1e4 ** (-np.arange(64) / 64))
        assert error(y[b], reference.attention(queries, *after[slot, :, :, :2], 0)) <= 1e-5


X, CACHE = gaussian(2, 3, 2, 64), np.zeros((4, 2, 2, 8, 64), np.float16)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tq.nn.attention(X, CACHE, [0, 0]), r"without slots=, .* must be the batch's, \[2\]; got .*\[4, 2"),
        (lambda: tq.nn.attention(X[0], CACHE, 0), "without slots="),
        (lambda: tq.nn.attention(X, CACHE[0], 0, slots=[0, 0]), r"with slots=, a cache is \[slots, 2"),
        (lambda: tq.nn.attention(X, CACHE, [0, 0, 0], slots=[0, 1]), r"position must .* each of \[2\] sequences"),
        (lambda: tq.nn.attention(X[0], CACHE[0], [0, 1, 2]), "position must be one integer, as there is one"),
        (lambda: tq.nn.attention(X, CACHE, 0, slots=[0, 4]), r"slots must be from -1 to 3, got \[0, 4\]"),
        (lambda: tq.nn.attention(X, CACHE, 0, slots=np.int32([-2, 0])), "slots must be from -1 to 3"),
        (lambda: tq.nn.attention(X, CACHE, 0, slots=[True, False]), "slots must be of integers"),
        (lambda: tq.nn.update_cache(CACHE[:2], X, X, 0, count=[1, 4]), "count must be from 0 to 3"),
        (lambda: tq.nn.update_cache(CACHE[:2], X, X[:1], 0), "keys and values of one shape"),
        (lambda: tq.nn.rope(X, [0, 1, 2]), r"each of \[2\] sequences, or one for each of 2 x 3 tokens, got \(3,\)"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(tq.TernqError, match=cause):
        call()


def test_the_sequences_and_their_length_cannot_both_be_symbolic():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 64"), np.float32)
    with pytest.raises(tq.TernqError, match="cannot both be symbolic, got b and t"):
        tq.compile(lambda x: tq.nn.rope(x, 0), x, target="llvm-cpu")
