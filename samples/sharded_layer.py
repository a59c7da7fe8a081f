"""A feed-forward block over several devices: the first matrix is split by rows and the second along K.

Weights never move, and one sum of the activations joins the parts. It runs on CPU devices, two in each process. For
several processes, start each with --coordinator HOST:PORT --processes COUNT --process NUMBER.
"""

import argparse

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ternq_iree as tq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
options = parser.parse_args()

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
if options.coordinator:
    jax.distributed.initialize(
        options.coordinator, options.processes, options.process, coordinator_bind_address=options.coordinator
    )
mesh = Mesh(jax.devices(), "model")


def place(value, *axes):
    return jax.device_put(value, NamedSharding(mesh, PartitionSpec(*axes)))


@jax.jit
def block(x, up, down):
    return tq.matmul(jax.nn.relu(tq.matmul(x, up)), down)


rng = np.random.default_rng(0)
up, down = (tq.quantize(rng.choice([-1.0, 1.0], shape), "q1_0") for shape in ((2048, 512), (512, 2048)))
x = rng.standard_normal((4, 512), np.float32)

by_rows, along_k = place(up, "model"), place(down, None, "model")
y = block(place(x), by_rows, along_k).addressable_data(0)

expected = np.maximum(x @ up.dequantize().T, 0) @ down.dequantize().T
leaf = jax.tree.leaves(by_rows)[0]
print(
    f"{mesh.size} devices in {jax.process_count()} processes, "
    f"each with {leaf.addressable_data(0).size / leaf.size:.0%} of the weights: "
    f"error {np.linalg.norm(y - expected) / np.linalg.norm(expected):.1e}"
)
