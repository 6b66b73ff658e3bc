"""generation_config.json under `snell run` and `snell serve`, against transformers' `generate`."""

import json
import math
from collections import Counter

import pytest
import torch
import transformers
from tiny_llama import EOS, attempt, logits_along, serving, snell_json, write_gguf

PROMPTS = ["a", "Hello, Hello, Hello"]
TOKENS = 40


def generate(model, prompt, **settings):
    settings = {"pad_token_id": EOS} | settings
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, **settings)[0, len(prompt) :].tolist()


def configure(folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def run(arguments, prompt, *options):
    return snell_json("run", *arguments, "--raw", "--prompt", prompt, *options)


def complete(server, prompt, **options):
    body = {"prompt": prompt, "return_token_ids": True} | options
    return server.json("/v1/completions", body)["choices"]


# Each takes the answer that the first prompt gets with no settings, so as to change it.
CASES = {
    "repetition_penalty": lambda plain: {"repetition_penalty": 1.7},
    "no_repeat_ngram_size": lambda plain: {"no_repeat_ngram_size": 2, "repetition_penalty": 0.6},
    "suppress_tokens": lambda plain: {"suppress_tokens": [*plain[:3], 999]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:8]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[2:4], [plain[6]], [EOS]]},
    "sequence_bias": lambda plain: {
        "sequence_bias": [[[plain[1], 5], 9.0], [[5], 1.0], [[6], 6.0]],
        "repetition_penalty": 3.0,
    },
    "min_new_tokens": lambda plain: {"min_new_tokens": 5, "sequence_bias": [[[EOS], 20.0]]},
    "min_length": lambda plain: {"min_length": 22, "sequence_bias": [[[EOS], 20.0]]},
    "forced_tokens": lambda plain: {"forced_bos_token_id": 5, "forced_eos_token_id": EOS},
}


@pytest.mark.parametrize("case", CASES)
def test_greedy_answers_are_those_of_transformers(tmp_path, own_arguments, model, tokenizer, case):
    prompts = [tokenizer.encode(text).ids for text in PROMPTS]
    plain = generate(model, prompts[0], max_new_tokens=TOKENS)
    settings = CASES[case](plain) | {"max_new_tokens": TOKENS}
    expected = [generate(model, prompt, **settings) for prompt in prompts]
    assert expected[0] != plain
    configure(tmp_path, settings)
    assert [run(own_arguments, text)["output_ids"] for text in PROMPTS] == expected
    with serving(own_arguments) as server:
        choices = complete(server, prompts * 3, max_tokens=TOKENS)
    assert [choice["token_ids"] for choice in choices] == expected * 3


def test_a_caller_overrides_the_penalty(tmp_path, own_arguments, model, tokenizer):
    prompts = [tokenizer.encode(text).ids for text in [*PROMPTS, "b", "c"]]
    configure(tmp_path, {"repetition_penalty": 0.5, "suppress_tokens": [EOS]})
    with serving([*own_arguments, "--repetition-penalty", 1.3]) as server:
        for given, penalty in [(None, 1.3), (1, 1.0), (2, 2.0)]:
            # So many tokens overfill the cache, and some answers are computed again.
            settings = {
                "repetition_penalty": penalty,
                "max_new_tokens": 110,
                "suppress_tokens": [EOS],
            }
            expected = [generate(model, prompt, **settings) for prompt in prompts]
            choices = complete(server, prompts, max_tokens=110, repetition_penalty=given)
            assert [choice["token_ids"] for choice in choices] == expected
            options = ["--repetition-penalty", penalty, "--max-tokens", 110]
            assert run(own_arguments, PROMPTS[0], *options)["output_ids"] == expected[0]
        assert server.metrics()["snell_preemptions_total"] > 0


def test_the_models_presence_and_frequency_penalties_count(tmp_path, own_arguments, tokenizer):
    # The prompt's own "a" must not count against the answer's.
    settings = {"sequence_bias": [[tokenizer.encode(c).ids, 30.0] for c in "abc"]}
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 2}
    configure(tmp_path, settings | penalties)
    own = run(own_arguments, "a", "--max-tokens", TOKENS)["output_ids"]
    with serving(own_arguments) as server:
        by_default, given, off = (
            complete(server, "a", max_tokens=TOKENS, **options)[0]["token_ids"]
            for options in [{}, penalties, dict.fromkeys(penalties, 0)]
        )
    assert own == by_default == given != off


