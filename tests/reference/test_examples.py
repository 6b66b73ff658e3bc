"""The examples against PyTorch, transformers and diffusers.

Tiny random checkpoints that those libraries write come first. With SNELL_TEST_MODELS=whole, more of
them run, and so do the published models, which are downloaded.
"""

import json
import os
import runpy
import shutil
import struct
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from harness import BUILD, deviation

WHOLE = os.environ.get("SNELL_TEST_MODELS") == "whole"
slow = pytest.mark.skipif(not WHOLE, reason="many kernels to build: needs SNELL_TEST_MODELS=whole")
published = pytest.mark.skipif(not WHOLE, reason="a download: needs SNELL_TEST_MODELS=whole")


def run(name, *arguments, status=0):
    """The example's stdout and stderr."""
    program = BUILD / f"example_{name}"
    if name in ("diffusion", "resnet", "vlm") and not program.exists():
        pytest.skip(f"{program.name} is built only where libstb-dev is installed")
    environment = {**os.environ, "SNELL_CACHE_DIR": str(BUILD / "test-cache")}
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, env=environment)
    assert result.returncode == status, result.stderr.decode(errors="replace")
    return result.stdout.decode(), result.stderr.decode()


def generated(name, *arguments):
    """The text that an example generates, and its log-probability."""
    text, notes = run(name, *arguments)
    return text.removesuffix("\n"), float(notes.split("log-probability")[-1])


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


