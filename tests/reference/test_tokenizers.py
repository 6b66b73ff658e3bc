"""Ids and decoded text, against `tokenizers` and llama.cpp."""

import json
import os
import random
import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import gguf
import pytest
from harness import execute, whole
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

TESTS = Path(__file__).parents[1]
FIXED = json.loads((TESTS / "text/data/tokenizer_cases.json").read_text())["texts"]
PROSE = (TESTS.parent / "LICENSE-APACHE").read_text()
WORDS = "the License Work any you don't WE'LL unaffable 2024 7 ½ é é İ ß 中文 한 😀 ▁ ## . , ! ?"
TAGS = "<s> </s> <unk> <|end|> <start_of_turn> [MASK] <|endoftext|> <0x41> x/y 'm"
PARTS = [
    *WORDS.split(),
    *TAGS.split(),
    *[" "] * 12,
    *["  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u200b", "\u3000", "\ufffd", "\x01"],
]
DICE = random.Random(1)
MIXED = ["".join(DICE.choices(PARTS, k=DICE.randrange(1, 14))) for _ in range(300)]
# Texts on which SentencePiece's table of replacements has work to do.
HARD = [
    "Ｆｕｌｌ　ｗｉｄｔｈ ﾊﾝｶｸｶﾞﾅ ﬁ ™ ½ ㍿ ﷺ Ⅻ ²",  # noqa: RUF001
    "e\u0301 e\u0323\u0302 ª\u0301 ﬁ\u0301 \u0301a A\u030a\u0301 \u00a0\u0308",
    "\u1112\u1161\u11ab 한국어 ㅎㅏ か\u3099 नमस्ते क\u093c ক্ষ สวัสดีน้ำ",
    "مرحباً بالعالم \u0600\u0661 שָׁלוֹם Привет Ελληνικά ΟΔΟΣ",
    "👩\u200d👩\u200d👧 🇩🇪🇫 ❤\ufe0f 1\ufe0f\u20e3 \u00ad\u200b\u200e\ufeff\x00\x7f\x85\r\n",
]
TEXTS = [*FIXED, *MIXED, *HARD, "a" * 101, PROSE]


def snell(file, cases):
    return json.loads(execute("print_text", file, stdin=json.dumps(cases)))


def check_against(reference, file):
    expected = [reference.encode(text).ids for text in TEXTS]
    for text, ids, wanted in zip(TEXTS, snell(file, TEXTS), expected, strict=True):
        assert ids == wanted, text
    # The reference's own skipping misses special tokens that its normalizer changes.
    special = {id for id, token in reference.get_added_tokens_decoder().items() if token.special}
    for ids, texts in zip(expected, snell(file, expected), strict=True):
        plain = [id for id in ids if id not in special]
        assert texts == [reference.decode(some, skip_special_tokens=False) for some in (plain, ids)]


