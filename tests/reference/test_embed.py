"""Embedders and rerankers, against transformers with sentence-transformers' modules written out."""

import json
import math

import pytest
import torch
import transformers
from embedders import (
    LIMIT,
    ONE_LAYER,
    TEXTS,
    WIDTH,
    mean_vectors,
    pair_logits,
    save_embedder,
    save_model,
    save_modules,
    save_reranker,
    token_states,
    write_json,
)
from harness import DEVICE, attempt, deviation, execute, snell_json, whole
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

ON_DEVICE = ["--device", DEVICE, "--threads", 1]
QUERY = "where is the loud dog"
DECODER = {"num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": LIMIT}


def interpreted(folder, **request):
    """A row for each of TEXTS. Compiling would take seconds for each model."""
    printed = execute("print_embeddings", folder, stdin=json.dumps({"texts": TEXTS} | request))
    return torch.tensor(json.loads(printed)).reshape(len(TEXTS), -1)


def vectors(model, *arguments, stdin=""):
    result = snell_json("embed", model, *ON_DEVICE, *arguments, stdin=stdin)
    return torch.tensor(result["embeddings"])


def scores(model, query, texts):
    ranking = snell_json("embed", model, *ON_DEVICE, "--query", query, *texts)["ranking"]
    assert [row["score"] for row in ranking] == sorted((r["score"] for r in ranking), reverse=True)
    assert all(row["text"] == texts[row["index"]] for row in ranking)
    return torch.tensor([row["score"] for row in sorted(ranking, key=lambda row: row["index"])])


def complaint(model, *arguments, status=1):
    result = attempt("snell", "embed", model, *ON_DEVICE, *arguments)
    assert result.returncode == status
    return result.stderr.decode()


def change_config(folder, **settings):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | settings)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "mpnet"])
def test_an_encoder_without_modules_gives_the_mean_of_its_tokens(family, tmp_path):
    expected = mean_vectors(*save_model(tmp_path, family), TEXTS)
    assert deviation(interpreted(tmp_path), expected) < 1e-5


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "roberta", "mpnet"])
def test_a_reranker_gives_the_sigmoid_of_its_logit(family, tmp_path):
    expected = pair_logits(*save_reranker(tmp_path, family), QUERY, TEXTS)
    assert deviation(interpreted(tmp_path, query=QUERY)[:, 0], expected.sigmoid()) < 1e-5


@pytest.mark.parametrize("place", ["oldest", "config", "own file"])
def test_a_reranker_has_the_activation_that_it_was_saved_with(place, tmp_path):
    expected = pair_logits(*save_reranker(tmp_path, "bert"), QUERY, TEXTS)
    identity = "torch.nn.modules.linear.Identity"
    if place == "oldest":
        change_config(tmp_path, sbert_ce_default_activation_function=identity)
    elif place == "config":
        change_config(tmp_path, sentence_transformers={"activation_fn": identity})
    else:
        save_modules(tmp_path, package="sentence_transformers.base.modules.transformer")
        saved = {"model_type": "CrossEncoder", "activation_fn": identity}
        write_json(tmp_path / "config_sentence_transformers.json", saved)
    assert deviation(interpreted(tmp_path, query=QUERY)[:, 0], expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("mistral", {"sliding_window": 4}),
        ("llama", {}),
        ("qwen2", {}),
        ("gpt_oss", {"sliding_window": 4, "num_local_experts": 5}),
        ("gemma4_unified_text", {"sliding_window": 4, "global_head_dim": 16}),
    ],
)
def test_a_decoder_gives_its_last_token(family, settings, tmp_path):
    states = token_states(*save_model(tmp_path, family, **DECODER, **settings), TEXTS)
    save_modules(tmp_path, ("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", None))
    expected = normalize(torch.stack([each[-1] for each in states]))
    assert deviation(interpreted(tmp_path), expected) < 1e-5


