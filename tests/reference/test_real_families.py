"""Real models of the other families against transformers."""

import pytest
import torch
from harness import DEVICE, deviation, reference_logits, snell_json, snell_logits, whole
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = whole
CONTEXT = 256
TEXT = "When a ray of light passes from air into water, it bends, because"


@pytest.mark.parametrize("name", ["openai-community/gpt2"])
def test_the_logits_and_the_greedy_tokens_agree(name, check_deviation):
    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    try:
        folder = snapshot_download(name, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]

    prompts = [prompt[:1], prompt]
    logits = snell_logits(folder, prompts, context=CONTEXT)
    check_deviation(deviation(logits, reference_logits(model, prompts)), 1e-4)

    result = snell_json(
        *("run", folder, "--device", DEVICE, "--dtype", "f32", "--context", CONTEXT, "--raw"),
        *("--prompt", TEXT, "--temperature", 0, "--max-tokens", 32),
    )
    expected = model.generate(
        torch.tensor([prompt]), max_new_tokens=32, do_sample=False, repetition_penalty=1.0
    )
    assert result["prompt_ids"] + result["output_ids"] == expected[0].tolist()