@torch.no_grad()
def randomized(model, spread=0.3):
    """The default initialisation is so small or so regular that it would hide mistakes."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        is_scale = value.dim() == 1 and name.endswith(("weight", "running_var"))
        if value.is_floating_point():
            value.uniform_(0.7, 1.3) if is_scale else value.normal_(0, spread)
    return model.eval()


def byte_tokenizer(*special_tokens):
    """Knows printable ASCII, the space and the newline. The special tokens follow."""
    letters = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    return tokenizer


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


# Sentences

SENTENCES = ["A dog barks.", "", "Zoë's café opens at 9", "one two three " * 100]


@torch.no_grad()
def check_embedder(name, limit):
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        SENTENCES, padding=True, truncation=True, max_length=limit, return_tensors="pt"
    )
    tokens = transformers.BertModel.from_pretrained(name)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((tokens * batch.attention_mask[..., None]).sum(1))
    vectors = np.loadtxt(run("embed", name, *SENTENCES)[0].splitlines())
    assert deviation(torch.tensor(vectors), expected) < 3e-5


def test_embedder(tmp_path):
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a dog bark ##s . zoe cafe one two three".split(" ")
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        tmp_path
    )
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
        num_hidden_layers=2,
    )
    randomized(transformers.BertModel(config)).save_pretrained(tmp_path)
    kinds = ["Transformer", "Pooling", "Normalize"]
    modules = [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    write_json(tmp_path / "modules.json", modules)
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 20})
    write_json(tmp_path / "Pooling/config.json", {"pooling_mode_mean_tokens": True})
    check_embedder(tmp_path, 20)

    write_json(tmp_path / "Pooling/config.json", {"pooling_mode_cls_token": True})
    assert "'pooling_mode_cls_token' is true" in run("embed", tmp_path, "a", status=1)[1]


@published
def test_minilm():
    check_embedder("sentence-transformers/all-MiniLM-L6-v2", 256)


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


# Whisper


def chunk(name, body, length=None):
    return name + struct.pack("<I", length or len(body)) + body + bytes(len(body) % 2)


def wav_file(frames, rate, kind="<i2", extensible=False, extra=b"", length=None):
    """`frames` is [samples, channels]."""
    size, encoding = int(kind[2]), 3 if "f" in kind else 1
    if encoding == 3:
        data = frames.astype(kind).tobytes()
    else:
        integers = np.round(frames * 2 ** (8 * size - 1)).astype("<i4") + 128 * (size == 1)
        data = integers[..., None].view(np.uint8)[..., :size].tobytes()
    frame = size * frames.shape[1]
    header = struct.pack(
        "<HHIIHH",
        0xFFFE if extensible else encoding,
        frames.shape[1],
        rate,
        rate * frame,
        frame,
        8 * size,
    )
    if extensible:
        header += struct.pack("<HHIH", 22, 8 * size, 0, encoding) + bytes.fromhex(
            "000000001000800000aa00389b71"
        )
    body = extra + chunk(b"fmt ", header) + extra + chunk(b"data", data, length) + extra
    return chunk(b"RIFF", b"WAVE" + body, length)


def tones(rate, highest=6500, lowest=50):
    """The same half second of sound at any rate, as one channel."""
    time = np.arange(rate // 2)[:, None] / rate
    hertz, phases = np.random.RandomState(0).uniform([lowest, 0], [highest, 7], (200, 2)).T
    chord = np.sin(2 * np.pi * hertz * time + phases).sum(1, keepdims=True)
    return chord * np.sin(2 * np.pi * time) ** 2 / 60


@pytest.fixture(scope="module")
def tiny_whisper(tmp_path_factory):
    """It hears 0.32 seconds at a time. Gives its folder, and what transformers makes of a sound."""
    folder = tmp_path_factory.mktemp("whisper")
    tokenizer = byte_tokenizer("<|end|>", "<|start|>", "<|en|>", "<|de|>", "<|task|>", "<|plain|>")
    tokenizer.save(str(folder / "tokenizer.json"))
    end, start, english, german, task, plain = range(96, 102)
    ids = {
        "decoder_start_token_id": start,
        "eos_token_id": end,
        "pad_token_id": end,
        "bos_token_id": end,
    }
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=102,
        d_model=16,
        num_mel_bins=16,
        max_source_positions=16,
        max_target_positions=16,
        **{f"{side}_{key}": size for key, size in sizes.items() for side in ["encoder", "decoder"]},
        **ids,
    )
    model = randomized(transformers.WhisperForConditionalGeneration(config), 0.5)
    model.save_pretrained(folder)
    features = transformers.WhisperFeatureExtractor(feature_size=16)
    features.save_pretrained(folder)
    never, not_first = [*range(0, 96, 2), 95, *range(start, 102)], [*range(48), end]
    rules = {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": english, "<|de|>": german},
        "task_to_id": {"transcribe": task},
        "no_timestamps_token_id": plain,
        "suppress_tokens": never,
        "begin_suppress_tokens": not_first,
    }
    write_json(folder / "generation_config.json", ids | rules)

    @torch.no_grad()
    def transcribe(sound):
        lines, total = [], 0
        for piece in np.split(sound, range(5120, len(sound), 5120)):
            mel = features(
                piece, sampling_rate=16000, max_length=5120, return_tensors="pt"
            ).input_features
            language = model(mel, decoder_input_ids=torch.tensor([[start]])).logits[
                0, 0, english:task
            ]
            said = [start, english + language.argmax().item(), task, plain]
            while len(said) < 16 and said[-1] != end:
                logits = model(mel, decoder_input_ids=torch.tensor([said])).logits[0, -1]
                logits[never + not_first * (len(said) == 4)] = -torch.inf
                said.append(logits.argmax().item())
                total += logits.log_softmax(-1).max().item()
            lines.append(tokenizer.decode(said))
        return "\n".join(lines), total

    return folder, transcribe


def check_whisper(tiny_whisper, file, content, sound, limit):
    folder, transcribe = tiny_whisper
    file.write_bytes(content)
    text, log_probability = transcribe(sound[:, 0])
    assert generated("whisper", folder, file) == (text, pytest.approx(log_probability, abs=limit))


def test_whisper(tiny_whisper, tmp_path):
    sound = tones(16000)
    check_whisper(tiny_whisper, tmp_path / "a.wav", wav_file(sound, 16000, "<f4"), sound, 1e-3)


@pytest.mark.parametrize(
    "rate, settings",
    [
        (44100, {"extra": chunk(b"LIST", b"odd")}),
        (48000, {"kind": "<i3", "extensible": True}),
        (22050, {"kind": "<i4", "length": 0xFFFFFFFF}),
        (8000, {"kind": "<f8", "extensible": True}),
    ],
)
def test_whisper_hears_the_same_in_any_wav(rate, settings, tiny_whisper, tmp_path):
    # The channels differ, and hold tones that 16 kHz cannot.
    highest = min(6500, 0.4 * rate)
    sound = tones(rate, highest) + (rate > 20000) * tones(rate, 11000, 9000) / 2
    content = wav_file(sound / 2 + tones(rate, 500) * [0.3, -0.3], rate, **settings)
    check_whisper(tiny_whisper, tmp_path / "a.wav", content, tones(16000, highest) / 2, 1e-2)


def test_whisper_hears_unsigned_bytes(tiny_whisper, tmp_path):
    sound = np.round(tones(16000) * 128) / 128
    check_whisper(tiny_whisper, tmp_path / "a.wav", wav_file(sound, 16000, "<i1"), sound, 1e-3)


SILENCE = wav_file(np.zeros((4, 1)), 16000)
BAD_WAVS = {
    "is not a WAV file": b"ID3 and so on",
    "has no whole 'fmt ' chunk": SILENCE[:30],
    "has no samples": SILENCE[:44],
    "has encoding 7": SILENCE[:20] + b"\7" + SILENCE[21:],
    "has frames that do not fit": SILENCE[:22] + b"\0" + SILENCE[23:],
    "has a rate of 0 Hz": wav_file(np.zeros((4, 1)), 0),
    "has a sample that is not a finite number": wav_file(np.full((4, 1), np.nan), 16000, "<f4"),
}


@pytest.mark.parametrize("cause", BAD_WAVS)
def test_whisper_says_what_is_wrong_with_a_wav(cause, tmp_path):
    (tmp_path / "a.wav").write_bytes(BAD_WAVS[cause])
    assert f"a.wav: {cause}" in run("whisper", tmp_path, tmp_path / "a.wav", status=1)[1]


@published
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
def test_whisper_tiny(tmp_path):
    name, file = "openai/whisper-tiny", tmp_path / "speech.wav"
    subprocess.run(
        ["espeak-ng", "-s", "130", "-w", file, "Light bends when it enters the water."], check=True
    )
    with wave.open(str(file)) as speech:
        sound = np.frombuffer(speech.readframes(speech.getnframes()), "<i2") / 2**15
        count = len(sound) * 16000 // speech.getframerate()
    sound = np.fft.irfft(np.fft.rfft(sound)[: count // 2 + 1], count) * count / len(sound)
    assert "the water" in generated("whisper", name, file)[0]

    file.write_bytes(wav_file(sound[:, None], 16000, "<f4"))
    processor = transformers.WhisperProcessor.from_pretrained(name)
    mel = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    result = model.generate(mel, return_dict_in_generate=True, output_scores=True)
    assert generated("whisper", name, file) == (
        processor.tokenizer.decode(result.sequences[0], skip_special_tokens=True),
        pytest.approx(greedy_log_probability(result), abs=2e-3),
    )


def greedy_log_probability(result):
    return sum(scores.log_softmax(-1).max().item() for scores in result.scores)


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
