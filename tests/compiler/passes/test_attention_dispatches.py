"""A batch of sequences takes the dispatches that one sequence takes."""

import jax
import numpy as np
import pytest
from dispatch_lists import dispatches, floats, packed

import ternq_iree as tq

WEIGHTS = [packed(rows, 4096) for rows in (4096, 1024, 1024, 4096)]


def layer(x, cache, position, slots, count, weights, gains):
    def heads(x, w):
        return tq.matmul(x, w).reshape(*x.shape[:-1], -1, 128)

    q, k, v = (heads(normed, w) for normed in [tq.nn.rms_norm(x, gains[0])] for w in weights[:3])
    q, k = (tq.nn.rope(tq.nn.rms_norm(each, gains[1]), position) for each in (q, k))
    cache = tq.nn.update_cache(cache, k, v, position, slots=slots, count=count)
    attended = tq.nn.attention(q, cache, position, slots=slots, precision="float16")
    return x + tq.matmul(attended.reshape(x.shape), weights[3]), cache


def kinds(batch, tokens, target, arch):
    """Of the layer's dispatches. Whether the context is split, and so joined, depends on the shape."""
    numbers = jax.ShapeDtypeStruct(batch, np.int32)
    cache = floats(*(64,) * len(batch), 2, 8, 4096, 128, dtype=np.float16)
    given = floats(*batch, tokens, 4096), cache, numbers, *(numbers if batch else None,) * 2
    found = dispatches(layer, *given, WEIGHTS, [floats(4096), floats(128)], target=target, arch=arch)
    return [name.removeprefix("join_") for name in found]


@pytest.mark.parametrize(("target", "arch"), [("cuda", "sm_90"), ("vulkan-spirv", "nvidia"), ("llvm-cpu", "avx2")])
@pytest.mark.parametrize(("sequences", "tokens"), [(1, 1), (8, 1), (64, 1), (1, 8), (1, 512)])
def test_a_layer(sequences, tokens, target, arch):
    batched = kinds((sequences,), tokens, target, arch)
    writes = tokens <= 8 and (target == "cuda" or (target == "vulkan-spirv" and sequences <= 8))
    alone = kinds((), sequences * tokens, target, arch)
    if writes and sequences > 8:  # one sequence of so many tokens is a prefill
        at = alone.index("norm_rope_cache_8x128")
        alone[at : at + 2] = [f"cache_{alone[at + 1]}"]
    assert batched == alone
    if writes:
        assert [name for name in batched if "cache" in name] == ["cache_norm_rope_attention_32x128"]
    else:
        assert {"norm_rope_cache_8x128", "norm_rope_attention_32x128"} <= set(batched)


def test_an_update_that_is_read_before_attention_keeps_its_dispatch():
    def attend(q, k, cache):
        cache = tq.nn.update_cache(cache, k, k, 5)
        return tq.nn.attention(q * cache[0, 0, 5], cache, 5)

    given = floats(1, 4, 64), floats(1, 2, 64), floats(2, 2, 20, 64, dtype=np.float16)
    assert "cache_2x64" in dispatches(attend, *given, target="vulkan-spirv", arch="nvidia")
