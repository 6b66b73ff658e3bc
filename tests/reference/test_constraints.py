"""Random answers under constraints, against the `jsonschema` package and Python's `re`."""

import itertools
import json
import random
import re
from pathlib import Path

import jsonschema
import pytest
from harness import execute
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


def typed(name, **keywords):
    return {"type": name, **keywords}


def record(required=None, **properties):
    names = list(properties) if required is None else required
    return typed("object", properties=properties, required=names)


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


STRING, INTEGER, NUMBER, NULL = map(typed, ["string", "integer", "number", "null"])
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
    r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
PETS = {
    "cat": record(["lives"], kind={"const": "cat", "default": "cat"}, lives=INTEGER),
    "dog": record([], kind={"const": "dog", "default": "dog"}, name=STRING),
}

# Each is a schema, and values that a model must be able to write.
SCHEMAS = [
    ({}, None, [1, {"a": [True]}], "x"),
    (typed("object"), {}, {"": 1.5e-07, "é": {"b": []}}),
    (typed(["string", "null"]), None, 'a "b" \\ \n\x00 é 中 😀'),
    (typed("boolean", title="Flag", description="?", examples=[1], x_unknown=3), True),
    (NUMBER, 0, -0.5, 1e22, 0.30000000000000004),
    (INTEGER, 0, -(2**63), 2**64),
    (typed("integer", minimum=-15, maximum=230), -15, 0, 99, 230),
    (typed("integer", exclusiveMinimum=0.5, exclusiveMaximum=3), 1, 2),
    (typed("integer", minimum=-9007199254740991, maximum=9007199254740991), 9007199254740991),
    (typed("integer", multipleOf=7, minimum=10), 14, 7007),
    (typed("number", minimum=0, maximum=1), 0, 1.0, 0.999),
    (typed("number", exclusiveMinimum=-0.25, exclusiveMaximum=0), -0.249, -0.0001),
    (typed("number", minimum=-12.5, maximum=-3.75), -12.5, -4, -3.75),
    (typed("number", multipleOf=0.25, minimum=-100, maximum=100), -0.75, 3, 99.5),
    (typed("number", minimum=1e30), 10**31 - 1),
    (typed("string", minLength=2, maxLength=4), "ab", "😀😀😀😀", "\n\t"),
    (typed("string", maxLength=0), ""),
    (typed("string", maxLength=100000), "long " * 50),
    (typed("string", pattern="^[A-Z]{2}-[0-9]{3,}$", maxLength=7), "AB-123", "AB-1234"),
    (typed("string", pattern='a"|\\\\', maxLength=6), 'xa"y', "\\"),
    (typed("string", pattern="^(ab)+$", minLength=3, maxLength=7), "abab", "ababab"),
    (typed("string", format="email", pattern=ZOD_EMAIL), "a.b@example.org"),
    ({"anyOf": [NUMBER, typed("string", pattern=PYDANTIC_DECIMAL)]}, "12.50", 3),
    (typed("string", format="date"), "2024-02-29", "1999-12-31"),
    (typed("string", format="date-time"), "2000-02-29T23:59:59.5+01:00"),
    (typed("array", prefixItems=[typed("string", format="time")], items=False), ["10:00:00Z"]),
    (typed("string", format="duration"), "P1Y2MT3H", "P4W"),
    (typed("string", format="uuid"), "123e4567-e89b-12d3-a456-426614174000"),
    (typed("string", format="ipv4"), "192.0.2.255"),
    (typed("string", format="ipv6"), "::", "2001:db8::1", "1:2:3:4:5:6:7:8"),
    (typed("string", format="hostname"), "a-b.example"),
    (typed("string", format="uri", minLength=1, maxLength=2083), "https://example.org/a?b=%20#c"),
    (typed("string", format="color"), "any"),
    ({"enum": ["red", 1, None, [1, {"a": 2}], {"b": "c"}]}, "red", None, [1, {"a": 2}]),
    (typed("string", enum=["a", "bb", "ccc", 4], minLength=2, pattern="b|a"), "bb"),
    ({"const": {"x": 1, "y": [2]}, "enum": [{"y": [2], "x": 1.0}]}, {"x": 1, "y": [2]}),
    (typed("array", items=INTEGER, minItems=2, maxItems=3), [1, 2], [1, 2, 3]),
    (typed("array", prefixItems=[STRING, NULL], items=INTEGER, minItems=1), ["a"], ["", None, 1]),
    (typed("array", items=typed("array", maxItems=0), maxItems=1, uniqueItems=True), [], [[]]),
    (record(name=STRING, age=INTEGER) | {"additionalProperties": False}, {"name": "A", "age": 3}),
    (record(["b"], a=NULL, b=NULL, c=NULL), {"b": None}, {"a": None, "b": None, "c": None}),
    (record([], a=NULL, b=NULL, c=False) | {"minProperties": 1}, {"a": None}, {"b": None}),
    (record(["z"], a=NULL) | {"additionalProperties": INTEGER}, {"z": 1, "aa": 2, "": 3}),
    (typed("object", additionalProperties=NULL, maxProperties=2), {}, {"a": None, "b": None}),
    (typed("object", propertyNames={"enum": ["a", "b"]}, additionalProperties=NULL), {"b": None}),
    (typed("object", patternProperties={"^n": NUMBER, "^.i$": INTEGER}), {"n": 0.5, "ni": 1}),
    (record(a={"anyOf": [STRING, NULL], "default": None}, b={"not": False}), {"a": None, "b": 1}),
    ({"allOf": [record(a=INTEGER), record(a={"minimum": 5}, b=NULL)]}, {"a": 5, "b": None}),
    (
        record([], a=NULL, b=NULL) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": None},
    ),
    ({"oneOf": [typed("integer", maximum=0), typed("integer", minimum=1), STRING]}, 0, 1, "a"),
    ({"oneOf": [record(a=NULL), record(b=NULL)]}, {"a": None}, {"b": None}),
    (
        {
            "$defs": PETS,
            "oneOf": [ref("cat"), ref("dog")],
            "discriminator": {"propertyName": "kind"},
        },
        {"kind": "cat", "lives": 9},
        {"kind": "dog"},
    ),
    (record(["v"], v=INTEGER, next={"$ref": "#"}), {"v": 1, "next": {"v": 2, "next": {"v": 3}}}),
    ({"$defs": {"t": {"anyOf": [NULL, typed("array", items=ref("t"))]}}, **ref("t")}, [[None], []]),
    ({"$defs": {"a/b c": INTEGER}, "$ref": "#/$defs/a~1b%20c", "maximum": 3}, 3),
]

