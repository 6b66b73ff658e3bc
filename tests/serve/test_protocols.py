"""Structured answers, thinking and calls in each protocol, through its makers' own client.

The model is random, so a constraint writes the answers that a test needs.
"""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from tiny_llama import CALL, CALLING, EOS, HELLO, Refused, attempt, logits_along, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

# It leaves the tools' long text out, since the context is short.
TEMPLATE = """{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}\
{{ m.role[0] }}:{{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls or [] %}\
<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}\
{% if add_generation_prompt %}{{ reasoning_effort }}>{% endif %}"""
# The prompt opens the thinking, and the token that the bias favours is all the rest of it.
THOUGHT = "\nWhy.\n</think>\n"
THINKS = {
    "chat_template_kwargs": {"reasoning_effort": "<think"},
    "logit_bias": {CALLING: 100},
    "structured_outputs": {"choice": ["So."]},
}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": "é"}},
    "required": ["a"],
    "additionalProperties": False,
}
# What the template shows of a call of "f" and its result.
HISTORY = (
    's:S<end>u:Q<end>a:WT<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call><end>t:R<end>'
)


class Colour(pydantic.BaseModel):
    name: Literal["red", "green"]
    dark: bool


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "requests.jsonl"


@pytest.fixture(scope="module")
def server(arguments, log):
    template = log.with_name("template.jinja")
    template.write_text(TEMPLATE)
    folder, *options = arguments
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace(json.dumps(CALL), json.dumps(THOUGHT)))
    names = ["--name", "tiny", "--name", "twin", "--api-key", "key"]
    with serving(
        [folder, folder, *options, *names, "--chat-template", template, "--log", log]
    ) as one:
        one.headers = {"Authorization": "Bearer key"}
        yield one


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="key", max_retries=0) as result:
        yield result


@pytest.fixture(scope="module")
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0) as result:
        yield result.messages


def prompt_of(server, **chat):
    return server.json("/detokenize", {"tokens": server.json("/tokenize", chat)["tokens"]})[
        "prompt"
    ]


def continuation(client, prompt):
    answer = client.completions.create(model="tiny", prompt=prompt, temperature=0, max_tokens=8)
    return answer.choices[0].text


def test_each_protocol_gives_an_answer_of_the_schema(client, messages):
    chat = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Colour)
    response = client.responses.parse(model="tiny", input="Hello", text_format=Colour)
    message = messages.parse(model="tiny", messages=HELLO, max_tokens=150, output_format=Colour)
    for parsed in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output):
        assert isinstance(parsed, Colour)


@pytest.mark.parametrize(
    "constraint",
    [
        {"grammar": 'root ::= "7" "7"'},
        {"json_schema": {"const": 77}},
        {"structured_outputs": {"regex": "7{2}"}},
        {"structured_outputs": {"json": '{"const": 77}'}},
        {"response_format": {"type": "json_object", "schema": {"const": 77}}},
    ],
)
def test_vllms_and_llama_cpps_constraints_hold(server, constraint):
    (choice,) = server.json("/v1/completions", {"prompt": "a"} | constraint)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("77", "stop")


def test_a_constrained_text_is_not_taken_for_thinking(server):
    text = "<think>a</think>b"
    body = {"messages": HELLO, "structured_outputs": {"choice": [text]}}
    assert server.json("/v1/chat/completions", body)["choices"][0]["message"]["content"] == text


def test_a_constraint_that_cannot_be_followed_is_the_clients_fault(server):
    body = {"prompt": "a", "grammar": 'root ::= ("a"?){100000000,}'}
    with pytest.raises(Refused, match="400.*ambiguous"):
        server.json("/v1/completions", body)


