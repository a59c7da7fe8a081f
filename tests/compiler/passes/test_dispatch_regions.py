"""A decoder layer's dispatch regions, and what `explain()` says of them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import gaussian, random_weights
from test_passes import file_check

import ternq_iree as tq
from ternq_iree.cli import main
from ternq_iree.compiler import build
from ternq_iree.core.devices import device_named
from ternq_iree.core.options import Options
from ternq_iree.frontend import tracing

WEIGHTS, GAIN = [random_weights("q1_0", (256, 256), seed)[0] for seed in range(7)], gaussian(256)
SPECS = [jax.ShapeDtypeStruct(*spec) for spec in (((1, 256), "f4"), ((), "i4"), ((2, 2, 1024, 128), "f2"))]


def layer(x, position, cache):
    def turned(heads):
        return tq.nn.rope(tq.nn.rms_norm(heads, GAIN[:128]), position)

    h = tq.nn.rms_norm(x, GAIN)
    queries, keys, values = (tq.matmul(h, w).reshape(1, 2, 128) for w in WEIGHTS[:3])
    cache = tq.nn.update_cache(cache, turned(keys), values, position)
    x += tq.matmul(tq.nn.attention(turned(queries), cache, position).reshape(1, 256), WEIGHTS[3])
    h = tq.nn.rms_norm(x, GAIN)
    return x + tq.matmul(jax.nn.silu(tq.matmul(h, WEIGHTS[4])) * tq.matmul(h, WEIGHTS[5]), WEIGHTS[6]), cache


def regions(target, arch):
    return build.text_at(tracing.trace(layer, SPECS).located, Options(device_named(target, arch)), "dispatches")


@pytest.mark.parametrize(
    ("target", "arch", "prefix"),
    [("cuda", "sm_90", "CUDA"), ("vulkan-spirv", "nvidia", "VULKAN"), ("vulkan-spirv", "rdna3", "VULKAN")],
)
def test_a_decoder_layer(target, arch, prefix):
    file_check(regions(target, arch), Path(__file__).with_name("form_dispatches.check"), prefix)


def test_regions_go_back_into_opt(tmp_path, capsys):
    (path := tmp_path / "regions.mlir").write_text(regions("cuda", "sm_90"))
    assert main(["opt", str(path), "--ternq-lower-to-kernels", "--target=cuda", "--arch=sm_90"]) == 0
    assert capsys.readouterr().out.count("flow.dispatch") == 6


def test_explain_has_every_dispatch_and_marks_irees():
    def function(x):
        return jnp.tanh(jnp.flip(tq.matmul(tq.nn.rms_norm(x, GAIN), WEIGHTS[0]) + GAIN) * 2), x

    for _ in range(2):  # the second is from the cache
        explanation = tq.compile(function, np.ones((1, 256), "f4"), target="llvm-cpu").explain()
        assert [step.op for step in explanation] == ["matmul"]
        assert [(each.ops, each.is_stock) for each in explanation.dispatches] == [
            (("rms_norm", "stage"), False),
            (("matmul", "add"), False),
            (("reverse", "broadcast_in_dim", "multiply", "tanh"), False),
            ((), True),
        ]
        assert explanation.dispatches[1].reason == explanation[0].reason
        assert str(explanation).splitlines()[-1].split() == ["1", "IREE", "copy"]
