"""The official client against `snell serve`, on a tiny random Llama that transformers checks.

One server serves most tests, since each size of batch or cache has kernels of its own. Its cache
holds two contexts, so that a few clients fill it.
"""

import contextlib
import copy
import json
import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from tiny_llama import (
    BUILD,
    CALL,
    CALLING,
    CONTEXT,
    EOS,
    HELLO,
    LIMITS,
    NEAR_TIE,
    PAGE,
    TOOLS,
    Refused,
    Server,
    assert_greedy,
    logits_along,
    random_prompts,
    serving,
    snell_json,
)

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def server(arguments):
    names = ["--name", "org/tiny", "--api-key", "one", "--api-key", "two"]
    running = Server([*arguments, *LIMITS, *names], BUILD / "snell")
    running.headers = {"Authorization": "Bearer one"}
    yield running
    assert running.stop() == 0


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="one", max_retries=0) as result:
        yield result


def complete(client, prompt, tokens=12, extra=None, **options):
    extra = {"ignore_eos": True, "return_token_ids": True} | (extra or {})
    options = {"temperature": 0} | options
    return client.completions.create(
        model="org/tiny", prompt=prompt, max_tokens=tokens, extra_body=extra, **options
    )


def chat(client, messages=HELLO, **options):
    options = {"max_completion_tokens": 12, "temperature": 0} | options
    return client.chat.completions.create(model="org/tiny", messages=messages, **options)


def test_the_model_is_listed_and_a_key_is_needed(client):
    assert [each.id for each in client.models.list()] == ["org/tiny"]
    assert client.models.retrieve("org/tiny").max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="three").models.list()


def test_32_clients_get_what_each_gets_alone_though_the_cache_is_full(server, client, model):
    prompts = random_prompts(256, *(1 + 5 * i for i in range(32)))

    def ids_for(prompt):
        return complete(client, prompt, CONTEXT).choices[0].token_ids

    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ids_for, prompts))
    assert server.metrics()["snell_preemptions_total"] > 0
    for prompt, ids in zip(prompts, together, strict=True):
        assert len(prompt) + len(ids) == CONTEXT + 1
        logits = logits_along(model, prompt, ids)
        assert_greedy(logits, ids)
        ties = (logits.topk(2).values.diff().abs() < NEAR_TIE).flatten().tolist()
        clear = [*ties, True].index(True)
        assert ids_for(prompt)[:clear] == ids[:clear]


def test_a_prefix_is_reused_but_not_by_another_key(client, model):
    prefix = list(range(2 * PAGE + 3))
    for key, last, reused in [("one", 1, 0), ("one", 2, 2 * PAGE), ("two", 3, 0)]:
        answer = complete(client.with_options(api_key=key), [*prefix, last])
        assert answer.usage.prompt_tokens_details.cached_tokens == reused
        ids = answer.choices[0].token_ids
        assert_greedy(logits_along(model, [*prefix, last], ids), ids)


def test_logprobs_are_the_models_own(client, model, tokenizer):
    options = {"temperature": 1.5, "seed": 1, "logit_bias": {EOS: -100, CALLING: -100, 40: 3}}
    extra = {"return_token_ids": True}
    (choice,) = chat(client, logprobs=True, top_logprobs=20, extra_body=extra, **options).choices
    prompt = tokenizer.encode("u:Hello<end>>").ids
    expected = logits_along(model, prompt, choice.token_ids).log_softmax(1)
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        best = row.topk(20).values.tolist()
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-4)
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == choice.message.content

    old = complete(client, prompt, logprobs=3, **options).choices[0].logprobs
    assert old.token_logprobs == pytest.approx([e.logprob for e in choice.logprobs.content], 1e-4)
    for token, top in zip(old.tokens, old.top_logprobs, strict=True):
        assert token in top and len(top) in (3, 4)