def test_a_chat_streams_its_thinking_apart_from_its_text(client):
    chunks = client.chat.completions.create(
        model="tiny", messages=HELLO, stream=True, extra_body=THINKS
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [getattr(d, "reasoning_content", None) for d in deltas] == ["Why."] + [None] * (
        len(deltas) - 1
    )
    assert "".join(d.content for d in deltas) == "So."


def test_a_chat_streams_the_named_call_as_it_is_written(client):
    tools = [
        {"type": "function", "function": {"name": n, "parameters": SCHEMA, "strict": True}}
        for n in "fg"
    ]
    choice = {"type": "function", "function": {"name": "g"}}
    with client.chat.completions.stream(
        model="tiny", messages=HELLO, tools=tools, tool_choice=choice
    ) as stream:
        deltas = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        (answer,) = stream.get_final_completion().choices
    (call,) = answer.message.tool_calls
    assert (call.function.name, call.function.parsed_arguments) == ("g", {"a": "é"})
    assert answer.finish_reason == "tool_calls"
    assert "".join(delta.arguments_delta for delta in deltas) == call.function.arguments
    # How tokens fall into events depends on timing. A call that is stopped midway does not.
    options = {"tools": tools, "tool_choice": choice, "stop": "é", "stream": True}
    chunks = client.chat.completions.create(model="tiny", messages=HELLO, **options)
    begun = [each.function for chunk in chunks for each in chunk.choices[0].delta.tool_calls or []]
    assert begun[0].name == "g"
    assert "".join(each.arguments for each in begun) == call.function.arguments.split("é")[0]
    client.chat.completions.create(model="tiny", messages=[*HELLO, answer.message], max_tokens=1)


def test_a_strict_tool_is_refused_by_keyword_and_another_is_still_called(client, tokenizer):
    def ask(strict):
        schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
        tool = {
            "type": "function",
            "function": {"name": "add", "parameters": schema, "strict": strict},
        }
        options = {
            "tool_choice": "required",
            "logit_bias": {tokenizer.token_to_id("}"): 100, EOS: 100},
        }
        return client.chat.completions.create(model="tiny", messages=HELLO, tools=[tool], **options)

    with pytest.raises(openai.BadRequestError, match="'add'.*uniqueItems"):
        ask(True)
    (call,) = ask(False).choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("add", "{}")


def test_a_malformed_call_stays_text_and_a_stream_leaves_it_unfinished(client, tokenizer):
    text = '<tool_call>{"name": "f", "arguments": {"a":}}</tool_call>'
    options = {
        "model": "tiny",
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "extra_body": {"structured_outputs": {"choice": [text]}},
        # These keep the model from a call that follows the schema, which is allowed too.
        "logit_bias": dict.fromkeys(tokenizer.encode(" \n\t\r").ids, -100)
        | {tokenizer.token_to_id("}"): 100},
        "temperature": 0,
    }
    parts = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **options)]
    calls = [call for part in parts for call in part.delta.tool_calls or []]
    assert "".join(call.function.arguments for call in calls) == '{"a":'
    assert ("".join(part.delta.content or "" for part in parts), parts[-1].finish_reason) == (
        text,
        "stop",
    )
    assert client.chat.completions.create(**options).choices[0].message.content == text


def test_a_response_has_an_item_for_each_part_whole_or_streamed(client):
    whole = client.responses.create(model="tiny", input="Hello", store=True, extra_body=THINKS)
    with client.responses.stream(model="tiny", input="Hello", extra_body=THINKS) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "So."
    for response in (whole, streamed):
        openai.types.responses.Response.model_validate(response.to_dict(warnings=False))
        assert [item.type for item in response.output] == ["reasoning", "message"]
        assert (response.output[0].content[0].text, response.output_text) == ("Why.", "So.")
        assert (
            0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
        )
    cut = client.responses.create(
        model="tiny", input="Hello", max_output_tokens=2, extra_body=THINKS
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="tiny", input="a", previous_response_id=whole.id)


def test_a_response_calls_and_takes_its_items_back(client):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}]
    options = {"tools": tools, "tool_choice": {"type": "function", "name": "f"}}
    with client.responses.stream(model="tiny", input="Q", **options) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("f", {"a": "é"})
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Q"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "W"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "T"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "R"},
    ]
    options = {
        "instructions": "S",
        "reasoning": {"effort": "high"},
        "max_output_tokens": 8,
        "temperature": 0,
    }
    answer = client.responses.create(model="tiny", input=items, **options)
    assert answer.output_text == continuation(client, HISTORY + "high>")


