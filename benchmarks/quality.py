"""What rounding activations costs a trained model: `python benchmarks/quality.py smollm2-dt3.gguf`.

The file is made if it is missing. Each int8 kernel family's logits are held against those of `precision="exact"`. The
controls are the exact path again, and the exact path on activations rounded to Q8_0, as llama.cpp rounds them.
"""

import argparse
import dataclasses
import os
import types
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import jax.numpy as jnp
import numpy as np
import widened_smollm

import ternq_iree as tq
from ternq_iree.formats import FORMATS
from ternq_iree.kernels.choice import FAMILIES
from ternq_iree.kernels.problem import Matmul
from ternq_iree.llm import Model, architectures, decoder
from ternq_iree.runtime import detect

WINDOW = 512
TOPICS = "execmodel", "objects", "naming", "exceptions", "compound", "types"  # prose from Python's own manual


def through_q8_0(x, w, **_):
    groups = x.reshape(len(x), -1, 32)
    step = jnp.maximum(jnp.abs(groups).max(-1, keepdims=True) / 127, 1e-30)
    rounded = jnp.round(groups / step) * step.astype(jnp.float16).astype(jnp.float32)
    return tq.matmul(rounded.reshape(x.shape), w, precision="exact")


def as_one_bit(w):
    """DT3 as Q1_0 with four times the K: a ternary plane is the mean of two binary ones."""
    blocks, parts = np.frombuffer(w.to_bytes(), np.uint8).reshape(-1, 56), []
    for other in FORMATS["dt3"].planes:
        single = blocks.copy()
        single[:, other.scale_offset : other.scale_offset + 2] = 0
        plane = np.asarray(tq.from_bytes(single, "dt3", w.shape)).reshape(-1, 128)
        half, coin = np.abs(plane).max(1, keepdims=True) / 2, np.random.default_rng(0).choice([-1, 1], plane.shape)
        parts += [(np.where(plane, np.sign(plane), side * coin) * half).reshape(w.shape) for side in (1, -1)]
    return tq.quantize(np.hstack(parts), "q1_0")


def log_probabilities(model, windows):
    return np.concatenate([jax.nn.log_softmax(model.logits(window[:-1])) for window in windows])


def patched(matmul):
    """The decoder with another matmul."""
    jax.clear_caches()
    return mock.patch.object(decoder, "tq", types.SimpleNamespace(matmul=matmul, take=tq.take, nn=tq.nn))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--target")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "quantizing")
    if not options.model.exists():
        widened_smollm.write(options.model)
    device = detect.resolve_device(options.target, None)

    def load(**settings):
        return Model.load(
            options.model, target=device.target, context=WINDOW, type_ids=widened_smollm.TYPE_IDS, **settings
        )

    ids = load().tokenizer.encode(" ".join(" ".join(topics[name] for name in TOPICS).split()))
    windows = np.reshape(ids[: options.windows * (WINDOW + 1)], (options.windows, -1))
    exact, wanted = log_probabilities(load(precision="exact"), windows), windows[:, 1:].reshape(-1)

    def report(name, model):
        found = log_probabilities(model, windows)
        divergence = (np.exp(exact) * (exact - found)).sum(1, np.float64)
        print(
            f"{name:22} KL {divergence.mean():.5f} +- {divergence.std() / len(divergence) ** 0.5:.5f}"
            f"  top-1 {(found.argmax(1) == exact.argmax(1)).mean():.2%}"
            f"  perplexity {np.exp(-found[np.arange(len(wanted)), wanted].mean()):.2f}",
            flush=True,
        )

    report("exact, again", load(precision="exact"))
    with patched(through_q8_0):
        report("Q8_0 activations", load())
    jax.clear_caches()
    for name, family in FAMILIES.items():
        refusals = [family.refusal(Matmul(FORMATS[each], 768, 768, 32), device) for each in ("dt3", "q1_0")]
        if "float" in name or all(refusals):
            continue
        if not refusals[0]:
            report(name, load(kernel=name))
        elif device.is_cpu:  # the GPUs' 1-bit family gives the integers of their other ones
            with (
                patched(lambda x, w, **how: tq.matmul(jnp.tile(x, w.shape[1] // x.shape[1]), w, **how)),
                one_bit_weights(),
            ):
                report(f"{name}, as 1-bit", load())
            jax.clear_caches()


def one_bit_weights():
    def read(*arguments, real=architectures.read):
        config, weights = real(*arguments)
        layers = [{name: as_one_bit(w) if w.ndim == 2 else w for name, w in layer.items()} for layer in weights.layers]
        return config, dataclasses.replace(weights, layers=layers)

    return mock.patch.object(architectures, "read", read)


if __name__ == "__main__":
    main()
