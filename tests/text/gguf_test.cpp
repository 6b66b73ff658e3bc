// The tokenizer and the chat template in a GGUF file. tests/reference compares ids at length.
#include "snell/gguf.hpp"

#include <cmath>
#include <ctime>

#include "formats/gguf_writer.hpp"
#include "formats/support.hpp"
#include "snell/chat_template.hpp"
#include "snell/tokenizer.hpp"

namespace snell {
namespace {

using testing::ElementsAre;
using Ids = std::vector<int32_t>;

class GgufText : public FolderTest {
 protected:
  enum : int32_t { Unknown, Bos, Eos, Space, A, B, Ab, Ba, SpaceA, Aa, C3, A9, Unused, Tag };

  GgufText() {
    set("ggml.model", "llama");
    set_texts("ggml.tokens", {"<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "ba", "▁a", "aa",
                              "<0xC3>", "<0xA9>", "[PAD]", "<t>"});
    set_numbers<float>("ggml.scores", {0, 0, 0, 0, 0, 0, -1, -1, -2, -3, 0, 0, 0, 0});
    set_numbers<int32_t>("ggml.token_type", {2, 3, 3, 1, 1, 1, 1, 1, 1, 1, 6, 6, 5, 4});
  }

  void set(const std::string& key, const std::string& text) {
    values_[key] = {GgufWriter::text, raw_text(text)};
  }
  void set(const std::string& key, int32_t number) {
    values_[key] = {GgufWriter::i32, raw(number)};
  }
  void set_texts(const std::string& key, const std::vector<std::string>& texts) {
    values_[key] = {GgufWriter::list, raw(GgufWriter::text) + raw(texts.size())};
    for (const std::string& text : texts) values_[key].second += raw_text(text);
  }
  template <class Number>
  void set_numbers(const std::string& key, const std::vector<Number>& numbers) {
    const uint32_t type = std::is_integral_v<Number> ? GgufWriter::i32 : GgufWriter::f32;
    values_[key] = {GgufWriter::list, raw(type) + raw(numbers.size())};
    for (const Number number : numbers) values_[key].second += raw(number);
  }

  Gguf file() const {
    GgufWriter writer;
    for (const auto& [key, value] : values_)
      writer.key("tokenizer." + key, value.first, value.second);
    return Gguf(write("model.gguf", writer.str()));
  }
  Tokenizer tokenizer() const { return Tokenizer(file()); }
  void expect_refusal(const std::string& cause) const {
    expect_error([&] { tokenizer(); }, {"model.gguf", cause});
  }

