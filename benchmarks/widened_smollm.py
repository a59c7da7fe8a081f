"""SmolLM2-135M-Instruct as a GGUF file in DT3, a trained model that keeps some sense in a format of ours.

Its hidden size of 576 is no multiple of 128, so zeros widen it to 768 and its heads from 9 to 12. Scaling the norms'
gains and epsilon then leaves its function as it was.
"""

import json
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np

import ternq_iree as tq

NAME, TYPE_IDS = "HuggingFaceTB/SmolLM2-135M-Instruct", {"dt3": 200}
WIDER, HEAD_SIZE = {576: 768, 192: 256}, 64


def write(path, format="dt3"):
    folder = Path(huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"]))
    source, writer = tq.load(folder), gguf.GGUFWriter(path, "llama")
    config, words = source.metadata, json.loads((folder / "tokenizer.json").read_bytes())
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(768)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(12)
    writer.add_head_count_kv(4)
    writer.add_layer_norm_rms_eps(0.75 * config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(words["model"]["vocab"], key=words["model"]["vocab"].get))
    writer.add_token_merges(words["model"]["merges"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for stored, weights in source.items():
        name, dense = names.get_name(stored, [".weight"]), np.asarray(weights, np.float32)
        dense = np.pad(dense, [(0, WIDER.get(size, size) - size) for size in dense.shape])
        if dense.ndim == 1:
            writer.add_tensor(name, dense * np.float32(0.75**0.5))
            continue
        if "attn_q" in name or "attn_k" in name:  # GGUF's llama turns neighbouring pairs
            dense = dense.reshape(-1, 2, HEAD_SIZE // 2, 768).swapaxes(1, 2).reshape(dense.shape)
        packed = tq.quantize(dense, "q8_0" if name.startswith("token_embd") else format)
        type_id = TYPE_IDS.get(packed.format) or gguf.GGMLQuantizationType[packed.format.upper()]
        writer.add_tensor(name, np.frombuffer(packed.to_bytes(), np.int8), dense.shape, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