REFUSED = [
    (record(a=typed("array", uniqueItems=True)), "#/properties/a/uniqueItems: the keyword"),
    (typed("array", items={"not": STRING}), "#/items/not: the keyword 'not'"),
    ({"if": STRING, "then": NULL}, "#/if: the keyword 'if'"),
    (typed("object", minProperties=2), "#/minProperties: the keyword"),
    ({"oneOf": [NUMBER, INTEGER]}, "#/oneOf: the keyword 'oneOf'"),
    ({"oneOf": [record(a=NULL, b=NULL), record(a=NULL)]}, "branch 0 and its branch 1"),
    ({"anyOf": [typed("string", pattern="(?<=a)b")]}, "#/anyOf/0/pattern: a lookbehind"),
    ({"$ref": "other.json"}, "#/$ref: only a reference within the schema"),
    (ref("absent"), "'#/$defs/absent' is not the path"),
    (typed("text"), '#/type: "text" is not a type'),
    (typed("object", required="a"), "#/required: it must be of type array"),
    (typed("string", maxLength=-1), "#/maxLength: it must be a whole number"),
    (typed("integer", minimum=0.1, maximum=0.9), "nothing satisfies it"),
    (typed("string", pattern="^abc$", maxLength=2), "nothing satisfies it"),
    (record(next={"$ref": "#"}), "nothing satisfies it"),
    (False, "nothing satisfies it"),
]


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """Runs requests on a vocabulary whose tokens cross JSON's punctuation and cut characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    prose = (Path(__file__).parents[2] / "LICENSE-APACHE").read_text().splitlines()
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    samples = [json.dumps(case, ensure_ascii=False) for case in SCHEMAS]
    tokenizer.train_from_iterator([*prose, *samples, *["é中文😀 😃"] * 9], trainer)
    file = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(file))

    def run(kind, source, texts=(), walks=0):
        request = {"kind": kind, "source": source, "texts": list(texts), "walks": walks}
        return json.loads(execute("walk_constraint", file, 0, stdin=json.dumps(request)))

    return run


def validator_for(schema):
    return jsonschema.Draft202012Validator(
        schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )


@pytest.mark.parametrize("case", SCHEMAS, ids=lambda case: json.dumps(case[0])[:60])
def test_every_answer_is_valid_and_valid_values_can_be_written(walk, case):
    schema, *values = case
    styles = [{}, {"indent": 2, "ensure_ascii": False}, {"separators": (",", ":")}]
    texts = [json.dumps(value, **style) for value in values for style in styles]
    result = walk("schema", json.dumps(schema), texts, walks=20)
    assert result.get("accepted") == [True] * len(texts), result
    assert len(result["walks"]) >= 10
    for text in texts + result["walks"]:
        validator_for(schema).validate(json.loads(text))


@pytest.mark.parametrize(("schema", "phrase"), REFUSED)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_path(walk, schema, phrase):
    assert phrase in walk("schema", json.dumps(schema))["error"]


def test_the_keywords_of_openapi_and_of_old_drafts_hold(walk):
    number = typed("integer", minimum=1, exclusiveMinimum=True, nullable=True)
    schema = typed("array", items=[number], additionalItems=False)
    result = walk("schema", json.dumps(schema), ["[null]", "[2]", "[1]", "[2, 2]"])
    assert result["accepted"] == [True, True, False, False]


def test_bounds_on_numbers_are_exact(walk):
    dice = random.Random(1)
    numbers = [
        sign * x for sign in (1, -1) for x in (0.05, 0.5, 0.55, 1, 1.0, 9.9, 10, 10.01, 99, 100)
    ]
    numbers.append(0)
    for _ in range(30):
        low, high = sorted(dice.sample(sorted(set(numbers)), 2))
        schema = NUMBER | {
            dice.choice(["minimum", "exclusiveMinimum"]): low,
            dice.choice(["maximum", "exclusiveMaximum"]): high,
        }
        result = walk("schema", json.dumps(schema), map(json.dumps, numbers))
        assert result["accepted"] == list(map(validator_for(schema).is_valid, numbers)), schema


def random_regex(dice, depth, in_loop=False):
    if depth == 0:
        return dice.choice(
            ["a", "b", "é", "1", ".", r"\d", r"\W", "[^a]", "[a-é]", r"\u00e9", "(^)", "($)"]
        )
    kind = dice.randrange(4 if in_loop else 5)
    suffix = dice.choice(["*", "+", "?", "{2}", "{1,2}?", "{2,}"]) if kind == 0 else ""
    first, second = (random_regex(dice, depth - 1, in_loop or kind == 0) for _ in range(2))
    lookahead = f"(?{dice.choice('=!')}{first}){second}"
    return [f"(?:{first}){suffix}", f"({first}|{second})", first + second, first, lookahead][kind]


def test_random_regular_expressions_match_what_python_matches(walk):
    dice = random.Random(1)
    texts = ["".join(text) for size in range(4) for text in itertools.product("ab1é", repeat=size)]
    for _ in range(100):
        pattern = random_regex(dice, 4)
        expected = [bool(re.fullmatch(pattern, text, re.ASCII)) for text in texts]
        result = walk("regex", pattern, texts, walks=3)
        if "nothing satisfies it" in result.get("error", ""):
            assert not any(expected), pattern
            continue
        assert result.get("accepted") == expected, (pattern, result)
        for text in result["walks"]:
            assert re.fullmatch(pattern.replace("$", r"\Z"), text, re.ASCII), pattern