def test_penalties_and_biases_hold_through_preemption(server, client, model):
    before = server.metrics()["snell_preemptions_total"]
    options = {"presence_penalty": -0.8, "frequency_penalty": 0.3, "logit_bias": {"7": 4}}
    prompts = random_prompts(256, 3, 4, 5, 6)
    choices = complete(client, prompts, 180, **options).choices
    assert server.metrics()["snell_preemptions_total"] > before
    for prompt, choice in zip(prompts, choices, strict=True):
        chosen = torch.nn.functional.one_hot(torch.tensor(choice.token_ids), 258)
        counts = chosen.cumsum(0) - chosen
        logits = logits_along(model, prompt, choice.token_ids) - 0.3 * counts + 0.8 * (counts > 0)
        logits[:, 7] += 4
        assert_greedy(logits, choice.token_ids)


def test_a_seed_gives_the_same_answer_whatever_else_is_in_the_batch(client):
    cases = [{"top_k": 0}, {"top_k": 5}, {"top_p": 0.5}, {"presence_penalty": 1}] * 3

    def sampled(seed):
        extra = cases[seed] | {"seed": seed}
        return complete(client, "a", 60, extra, temperature=1).choices[0].token_ids

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(sampled, range(12)))
    assert together == [sampled(seed) for seed in range(12)]
    assert len({tuple(ids) for ids in together}) == 12


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (4, 1), (0, 0.5)])
def test_draws_follow_the_filtered_softmax(client, model, top_k, top_p):
    shares, order = (logits_along(model, [9], [0])[0] / 0.5).softmax(0).sort(descending=True)
    kept = top_k or int((shares.cumsum(0) - shares < top_p).sum())
    shares = (shares[:kept] / shares[:kept].sum()).tolist()
    drawn = Counter()
    for seed in range(0, 1024, 64):
        options = {"n": 64, "seed": seed, "temperature": 0.5, "top_p": top_p}
        choices = complete(client, [9], 1, {"top_k": top_k}, **options).choices
        drawn.update(choice.token_ids[0] for choice in choices)
    assert set(drawn) <= set(order[:kept].tolist())
    for token, share in zip(order[:4].tolist(), shares, strict=False):
        assert drawn[token] == pytest.approx(1024 * share, abs=4 * math.sqrt(1024 * share))


def test_a_stream_adds_up_to_the_whole_answer(client):
    options = {"n": 2, "seed": 5, "temperature": 1, "logit_bias": {EOS: -100}}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content for c in own) == choice.message.content
        assert [c.delta.role for c in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert last.usage == whole.usage and last.choices == []
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (9, 24)


def test_an_answer_ends_at_a_stop_string_or_an_eos(client):
    letters = {"logit_bias": dict.fromkeys(range(64, 90), 50), "frequency_penalty": 2}
    text = complete(client, "a", **letters).choices[0].text
    options = {"stop": ["?", text[5:8]], "echo": True, "stream": True}
    parts = [chunk.choices[0] for chunk in complete(client, "a", **options, **letters)]
    assert "".join(part.text for part in parts) == "a" + text[: text.index(text[5:8])]
    assert parts[-1].finish_reason == "stop"
    (ended,) = chat(client, logit_bias={EOS: 100}).choices
    assert (ended.message.content, ended.finish_reason) == ("", "stop")


def test_messages_tools_and_variables_reach_the_template(client):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "add", "arguments": '{"z":1,"a":2}'},
    }
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "3"},
    ]
    extra = {"chat_template_kwargs": {"mark": "!"}, "return_token_ids": True, "ignore_eos": True}
    answer = chat(client, messages, tools=TOOLS, extra_body=extra)
    shown = '<tool_call>\n{"name": "add", "arguments": {"z": 1, "a": 2}}'
    same = complete(client, f"{json.dumps(TOOLS)}s:a\nb<end>a:{shown}<end>t:3<end>!")
    assert answer.usage.prompt_tokens == same.usage.prompt_tokens
    assert answer.choices[0].token_ids == same.choices[0].token_ids


