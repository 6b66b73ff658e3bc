"""Published chat templates, which are not ours to keep here, against transformers."""

import json
import os
from pathlib import Path

import pytest
from harness import execute
from transformers.utils.chat_template_utils import render_jinja_template


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


PARAMETERS = {
    "city": {"type": "string", "description": 'A "name", like Zürich <CH>'},
    "unit": {"type": "string", "enum": ["°C", "°F"], "description": "Scale", "default": "°C"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "From today"},
}
TOOLS = [
    function(
        "weather",
        description="Tomorrow's weather.\nOr today's.",
        parameters={"type": "object", "properties": PARAMETERS, "required": ["city"]},
    ),
    function("now", description="The time", parameters={"type": "object", "properties": {}}),
]
ARGUMENTS = {"city": "Zürich", "days": [1, 2.5], "exact": True, "near": {"lake": None}}
CALL = function("weather", arguments=ARGUMENTS) | {"id": "abcdefghi"}
RESULT = say("tool", '{"rain": true}', tool_call_id="abcdefghi", name="weather")
SYSTEM, USER, ANSWER = (
    say("system", " Be brief.\n"),
    say("user", " Hé 😀 "),
    say("assistant", "Hi\n"),
)
CHATS = [
    [],
    [USER],
    [SYSTEM, USER],
    [USER, USER],
    [USER, ANSWER],
    [SYSTEM, USER, ANSWER, say("user", "")],
    [USER, say("assistant", "<think>\nHm.\n</think>\n\nYes"), USER, say("assistant", "<think>a")],
    [USER, say("assistant", "Yes", reasoning_content="\nHm.\n", thinking="Hm.")],
    [SYSTEM, USER, say("assistant", "", tool_calls=[CALL]), RESULT, ANSWER, USER],
    [USER, {"role": "assistant", "tool_calls": [CALL]}, RESULT | {"content": {"rain": 1}}],
    [USER, say("assistant", None, tool_calls=[CALL, CALL]), RESULT, RESULT],
    [USER, say("assistant", "So", tool_calls=[function("now", arguments='{"a": 1}')]), RESULT],
    [say("system", parts("Be brief.")), say("user", [{"type": "image"}, *parts(" What? ", "B")])],
    [say("user", parts("A")), say("assistant", parts("B")), say("user", parts("C"))],
]
SETTINGS = [
    {"add_generation_prompt": False},
    {"add_generation_prompt": True, "enable_thinking": False, "date_string": "01 May 2030"},
    {"add_generation_prompt": True, "tools": TOOLS, "enable_thinking": True},
    {
        "tools": TOOLS,
        "tools_in_user_message": False,
        "builtin_tools": ["code_interpreter", "weather"],
    },
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def reference(source, messages, **variables):
    try:
        return render_jinja_template([messages], chat_template=source, **variables)[0][0]
    except Exception:  # A template may raise anything.
        return None


@pytest.mark.skipif(
    "SNELL_TEST_TEMPLATES" not in os.environ,
    reason="needs a folder of .jinja files in SNELL_TEST_TEMPLATES",
)
def test_published_templates_render_as_in_transformers(subtests):
    cases = [{"messages": chat, **settings, **TOKENS} for chat in CHATS for settings in SETTINGS]
    files = sorted(Path(os.environ["SNELL_TEST_TEMPLATES"]).glob("*.jinja"))
    assert files
    for file in files:
        with subtests.test(file.name):
            source = file.read_text(encoding="utf-8")
            request = json.dumps([[source, json.dumps(case)] for case in cases])
            results = json.loads(execute("print_text", stdin=request))
            for case, result in zip(cases, results, strict=True):
                assert result.get("text") == reference(source, **case), (result.get("error"), case)
