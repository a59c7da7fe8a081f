"""Writes a GGUF file of a published shape with random Q1_0 weights: `python benchmarks/random_model.py 8B out.gguf`.

It is for timing only. Its text means nothing.
"""

import argparse

import gguf
import numpy as np

# Layers, hidden size, feed-forward size, heads, whether the head is the embedding, and the context before YaRN.
SHAPES = {
    "1.7B": (28, 2048, 6144, 16, True, 8192),
    "4B": (36, 2560, 9728, 32, True, 8192),
    "8B": (36, 4096, 12288, 32, False, 16384),
}
VOCABULARY, KV_HEADS, HEAD_SIZE = 151669, 8, 128


def write(shape, path):
    layers, hidden, inner, heads, tied, context = SHAPES[shape]
    writer, rng = gguf.GGUFWriter(path, "qwen3"), np.random.default_rng(0)
    writer.add_name(f"random weights in the shape of Bonsai {shape}")
    writer.add_block_count(layers)
    writer.add_context_length(4 * context)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(4.0)
    writer.add_rope_scaling_orig_ctx_len(context)
    letters = list(gguf.vocab.bytes_to_unicode().values())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*letters, "Ġt", *(f"Ġw{number}" for number in range(VOCABULARY - 258)), "<|end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (VOCABULARY - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["Ġ t"])
    writer.add_eos_token_id(VOCABULARY - 1)

    def matrix(name, rows, depth):
        blocks = rng.integers(0, 256, (rows, depth // 128, 18), np.uint8)
        blocks[..., :2] = np.float16(rng.uniform(0.5, 1.5, (rows, depth // 128, 1)) / depth**0.5).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType.Q1_0)

    def norm(name, size):
        writer.add_tensor(f"{name}.weight", np.float32(rng.uniform(0.5, 1.5, size)))

    for name in ["token_embd"] + ["output"] * (not tied):
        matrix(name, VOCABULARY, hidden)
    norm("output_norm", hidden)
    for block in (f"blk.{layer}" for layer in range(layers)):
        for name, size in {"attn": hidden, "ffn": hidden, "attn_q": HEAD_SIZE, "attn_k": HEAD_SIZE}.items():
            norm(f"{block}.{name}_norm", size)
        for name, count in {"q": heads, "k": KV_HEADS, "v": KV_HEADS}.items():
            matrix(f"{block}.attn_{name}", count * HEAD_SIZE, hidden)
        matrix(f"{block}.attn_output", hidden, heads * HEAD_SIZE)
        matrix(f"{block}.ffn_gate", inner, hidden)
        matrix(f"{block}.ffn_up", inner, hidden)
        matrix(f"{block}.ffn_down", hidden, inner)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path")
    write(**vars(parser.parse_args()))
