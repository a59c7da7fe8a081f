"""Compile a model's feed-forward block from its GGUF file, check it against NumPy, and print its speed."""

import argparse
import sys
import time
from pathlib import Path

import jax
import numpy as np

import ternq_iree as tq

SMALL_MODEL = Path(__file__).parents[1] / "tests" / "data" / "models" / "smollm2-2layer-Q1_0.gguf"
TOLERANCE = 0.03  # three matmuls, each on activations rounded to 8 bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help="a GGUF file (a small one from the tests)")
    parser.add_argument("--target", help="by default the best device present")
    parser.add_argument("--tokens", type=int, default=4)
    options = parser.parse_args()

    model = tq.load(options.model)
    gate, up, down = (model[f"blk.0.ffn_{name}.weight"] for name in ("gate", "up", "down"))

    def feed_forward(x: jax.Array) -> jax.Array:
        return tq.matmul(jax.nn.silu(tq.matmul(x, gate)) * tq.matmul(x, up), down)

    x = np.random.default_rng(0).standard_normal((options.tokens, gate.shape[1]), np.float32)
    compiled = tq.compile(feed_forward, x, target=options.target)
    print(f"compiled for {compiled.target} ({compiled.arch})\n{compiled.explain()}")

    gated = x.astype(np.float64) @ gate.dequantize().T
    expected = (gated / (1 + np.exp(-gated)) * (x @ up.dequantize().T)) @ down.dequantize().T
    error = np.linalg.norm(compiled(x) - expected) / np.linalg.norm(expected)
    print(f"relative error against NumPy: {error:.1e}")
    if not error < TOLERANCE:
        sys.exit(f"the error is above {TOLERANCE}")

    resident, calls, start = compiled.device_put(x), 0, time.perf_counter()
    while time.perf_counter() - start < 0.5:
        compiled(resident).block_until_ready()
        calls += 1
    print(f"{(time.perf_counter() - start) / calls * 1e6:.0f} microseconds a call, with the weights in the cache")


if __name__ == "__main__":
    try:
        main()
    except tq.TernqError as error:
        sys.exit(str(error))
