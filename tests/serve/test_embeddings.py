"""/v1/embeddings through the openai SDK, and /v1/rerank, on tiny random BERTs."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from tiny_llama import BUILD, DEVICE, Refused, serving
from torch.nn.functional import normalize

# tiny_llama has put tests/reference on the path.
# isort: split
import embedders
from embedders import LIMIT, ONE_LAYER, TEXTS

QUERY = "where is the loud dog"


@contextlib.contextmanager
def serving_folder(folder):
    os.environ["SNELL_CACHE_DIR"] = str(BUILD / "test-cache")
    with serving([folder, "--device", DEVICE, "--threads", 1, "--name", "tiny"], []) as server:
        yield server


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """The server, and what it must answer for a list of texts."""
    folder = tmp_path_factory.mktemp("embedder")
    expected = embedders.save_embedder(folder)
    with serving_folder(folder) as server:
        yield server, expected


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """The server, and the scores of TEXTS."""
    folder = tmp_path_factory.mktemp("reranker")
    logits = embedders.pair_logits(
        *embedders.save_reranker(folder, "bert", **ONE_LAYER), QUERY, TEXTS
    )
    with serving_folder(folder) as server:
        yield server, logits.sigmoid()


def create(server, texts, **options):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        return client.embeddings.create(model="tiny", input=texts, **options)


def assert_vectors(answer, expected):
    assert [item.index for item in answer.data] == list(range(len(expected)))
    actual = torch.tensor([item.embedding for item in answer.data])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def refusal(server, path, body):
    with pytest.raises(Refused) as caught:
        server.json(path, {"model": "tiny"} | body)
    assert caught.value.status == 400
    return json.loads(caught.value.body)["error"]


# Unasked, the SDK takes base64 and decodes it.
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_a_list_of_texts_gives_a_vector_for_each(options, embedder):
    server, expected = embedder
    answer = create(server, TEXTS, user="someone", **options)
    assert_vectors(answer, expected(TEXTS))
    assert answer.model == "tiny"
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == 5 + 2 + 7 + LIMIT + 3 + 6
    cut = [getattr(item, "truncated_tokens", 0) for item in answer.data]
    assert cut == [0, 0, 0, 92 - LIMIT, 0, 0]


def test_one_text_and_token_ids_are_taken_too(embedder):
    server, expected = embedder
    ids = [embedders.WORDS.index(word) for word in ["<s>", "a", "cat", "</s>"]]
    assert_vectors(create(server, "a cat"), expected(["a cat"]))
    assert_vectors(create(server, ids), expected(["a cat"]))
    assert_vectors(create(server, [ids, [0, 2]]), expected(["a cat", ""]))


@pytest.mark.parametrize("dimensions", [3, 4, 5])  # Each needs other padding in base64.
def test_a_shortened_vector_is_normalised_again(dimensions, embedder):
    server, expected = embedder
    answer = create(server, TEXTS, dimensions=dimensions)
    assert_vectors(answer, normalize(expected(TEXTS)[:, :dimensions]))


def test_a_named_prompt_goes_before_the_text(embedder):
    server, expected = embedder
    answer = create(server, "a cat", extra_body={"prompt_name": "query"})
    assert_vectors(answer, expected(["query : a cat"]))


def test_concurrent_requests_each_get_their_own_vectors(embedder):
    server, expected = embedder
    requests = [TEXTS[start % 6 :] * (1 + 7 * start) for start in range(12)]
    known = dict(zip(TEXTS, expected(TEXTS), strict=True))
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda texts: create(server, texts), requests)
        for texts, answer in zip(requests, answers, strict=True):
            assert_vectors(answer, torch.stack([known[text] for text in texts]))


@pytest.mark.parametrize(
    ("body", "parameter", "cause"),
    [
        ({}, "input", "is missing"),
        ({"input": []}, "input", "from 1 to 2048"),
        ({"input": ["a"] * 2049}, "input", "not 2049"),
        ({"input": ["a", None]}, "input[1]", "a string or a list of token ids"),
        ({"input": [1, "a"]}, "input", "a string or a list of token ids"),
        ({"input": [[]]}, "input[0]", "no tokens"),
        ({"input": [[0], [999]]}, "input[1]", "the token 999"),
        ({"input": [0] * (LIMIT + 1)}, "input", f"at most {LIMIT}"),
        ({"input": TEXTS, "truncate": False}, "input[3]", "92 tokens"),
        ({"input": "a", "dimensions": 17}, "dimensions", "from 1 to 16"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ({"input": "a", "prompt_name": "other"}, "prompt_name", "only document, query"),
        ({"input": [0], "prompt_name": "query"}, "prompt_name", "token ids"),
        ({"input": "a", "normalize": False}, "normalize", "not supported"),
    ],
)
def test_a_bad_embedding_request_is_told_what_is_wrong(body, parameter, cause, embedder):
    error = refusal(embedder[0], "/v1/embeddings", body)
    assert error["param"] == parameter
    assert cause in error["message"]


def test_documents_come_back_with_the_best_first(reranker):
    server, scores = reranker
    body = {
        "model": "tiny",
        "query": QUERY,
        "documents": [*TEXTS[:3], *({"text": t} for t in TEXTS[3:])],
    }
    results = server.json("/v1/rerank", body)["results"]
    assert [item["index"] for item in results] == scores.argsort(descending=True).tolist()
    for item in results:
        assert item["relevance_score"] == pytest.approx(scores[item["index"]].item(), abs=1e-5)
        assert item["document"] == {"text": TEXTS[item["index"]]}
        assert ("truncated_tokens" in item) == (item["index"] == 3)

    best = server.json("/v1/rerank", body | {"top_n": 2, "return_documents": False})["results"]
    assert best == [{k: v for k, v in item.items() if k != "document"} for item in results[:2]]


@pytest.mark.parametrize(
    ("body", "parameter"),
    [
        ({"query": None}, "query"),
        ({"documents": "a"}, "documents"),
        ({"documents": []}, "documents"),
        ({"documents": ["a", 1]}, "documents[1]"),
        ({"documents": [{"text": "a", "image": "b"}]}, "documents[0].image"),
        ({"top_n": -1}, "top_n"),
        ({"truncate": False}, "documents[3]"),
        ({"max_tokens_per_doc": 5}, "max_tokens_per_doc"),
    ],
)
def test_a_bad_rerank_request_is_told_what_is_wrong(body, parameter, reranker):
    error = refusal(reranker[0], "/v1/rerank", {"query": QUERY, "documents": TEXTS} | body)
    assert error["param"] == parameter


def test_a_model_of_the_wrong_kind_is_refused(embedder, reranker):
    error = refusal(embedder[0], "/v1/rerank", {"query": "a", "documents": ["b"]})
    assert "can only embed" in error["message"]
    assert "can only rerank" in refusal(reranker[0], "/v1/embeddings", {"input": "a"})["message"]