def test_calls_of_tools_come_whole_or_streamed(client):
    options = {"tools": TOOLS, "logit_bias": {CALLING: 100}, "max_completion_tokens": 2}
    (one,) = chat(client, parallel_tool_calls=False, **options).choices
    assert (one.finish_reason, one.message.content) == ("tool_calls", None)
    assert [c.function.arguments for c in one.message.tool_calls] == ['{"a": 1}']
    chat(client, [*HELLO, one.message])

    deltas = [chunk.choices[0].delta for chunk in chat(client, stream=True, **options)]
    calls = [call for delta in deltas for call in delta.tool_calls or []]
    assert [(call.index, call.function.name) for call in calls] == [(0, "add"), (1, "add")]
    assert calls[0].id != calls[1].id
    assert chat(client, tool_choice="none", **options).choices[0].message.content == 2 * CALL


@pytest.mark.parametrize("mark", ["<think>\n", "<think>\nOkay,"])
def test_a_call_in_thinking_that_the_prompt_has_opened_is_not_made(client, mark):
    options = {"tools": TOOLS, "logit_bias": {CALLING: 100}, "max_completion_tokens": 1}
    extra = {"chat_template_kwargs": {"mark": mark}}
    (choice,) = chat(client, extra_body=extra, **options).choices
    assert (choice.message.content, choice.message.tool_calls) == ("", None)
    assert choice.message.reasoning_content == choice.message.reasoning == CALL


def test_a_users_text_opens_no_thinking(client):
    options = {"tools": TOOLS, "logit_bias": {CALLING: 100}, "max_completion_tokens": 1}
    (choice,) = chat(client, [{"role": "user", "content": "<think>"}], **options).choices
    assert len(choice.message.tool_calls) == 1


def test_with_no_top_k_every_token_may_be_drawn(client):
    drawn = set()
    for seed in range(0, 512, 64):
        choices = complete(client, [9], 1, n=64, seed=seed, temperature=1, top_p=1).choices
        drawn.update(choice.token_ids[0] for choice in choices)
    assert len(drawn) > 100


