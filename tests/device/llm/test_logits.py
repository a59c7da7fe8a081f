"""Whole models against llama.cpp's and transformers' recorded logits, and against a float64 decoder."""

import functools

import numpy as np
import pytest
from device.llm.by_hand import decoded, prefilled
from device.llm.made_up import decoder_logits, write_model
from device.llm.tiny import parts_of
from reference import LOW_BIT, error
from support import DATA

import ternq_iree as tq
from ternq_iree.llm import Model

MODELS = DATA / "models"
LLAMA_CPP_BOUND = 0.06  # see the data's README
OTHER_GPUS = {"metal-spirv": "apple-m", "rocm": "gfx1100", "cuda": "sm_90"}


@functools.cache
def model_of(name, target, context=128, **options):
    return Model.load(MODELS / name, target=target, context=context, **options)


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.gguf")), ids=lambda path: path.stem)
def test_logits_match_llama_cpps(path, target):
    recorded = np.load(path.with_suffix(".logits.npz"))
    bound = 0.05 if path.name.startswith(("qwen35", "qwen3moe")) else LLAMA_CPP_BOUND
    context = 128 if len(recorded["tokens"]) <= 128 else 256
    assert error(model_of(path.name, target, context).logits(recorded["tokens"]), recorded["logits"]) <= bound


def test_decoding_agrees_with_prefill_and_is_replayed(target):
    parts = parts_of(MODELS / "qwen3-random-Q1_0.gguf", 128, target=target)
    recorded = np.load(MODELS / "qwen3-random-Q1_0.logits.npz")
    model, engine, tokens = Model(parts), parts[0], recorded["tokens"]
    one_by_one, after_prefill = decoded(prefilled(engine), tokens), decoded(prefilled(engine, tokens[:33]), tokens[33:])
    assert error(one_by_one, recorded["logits"]) <= LLAMA_CPP_BOUND
    # Larger batches sum in another order, which moves a few activations to the next int8 step.
    assert error(one_by_one, model.logits(tokens)) <= 0.02
    assert error(after_prefill, one_by_one[33:]) <= 0.02
    assert np.array_equal(one_by_one[:8], model.logits(tokens[:8]))
    assert engine.function("decode1")._latest.program._record is not None


def test_a_bitnet_folder_matches_transformers():
    recorded = np.load(MODELS / "bitnet-random.logits.npz")
    exact, rounded = (
        model_of("bitnet-random", None, precision=p).logits(recorded["tokens"]) for p in ("exact", "int8")
    )
    assert error(exact, recorded["logits"]) <= 1e-3  # the cache is float16
    assert error(rounded, recorded["logits"]) <= error(recorded["rounded_logits"], recorded["logits"])


@pytest.mark.parametrize("name", LOW_BIT)
def test_each_format_in_each_architecture_rotated_or_not(name, tmp_path):
    number, tokens = LOW_BIT.index(name), np.arange(8) * 7
    architecture = ("qwen3", "llama", "bitnet-b1.58")[number % 3]
    path, dense = write_model(tmp_path / "model.gguf", architecture, name, rotated=number % 2 == 1)
    expected = decoder_logits(architecture, dense, tokens)
    for precision, bound in (("exact", 1e-3), ("int8", 0.05)):
        model = Model.load(path, precision=precision, type_ids={"dt3": 200})
        assert error(model.logits(tokens), expected) <= bound


@pytest.mark.parametrize("target", OTHER_GPUS)
def test_it_compiles_for_other_gpus(target):
    engine = parts_of(MODELS / "qwen3-random-Q1_0.gguf", 256, target=target, arch=OTHER_GPUS[target])[0]
    for name in ("decode1", "prefill512"):
        assert len(engine.function(name).explain()) >= 10
    if target == "cuda":  # besides the embedding, the head and top-k, a layer is 6 dispatches
        assert engine.function("decode1").ir("kernels").count("flow.dispatch") == 2 * 6 + 3
        # Our own JAX code: the batch's slot and count, and for `decode` the choice of a token too.
        dispatches = [engine.function(name).explain().dispatches for name in ("prefill512", "decode1")]
        fusions = [sum(each.kernel.startswith("fusion") for each in own) for own in dispatches]
        assert 0 < fusions[0] <= 2 and fusions[1] <= 8


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3-random-Q1_0", "qwen35-hadamard-Q2_0", "qwen3moe-random-Q2_0"])
@pytest.mark.parametrize("target", OTHER_GPUS)
def test_a_group_of_prompts_compiles_for_other_gpus(target, name):
    engine = parts_of(MODELS / f"{name}.gguf", 256, slots=9, target=target, arch=OTHER_GPUS[target])[0]
    assert len(engine.function("prefill8x32").explain()) >= 10


@pytest.mark.parametrize(
    ("architecture", "change", "cause"),
    [
        ("qwen3next", {}, "'qwen3next' is not supported; Model runs qwen3, qwen3moe, qwen35, qwen35moe, llama, bitnet"),
        ("bitnet", {}, "'bitnet' is not supported"),
        ("llama", {"blk.0.attn_q.bias": np.zeros(256, "f")}, "no tensor 'blk.0.attn_q.bias'"),
        ("llama", {"llama.feed_forward_length": 512}, r"ffn_gate.weight is \[256, 256\].*\[512, 256\]"),
        ("llama", {"llama.block_count": 10**9}, "layers of llama need more"),
        ("llama", {"llama.attention.head_count": [2, 2]}, "head_count must be one positive int"),
        ("llama", {"llama.rope.scaling.type": "longrope", "llama.rope.scaling.factor": 2.0}, "'longrope'"),
    ],
)
def test_other_models_are_refused_by_name(architecture, change, cause, tmp_path):
    path, _ = write_model(tmp_path / "model.gguf", architecture, "q1_0", changes=change)
    with pytest.raises(tq.TernqError, match=cause):
        Model.load(path)
