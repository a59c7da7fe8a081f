"""cuBLAS on dense float16 weights, timed as `ternq-iree bench` times ours: `python benchmarks/cublas.py M...`.

It needs PyTorch with CUDA, and prints microseconds for each M as JSON.
"""

import json
import sys

import torch

from ternq_iree.bench.timing import median_seconds

ROWS, DEPTH, COPIES, CHAIN = 17408, 5120, 2, 24


def microseconds(weights: list[torch.Tensor], tokens: int) -> float:
    x = torch.randn(tokens, DEPTH, dtype=torch.float16, device="cuda")
    expected = x.float() @ weights[-1].float().T
    x @ weights[0].T  # cuBLAS allocates its workspace here, outside the graph
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for number in range(CHAIN):
            y = x @ weights[number % COPIES].T
    seconds = median_seconds(graph.replay, torch.cuda.synchronize, 0.1)
    assert torch.linalg.norm(y - expected) < 1e-3 * torch.linalg.norm(expected)
    return seconds / CHAIN * 1e6


if __name__ == "__main__":
    copies = [torch.randn(ROWS, DEPTH, dtype=torch.float16, device="cuda") / 50 for _ in range(COPIES)]
    print(json.dumps({tokens: microseconds(copies, int(tokens)) for tokens in sys.argv[1:]}))
