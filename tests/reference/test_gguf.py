"""GGUF files end to end, against transformers and against llama.cpp's own tools."""

import json
import os
import re
import shutil
import subprocess
from pydoc_data.topics import topics

import pytest
import torch
from gguf_files import Type, load_dequantized, stored_tensors, write_gguf
from harness import BUILD, DEVICE, deviation, reference_logits, snell_json, snell_logits
from huggingface_hub import snapshot_download
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM

# English that every Python has: chapters of its reference, with a line for each paragraph.
CHAPTERS = "\n\n".join(topics[name] for name in ["objects", "execmodel", "exceptions", "types"])
TEXT = "\n".join(" ".join(paragraph.split()) for paragraph in CHAPTERS.split("\n\n"))
BOS, EOS = 0, 1
VOCABULARY = 288
# More than one run of the program that scores.
CONTEXT = 520

needs_llama_cpp = [
    pytest.mark.skipif(
        os.environ.get("SNELL_TEST_MODELS") != "whole",
        reason="takes minutes; set SNELL_TEST_MODELS=whole",
    ),
    pytest.mark.skipif(
        not (shutil.which("llama-quantize") and shutil.which("llama-perplexity")),
        reason="llama.cpp's llama-quantize and llama-perplexity are not on PATH",
    ),
]


def each_with_llama_cpp(names):
    cases = [pytest.param(name, marks=needs_llama_cpp) for name in names.split()]
    return pytest.mark.parametrize("name", cases)