def test_every_pooling_mode_leaves_out_the_prompt_if_told_to(tmp_path):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    model, tokenizer = save_model(tmp_path, "bert")
    save_modules(tmp_path, ("Pooling", {"pooling_mode": modes, "include_prompt": False}))
    saved = {"prompts": {"ask": "query : ", "document": None}, "default_prompt_name": "ask"}
    write_json(tmp_path / "config_sentence_transformers.json", saved)

    def pooled(prompt, skipped):
        for states in token_states(model, tokenizer, [prompt + text for text in TEXTS]):
            x, weights = states[skipped:], torch.arange(1.0, len(states) + 1)[skipped:]
            means = [x.mean(0), x.sum(0) / math.sqrt(len(x)), weights @ x / weights.sum()]
            yield torch.cat([x[-1], x[0], x.amax(0), *means])

    for request, prompt, skipped in [
        ({}, "query : ", 3),
        ({"prompt_name": "document"}, "", 0),
        ({"prompt": "cat "}, "cat ", 2),
    ]:
        expected = torch.stack(list(pooled(prompt, skipped)))
        assert deviation(interpreted(tmp_path, **request), expected) < 1e-5


def test_dense_and_normalize_follow_the_first_token_of_a_lowercased_text(tmp_path, monkeypatch):
    lowercased = [text.lower() for text in TEXTS]
    states = token_states(*save_model(tmp_path, "bert"), lowercased)
    dense = ("Dense", {"in_features": WIDTH, "out_features": 5, "use_residual": True})
    save_modules(tmp_path, ("Pooling", {"pooling_mode": "cls"}), dense, ("Normalize", None))
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    weight, bias, residual = torch.randn(5, WIDTH) / 4, torch.randn(5), torch.randn(5, WIDTH)
    tensors = {"linear.weight": weight, "linear.bias": bias, "residual.weight": residual}
    save_file(tensors, tmp_path / "2_Dense/model.safetensors")

    first = torch.stack([each[0] for each in states])
    expected = normalize(torch.tanh(first @ weight.T + bias) + first @ residual.T)
    assert deviation(interpreted(tmp_path), expected) < 1e-5
    write_json(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 3})
    assert deviation(interpreted(tmp_path), expected[:, :3]) < 1e-5
    # The same by a relative path, and with an older name of the settings.
    (tmp_path / "sentence_bert_config.json").rename(tmp_path / "sentence_roberta_config.json")
    monkeypatch.chdir(tmp_path.parent)
    assert deviation(interpreted(tmp_path.name), expected[:, :3]) < 1e-5


def test_old_names_of_tensors_are_found(tmp_path):
    expected = mean_vectors(*save_model(tmp_path, "bert"), TEXTS)
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    assert deviation(interpreted(tmp_path), expected) < 1e-5


def test_texts_come_from_arguments_or_from_lines(tmp_path):
    texts = ["[a,dog]", "", "the cat"]
    expected = save_embedder(tmp_path)(texts)
    lines = "\ufeff" + "".join(text + "\r\n" for text in texts)
    (tmp_path / "texts.txt").write_bytes(lines.encode("utf-16-le"))
    assert deviation(vectors(tmp_path, *texts), expected) < 1e-5
    assert deviation(vectors(tmp_path, stdin=lines), expected) < 1e-5
    assert deviation(vectors(tmp_path, stdin="\r".join(texts)), expected) < 1e-5
    assert deviation(vectors(tmp_path, "--file", tmp_path / "texts.txt"), expected) < 1e-5


def test_the_command_takes_a_prompt_and_shortens_vectors(tmp_path):
    expected = save_embedder(tmp_path)(["query : " + text for text in TEXTS])
    assert deviation(vectors(tmp_path, "--prompt-name", "query", *TEXTS), expected) < 1e-5
    shorter = vectors(tmp_path, "--prompt", "query : ", "--dimensions", 3, *TEXTS)
    assert deviation(shorter, normalize(expected[:, :3])) < 1e-5
    assert f"from 1 to the model's {WIDTH}" in complaint(tmp_path, "--dimensions", 17, "a")


def test_the_command_ranks_texts_for_a_query(tmp_path):
    expected = pair_logits(*save_reranker(tmp_path, "bert", **ONE_LAYER), QUERY, TEXTS)
    assert deviation(scores(tmp_path, QUERY, TEXTS), expected.sigmoid()) < 1e-5


@whole
def test_the_example_prints_the_vectors(tmp_path):
    expected = save_embedder(tmp_path)(TEXTS)
    lines = execute("example_embed", tmp_path, *TEXTS).splitlines()
    printed = torch.tensor([[float(word) for word in line.split()] for line in lines])
    assert deviation(printed, expected) < 1e-5


