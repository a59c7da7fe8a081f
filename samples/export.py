"""Saves a feed-forward block for any number of tokens. `samples/deploy.py` runs it without JAX or the compiler."""

import argparse

import jax
import numpy as np

import ternq_iree as tq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="where the artifact goes")
parser.add_argument("--target", nargs="+", default=["llvm-cpu"], help="none has to be present")
parser.add_argument("--arch", nargs="+")
options = parser.parse_args()

rng = np.random.default_rng(0)
up, down = (tq.quantize(rng.choice([-1.0, 1.0], shape) / 16, "q1_0") for shape in ((1024, 256), (256, 1024)))


def block(x):
    return tq.matmul(jax.nn.relu(tq.matmul(x, up)), down)


example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 256"), np.float32)
tq.compile(block, example, target=options.target, arch=options.arch).save(options.folder)
print(f"saved {options.folder}")