def test_the_models_length_and_stop_strings_end_an_answer(tmp_path, own_arguments, tokenizer):
    bias = [[tokenizer.encode(pair).ids, 50.0] for pair in ["ab", "bc", "cd", "de", ">e", "ee"]]
    configure(tmp_path, {"sequence_bias": bias, "max_new_tokens": 6, "stop_strings": ["cd"]})
    assert run(own_arguments, "a")["text"] == "b"
    cut = attempt("snell", "run", *own_arguments, "--raw", "--prompt", "e")
    assert cut.stdout == b"eeeeee\n" and b"--max-tokens" in cut.stderr
    with serving(own_arguments) as server:
        (choice,) = complete(server, "a", stop="z")
        assert (choice["text"], choice["finish_reason"]) == ("b", "stop")
        for limit, text in [(None, "e" * 6), (8, "e" * 8)]:
            body = {"messages": [{"role": "user", "content": "?"}], "max_tokens": limit}
            (choice,) = server.json("/v1/chat/completions", body)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (text, "length")


def test_draws_follow_transformers_filters_in_their_order(tmp_path, own_arguments, model):
    filters = [
        ("temperature", 0.8, transformers.TemperatureLogitsWarper),
        ("top_k", 100, transformers.TopKLogitsWarper),
        ("top_p", 0.95, transformers.TopPLogitsWarper),
        ("min_p", 0.04, transformers.MinPLogitsWarper),
        ("typical_p", 0.8, transformers.TypicalLogitsWarper),
        ("epsilon_cutoff", 0.014, transformers.EpsilonLogitsWarper),
    ]
    configure(tmp_path, {"do_sample": True} | {name: value for name, value, _ in filters})
    with serving(own_arguments) as server:
        for overrides in [{}, {"min_p": 0.3}, {"temperature": 0}]:
            scores = logits_along(model, [9], [0])
            for name, value, warper in filters:
                scores = warper(overrides.get(name, value) or 1e-6)(None, scores)
            assert_draws_follow(server, scores[0].softmax(0), overrides)


def test_the_eta_cutoff_is_that_of_transformers(tmp_path, own_arguments, model):
    configure(tmp_path, {"do_sample": True, "temperature": 0.5, "eta_cutoff": 0.04})
    scores = transformers.EtaLogitsWarper(0.04)(None, logits_along(model, [9], [0]) / 0.5)
    with serving(own_arguments) as server:
        assert_draws_follow(server, scores[0].softmax(0), {})


def assert_draws_follow(server, shares, options, draws=2048):
    drawn = Counter()
    for seed in range(0, draws, 64):
        choices = complete(server, [9], max_tokens=1, n=64, seed=seed, **options)
        drawn.update(choice["token_ids"][0] for choice in choices)
    assert set(drawn) == set(shares.nonzero().flatten().tolist())
    for token, count in drawn.items():
        mean = draws * shares[token].item()
        assert count == pytest.approx(mean, abs=4.5 * math.sqrt(mean))


def test_run_samples_above_min_p(tmp_path, own_arguments, model):
    configure(tmp_path, {"do_sample": True, "min_p": 0.5})
    for options, min_p in [([], 0.5), (["--min-p", 0.1], 0.1)]:
        result = run(own_arguments, "a", "--seed", 1, "--max-tokens", 100, *options)
        ids = result["output_ids"]
        logits = logits_along(model, result["prompt_ids"], ids)
        ratios = (logits[range(len(ids)), ids] - logits.amax(1)).exp()
        assert min_p - 1e-3 < ratios.min() < 1.5 * min_p


def test_a_gguf_file_has_its_own_names_for_them(tmp_path, arguments, model):
    def settings(writer):
        writer.add_sampling_penalty_repeat(1.7)
        writer.add_sampling_min_p(1.0)

    write_gguf(model, tmp_path / "model.gguf", settings)
    with serving([tmp_path / "model.gguf", *arguments[1:]], ["--max-batch", 1]) as server:
        (choice,) = complete(server, [9], max_tokens=TOKENS, ignore_eos=True)
    settings = {"repetition_penalty": 1.7, "max_new_tokens": TOKENS, "eos_token_id": -1}
    assert choice["token_ids"] == generate(model, [9], **settings)


@pytest.mark.parametrize("command", [["run", "--prompt", "a"], ["serve", "--port", 0]])
def test_a_setting_that_is_not_supported_is_refused_at_the_start(tmp_path, own_arguments, command):
    configure(tmp_path, {"num_beams": 4})
    result = attempt("snell", *command, *own_arguments)
    assert result.returncode == 1
    assert b"generation_config.json: num_beams is 4, which is not supported" in result.stderr


@pytest.mark.parametrize(
    "command",
    [["explain"], ["bench", "--repeats", 1], ["tune", "--search", 0.01, "--max-batch", 1]],
)
def test_such_a_setting_stops_no_command_that_shows_no_tokens(tmp_path, own_arguments, command):
    configure(tmp_path, {"num_beams": 4})
    assert snell_json(*command, *own_arguments)