def llama_cpp(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def quantize(source, path, name, *, pure):
    """`name` is one of llama.cpp's mixes or, if `pure`, the type of every matrix."""
    flags = []
    if pure:
        flags = ["--tensor-type", f".*={name}", "--token-embedding-type", name]
        flags += ["--output-tensor-type", name]
    llama_cpp("llama-quantize", *flags, source, path, "Q8_0" if pure else name, 1)
    return path


@torch.no_grad()
def save_random_llama(folder, width):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [TEXT], VOCABULARY, show_progress=False, special_tokens=["<s>", "</s>"]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"add_bos_token": True, "chat_template": "{{ bos_token }}{{ messages[0].content }}:"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 3 // 2,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 1.5 / width**0.5)
    model.save_pretrained(folder)
    return model, tokenizer


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A folder with a GGUF file in two parts, whose matrices are each of another type."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("mixed")
    model, tokenizer = save_random_llama(source, 64)
    types = {
        "token_embd": Type.Q5_0,
        "attn_q": Type.Q4_0,
        "attn_k": Type.Q8_0,
        "attn_v": Type.F16,
        "attn_output": Type.BF16,
        "ffn_gate": Type.MXFP4,
        "ffn_up": Type.Q4_1,
        "ffn_down": Type.F32,
        "output": Type.Q5_1,
    }
    write_gguf(
        source,
        folder / "tiny.gguf",
        lambda name: types[name.split(".")[-2]],
        pre_tokenizer="gpt-2",
        tensors_per_part=8,
    )
    parts = sorted(folder.iterdir())
    assert len(parts) == 2
    load_dequantized(model, stored_tensors(*parts))
    return folder, model, tokenizer


def test_no_kernel_of_a_q8_0_file_deviates_with_int8_activations(tmp_path):
    # A width of 64 is too small to show the fault.
    save_random_llama(tmp_path, 576)
    write_gguf(tmp_path, tmp_path / "q8.gguf", lambda name: Type.Q8_0, pre_tokenizer="gpt-2")
    options = ["--device", DEVICE, "--context", "32", "--activations", "int8", "--search", "3"]
    options += ["--max-batch", "1", "--no-speculation"]
    # In the shared cache, kernels that have results already would not be checked.
    environment = os.environ | {"SNELL_CACHE_DIR": str(tmp_path / "cache")}
    command = [BUILD / "snell", "tune", tmp_path / "q8.gguf", *options, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert json.loads(result.stdout)["decode"]["first_seconds"] > 0
    assert "deviates" not in result.stderr


def in_f32(command, model, *flags):
    options = ("--device", DEVICE, "--dtype", "f32", "--context", CONTEXT)
    return snell_json(command, model, *options, *flags)


def test_the_file_gives_the_tokens_the_prompt_and_the_answer(mixed):
    folder, model, tokenizer = mixed
    question = "Is the object mutable? Déjà vu."
    assert snell_json("tokenize", folder, stdin=question) == [BOS, *tokenizer.encode(question).ids]

    part = folder / "tiny-00002-of-00002.gguf"
    options = "--temperature", 0, "--max-tokens", 8, "--no-speculation"
    result = in_f32("run", part, "--prompt", question, *options)
    prompt = tokenizer.encode(f"<s>{question}:").ids
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
    assert result["prompt_ids"] == prompt
    assert result["output_ids"] == expected[0, len(prompt) :].tolist()


def test_a_quantised_file_is_not_quantised_again(mixed):
    with pytest.raises(AssertionError, match="00001-of-00002.gguf: is quantised already"):
        in_f32("run", mixed[0], "--quantize", "q8_0")


@torch.no_grad()
def test_perplexity_is_of_the_second_halves_of_chunks_that_start_with_bos(mixed, tmp_path):
    folder, model, tokenizer = mixed
    (tmp_path / "text").write_text(TEXT)
    result = in_f32("perplexity", folder, "--file", tmp_path / "text", "--chunks", 2)

    chunks = torch.tensor([BOS, *tokenizer.encode(TEXT).ids][: 2 * CONTEXT]).view(2, CONTEXT)
    chunks[:, 0] = BOS
    half = CONTEXT // 2
    logits, targets = model(chunks).logits[:, half:-1].double(), chunks[:, half + 1 :]
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    perplexity = losses.mean().exp().item()
    assert (result["chunks"], result["scored_tokens"]) == (2, losses.numel())
    assert result["perplexity"] == pytest.approx(perplexity, rel=2e-6)
    error = losses.std().item() / losses.numel() ** 0.5
    assert result["uncertainty"] == pytest.approx(perplexity * error, rel=1e-5)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for blocks of 256, which few of SmolLM2's matrices are."""
    folder = tmp_path_factory.mktemp("wide")
    model, _ = save_random_llama(folder, 512)
    write_gguf(folder, folder / "wide.gguf", lambda _: Type.F32, pre_tokenizer="gpt-2")
    return folder / "wide.gguf", model


@each_with_llama_cpp(
    "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
)
@pytest.mark.parametrize(("dtype", "limit"), [("f32", 2e-5), ("f16", 1e-2)])
def test_logits_agree_in_each_type(wide, tmp_path, check_deviation, name, dtype, limit):
    source, model = wide
    path = quantize(source, tmp_path / "model.gguf", name, pure=True)
    tensors = stored_tensors(path)
    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) == 2]
    assert {matrix.tensor_type for matrix in matrices} == {Type[name]}
    load_dequantized(model, tensors)
    prompts = [[7], list(range(3, VOCABULARY, 7))]
    logits = snell_logits(path, prompts, context=64, dtype=dtype)
    check_deviation(deviation(logits, reference_logits(model, prompts)), limit)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    try:
        folder = snapshot_download(model, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {type(error).__name__}")
    path = tmp_path_factory.mktemp("smollm2") / "smollm2.gguf"
    write_gguf(folder, path, lambda _: Type.BF16)
    return path


@each_with_llama_cpp(
    "BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ4_NL IQ4_XS MXFP4"
)
def test_perplexity_is_within_a_hundredth_of_llama_cpp(smollm2, tmp_path, name):
    # llama.cpp's only mix with MXFP4 keeps it for experts.
    path = quantize(smollm2, tmp_path / "model.gguf", name, pure=name == "MXFP4")
    (tmp_path / "text").write_text(TEXT)
    flags = ("--file", tmp_path / "text", "--chunks", 2, "--threads", 1)
    report = llama_cpp("llama-perplexity", "--model", path, "--no-warmup", *flags)
    expected, uncertainty = map(float, re.search(r"PPL = (\S+) \+/- (\S+)", report).groups())
    result = snell_json("perplexity", path, "--device", DEVICE, *flags)
    print(f"{name}: {path.stat().st_size} bytes; llama.cpp {expected} ± {uncertainty}; {result}")
    path.unlink()
    assert result["perplexity"] == pytest.approx(expected, rel=0.01)
    assert result["uncertainty"] == pytest.approx(uncertainty, rel=0.02)
