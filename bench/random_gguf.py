"""Writes a GGUF file of random f16 weights and no vocabulary, in the shapes of a Llama's
config.json. llama-quantize then makes the files that Snell and llama.cpp are both timed on."""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    result = {"token_embd": (config["vocab_size"], width), "output_norm": (width,)}
    if not config["tie_word_embeddings"]:
        result["output"] = result["token_embd"]
    for i in range(config["num_hidden_layers"]):
        result |= {f"blk.{i}.{name}": shape for name, shape in layer.items()}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the config.json")
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    config = json.loads((options.folder / "config.json").read_bytes())

    writer = gguf.GGUFWriter(options.file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    # Of a prime length, so that rows differ.
    values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    for name, shape in shapes(config).items():
        data = np.resize(values, shape) if len(shape) == 2 else np.ones(shape, np.float32)
        writer.add_tensor(f"{name}.weight", data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
