"""A tiny random Llama in a folder. Every test keeps its sizes, so that they share their kernels."""

import os
import shutil

import pytest
from tiny_llama import BUILD, CALL, CONTEXT, DEVICE, EOS, TEMPLATE, random_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte, an EOS, and one that is a whole call of a tool."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    result = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    result.add_special_tokens(["<end>"])
    result.add_tokens([CALL])
    return result


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return random_model("llama", vocab_size=258, eos_token_id=EOS, **sizes, **heads)


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, model, tokenizer):
    os.environ["SNELL_CACHE_DIR"] = str(BUILD / "test-cache")
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return [folder, "--device", DEVICE, "--threads", 1, "--context", CONTEXT]


@pytest.fixture
def own_arguments(tmp_path, arguments):
    """Those for a copy of the folder in `tmp_path`, which the test may change."""
    shutil.copytree(arguments[0], tmp_path, dirs_exist_ok=True)
    return [tmp_path, *arguments[1:]]
