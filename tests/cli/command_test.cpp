// What the command prints, where, and with which exit status.
#include "command.hpp"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

namespace snell {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;

class Cli : public testing::Test {
 protected:
  Cli() { tiny_.script(ids_of(">Hi é\"!", {TinyModel::eos})); }

  Outcome run(const Words& flags, const std::string& input = "") const {
    return snell_command(tiny_, on_model("run", tiny_, flags), input);
  }

  json json_of(const Words& arguments, const std::string& input = "") const {
    const Outcome outcome = snell_command(tiny_, arguments, input);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return json::parse(outcome.out);
  }

  json run_json(Words flags, const std::string& input = "") const {
    flags.push_back("--json");
    return json_of(on_model("run", tiny_, flags), input);
  }

  /// The text of a prompt, with the special tokens as '|'.
  std::string prompt_of(const Words& flags, const std::string& input = "") const {
    const json result = run_json(flags, input);
    std::string text;
    for (const int id : result.at("prompt_ids")) text += id < 256 ? static_cast<char>(id) : '|';
    return text;
  }

  TinyModel tiny_;
};

TEST_F(Cli, OnlyTheAnswerGoesToStdoutAndOneHintToStderr) {
  const Outcome outcome = run({"--prompt", "a"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, "Hi é\"!\n");
  EXPECT_THAT(outcome.err, testing::MatchesRegex("hint: [^\n]*snell tune[^\n]*\n"));
}

TEST_F(Cli, JsonHoldsTheTextTheIdsAndWhyItEnded) {
  json result = run_json({"--prompt", "a"});
  EXPECT_THAT(result.at("device").get<std::string>(), testing::StartsWith(test_device()));
  result.erase("device");
  EXPECT_EQ(result, json({{"text", "Hi é\"!"},
                          {"prompt_ids", {256, 'u', ':', 'a', 258, '>'}},
                          {"output_ids", ids_of("Hi é\"!", {TinyModel::eos})},
                          {"finish_reason", "stop"}}));

  const json cut = run_json({"--prompt", "a", "--max-tokens", "4"});
  EXPECT_EQ(cut.at("text"), "Hi \uFFFD");
  EXPECT_EQ(cut.at("finish_reason"), "length");
}

TEST_F(Cli, ThePromptComesFromTheFlagsAndStdin) {
  EXPECT_EQ(prompt_of({}, "a\r\nb"), "|u:a\r\nb|>");
  EXPECT_EQ(prompt_of({"--prompt", ""}), "|u:|>");
  EXPECT_EQ(prompt_of({"--prompt", "Sum up:"}, "\uFEFFnotes"), "|u:Sum up:\n\nnotes|>");
  EXPECT_EQ(prompt_of({"--prompt", "- a", "--system", "b"}), "|s:b|u:- a|>");
  EXPECT_EQ(prompt_of({"--prompt", "a>", "--raw"}), "|a>");
}

TEST_F(Cli, AModelWithoutATemplateContinuesTheTextAndSaysSo) {
  fs::remove(tiny_.folder / "tokenizer_config.json");
  const Outcome outcome = run({"--prompt", "H"});
  EXPECT_EQ(outcome.out, "i é\"!\n");
  EXPECT_THAT(outcome.err, HasSubstr("no chat template"));
  EXPECT_EQ(run({"--prompt", "H", "--system", "a"}).status, 2);
}

TEST_F(Cli, EveryStopStringCountsAndIsTakenLiterally) {
  EXPECT_EQ(run({"--stop", " é", "--stop", "[i,H]", "--prompt", "a"}).out, "Hi\n");
  const Words before_the_model = {"run", "--stop", "i", tiny_.folder, "--device", test_device()};
  EXPECT_EQ(snell_command(tiny_, before_the_model, "a").out, "H\n");
}

TEST_F(Cli, AConstraintShapesTheAnswerOnceTheThinkingHasEnded) {
  tiny_.write("schema.json", R"({"const": ["é"]})");
  tiny_.write("answer.gbnf", R"(root ::= "Hi" "!")");
  EXPECT_EQ(run({"--json-schema", R"( {"const": 12})"}, "a").out, "12\n");
  EXPECT_EQ(json::parse(run({"--json-schema", tiny_.folder / "schema.json"}, "a").out), json{"é"});
  EXPECT_EQ(run({"--grammar", tiny_.folder / "answer.gbnf"}, "a").out, "Hi!\n");
  EXPECT_EQ(run({"--json-object", "--max-tokens", "1"}, "a").out, "{\n");
  EXPECT_THAT(run({"--regex", "("}, "a").err, HasSubstr("')' is missing"));

  json tokenizer = json::parse(read_text_file(tiny_.folder / "tokenizer.json"));
  tokenizer["added_tokens"].push_back({{"id", 259}, {"content", "</think>"}, {"special", false}});
  tiny_.write("tokenizer.json", tokenizer.dump());
  const auto open_thinking = [&](const std::string& mark) {
    const std::string source = "{{ messages[0].content }}{% if add_generation_prompt %}" + mark;
    tiny_.write("tokenizer_config.json", json{{"chat_template", source + "{% endif %}"}}.dump());
  };
  open_thinking("<think>");
  tiny_.script(ids_of(">Hi", {259, '7', 'x'}));
  EXPECT_EQ(run({"--regex", "[0-9]"}, "a").out, "Hi</think>7\n");
  open_thinking("[THINK]>");
  EXPECT_EQ(run({"--regex", "[0-9]", "--max-tokens", "2"}, "a").out, "Hi\n");
}

TEST_F(Cli, ADraftModelLeavesTheAnswerAsItIs) {
  Words flags = {"--prompt", "abab", "--max-tokens", "40", "--temperature", "1", "--seed", "1"};
  const Outcome plain = snell_command(tiny_, on_model("run", tiny_, flags));
  flags.insert(flags.end(), {"--draft", tiny_.folder});
  const Outcome drafted = snell_command(tiny_, on_model("run", tiny_, flags));
  EXPECT_EQ(drafted.status, 0) << drafted.err;
  EXPECT_EQ(drafted.out, plain.out);
}

TEST_F(Cli, ASeedRepeatsASampledAnswer) {
  const auto sampled = [&](const std::string& seed) {
    return run_json({"--temperature", "50", "--top-k", "0", "--max-tokens", "6", "--seed", seed});
  };
  EXPECT_EQ(sampled("1"), sampled("1"));
  EXPECT_NE(sampled("1"), sampled("18446744073709551615"));
}

TEST_F(Cli, AChatKeepsItsHistoryAndOutlivesAMessageThatIsTooLong) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  ASSERT_TRUE(terminal >= 0 && grantpt(terminal) == 0 && unlockpt(terminal) == 0);
  const std::string typed = "a\n" + std::string(80, 'x') + "\nb\n\x04";
  Command chat(on_model("run", tiny_), tiny_.folder, ptsname(terminal));
  ASSERT_TRUE(chat.await_on_stderr("> "));
  ASSERT_EQ(write(terminal, typed.data(), typed.size()), std::ssize(typed));
  const Outcome outcome = chat.wait();
  close(terminal);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, "Hi é\"!\nHi é\"!\n");
  EXPECT_THAT(outcome.err, HasSubstr("99 tokens"));  // 85 without the first exchange
}