def trained(model, trainer, pre_tokenizer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator([PROSE], trainer)
    return json.loads(tokenizer.to_str())


def stage(kind, **settings):
    return {"type": kind, **settings}


def replace(old, new):
    return stage("Replace", pattern={"String": old}, content=new)


def added(content, special=True, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": 0, "content": content, "special": special, **plain, **flags}


def around(before, after=()):
    """The post-processor that puts these (token, id) pairs around a text."""

    def marks(tokens):
        return [{"SpecialToken": {"id": token, "type_id": 0}} for token, _ in tokens]

    single = [*marks(before), {"Sequence": {"id": "A", "type_id": 0}}, *marks(after)]
    tokens = {name: {"id": name, "ids": [id], "tokens": [name]} for name, id in [*before, *after]}
    return stage("TemplateProcessing", single=single, pair=single, special_tokens=tokens)


@pytest.fixture(scope="module")
def llama2():
    """Laid out as transformers converts a SentencePiece model: every cut of a token is a merge."""
    trainer = trainers.BpeTrainer(vocab_size=900, show_progress=False, initial_alphabet=["é", "中"])
    file = trained(models.BPE(), trainer, pre_tokenizers.Metaspace())
    pieces = [*file["model"]["vocab"], "▁▁", "▁▁▁▁", "▁▁▁"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocab = {token: id for id, token in enumerate(tokens)}
    cuts = ([piece[:at], piece[at:]] for piece in pieces for at in range(1, len(piece)))
    merges = [cut for cut in cuts if cut[0] in vocab and cut[1] in vocab]
    fallback = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return file | {
        "model": stage("BPE", vocab=vocab, merges=merges, **fallback),
        "added_tokens": [added(token) for token in tokens[:3]],
        "normalizer": stage("Sequence", normalizers=[stage("Prepend", prepend="▁"), TO_MARKS]),
        "pre_tokenizer": None,
        "post_processor": around([("<s>", 1)]),
        "decoder": stage("Sequence", decoders=[*FROM_MARKS, STRIP]),
    }


def metaspace(**settings):
    return stage("Metaspace", replacement="▁", **settings)


TO_MARKS = replace(" ", "▁")
FROM_MARKS = [replace("▁", " "), stage("ByteFallback"), stage("Fuse")]
STRIP = stage("Strip", content=" ", start=1, stop=0)
USUAL = [added("<unk>"), added("<s>"), added("</s>")]
FIRST = metaspace(prepend_scheme="first", split=False)
GEMMA = {
    "normalizer": TO_MARKS,
    "decoder": stage("Sequence", decoders=FROM_MARKS),
    "added_tokens": [*USUAL, added("<start_of_turn>"), added("\n\n", special=False)],
}
SENTENCE_PIECE = {
    "Llama 1": {"added_tokens": [token | {"normalized": True} for token in USUAL]},
    "Llama 2": {},
    "Mistral": {"normalizer": None, "pre_tokenizer": FIRST},
    "Phi-3": {
        "added_tokens": [*USUAL[:2], added("</s>", rstrip=True), added("<|end|>", rstrip=True)]
    },
    "Gemma 2": GEMMA,
    "Gemma 3": GEMMA
    | {
        "pre_tokenizer": stage(
            "Split", pattern={"String": " "}, behavior="MergedWithPrevious", invert=False
        )
    },
    "first of several words": {
        "normalizer": None,
        "pre_tokenizer": stage("Sequence", pretokenizers=[stage("WhitespaceSplit"), FIRST]),
    },
    **{
        f"Metaspace {name}": {"normalizer": None, "pre_tokenizer": entry, "decoder": entry}
        for name, entry in {
            "always": metaspace(prepend_scheme="always", split=True),
            "first": metaspace(prepend_scheme="first", split=True),
            "never": metaspace(prepend_scheme="never", split=False),
            "of old": metaspace(add_prefix_space=True),
        }.items()
    },
}


def check_file(file, folder):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(file))
    check_against(Tokenizer.from_file(str(path)), path)


@pytest.mark.parametrize("style", SENTENCE_PIECE)
def test_sentence_piece_style(style, llama2, tmp_path):
    check_file(llama2 | SENTENCE_PIECE[style], tmp_path)


@pytest.mark.parametrize("fuse", [False, True])
def test_character_with_a_missing_byte_is_unknown(fuse, llama2, tmp_path):
    vocab = {token.replace("<0xF0>", "<gap>"): id for token, id in llama2["model"]["vocab"].items()}
    check_file(llama2 | {"model": llama2["model"] | {"vocab": vocab, "fuse_unk": fuse}}, tmp_path)


def listed(*tokens):
    entries = ({key: value for key, value in token.items() if key != "id"} for token in tokens)
    return {"added_tokens_decoder": dict(enumerate(entries))}


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
NEW_TOKENS = listed(*USUAL, added("<|end|>", rstrip=True), added("x/y", special=False))
# tokenizer_config.json, and any other files.
FOLDERS = {
    "not legacy": (LLAMA | {"legacy": False}, {"config": {"model_type": "llama"}}),
    "legacy": ({"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, {}),
    "no prefix": (LLAMA | {"add_prefix_space": False}, {}),
    "class in config.json": ({}, {"config": {"model_type": "llama"} | LLAMA}),
    "no class": ({"legacy": False}, {"config": {"model_type": "llama"}}),
    "Mistral": (LLAMA | {"legacy": False}, {"config": {"model_type": "mistral"}}),
    "Phi-3": (LLAMA | {"legacy": False}, {"config": {"model_type": "phi3"}}),
    "BOS and EOS": (LLAMA | {"add_bos_token": False, "add_eos_token": True}, {}),
    "split": (LLAMA | {"split_special_tokens": True}, {}),
    "listed tokens": (LLAMA | NEW_TOKENS, {"special_tokens_map": {"pad_token": "[MASK]"}}),
    "named tokens": (
        {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<|end|>"]}
        | {"turn_token": "<start_of_turn>", "pad_token": "[MASK]"},
        {},
    ),
    "older files": (
        LLAMA,
        {"special_tokens_map": {"pad_token": "[MASK]"}, "added_tokens": {"<|end|>": 5000}},
    ),
}


def check_folder(folder, files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    reference = AutoTokenizer.from_pretrained(folder)
    expected = [reference.encode(text) for text in TEXTS]
    for text, ids, wanted in zip(TEXTS, snell(folder, TEXTS), expected, strict=True):
        assert ids == wanted, text
    for ids, (_, text) in zip(expected, snell(folder, expected), strict=True):
        assert text == reference.decode(ids)


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_gives_the_ids_of_auto_tokenizer(case, llama2, tmp_path):
    settings, others = FOLDERS[case]
    check_folder(tmp_path, {"tokenizer": llama2, "tokenizer_config": settings} | others)


@pytest.fixture(scope="module")
def gpt2():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, show_progress=False, initial_alphabet=alphabet)
    file = trained(models.BPE(), trainer, pre_tokenizers.ByteLevel(add_prefix_space=False))
    return file | {"decoder": file["pre_tokenizer"], "added_tokens": [added("<|endoftext|>")]}


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizerFast"])
def test_a_byte_level_folder_gives_the_ids_of_auto_tokenizer(name, gpt2, tmp_path):
    settings = {"tokenizer_class": name, "add_prefix_space": True}
    check_folder(tmp_path, {"tokenizer": gpt2, "tokenizer_config": settings})


def test_an_added_word_among_spelled_bytes_is_its_own_text(gpt2, tmp_path):
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(gpt2 | {"added_tokens": [added("über", special=False)]}))
    assert snell(path, snell(path, ["über uns"])) == [["über uns", "über uns"]]


def padding(strategy, direction, multiple=None):
    token = {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    return {"strategy": strategy, "direction": direction, "pad_to_multiple_of": multiple, **token}


def truncation(direction):
    return {"max_length": 12, "strategy": "LongestFirst", "stride": 0, "direction": direction}


@pytest.fixture(scope="module")
def word_piece():
    trainer = trainers.WordPieceTrainer(
        vocab_size=700,
        show_progress=False,
        initial_alphabet=[*"é中'!?"],
        special_tokens=["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    )
    file = trained(models.WordPiece(), trainer, pre_tokenizers.BertPreTokenizer())
    return file | {"decoder": stage("WordPiece", prefix="##", cleanup=True)}


@pytest.mark.parametrize(
    ("lowercase", "strip_accents", "fitting"),
    [
        (True, None, {}),
        (False, None, {"truncation": truncation("Left")}),
        (False, True, {"padding": padding("BatchLongest", "Left", 8)}),
        (
            True,
            False,
            {"truncation": truncation("Right"), "padding": padding({"Fixed": 9}, "Right")},
        ),
    ],
)
def test_word_piece(lowercase, strip_accents, fitting, word_piece, tmp_path):
    file = dict(word_piece)
    case = {"lowercase": lowercase, "strip_accents": strip_accents}
    file["normalizer"] = stage("BertNormalizer", clean_text=True, handle_chinese_chars=True, **case)
    file["post_processor"] = around([("[CLS]", 2)], [("[SEP]", 3)])
    check_file(file | fitting, tmp_path)


@pytest.fixture(scope="module")
def unigram():
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trainer = trainers.UnigramTrainer(
        vocab_size=400, show_progress=False, special_tokens=special, unk_token="<unk>"
    )
    file = trained(models.Unigram(), trainer, pre_tokenizers.Metaspace())
    # Scores that add up exactly make many ties, which must be broken as the reference breaks them.
    file["model"]["vocab"] = [[token, round(score)] for token, score in file["model"]["vocab"]]
    return file | {"decoder": file["pre_tokenizer"]}


@pytest.fixture(scope="module")
def precompiled():
    """SentencePiece's usual table, which only its trainer can make."""
    file = Path(hf_hub_download("google-t5/t5-small", "tokenizer.json"))
    return json.loads(file.read_text())["normalizer"]


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_unigram(byte_fallback, unigram, tmp_path):
    spelled = [[f"<0x{byte:02X}>", -30] for byte in range(256) if byte != 0xF0]
    model = {"vocab": unigram["model"]["vocab"] + spelled, "byte_fallback": byte_fallback}
    check_file(unigram | {"model": unigram["model"] | model}, tmp_path)


def test_precompiled_normalizer(precompiled, gpt2, tmp_path):
    # A byte-level model shows every difference in the normalized text.
    check_file(gpt2 | {"normalizer": precompiled}, tmp_path)


def check_prepared(folder):
    """Single texts and pairs, at limits that cut neither text, one, or both."""
    reference = AutoTokenizer.from_pretrained(folder)
    dice = random.Random(2)
    cases = [
        {
            "texts": dice.choices(MIXED, k=dice.choice([1, 2, 2])),
            "max_tokens": dice.randrange(6, 40),
        }
        for _ in range(300)
    ]
    for case, (ids, types, truncated) in zip(cases, snell(folder, cases), strict=True):
        texts = [[text] for text in case["texts"]]
        wanted = reference(*texts, truncation=True, max_length=case["max_tokens"])
        assert [ids] == wanted.input_ids, case
        assert [types] == wanted.get("token_type_ids", [[0] * len(ids)]), case
        assert len(ids) + truncated == len(reference(*texts).input_ids[0]), case


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "BertTokenizer"},
        {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False},
        {"tokenizer_class": "PreTrainedTokenizerFast", "truncation_side": "left"},
        {
            "tokenizer_class": "TokenizersBackend",
            "model_input_names": ["input_ids", "token_type_ids"],
        },
    ],
)
def test_a_bert_folder_gives_the_pairs_of_auto_tokenizer(settings, word_piece, tmp_path):
    file = word_piece | {
        "post_processor": stage("BertProcessing", cls=["[CLS]", 2], sep=["[SEP]", 3])
    }
    files = {"tokenizer": file, "tokenizer_config": settings, "config": {"model_type": "bert"}}
    check_folder(tmp_path, files)
    check_prepared(tmp_path)


def test_an_xlm_roberta_folder_gives_the_pairs_of_auto_tokenizer(unigram, precompiled, tmp_path):
    file = unigram | {
        "normalizer": stage("Sequence", normalizers=[stage("Lowercase"), precompiled]),
        "post_processor": stage(
            "RobertaProcessing",
            cls=["<s>", 0],
            sep=["</s>", 2],
            trim_offsets=True,
            add_prefix_space=False,
        ),
    }
    check_folder(tmp_path, {"tokenizer": file, "config": {"model_type": "xlm-roberta"}})
    check_prepared(tmp_path)


def write_gguf(path, file, model, architecture="llama", **keys):
    """The tokenizer.json `file`, as llama.cpp's converter stores it."""
    reference = Tokenizer.from_str(json.dumps(file))
    tokens = [reference.id_to_token(id) for id in range(reference.get_vocab_size())]
    types = {token["content"]: 3 if token["special"] else 4 for token in file["added_tokens"]}
    keys |= {"model": model, "tokens": tokens, "token_type": [types.get(t, 1) for t in tokens]}
    if model == "llama":
        keys["scores"] = [-float(id) for id in range(len(tokens))]
    else:
        keys["merges"] = [" ".join(merge) for merge in file["model"]["merges"]]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return reference


@pytest.mark.parametrize(
    ("style", "keys"),
    [
        ("Llama 2", {}),
        ("Phi-3", {"architecture": "phi3"}),
        ("Gemma 2", {"add_space_prefix": False}),
    ],
)
def test_gguf_with_scores_is_like_its_tokenizer_json(style, keys, llama2, tmp_path):
    path = tmp_path / "model.gguf"
    check_against(write_gguf(path, llama2 | SENTENCE_PIECE[style], "llama", **keys), path)


def test_gguf_of_gemma_4_is_like_its_tokenizer_json(llama2, tmp_path):
    path = tmp_path / "model.gguf"
    file = llama2 | SENTENCE_PIECE["Gemma 2"]
    keys = {"bos_token_id": 1, "unknown_token_id": 0, "add_bos_token": False}
    check_against(write_gguf(path, file, "gemma4", **keys), path)


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("GPT-2", "gpt-2"),
        ("SmolLM2", "smollm"),
        ("Llama 3", "llama-bpe"),
        ("Qwen 2", "qwen2"),
        ("words by case", "gpt-4o"),
    ],
)
def test_gguf_with_merges_is_like_its_tokenizer_json(variant, name, tmp_path):
    variants = json.loads((TESTS / "text/data/tokenizer_cases.json").read_text())["variants"]
    [changes] = [entry for entry in variants if entry["name"] == variant]
    file = json.loads((TESTS / "text/data/tokenizer.json").read_text()) | changes["settings"]
    file["model"] |= changes["model"]
    file["normalizer"] = stage("NFC") if name == "qwen2" else None
    file["post_processor"] = around([("<s>", 0)] if name == "llama-bpe" else [], [("</s>", 1)])
    path = tmp_path / "model.gguf"
    keys = {"pre": name, "bos_token_id": 0, "eos_token_id": 1, "add_eos_token": True}
    check_against(write_gguf(path, file, "gpt2", **keys), path)


@pytest.mark.skipif(
    os.environ.get("SNELL_TEST_MODELS") != "whole", reason="downloads; set SNELL_TEST_MODELS=whole"
)
@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-bert/bert-base-cased",
        "google-t5/t5-small",
        "openai-community/gpt2",
        "openai/whisper-tiny",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_published_tokenizer(model):
    path = hf_hub_download(model, "tokenizer.json")
    check_against(Tokenizer.from_file(path), path)


@whole
@pytest.mark.parametrize(
    "model",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-multilingual-cased",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_published_encoder_gives_the_ids_of_auto_tokenizer(model):
    folder = Path(snapshot_download(model, allow_patterns="*.json"))
    cases = [{"texts": [text], "max_tokens": 10**6} for text in TEXTS]
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    for text, (ids, _, _), wanted in zip(TEXTS, snell(folder, cases), expected, strict=True):
        assert ids == wanted, text
    check_prepared(folder)


@pytest.mark.skipif(
    "SNELL_TEST_VOCABULARIES" not in os.environ or not shutil.which("llama-tokenize"),
    reason="needs llama-tokenize, and a folder of GGUF files in SNELL_TEST_VOCABULARIES",
)
def test_gguf_files_give_the_ids_of_llama_cpp(subtests, tmp_path):
    # One text for each file, since llama-tokenize loads the vocabulary on every call.
    # Left out is where llama.cpp departs from the models' own tokenizers, which Snell follows: it
    # lacks Unicode 16, takes any </s> as special, and strips only ASCII spaces after a token.
    text = re.sub("[\0\xa0\u3000\U00013460\U00013461]|</s>", "", "".join(TEXTS))
    text = unicodedata.normalize("NFC", text)  # It also lacks Qwen's normalizer.
    prompt = tmp_path / "prompt.txt"
    prompt.write_bytes(text.encode())
    files = sorted(Path(os.environ["SNELL_TEST_VOCABULARIES"]).glob("*.gguf"))
    assert files
    for file in files:
        with subtests.test(file.name):
            command = ["llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape"]
            expected = subprocess.run(command, capture_output=True, check=True).stdout
            assert snell(file, [text]) == [json.loads(expected)]
