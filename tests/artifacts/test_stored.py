"""Artifacts that earlier releases wrote. Never write these fixtures again: users have such folders."""

import numpy as np
import pytest
from reference import error, gaussian, random_weights
from support import DATA, need

from ternq_iree.llm import Model
from ternq_iree.runtime import load_artifact


@pytest.mark.parametrize("target", ["llvm-cpu", "vulkan-spirv"])
def test_version_1(target):
    need(target)
    artifact, x = load_artifact(DATA / "artifacts/v1.ternq", target=target), gaussian(19, 256)
    expected = x @ np.float64(random_weights("tq1_0", (40, 256))[1].T)
    assert error(artifact["any"](x), expected) <= 1e-5
    updated = artifact["step"](np.zeros((4, 40), np.float32), x[:2])["cache"]
    assert error(updated, np.pad(expected[:2], ((1, 1), (0, 0)))) <= 1e-5


def test_a_model_of_version_1():
    need("llvm-cpu", "x86-64")
    model, recorded = (
        Model.load(DATA / "artifacts/model-v1.ternq"),
        np.load(DATA / "models/qwen3-random-Q1_0.logits.npz"),
    )
    assert error(model.logits(recorded["tokens"]), recorded["logits"]) <= 0.06
    best = model.tokenizer.decode([recorded["logits"][-1].argmax()])
    assert model.generate(recorded["tokens"], temperature=0, max_tokens=1) == best