TEST_F(Cli, APromptLongerThanTheContextFailsWithBothLengths) {
  const Outcome outcome = run({"--prompt", std::string(40, 'a'), "--context", "32"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.out, "");
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("45"), HasSubstr("32")));
}

TEST_F(Cli, AnAnswerThatFillsTheContextSaysSo) {
  const Outcome outcome = run({"--prompt", std::string(90, 'a')});
  EXPECT_EQ(outcome.out, "Hi\n");
  EXPECT_THAT(outcome.err, HasSubstr("context of 96 tokens is full"));
}

TEST_F(Cli, AFailureHasStatus1AndGivesTheCause) {
  const auto expect_failure = [](const Outcome& outcome, const std::string& cause) {
    EXPECT_EQ(outcome.status, 1);
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  };
  expect_failure(run({}, "\xFF"), "UTF-8");
  expect_failure(snell_command(tiny_, {"run", tiny_.folder / "absent"}), "absent");
  expect_failure(snell_command(tiny_, {"run", tiny_.folder, "--device", "cuda:999"}), "cuda");
  tiny_.write("config.json", "{");
  expect_failure(run({"--prompt", "a"}), "config.json");
}

TEST_F(Cli, AWrongCallHasStatus2AndNamesTheMistake) {
  const Words wrong_flags[] = {{"--no-such-flag"},
                               {"--dtype", "f8"},
                               {"--quantize", "q3"},
                               {"--device", "tpu"},
                               {"--top-p", "1.5"},
                               {"--temperature", "nan"},
                               {"--max-tokens", "-1"},
                               {"--context", "0"},
                               {"--top-k", "99999999999999999999"},
                               {"--seed", "-1"},
                               {"--search", "soon"},
                               {"--stop", ""},
                               {"--activations", "int4"},
                               {"--threads", "0"},
                               {"--system", "a", "--raw"},
                               {"--min-p", "2"},
                               {"--repetition-penalty", "0"}};
  for (Words words : wrong_flags) {
    const std::string flag = words[0];
    words.insert(words.begin(), {"run", tiny_.folder});
    const Outcome outcome = snell_command(tiny_, words);
    EXPECT_EQ(outcome.status, 2) << flag;
    EXPECT_THAT(outcome.err, HasSubstr(flag));
  }
  for (const Words& words : {Words{}, {"run"}, {"walk"}, {"cache", "export"}, {"cache", "burn"}}) {
    const Outcome outcome = snell_command(tiny_, words);
    EXPECT_EQ(outcome.status, 2) << testing::PrintToString(words);
    EXPECT_EQ(outcome.out, "");
  }
}

