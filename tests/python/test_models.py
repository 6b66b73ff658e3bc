"""Published models against eager, with fallback off.

By default each keeps its first layer or so. SNELL_TEST_MODELS=whole runs all of every one.
"""

import os

import pytest
import snell
import torch
import transformers
from support import DEVICE, randn

WHOLE = os.environ.get("SNELL_TEST_MODELS") == "whole"
whole_only = pytest.mark.skipif(not WHOLE, reason="a large download: needs SNELL_TEST_MODELS=whole")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def load(kind, name, **fewer_layers):
    changes = {} if WHOLE else fewer_layers
    try:
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **changes)
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
    return model.to(DEVICE).eval()


def ids(*shape):
    return torch.randint(1000, 20000, shape, device=DEVICE)


def padded(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long, device=DEVICE)
    mask[-1, length // 2 :] = 0
    return {"input_ids": ids(batch, length), "attention_mask": mask}


def assert_near(actual, expected):
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def check(model, **inputs):
    expected = model(**inputs)[0]
    before = len(snell.reports())
    model.compile(backend="snell", fullgraph=True, options={"fallback": False})
    assert_near(model(**inputs)[0], expected)
    assert len(snell.reports()) == before + 1


@whole_only
def test_resnet():
    model = load("ResNetForImageClassification", "microsoft/resnet-50")
    check(model, pixel_values=randn(1, 3, 224, 224))


@whole_only
def test_vit():
    model = load("ViTForImageClassification", "google/vit-base-patch16-224")
    check(model, pixel_values=randn(1, 3, 224, 224))


@whole_only
def test_bert():
    check(load("BertForMaskedLM", "google-bert/bert-base-uncased"), **padded(2, 24))


@whole_only
def test_gpt2():
    check(load("GPT2LMHeadModel", "openai-community/gpt2"), **padded(2, 24))


@whole_only
def test_t5():
    model = load("T5ForConditionalGeneration", "google-t5/t5-small")
    check(model, **padded(2, 24), decoder_input_ids=ids(2, 9))


def test_whisper():
    layers = {"encoder_layers": 1, "decoder_layers": 1}
    model = load("WhisperForConditionalGeneration", "openai/whisper-tiny", **layers)
    check(model, input_features=randn(1, 80, 3000), decoder_input_ids=ids(1, 5), use_cache=False)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_smollm2_generates_the_same_text(cache):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load("LlamaForCausalLM", name, num_hidden_layers=1)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Light bends", return_tensors="pt")

    def generate():
        return model.generate(
            **prompt.to(DEVICE),
            cache_implementation=cache,
            disable_compile=True,  # Or transformers would add Inductor on a GPU.
            do_sample=False,
            min_new_tokens=12,
            max_new_tokens=12,
            output_logits=True,
            return_dict_in_generate=True,
        )

    expected = generate()
    before = len(snell.reports())
    model.compile(backend="snell", options={"fallback": False})
    actual = generate()
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits))
    assert 2 <= len(snell.reports()) - before <= 3