def test_a_message_has_a_block_for_each_part_whole_or_streamed(messages):
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 99, "extra_body": THINKS}
    whole = messages.create(**options)
    with messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Why.", "So.", "end_turn")
        assert (
            message.usage.input_tokens
            == messages.count_tokens(model="tiny", messages=HELLO, extra_body=THINKS).input_tokens
        )
    stopped = messages.create(stop_sequences=["x", "o."], **options)
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "S",
        "stop_sequence",
        "o.",
    )
    with pytest.raises(anthropic.NotFoundError) as refusal:
        messages.create(**options | {"model": "other"})
    assert refusal.value.body["error"]["type"] == "not_found_error"


def test_a_message_calls_and_takes_its_blocks_back(client, messages):
    options = {
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
    }
    with messages.stream(model="tiny", messages=HELLO, max_tokens=150, **options) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[0].input) == ("tool_use", {"a": "é"})
    own = [
        {"type": "thinking", "thinking": "W", "signature": ""},
        {"type": "text", "text": "T"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
    ]
    history = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": own},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "R"}]},
        {"role": "assistant", "content": "It is"},
    ]
    options = {"system": [{"type": "text", "text": "S"}], "extra_body": {"temperature": 0}}
    answer = messages.create(model="tiny", messages=history, max_tokens=8, **options)
    assert answer.content[0].text == continuation(client, HISTORY + "a:It is")


def test_tokens_go_both_ways_and_show_a_chats_prompt(server, tokenizer):
    ids = tokenizer.encode("é<end>").ids
    for name in ("prompt", "content"):
        assert server.json("/tokenize", {name: "é<end>"})["tokens"] == ids
        assert server.json("/detokenize", {"tokens": ids})[name] == "é<end>"
    begun = [*HELLO, {"role": "assistant", "content": "Hi "}]
    assert prompt_of(server, messages=begun) == "u:Hello<end>a:Hi <end>>"
    assert prompt_of(server, messages=begun, continue_final_message=True) == "u:Hello<end>a:Hi "
    with pytest.raises(Refused, match="400.*'tokens'"):
        server.json("/detokenize", {"tokens": [258]})


@pytest.mark.parametrize("tokens", [0, 1])
def test_a_prompt_is_scored_as_transformers_scores_it(server, model, tokens):
    prompts = [list(range(5, 45)), [9, EOS, 3]]
    body = {
        "prompt": prompts,
        "max_tokens": tokens,
        "echo": True,
        "logprobs": 1,
        "prompt_logprobs": 2,
    }
    for prompt, choice in zip(
        prompts, server.json("/v1/completions", body)["choices"], strict=True
    ):
        rows = logits_along(model, prompt[:1], prompt[1:]).log_softmax(1)
        scores, tops = (choice["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
        assert len(scores) == len(prompt) + tokens
        assert EOS not in prompt or choice["logprobs"]["text_offset"][:3] == [0, 1, 1]
        assert scores[0] is tops[0] is choice["prompt_logprobs"][0] is None
        for place, (token, row) in enumerate(zip(prompt[1:], rows, strict=True), 1):
            assert scores[place] == pytest.approx(row[token].item(), abs=1e-4)
            assert max(tops[place].values()) == pytest.approx(row.max().item(), abs=1e-4)
            listed = choice["prompt_logprobs"][place]
            assert listed[str(token)]["logprob"] == scores[place]
            assert listed[str(row.argmax().item())]["rank"] == 1 and len(listed) in (2, 3)


def test_each_model_answers_to_its_name_and_the_log_has_none_of_the_text(server, client, log):
    assert [(each.id, each.task) for each in client.models.list()] == [
        ("tiny", "generate"),
        ("twin", "generate"),
    ]
    answer = client.completions.create(
        model="twin", prompt="secret", max_tokens=2, extra_body={"ignore_eos": True}
    )
    assert answer.model == "twin"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("secret")
    # A request's line is written before the next one on its connection is read.
    with pytest.raises(openai.BadRequestError, match="can only generate"):
        client.embeddings.create(model="twin", input="secret")
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    own = next(line for line in lines if line.get("model") == "twin")
    assert (own["route"], own["status"]) == ("/v1/completions", 200)
    assert (own["prompt_tokens"], own["completion_tokens"]) == (6, 2)
    assert "secret" not in log.read_text() and '"key"' not in log.read_text()


def test_two_models_cannot_share_a_name(arguments):
    assert b"--name" in attempt("snell", "serve", arguments[0], *arguments).stderr
