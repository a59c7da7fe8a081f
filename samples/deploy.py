"""Runs the artifact of `samples/export.py`, and checks it against NumPy. It needs only this:

pip install 'iree-base-runtime==3.14.*' && pip install --no-deps .
"""

import argparse

import numpy as np

from ternq_iree.runtime import load_artifact

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--target", help="by default the first of the artifact's that this machine has")
options = parser.parse_args()

block = load_artifact(options.folder, target=options.target)["main"]

rng = np.random.default_rng(0)
up, down = (rng.choice([-1.0, 1.0], shape) / 16 for shape in ((1024, 256), (256, 1024)))
for tokens in (1, 7, 40, 600):
    x = rng.standard_normal((tokens, 256), np.float32)
    expected = np.maximum(x @ up.T, 0) @ down.T
    error = np.linalg.norm(block(x) - expected) / np.linalg.norm(expected)
    print(f"{block.target} ({block.arch}), {tokens} tokens: error {error:.1e}")