def test_errors_have_the_codes_that_clients_look_for(client):
    for code, ask in [
        ("context_length_exceeded", lambda: complete(client, [1] * (CONTEXT + 1))),
        ("context_length_exceeded", lambda: chat(client, HELLO * CONTEXT, stream=True)),
        ("model_not_found", lambda: client.models.retrieve("other")),
        ("invalid_api_key", lambda: client.with_options(api_key="three").models.list()),
        (None, lambda: complete(client, [258])),
    ]:
        with pytest.raises(openai.APIStatusError) as refusal:
            ask()
        assert refusal.value.code == code


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("response_format.type", {"response_format": {"type": "yaml"}}),
        ("json_schema", {"json_schema": {"not": {"type": "string"}, "uniqueItems": True}}),
        ("json_schema", {"json_schema": {"name": "a", "schema": {"type": "string"}}}),
        ("json_schema", {"json_schema": {"const": 10**30 + 1}}),
        ("grammar", {"json_schema": {}, "grammar": 'root ::= "a"'}),
        ("structured_outputs.regex", {"structured_outputs": {"regex": "("}}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}),
        ("tools", {"tools": 2 * TOOLS}),
        ("reasoning_effort", {"reasoning_effort": "some"}),
        ("continue_final_message", {"continue_final_message": True}),
        ("min_tokens", {"min_tokens": 2, "stop": "a"}),
        ("cache_salt", {"cache_salt": "a"}),
        ("stop_token_ids", {"stop_token_ids": [258]}),
        ("temperature", {"temperature": "hot"}),
        ("min_p", {"min_p": 2}),
        ("repetition_penalty", {"repetition_penalty": 0}),
        ("n", {"n": 65}),
        ("stop", {"stop": [1]}),
        ("max_tokens", {"max_tokens": 2**63}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("logit_bias.258", {"logit_bias": {"258": 1}}),
        ("messages", {"messages": []}),
        ("messages", {"messages": [{"role": "user", "content": "a" * CONTEXT}]}),
        ("messages[0].role", {"messages": [{"content": "a"}]}),
        (
            "messages[0].content[0].type",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, name, body):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, extra_body=body)
    assert refusal.value.param == name


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("400.*not valid JSON", b'{"prompt": "\xff"}'),
        ("400.*must be an object", []),
        ("400.*nested", b"[" * 10**6),
        ("400.*more members than the limit of 1024", dict.fromkeys(range(50000))),
        ("400.*258", {"prompt": [258]}),
        ("400.*no tokens", {"prompt": []}),
        ("400.*201 tokens.*200", {"prompt": [1] * 201}),
        ("413.*limit", bytes(4 << 20)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_or_oversized_body_is_refused(server, message, body):
    with pytest.raises(Refused, match=message):
        server.json("/v1/completions", body)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_room(server, stream):
    def wait_until(holds):
        end = time.monotonic() + 20
        while not holds(metrics := server.metrics()):
            assert time.monotonic() < end
        return metrics

    def sequences(metrics):
        return metrics["snell_sequences_running"] + metrics["snell_sequences_waiting"]

    before = wait_until(lambda metrics: sequences(metrics) == 0)
    body = {"prompt": [1], "n": 64, "max_tokens": CONTEXT, "ignore_eos": True, "stream": stream}
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            connection = stack.enter_context(contextlib.closing(server.connect()))
            connection.request("POST", "/v1/completions", json.dumps(body), server.headers)
        wait_until(lambda metrics: metrics["snell_http_requests"] >= 15 and sequences(metrics) > 0)
    after = wait_until(lambda metrics: sequences(metrics) + metrics["snell_http_requests"] == 0)
    assert after["snell_kv_cache_used_tokens"] == 0
    made = "snell_completion_tokens_total"
    assert after[made] - before.get(made, 0) < 8 * 64 * CONTEXT


def test_logits_that_are_not_finite_fail_only_their_own_request(tmp_path, own_arguments, model):
    damaged = copy.deepcopy(model)
    damaged.model.embed_tokens.weight.data[7] = math.nan
    damaged.save_pretrained(tmp_path)

    def ask(prompt, bias=-100, **more):
        body = {"temperature": 0, "max_tokens": 150, "ignore_eos": True, "logit_bias": {"7": bias}}
        return server.json("/v1/completions", body | {"prompt": prompt} | more)["choices"][0]

    with serving(own_arguments) as server:
        alone = ask([1, 2])
        # The NaN is last, in a batch's spare rows, in a prefill, and in a page that is reused.
        spoilt = [[1, 2, 3, 4, 7], [7, 1], [1, 2, 7, 3, 4, 5, 6, 8], [7] + [1] * 2 * PAGE] * 2
        with ThreadPoolExecutor(4) as pool:
            answers = [pool.submit(ask, prompt) for each in spoilt for prompt in ([1, 2], each)]
        assert all(answer.result() == alone for answer in answers[::2])
        assert all("not finite" in str(answer.exception()) for answer in answers[1::2])
        # The model runs on past a stop string, and its failure there does not count.
        seventh = ask([1, 2], 100, max_tokens=1)["text"]
        assert all(ask([1, 2], 100, stop=seventh)["finish_reason"] == "stop" for _ in range(20))


@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_an_overflow_in_the_kv_cache_is_an_error(tmp_path, own_arguments, model, projection):
    # Only token 7 has the first feature, and with it a key or a value far beyond f16's range.
    large = copy.deepcopy(model)
    embedding = large.model.embed_tokens.weight.data
    embedding[:, 0] = 0
    embedding[7, 0] = 100
    getattr(large.model.layers[0].self_attn, projection).weight.data[0, 0] = 60000
    large.half().save_pretrained(tmp_path)

    limits = ["--max-batch", 1, "--cache-tokens", 256, "--no-speculation"]
    with serving(own_arguments, limits) as server:

        def ask(prompt):
            body = {"prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 5}
            return server.json("/v1/completions", body)["choices"]

        before = ask([1, 2])
        for prompt in [[7], [1, 2, 3, 7, 4]]:
            with pytest.raises(Refused, match="500.*overflows"):
                ask(prompt)
            assert ask([1, 2]) == before


def test_bench_times_a_batch(arguments):
    result = snell_json("bench", *arguments, "--batch", 2, "--prompt-tokens", 20, "--repeats", 2)
    assert result["decode_tokens_per_second"] == pytest.approx(2 / result["step_seconds"])
    assert len(result["step_samples"]) == 2