  std::map<std::string, std::pair<uint32_t, std::string>> values_;
};

TEST_F(GgufText, HighestScoreMergesFirstAndThenTheLeftmost) {
  EXPECT_THAT(tokenizer().encode("aab"), ElementsAre(Bos, SpaceA, Ab));
  EXPECT_THAT(tokenizer().encode("aba bab", false), ElementsAre(Space, Ab, A, Space, Ba, B));
}

TEST_F(GgufText, CharacterWithoutATokenIsBytesOrElseUnknown) {
  EXPECT_THAT(tokenizer().encode("é中", false), ElementsAre(Space, C3, A9, Unknown));
}

TEST_F(GgufText, TypesDecideWhatIsFoundWholeAndWhatIsShown) {
  EXPECT_THAT(tokenizer().encode("<t>a</s>", false), ElementsAre(Tag, SpaceA, Eos));
  EXPECT_EQ(tokenizer().decode(Ids{Bos, SpaceA, Unused, Tag, C3, A9, Eos}), "a<t>é");
}

TEST_F(GgufText, AUserDefinedTokenAmongSpelledBytesIsItsOwnText) {
  set("ggml.model", "gpt2");
  set("ggml.pre", "gpt-2");
  // The first three spell the bytes of 门.
  set_texts("ggml.tokens", {"é", "Ĺ", "¨", "ü", "é", "<Ġ>"});
  set_numbers<int32_t>("ggml.token_type", {1, 1, 1, 4, 4, 3});
  set_texts("ggml.merges", {});
  const Ids ids = {3, 0, 1, 2, 4, 5};
  EXPECT_EQ(tokenizer().encode("ü门é<Ġ>"), ids);
  EXPECT_EQ(tokenizer().decode(ids, /*skip_special_tokens=*/false), "ü门é<Ġ>");
}

TEST_F(GgufText, FlagsDecideWhatIsAdded) {
  set("ggml.add_space_prefix", 0);
  set("ggml.add_bos_token", 0);
  set("ggml.add_eos_token", 1);
  EXPECT_THAT(tokenizer().encode("a"), ElementsAre(A, Eos));
  EXPECT_EQ(tokenizer().decode(Ids{SpaceA}), " a");
}

TEST_F(GgufText, StreamDropsTheFirstSpaceUnlessItContinuesAText) {
  const auto shown_after = [&](const Ids& prompt) {
    TextStream stream(tokenizer(), {}, prompt);
    std::string shown;
    for (const int32_t id : {Bos, SpaceA, SpaceA}) shown += stream.push(id);
    return shown;
  };
  EXPECT_EQ(shown_after({}), "a a");
  EXPECT_EQ(shown_after({Bos, B}), " a a");
  EXPECT_EQ(shown_after({B, Eos}), "a a");
}

// Nothing cuts the text into words, so quadratic work would take minutes.
TEST_F(GgufText, LongTextTakesAboutLinearTime) {
  const Tokenizer loaded = tokenizer();
  for (const char* unit : {"a", "ab aé"}) {
    std::string text;
    while (text.size() < 500'000) text += unit;
    const std::clock_t start = std::clock();
    EXPECT_TRUE(loaded.decode(loaded.encode(text)) == text) << unit;
    EXPECT_LT(std::clock() - start, 5 * CLOCKS_PER_SEC) << unit;
  }
}

TEST_F(GgufText, WhatIsNotSupportedIsRefusedByName) {
  set("ggml.remove_extra_whitespaces", 1);
  expect_refusal("remove_extra_whitespaces");
  set("ggml.model", "rwkv");
  expect_refusal("the tokenizer 'rwkv'");
  set("ggml.model", "gpt2");
  expect_refusal("'tokenizer.ggml.pre' is missing");
  set("ggml.pre", "novel");
  expect_refusal("the pre-tokenizer 'novel'");
}

TEST_F(GgufText, DamageIsNamed) {
  set("ggml.bos_token_id", 14);
  expect_refusal("'tokenizer.ggml.bos_token_id' is 14, but there are 14 tokens");
  set_numbers("ggml.scores", std::vector<float>(14, NAN));
  expect_refusal("NaN");
  set_numbers<float>("ggml.scores", {0});
  expect_refusal("has 1 values for 14 tokens");
  set_texts("ggml.tokens", {"\xFF"});
  expect_refusal("not valid UTF-8");
}

TEST_F(GgufText, TemplateKnowsTheSpecialTokensAndHasAFormForTools) {
  EXPECT_FALSE(ChatTemplate::load(file()));
  set("ggml.bos_token_id", Bos);
  set("ggml.eos_token_id", Eos);
  set("chat_template", "{{ bos_token + messages[0].content + eos_token }}");
  set("chat_template.tool_use", "{{ tools }}");
  const ChatTemplate chat = ChatTemplate::load(file()).value();
  EXPECT_EQ(chat.render(std::vector<Message>{{"user", "Hi"}}), "<s>Hi</s>");
  EXPECT_EQ(chat.render_json(R"({"tools": [1]})"), "[1]");

  set("chat_template", "\n{% if %}");
  expect_error([&] { ChatTemplate::load(file()); }, {"model.gguf", "chat_template", "line 2"});
}

}  // namespace
}  // namespace snell