def test_a_text_that_is_cut_is_reported_or_refused(tmp_path):
    save_embedder(tmp_path)
    result = attempt("snell", "embed", tmp_path, *ON_DEVICE, *TEXTS)
    assert json.loads(result.stdout)["truncated"] == [3]
    assert f"cut 1 of 6 texts to the {LIMIT} tokens" in result.stderr.decode()
    assert "text 4 of 6: it comes to 92 tokens" in complaint(tmp_path, "--no-truncate", *TEXTS)


def test_the_wrong_kind_of_model_is_told_apart(tmp_path):
    save_embedder(tmp_path / "embedder")
    save_reranker(tmp_path / "reranker", "bert", **ONE_LAYER)
    save_model(tmp_path / "language", "qwen3", transformers.AutoModelForCausalLM, **DECODER)
    assert "needs a reranker" in complaint(tmp_path / "embedder", "--query", "a", "b", status=2)
    assert "needs a --query" in complaint(tmp_path / "reranker", "a", status=2)
    assert "has no modules.json" in complaint(tmp_path / "language", "a")


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("config.json", {"model_type": "t5"}, '"t5", and only bert, roberta'),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_act": "mish"}, "mish"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "own.Model"),
        ("config.json", {"num_hidden_layers": 3}, "encoder.layer.2."),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "message"),
        ("sentence_bert_config.json", {"model_args": {"add_pooling_layer": 1}}, "model_args"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "lost"}, "lost"),
        ("modules.json", [{"path": "", "type": "sentence_transformers.models.Router"}], "Router"),
        ("modules.json", [{"path": "", "type": "own.Transformer"}], "own.Transformer"),
        ("modules.json", [{"path": "", "type": "sentence_transformers.Transformer"}], "no Pooling"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(file, content, named, tmp_path):
    save_embedder(tmp_path)
    if file == "config.json":
        change_config(tmp_path, **content)
    else:
        write_json(tmp_path / file, content)
    assert named in complaint(tmp_path, "a")


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    save_reranker(tmp_path, "bert", num_labels=3)
    assert "has 3 labels" in complaint(tmp_path, "--query", "a", "b")


SENTENCES = [
    "A dog barks.",
    "",
    "Zoë's café opens at 9",
    "Der Hund bellt. 狗在叫。 Собака лает. الكلب ينبح",
    " ".join(f"Dogs bark {count} times at night." for count in range(100)),
]


@pytest.mark.parametrize(
    ("name", "limit", "normalizes"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256, True),
        pytest.param("sentence-transformers/all-mpnet-base-v2", 384, True, marks=whole),
        pytest.param("intfloat/e5-small-v2", 512, True, marks=whole),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, False, marks=whole
        ),
    ],
)
def test_published_embedder(name, limit, normalizes):
    actual = vectors(name, *SENTENCES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    means = mean_vectors(transformers.AutoModel.from_pretrained(name), tokenizer, SENTENCES, limit)
    assert deviation(actual, normalize(means) if normalizes else means) < 3e-5


@whole
@pytest.mark.parametrize("family", ["roberta", "mpnet", "qwen3"])
def test_a_compiled_model_gives_what_the_interpreter_does(family, tmp_path):
    save_model(tmp_path, family, **(DECODER if family == "qwen3" else {}))
    save_modules(
        tmp_path, ("Pooling", {"pooling_mode": ["cls", "max", "weightedmean", "lasttoken"]})
    )
    assert deviation(vectors(tmp_path, *TEXTS), interpreted(tmp_path)) < 1e-5


@whole
def test_published_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "When does the café open?"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    expected = pair_logits(
        model, transformers.AutoTokenizer.from_pretrained(name), query, SENTENCES
    )
    assert (scores(name, query, SENTENCES) - expected).abs().max() < 1e-4


@whole
@pytest.mark.parametrize(
    "arguments", [["--dtype", "bf16"], ["--dtype", "f16", "--quantize", "q8_0"]]
)
def test_narrower_weights_keep_the_vectors_close(arguments):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    exact, rounded = vectors(name, *SENTENCES), vectors(name, *arguments, *SENTENCES)
    assert not torch.equal(exact, rounded)
    assert torch.cosine_similarity(exact, rounded).min() > 0.999
