"""What a chat template is shown of a conversation that a client sends back."""

import json

import pytest
from tiny_llama import CALL, CALLING, HELLO, TOOLS, Refused, serving

# Like Llama 3's, it takes one call a turn. With `show`, it hands back what it was given.
ONE_CALL_TEMPLATE = """{{ tools[0].function.name if tools }}\
{% for m in messages %}{{ m.content }}{% if m.tool_calls %}\
{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}\
<tool_call>{{ m.tool_calls[0].function | tojson }}{% endif %}{% endfor %}\
{% if show %}{{ raise_exception('SHOWN' ~ [messages, tools, show] | tojson) }}{% endif %}>"""
THINK = 256
LONG = 123456789012345678901


@pytest.fixture(scope="module")
def server(arguments):
    folder = arguments[0]
    (folder / "chat_template.jinja").write_text(ONE_CALL_TEMPLATE)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<end>", "<think>"))
    with serving([*arguments, "--no-speculation"]) as running:
        yield running


def shown(server, messages, tools=TOOLS, show=True):
    body = {"messages": messages, "tools": tools, "chat_template_kwargs": {"show": show}}
    with pytest.raises(Refused, match="SHOWN") as refusal:
        server.json("/v1/chat/completions", body)
    return json.loads(json.loads(refusal.value.body)["error"]["message"].split("SHOWN")[1])


def answer(server, messages, **options):
    body = {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 2} | options
    return server.json("/v1/chat/completions", body)["choices"][0]["message"]


def calling(*arguments):
    calls = [{"function": {"name": "add", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "Wait.", "tool_calls": calls}


def arguments_in(message):
    return [call["function"]["arguments"] for call in message["tool_calls"]]


def test_its_own_two_calls_come_back_as_two_turns_each_with_its_result(server):
    own = answer(server, HELLO, logit_bias={CALLING: 100})
    first, second = (call["id"] for call in own["tool_calls"])
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in (second, first)]
    assert answer(server, [*HELLO, own, *results])["role"] == "assistant"
    turns = shown(server, [*HELLO, own, *results, *HELLO])[0]
    assert [turn["role"] for turn in turns] == ["user", *["assistant", "tool"] * 2, "user"]
    assert [turn["tool_calls"][0]["id"] for turn in turns[1:5:2]] == [first, second]
    assert [turn["content"] for turn in turns[2:5:2]] == [first, second]


@pytest.mark.parametrize(
    ("results", "contents"),
    [("a", ["Wait.", "a", ""]), ("abc", ["Wait.", "a", "", "b", "c"])],
)
def test_results_without_ids_go_by_their_order_and_none_is_lost(server, results, contents):
    messages = [calling("{}", "{}"), *({"role": "tool", "content": text} for text in results)]
    assert [turn["content"] for turn in shown(server, messages)[0]] == contents


@pytest.mark.parametrize("blank", ["", " \n", None])
def test_blank_arguments_are_an_empty_object(server, blank):
    assert arguments_in(shown(server, [calling(blank)])[0][0]) == [{}]


def test_arguments_may_be_an_object_and_a_result_may_be_null(server):
    messages = [*HELLO, calling({}, {"a": [LONG]}), {"role": "tool", "content": None}]
    _, first, result, second = shown(server, messages)[0]
    assert arguments_in(first) + arguments_in(second) == [{}, {"a": [LONG]}]
    assert result["content"] == ""


def test_a_long_integer_reaches_the_template_whole(server):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"maximum": LONG}}}]
    (message,), *rest = shown(server, [calling(json.dumps({"a": LONG}))], tools, -LONG)
    assert arguments_in(message) == [{"a": LONG}]
    assert rest == [tools, -LONG]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_is_accepted_under_each_of_its_names(server, name):
    message = {"role": "assistant", "content": "a", name: "why"}
    expected = message | {"reasoning_content": "why", "thinking": "why"}
    assert shown(server, [message])[0] == [expected]


def test_thinking_that_a_special_token_opens_hides_a_call_too(server):
    # The penalty lets the second token win once the first has been chosen.
    options = {"logit_bias": {THINK: 100, CALLING: 70}, "repetition_penalty": 9, "ignore_eos": True}
    thinking = {"reasoning_content": CALL, "reasoning": CALL}
    assert answer(server, HELLO, **options) == {"role": "assistant", "content": ""} | thinking