TEST_F(Cli, HelpGoesToStdout) {
  const Outcome outcome = snell_command(tiny_, {"run", "--help"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("--max-tokens"));
}

TEST_F(Cli, TokenizeNeedsOnlyTheTokenizerAndKeepsEveryByte) {
  for (const char* name : {"config.json", "model.safetensors", "tokenizer_config.json"}) {
    fs::remove(tiny_.folder / name);
  }
  EXPECT_EQ(json_of({"tokenize", tiny_.folder}, std::string("é\0</s>\r\n", 9)),
            json({256, 0xC3, 0xA9, 0, 257, '\r', '\n'}));
}

TEST_F(Cli, TokenizeTakesTheTokenizerOfAnAdaptersBaseModel) {
  fs::create_directory(tiny_.folder / "tuned");
  tiny_.write(
      "tuned/adapter_config.json",
      json{{"peft_type", "LORA"}, {"base_model_name_or_path", tiny_.folder.string()}}.dump());
  EXPECT_EQ(json_of({"tokenize", tiny_.folder / "tuned"}, "a"), json({256, 'a'}));
}

TEST_F(Cli, BenchNeedsOnlyTheConfigAndItsFiguresAgree) {
  for (const char* name : {"tokenizer.json", "model.safetensors", "tokenizer_config.json"}) {
    fs::remove(tiny_.folder / name);
  }
  const json result =
      json_of(on_model("bench", tiny_, {"--random-weights", "--repeats", "1", "--json"}));
  const auto figure = [&](const char* name) { return result.at(name).get<double>(); };
  EXPECT_EQ(figure("prefill_tokens") + figure("decode_tokens"), TinyModel::context);
  EXPECT_GT(figure("prefill_tokens_per_second"), 0);
  EXPECT_GT(figure("decode_tokens_per_second"), 0);
  EXPECT_GT(figure("compile_seconds"), 0);
  // The weights, and on average 72.5 tokens' keys and values.
  EXPECT_EQ(figure("bytes_per_token"), 4 * (103808 + 72.5 * 256));
  EXPECT_DOUBLE_EQ(figure("bandwidth_fraction"), figure("bytes_per_token") *
                                                     figure("decode_tokens_per_second") /
                                                     figure("bandwidth_bytes_per_second"));
}

TEST_F(Cli, PerplexityRefusesATextThatItCannotScore) {
  const auto expect_refusal = [&](const Words& flags, int status, const std::string& cause) {
    const Outcome outcome = snell_command(tiny_, on_model("perplexity", tiny_, flags));
    EXPECT_EQ(outcome.status, status) << cause;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  };
  const std::string file = tiny_.folder / "text";
  expect_refusal({"--file", file}, 1, "text: cannot open");
  tiny_.write("text", "abc\n");
  expect_refusal({"--file", file}, 1, "text: has 4 tokens, too few for one chunk of 512");
  tiny_.write("text", "\xC3(");
  expect_refusal({"--file", file}, 1, "UTF-8");
  expect_refusal({}, 2, "--file");
  expect_refusal({"--file", file, "--context", "4"}, 2, "--context");
  expect_refusal({"--file", file, "--temperature", "1"}, 2, "--temperature");
}

TEST_F(Cli, DevicesListsTheCpuAsUsable) {
  std::vector<std::string> usable;
  for (const json& device : json_of({"devices", "--json"})) {
    if (device.at("usable")) usable.push_back(device.at("name"));
  }
  EXPECT_THAT(usable, testing::Contains("cpu"));
}

}  // namespace
}  // namespace snell
