"""The Whisper example against transformers, on WAV files of every kind that it reads."""

import shutil
import struct
import subprocess
import wave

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
    write_json,
)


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
