"""The examples against PyTorch, transformers and diffusers.

Tiny random checkpoints that those libraries write come first. With SNELL_TEST_MODELS=whole, more of
them run, and so do the published models, which are downloaded.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from example_support import (
    byte_tokenizer,
    generated,
    greedy_log_probability,
    published,
    randomized,
    run,
    slow,
    write_json,
)


@pytest.fixture
def picture(tmp_path):
    """A red disc on a textured ground, and its file."""
    pillow = pytest.importorskip("PIL.Image")
    y, x = np.mgrid[:301, :410]
    rgb = np.stack([x // 3, y // 2, 200 + 0 * x], -1) + np.random.RandomState(0).randint(
        50, size=(301, 410, 3)
    )
    rgb[(x - 190) ** 2 + (y - 140) ** 2 < 90**2] = 255, 0, 0
    image = pillow.fromarray(rgb.astype(np.uint8))
    image.save(tmp_path / "a picture.png")
    return image, tmp_path / "a picture.png"


# ResNet


@torch.no_grad()
def check_resnet(name, image, file, limit=2e-4):
    model = transformers.ResNetForImageClassification.from_pretrained(name)
    inputs = transformers.ConvNextImageProcessorPil.from_pretrained(name)(
        image, return_tensors="pt"
    )
    chances, labels = model(**inputs).logits[0].softmax(-1).topk(5)
    lines = [line.split(" ", 1) for line in run("resnet", name, file)[0].splitlines()]
    assert [label for _, label in lines] == [model.config.id2label[i] for i in labels.tolist()]
    assert [float(chance) for chance, _ in lines] == pytest.approx(chances.tolist(), abs=limit)


@pytest.mark.parametrize(
    "settings, size",
    [
        pytest.param(
            {"layer_type": "bottleneck", "depths": [1], "hidden_sizes": [16]}, 16, id="one stage"
        ),
        pytest.param(
            {"layer_type": "basic", "depths": [1, 2], "hidden_sizes": [8, 16]},
            384,
            id="basic",
            marks=slow,
        ),
    ],
)
def test_resnet(settings, size, picture, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, num_labels=7, **settings)
    randomized(transformers.ResNetForImageClassification(config), 0.15).save_pretrained(tmp_path)
    colours = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": size}, **colours).save_pretrained(
        tmp_path
    )
    check_resnet(tmp_path, *picture)

    # A camera stores a picture as it was held, and says in EXIF how to turn it.
    for orientation in (3, 6, 8):
        exif = picture[0].getexif()
        exif[0x112] = orientation
        photo = tmp_path / "photo.png"
        picture[0].save(photo, exif=exif, compress_level=0)
        check_resnet(tmp_path, transformers.image_utils.load_image(str(photo)), photo)

    assert (
        "config.json: cannot be read as JPEG"
        in run("resnet", tmp_path, tmp_path / "config.json", status=1)[1]
    )
    write_json(tmp_path / "config.json", config.to_dict() | {"hidden_act": "silu"})
    assert (
        """'hidden_act' is "silu", but only""" in run("resnet", tmp_path, picture[1], status=1)[1]
    )


@published
def test_resnet_50(picture, tmp_path):
    image, file = picture
    check_resnet("microsoft/resnet-50", image, file, limit=1e-3)
    # JPEG decoders differ in the last bits.
    image.convert("L").rotate(90, expand=True).save(tmp_path / "grey.jpg")
    grey = pytest.importorskip("PIL.Image").open(tmp_path / "grey.jpg").convert("RGB")
    check_resnet("microsoft/resnet-50", grey, tmp_path / "grey.jpg", limit=2e-2)


# LSTM


def test_lstm(tmp_path):
    train = runpy.run_path(Path(__file__).parents[2] / "examples/lstm_train.py")["train"]
    torch.manual_seed(0)
    model = train(b"light bends in water. " * 4, tmp_path, steps=150, hidden_size=64)
    text, log_probability = generated("lstm", tmp_path, "light")
    ids = torch.tensor(list(text.encode()))
    scores = model(ids[:-1]).log_softmax(-1)
    assert scores.argmax(-1)[4:].tolist() == ids[5:].tolist()
    assert log_probability == pytest.approx(scores.gather(1, ids[1:, None]).sum().item(), abs=1e-3)
    assert "bends in water. light" in text


# Vision and language


def check_vlm(name, processor, image, file, question, limit):
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(
        text=prompt, images=[image], do_resize=False, do_image_splitting=False, return_tensors="pt"
    )
    length = min(model.config.text_config.max_position_embeddings, 1024) + 1
    result = model.generate(
        **inputs, max_length=length, return_dict_in_generate=True, output_scores=True
    )
    answer = result.sequences[0, inputs.input_ids.shape[1] :]
    assert generated("vlm", name, file, question) == (
        processor.tokenizer.decode(
            answer, skip_special_tokens=True, clean_up_tokenization_spaces=False
        ),
        pytest.approx(greedy_log_probability(result), abs=limit),
    )


def test_vlm(picture, tmp_path):
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    template = (
        "Q{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
        "<end_of_utterance>{{ 'A:' if add_generation_prompt }}"
    )
    images = transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 16})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(*special))
    processor = transformers.Idefics3Processor(images, tokenizer, 4, template)
    processor.save_pretrained(tmp_path)
    images.save_pretrained(tmp_path)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    text = {
        "model_type": "llama",
        "vocab_size": 100,
        "max_position_embeddings": 32,
        "num_key_value_heads": 2,
        "rope_theta": 50,
        "eos_token_id": 99,
    }
    config = transformers.Idefics3Config(
        vision_config=sizes | {"image_size": 16, "patch_size": 4},
        text_config=sizes | text,
        image_token_id=96,
        pad_token_id=99,
        scale_factor=2,
    )
    randomized(transformers.Idefics3ForConditionalGeneration(config), 0.5).save_pretrained(tmp_path)
    check_vlm(tmp_path, processor, *picture, 'Is "it"?', 1e-2)
    assert (
        "has 110 tokens, but the context holds 32"
        in run("vlm", tmp_path, picture[1], "?" * 99, status=1)[1]
    )


@published
def test_smolvlm(picture):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.Idefics3Processor.from_pretrained(name, backend="pil")
    check_vlm(
        name, processor, *picture, "What shape and colour is this? Answer in a sentence.", 2e-2
    )


# Diffusion


@torch.no_grad()
def check_diffusion(name, unet, scheduler, file, seed, steps):
    size = unet.config.sample_size
    first, second = (
        np.random.RandomState(seed).randint(2**32, size=(3 * size * size, 2), dtype=np.uint32).T
    )
    noise = np.sqrt(-2 * np.log((first + 0.5) / 2**32)) * np.cos(2 * np.pi * second / 2**32)
    x = torch.tensor(noise, dtype=torch.float32).reshape(1, 3, size, size)
    scheduler.set_timesteps(steps)
    for step in scheduler.timesteps:
        x = scheduler.step(unet(x, step).sample, step, x).prev_sample
    run("diffusion", name, file, seed, steps)
    image = np.array(pytest.importorskip("PIL.Image").open(file))
    assert np.abs(image - (x[0].permute(1, 2, 0).clamp(-1, 1).numpy() + 1) * 127.5).max() < 0.6
    assert image.std() > 10


@slow
def test_diffusion(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=[16, 16],
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=["AttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "AttnUpBlock2D"],
    )
    scheduler = diffusers.DDIMScheduler()
    diffusers.DDIMPipeline(randomized(unet, 0.1), scheduler).save_pretrained(tmp_path)
    check_diffusion(tmp_path, unet, scheduler, tmp_path / "out.png", seed=3, steps=7)


@published
def test_ddpm_cifar10(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    name = "google/ddpm-cifar10-32"
    unet = diffusers.UNet2DModel.from_pretrained(name)
    scheduler = diffusers.DDIMScheduler.from_pretrained(name)
    check_diffusion(name, unet, scheduler, tmp_path / "out.png", seed=1, steps=20)
