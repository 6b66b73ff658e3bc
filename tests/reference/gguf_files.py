"""Writes a Llama that transformers saved as a GGUF file, and reads one back into transformers."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType


def gguf_name(name, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return names.get_name(name, try_suffixes=(".weight", ".bias"))


def rotary_heads(name, config):
    """How many heads a Q or K matrix has; None for any other tensor."""
    keys = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
    return config.get(keys.get(name.split(".")[-2]))


def add_tokenizer(writer, folder, config, pre_tokenizer):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = {index: token for token, index in tokenizer["model"]["vocab"].items()}
    kinds = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    ids = range(config["vocab_size"])
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([tokens.get(index, f"[PAD{index}]") for index in ids])
    writer.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in ids])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_add_bos_token(settings.get("add_bos_token", False))
    writer.add_chat_template(settings["chat_template"])


def write_gguf(folder, path, type_of, *, pre_tokenizer="smollm", tensors_per_part=0):
    """`type_of` gives a matrix's type by its GGUF name: one that the gguf package can write."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_per_part)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_tokenizer(writer, folder, config, pre_tokenizer)

    for name, tensor in load_file(folder / "model.safetensors").items():
        if heads := rotary_heads(name, config):
            # GGUF turns neighbouring features together, and transformers a head's two halves.
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        stored_name = gguf_name(name, config)
        stored_type = type_of(stored_name) if tensor.dim() == 2 else Type.F32
        data = gguf.quantize(tensor.float().numpy(), stored_type)
        writer.add_tensor(stored_name, data, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stored_tensors(*parts):
    return {tensor.name: tensor for part in parts for tensor in gguf.GGUFReader(part).tensors}


@torch.no_grad()
def load_dequantized(model, tensors):
    """Gives `model` the values that the gguf package finds in `tensors`."""
    config = model.config.to_dict()
    for name, parameter in model.named_parameters():
        stored = tensors[gguf_name(name, config)]
        values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if heads := rotary_heads(name, config):
            values = values.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        parameter.copy_(values)
