"""Tiny random embedders and rerankers, saved as sentence-transformers saves them.

They all have the same sizes, so that they share their kernels.
"""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
WORDS = [*SPECIAL, "a", "the", "dog", "cat", "barks", "sleeps", "loud", "where", "is", "query", ":"]
WIDTH, LIMIT = 16, 20
# A reranker's last layer has kernels of its own, so one that has no other compiles much sooner.
ONE_LAYER = {"num_hidden_layers": 1}
TEXTS = [
    "the dog barks",
    "",
    "a Dog is <pad> loud",
    "the cat sleeps " * 30,
    "cat",
    "where is a cat",
]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def save_tokenizer(folder, *, types):
    backend = Tokenizer(
        models.WordPiece({word: id for id, word in enumerate(WORDS)}, unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict(zip(["cls_token", "pad_token", "sep_token", "unk_token"], SPECIAL, strict=True)),
        model_max_length=LIMIT,
        model_input_names=["input_ids", "attention_mask", *(["token_type_ids"] if types else [])],
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@torch.no_grad()
def save_model(folder, model_type, kind=transformers.AutoModel, **settings):
    """Returns the model and its tokenizer."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    usual = {"num_hidden_layers": 2, "max_position_embeddings": LIMIT + 2, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(WORDS), **(sizes | usual | settings)
    )
    model = kind.from_config(config).eval()
    # The default initialisation is so small that attention would be uniform, and hide mistakes.
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if parameter.dim() == 1 and name.endswith(".weight") else 0, 0.3)
    model.save_pretrained(folder)
    return model, save_tokenizer(folder, types=model_type == "bert")


def save_reranker(folder, model_type, **settings):
    kind = transformers.AutoModelForSequenceClassification
    return save_model(folder, model_type, kind, **({"num_labels": 1} | settings))


def save_modules(folder, *later, package="sentence_transformers.models"):
    """`later` has the class and the settings of each module after the transformer."""
    modules = [{"path": "", "type": f"{package}.Transformer"}]
    for name, settings in later:
        modules.append({"path": f"{len(modules)}_{name}", "type": f"{package}.{name}"})
        if settings is not None:
            write_json(folder / modules[-1]["path"] / "config.json", settings)
    write_json(folder / "modules.json", modules)


@torch.no_grad()
def token_states(model, tokenizer, texts, limit=LIMIT):
    """[tokens, width] for each text, which is run by itself and so with no padding."""
    inputs = (
        tokenizer(text, truncation=True, max_length=limit, return_tensors="pt") for text in texts
    )
    return [model(**each).last_hidden_state[0] for each in inputs]


def mean_vectors(model, tokenizer, texts, limit=LIMIT):
    return torch.stack([states.mean(0) for states in token_states(model, tokenizer, texts, limit)])


def save_embedder(folder):
    """The usual kind. Returns a function that gives the vectors of a list of texts."""
    model, tokenizer = save_model(folder, "bert")
    save_modules(folder, ("Pooling", {"pooling_mode_mean_tokens": True}), ("Normalize", None))
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "query : "}})
    return lambda texts: torch.nn.functional.normalize(mean_vectors(model, tokenizer, texts))


@torch.no_grad()
def pair_logits(model, tokenizer, query, texts):
    inputs = (tokenizer([query], [text], truncation=True, return_tensors="pt") for text in texts)
    return torch.cat([model(**each).logits[0] for each in inputs])
