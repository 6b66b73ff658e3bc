#include <filesystem>
#include <fstream>

#include "../core/expect_error.hpp"
#include "constraint/matcher.hpp"

namespace snell {
namespace {

using constraint::Matcher;
using testing::ElementsAre, testing::UnorderedElementsAre, testing::Contains, testing::Not;
using Texts = std::vector<std::string>;

void expect_language(const Constraint& constraint, const Texts& inside, const Texts& outside) {
  for (const std::string& text : inside) EXPECT_TRUE(constraint.matches(text)) << text;
  for (const std::string& text : outside) EXPECT_FALSE(constraint.matches(text)) << text;
}

std::string repeated(const std::string& text, int times) {
  std::string all;
  for (; times > 0; times--) all += text;
  return all;
}

TEST(Constraint, PartsCombineEvenIfTheResultIsAmbiguous) {
  const Constraint a = Constraint::literal("a"), maybe_b = Constraint::regex("b?");
  expect_language(
      Constraint::sequence({Constraint::repeat(Constraint::choice({a, maybe_b}), 2, 3), a}),
      {"a", "aa", "abba"}, {"", "b", "aaaaa"});
  expect_language(Constraint::repeat(maybe_b, 0, 1'000'000'000), {"", "bbb"}, {"a"});
  Constraint doubled = a;
  for (int i = 0; i < 100; i++) doubled = Constraint::choice({doubled, doubled});
  expect_language(doubled, {"a"}, {"", "aa"});
}

TEST(Constraint, ATextWithoutMarkersHasNoneEvenWhereTheyOverlap) {
  expect_language(Constraint::text_without({"aab", "é!"}), {"", "aaa", "abab", "é ! 😀"},
                  {"aaab", "xé!x", "\xC3", "\xED\xA0\x80"});
}

TEST(Constraint, TheAnswerFollowsTheThinkingAsThePromptLeavesIt) {
  const Constraint digit = Constraint::regex("[0-9]");
  expect_language(Constraint::after_thinking(digit, "assistant\n"), {"1", "<think>so</think>\n\n1"},
                  {"so</think>1", "<think>1", "<think></think>so</think>1"});
  expect_language(Constraint::after_thinking(digit, "<think>\n"), {"so</think>1"}, {"1"});
  expect_language(Constraint::after_thinking(digit, "<think>\n\n</think>\n\n"), {"1"},
                  {"<think></think>1"});
}

TEST(Constraint, AGrammarMayRecurseAndSpanLines) {
  const Constraint sums = Constraint::grammar(
      "\xEF\xBB\xBF# Sums\r\n"
      "root ::= root \"+\" term   # on the left\r\n"
      "       | term\r\n"
      "term ::= [1-9] [0-9]{0, 2} | \"(\" root \")\" | \"\\u00e9\\\"\" [^a-z\\]]? .\r\n");
  expect_language(sums, {"1", "(1+(20+300))+4", "é\"😀", "é\"Aa"},
                  {"", "1+", "1000", "(1", "é\"]a"});
}

TEST(Constraint, BranchesThatStartAlikeDoNotMultiply) {
  const Constraint nested = Constraint::grammar(R"x(root ::= "(" root ")" | "(" root "]" | "x")x");
  expect_language(nested, {repeated("(", 2000) + "x" + repeated(")]", 1000)},
                  {repeated("(", 2000) + "x)"});
}

TEST(Constraint, JsonHasBoundedWhiteSpace) {
  expect_language(
      Constraint::json_object(), {"{}", R"({"a":[1,2]})", "{\n  \"a\": [ 1, {} ]\n}"},
      {"[]", " {}", "{} ", "{  }", "{\n\n}", "{\n" + repeated(" ", 41) + "}", R"({"a": 1,})"});
}

TEST(Constraint, AMalformedSourceIsRefusedWithItsPlace) {
  expect_error([] { Constraint::regex("a(b"); },
               {"regular expression", "')' is missing", "column 4"});
  expect_error([] { Constraint::regex("(a)\\1"); }, {"\\1 is not supported"});
  expect_error([] { Constraint::regex("(?i)a"); }, {"flag"});
  expect_error([] { Constraint::regex("((?!a).)*"); }, {"lookahead inside"});
  expect_error([] { Constraint::regex("a^b"); }, {"nothing satisfies it"});
  expect_error([] { Constraint::grammar("root ::= a\na ::= ?"); }, {"nothing to repeat", "line 2"});
  expect_error([] { Constraint::grammar("root ::= b"); }, {"'b' is not defined"});
  expect_error([] { Constraint::grammar("root ::= \"x\" a\na ::= \"y\"? a \"z\" | \"\""); },
               {"'a' can begin with itself"});
  expect_error([] { Constraint::grammar("root ::= \"x\" root"); }, {"nothing satisfies it"});
  expect_error([] { Constraint::json_schema("{"); }, {"JSON schema", "not valid JSON"});
  expect_error([] { Constraint::literal("\xFF"); }, {"UTF-8"});
  expect_error([] { Constraint::choice({}); }, {"no options"});
  expect_error([] { Constraint::repeat(Constraint::literal("a"), 2, 1); }, {"least count is 2"});
}

TEST(Constraint, ASourcePastALimitIsRefused) {
  expect_error([] { Constraint::regex(std::string((1 << 20) + 1, 'a')); }, {"1 MiB"});
  expect_error([] { Constraint::regex("(a|b)*a(a|b){40}"); }, {"too large"});
  expect_error([] { Constraint::regex("((){99999}){99999}"); }, {"too large"});
  expect_error([] { Constraint::regex(repeated("(", 200)); }, {"limit of 100"});
  expect_error([] { Constraint::grammar("root ::= " + repeated("(", 200)); }, {"limit of 100"});
  expect_error([] { Constraint::json_schema(repeated("[", 200)); }, {"limit of 128"});
  const std::string choices = repeated(R"({"anyOf": [{}, {}]}, )", 40);
  expect_error([&] { Constraint::json_schema(R"({"allOf": [)" + choices + "{}]}"); },
               {"too large"});
}

/// A vocabulary in the manner of Llama 2's, which drops the space that a text starts with.
class Masks : public testing::Test {
 protected:
  static Tokenizer make_tokenizer() {
    const auto file =
        std::filesystem::path(testing::TempDir()) / ("masks-" + std::to_string(getpid()) + ".json");
    std::ofstream(file) << R"({
      "added_tokens": [{"id": 0, "content": "</s>", "special": true},
                       {"id": 1, "content": "<|call|>", "special": true},
                       {"id": 2, "content": "<|to|>", "special": true},
                       {"id": 3, "content": "</think>", "special": false}],
      "decoder": {"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
        {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
      "model": {"type": "BPE", "merges": [], "byte_fallback": true, "vocab": {
        "</s>": 0, "<|call|>": 1, "<|to|>": 2, "</think>": 3, "a": 4, "aa": 5, "aaa": 6, "▁a": 7,
        "\"": 8, "a\"": 9, "<0xC3>": 10, "<0xA9>": 11, "é": 12, "(": 13}}})";
    const Tokenizer tokenizer(file);
    std::filesystem::remove(file);
    return tokenizer;
  }

  /// The tokens that may follow, after a prompt that ends in `last`.
  Texts allowed(const Constraint& constraint, const Texts& answer,
                const std::string& last = "a") const {
    std::vector<int32_t> ids;
    for (const std::string& token : answer) ids.push_back(tokenizer_.id_of(token).value());
    Matcher matcher(constraint, vocabulary_, tokenizer_.id_of(last).value());
    const uint32_t mask = matcher.mask_after(ids).at(0);
    Texts tokens;
    for (int32_t id = 0; id < 32; id++) {
      if (mask >> id & 1) tokens.push_back(tokenizer_.token_bytes(id));
    }
    return tokens;
  }

  Tokenizer tokenizer_ = make_tokenizer();
  constraint::Vocabulary vocabulary_{tokenizer_, 20, std::vector{0, 1}};
};

TEST_F(Masks, AnEosComesOnlyWhereTheTextIsComplete) {
  const Constraint two = Constraint::regex("a{1,2}");
  EXPECT_THAT(allowed(two, {}), ElementsAre("a", "aa"));
  EXPECT_THAT(allowed(two, {"a"}), ElementsAre("</s>", "<|call|>", "a"));
  EXPECT_THAT(allowed(two, {"aa"}), ElementsAre("</s>", "<|call|>"));
}

TEST_F(Masks, ASpecialTokenComesOnlyWhereALiteralSpellsIt) {
  const Constraint any = Constraint::text_without({});
  for (const Constraint& free :
       {any, Constraint::regex(".*"), Constraint::grammar("root ::= .*")}) {
    EXPECT_THAT(allowed(free, {}),
                testing::AllOf(Not(Contains("<|to|>")), Not(Contains("</think>"))));
  }
  const Constraint tags =
      Constraint::sequence({any, Constraint::literal("</think>a<|to|><|call|>")});
  EXPECT_THAT(allowed(tags, {"a"}), Contains("</think>"));
  EXPECT_THAT(allowed(tags, {"a", "</think>"}), ElementsAre("a"));
  EXPECT_THAT(allowed(tags, {"</think>", "a"}), ElementsAre("<|to|>"));
  EXPECT_THAT(allowed(tags, {"</think>", "a", "<|to|>"}), ElementsAre("<|call|>"));
  expect_error([&] { allowed(Constraint::literal("<|call|>a"), {}); }, {"no token"});
}

TEST_F(Masks, ALengthCountsCharactersAndATokenMayBePartOfOne) {
  const Constraint short_string = Constraint::json_schema(R"({"type": "string", "maxLength": 3})");
  EXPECT_THAT(allowed(short_string, {"\"", "é"}),
              UnorderedElementsAre("a", "aa", " a", "\"", "a\"", "\xC3", "é", "("));
  EXPECT_THAT(allowed(short_string, {"\"", "aa", "<0xC3>"}), ElementsAre("\xA9"));
  EXPECT_THAT(allowed(short_string, {"\"", "aa", "<0xC3>", "<0xA9>"}), ElementsAre("\""));
}

TEST_F(Masks, ATokenMayRunPastTheEndOfACountedRepetition) {
  EXPECT_THAT(allowed(Constraint::grammar(R"(root ::= [^"]{0,2} "\"")"), {}), Not(Contains("aaa")));
  for (const char* grammar : {R"(root ::= [^"]{0,2} "a")", R"(root ::= [^"]{0,2} | "aaa")"})
    EXPECT_THAT(allowed(Constraint::grammar(grammar), {}), Contains("aaa")) << grammar;
  EXPECT_THAT(allowed(Constraint::grammar(R"(root ::= [^"]{0,1} | "éa")"), {}),
              Not(Contains("aa")));
}

TEST_F(Masks, AFirstSpaceCountsOnlyIfItIsShown) {
  const Constraint a = Constraint::regex("a");
  EXPECT_THAT(allowed(a, {}, "a"), ElementsAre("a"));
  EXPECT_THAT(allowed(a, {}, "<|to|>"), ElementsAre("a", " a"));
  EXPECT_THAT(allowed(Constraint::regex("aa"), {"▁a"}, "<|to|>"), ElementsAre("a"));
}

TEST_F(Masks, ALongAnswerKeepsItsPlaceWhenTheCacheIsEmptied) {
  Matcher matcher(Constraint::grammar(R"(root ::= "(" root "\"" | "(" root "é" | "a"{20000})"),
                  vocabulary_, 4);
  std::vector<int32_t> answer = {13, 13};
  for (; answer.size() < 20002; answer.push_back(4))
    ASSERT_TRUE(matcher.mask_after(answer)[0] >> 4 & 1);
  EXPECT_EQ(matcher.mask_after(answer)[0], 1u << 8 | 1u << 10 | 1u << 12);
  answer.insert(answer.end(), {8, 12});
  EXPECT_EQ(matcher.mask_after(answer)[0], 0b11u);
}

}  // namespace
}  // namespace snell
