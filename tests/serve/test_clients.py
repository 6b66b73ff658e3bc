"""Frameworks that people put on top of the server, against SmolLM2.

They are heavy, so each test needs SNELL_TEST_MODELS=whole and its own package.
"""

import asyncio
import json

import openai
import pydantic
import pytest
from tiny_llama import DEVICE, serving, whole

pytestmark = whole
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Person(pydantic.BaseModel):
    """A person."""

    name: str
    age: int


@pytest.fixture(scope="module")
def url():
    with serving(
        [MODEL, "--device", DEVICE, "--dtype", "f32", "--context", 512], ["--max-batch", 4]
    ) as server:
        yield server.url + "/v1"


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchain_gets_structured_output(url, method, responses):
    langchain = pytest.importorskip("langchain_openai")
    model = langchain.ChatOpenAI(
        base_url=url, api_key="unused", model=MODEL, temperature=0, use_responses_api=responses
    )
    question = 'Anna is 31 and lives in Oslo. Reply in JSON with the keys "name" and "age".'
    assert model.with_structured_output(Person, method=method).invoke(question) == Person(
        name="Anna", age=31
    )


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_calls_its_tool_and_answers_from_the_result(url, streams):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "sunny, 21 degrees"

    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:
            settings = agents.ModelSettings(
                tool_choice="required", temperature=0, parallel_tool_calls=False
            )
            model = agents.OpenAIResponsesModel(MODEL, client)
            agent = agents.Agent(
                "a", instructions="Be brief.", tools=[weather], model=model, model_settings=settings
            )
            if not streams:
                return await agents.Runner.run(agent, "What is the weather in Oslo?")
            result = agents.Runner.run_streamed(agent, "What is the weather in Oslo?")
            async for _ in result.stream_events():
                pass
            return result

    assert "sunny" in asyncio.run(run()).final_output
    assert cities == ["Oslo"]


def test_the_evaluation_harness_scores_as_it_does_through_transformers(url, tmp_path):
    harness = pytest.importorskip("lm_eval")
    facts = {
        "France": "Paris",
        "Japan": "Tokyo",
        "Peru": "Lima",
        "Norway": "Oslo",
        "Mali": "Bamako",
        "Laos": "Vientiane",
    }
    rows = [{"text": f"The capital of {land} is", "answer": i} for i, land in enumerate(facts)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_target": "answer",
        "doc_to_choice": list(facts.values()),
        "metric_list": [{"metric": "acc"}],
    }

    def scores(kind, **arguments):
        result = harness.simple_evaluate(kind, arguments, tasks=[task], device="cpu", batch_size=4)
        pairs = [pair for each in result["samples"]["capitals"] for pair in each["filtered_resps"]]
        return *zip(*pairs, strict=True), result["results"]["capitals"]["acc,none"]

    own, *rest = scores("local-completions", model=MODEL, base_url=url + "/completions")
    expected, *expected_rest = scores("hf", pretrained=MODEL, dtype="float32")
    assert len(own) == 36 and own == pytest.approx(expected, abs=1e-3)
    assert rest == expected_rest
