"""A real model against transformers. Skipped where it is neither cached nor downloadable."""

import pytest
import torch
from harness import DEVICE, deviation, reference_logits, snell_json, snell_logits, whole
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256
MESSAGES = [
    {"role": "system", "content": "Answer in a few words."},
    {"role": "user", "content": "Why does light bend when it enters water?"},
]


@pytest.fixture(scope="module")
def folder():
    files = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]
    try:
        return snapshot_download(MODEL, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {type(error).__name__}")


@pytest.fixture(scope="module")
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def prompt(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Déjà vu, de\u0301ja\u0300 vu: naïve Å",
        "👩‍👩‍👧 🇳🇱 光は水中で曲がる。빛",
        "  runs   of\t\tspaces    \n\n\n and 1234567.89 ",
        "it's CRLF\r\nisn't it\r\n\r\n",
        "a<|im_end|>\n<|im_start|> b<|endoftext|><|im_",
    ],
    ids=["empty", "accents", "emoji-cjk", "spaces", "crlf", "special"],
)
def test_token_ids_are_exact(folder, text):
    expected = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    assert snell_json("tokenize", MODEL, stdin=text) == expected


def test_f32_logits_agree(folder, model, prompt, check_deviation):
    prompts = [prompt[:1], prompt[:9], prompt]
    logits = snell_logits(folder, prompts, context=CONTEXT)
    check_deviation(deviation(logits, reference_logits(model, prompts)), 1e-4)


def test_the_prompt_and_the_greedy_tokens_are_the_same(folder, model, prompt):
    system, user = (message["content"] for message in MESSAGES)
    result = snell_json(
        *("run", MODEL, "--device", DEVICE, "--dtype", "f32", "--context", CONTEXT),
        *("--system", system, "--prompt", user, "--temperature", 0, "--max-tokens", 32),
    )
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    answer = expected[0, len(prompt) :].tolist()
    assert result["prompt_ids"] == prompt
    assert result["output_ids"] == answer
    assert result["text"] == Tokenizer.from_file(f"{folder}/tokenizer.json").decode(answer)


@whole
def test_vulkan_gives_the_cpus_greedy_tokens(folder, monkeypatch):
    monkeypatch.setenv("SNELL_TEST_LAVAPIPE", "1")
    vulkan = next(each for each in snell_json("devices") if each["name"].startswith("vulkan"))
    if not vulkan["usable"]:
        pytest.skip(vulkan["description"])
    flags = ("--dtype", "f32", "--context", CONTEXT, "--temperature", 0, "--max-tokens", 6)
    cpu, other = (
        snell_json("run", MODEL, "--device", device, "--raw", "--prompt", "Light bends", *flags)
        for device in ("cpu", "vulkan")
    )
    assert other["device"] == vulkan["name"]
    assert len(cpu["output_ids"]) == 6
    assert other["output_ids"] == cpu["output_ids"]
