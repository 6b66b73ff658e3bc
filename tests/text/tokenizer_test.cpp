#include <ctime>
#include <random>

#include "formats/json.hpp"
#include "formats/support.hpp"
#include "snell/tokenizer.hpp"

namespace snell {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using Ids = std::vector<int32_t>;

const fs::path tokenizer_data = SNELL_TEST_DATA;

class Tokenizing : public FolderTest {
 protected:
  Tokenizer load(const std::string& content) { return Tokenizer(write("tokenizer.json", content)); }

  /// The plain tokenizer with some entries replaced, and some of its model's.
  Tokenizer changed(const json& settings, const json& model = json::object()) {
    json file = json::parse(source_);
    file.update(settings);
    file["model"].update(model);
    return load(file.dump());
  }

  Tokenizer named(const std::string& name) {
    for (const json& variant : cases_["variants"]) {
      if (variant["name"] == name) return changed(variant["settings"], variant["model"]);
    }
    throw Error("no such variant");
  }

  const std::string source_ = read_text_file(tokenizer_data / "tokenizer.json");
  const json cases_ = read_json_file(tokenizer_data / "tokenizer_cases.json");
  const Tokenizer plain_{tokenizer_data / "tokenizer.json"};
};

TEST_F(Tokenizing, IdsAreThoseOfTheReference) {
  for (const json& variant : cases_["variants"]) {
    const Tokenizer tokenizer = changed(variant["settings"], variant["model"]);
    for (size_t i = 0; i < cases_["texts"].size(); ++i) {
      const std::string text = cases_["texts"][i];
      EXPECT_EQ(tokenizer.encode(text), variant["ids"].at(i).get<Ids>()) << variant["name"] << text;
    }
  }
}

TEST_F(Tokenizing, DecodingGivesTheTextBack) {
  for (const std::string text : cases_["texts"]) {
    EXPECT_EQ(plain_.decode(plain_.encode(text, false), false), text);
  }
}

TEST_F(Tokenizing, SpecialTokensAreAddedAndShownOnlyOnRequest) {
  const int32_t a = plain_.id_of("a").value();
  EXPECT_THAT(plain_.encode("a</s>"), ElementsAre(0, a, 1));
  EXPECT_THAT(plain_.encode("a</s>", false), ElementsAre(a, 1));
  EXPECT_EQ(plain_.decode(Ids{0, a, 1}), "a");
}

TEST_F(Tokenizing, IdsOutsideTheVocabularyGiveNothing) {
  const int32_t size = plain_.size();
  EXPECT_EQ(plain_.decode(Ids{-1, size - 1, size}), " whole");
  EXPECT_EQ(plain_.id_of("no such token"), std::nullopt);
}

// Quadratic work would take minutes at this length.
TEST_F(Tokenizing, LongRunsTakeAboutLinearTime) {
  const Tokenizer tokenizer = named("Llama 3");
  for (const char* unit : {"a", " ", " \n", "1", "中", "<s"}) {
    std::string text;
    while (text.size() < 400'000) text += unit;
    const std::clock_t start = std::clock();
    EXPECT_TRUE(tokenizer.decode(tokenizer.encode(text + "x")) == text + "x") << unit;
    EXPECT_LT(std::clock() - start, 5 * CLOCKS_PER_SEC) << unit;
  }
}

TEST_F(Tokenizing, TextThatIsNotUtf8IsRefusedWithThePlace) {
  for (const char* text : {"ab\xE9z", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF0\x9F"}) {
    expect_error([&] { plain_.encode(text); }, {"not valid UTF-8", "offset 2"});
  }
}

TEST_F(Tokenizing, FileWithAByteOrderMarkAndCrlfReadsAsClean) {
  std::string saved = "\xEF\xBB\xBF";
  for (const char byte : source_) saved += byte == '\n' ? "\r\n" : std::string(1, byte);
  EXPECT_EQ(load(saved).encode("Hello world"), plain_.encode("Hello world"));
}

TEST_F(Tokenizing, MergesMayBeWrittenAsLines) {
  json lines = json::parse(source_)["model"]["merges"];
  for (json& merge : lines) merge = merge[0].get<std::string>() + " " + merge[1].get<std::string>();
  EXPECT_EQ(changed(json::object(), {{"merges", lines}}).encode("Hello world"),
            plain_.encode("Hello world"));
}

TEST_F(Tokenizing, WhatIsNotSupportedIsRefusedByName) {
  const auto refuses = [&](const char* patch, const std::string& name) {
    json file = json::parse(source_);
    file.merge_patch(json::parse(patch));
    expect_error([&] { load(file.dump()).encode("three or more"); }, {"tokenizer.json", name});
  };
  refuses(R"({"model": {"type": "Unigram"}})", "tokens with their scores");
  refuses(R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "no 'unk_id'");
  refuses(R"({"model": {"type": "WordLevel"}})", "'WordLevel'");
  refuses(R"({"model": {"dropout": 0.1}})", "'dropout'");
  refuses(R"({"normalizer": {"type": "Nmt"}})", "'Nmt'");
  refuses(R"({"pre_tokenizer": {"type": "UnicodeScripts"}})", "'UnicodeScripts'");
  refuses(R"({"post_processor": {"type": "Novel"}})", "'Novel'");
  refuses(R"({"decoder": {"type": "CTC"}})", "'CTC'");
  refuses(
      R"({"decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}, {"type": "Replace"}]}})",
      "'Replace' after 'Fuse'");
  refuses(R"({"normalizer": {"type": "Replace", "content": "", "pattern": {"Regex": "[a&&b]"}}})",
          "'&&'");
}

TEST_F(Tokenizing, OnlyEncodeFittedCutsAndPads) {
  const Tokenizer tokenizer = changed(json::parse(
      R"({"truncation": {"max_length": 2}, "padding": {"strategy": {"Fixed": 3}, "pad_id": 1}})"));
  EXPECT_EQ(tokenizer.encode("x y z"), plain_.encode("x y z"));
  EXPECT_THAT(tokenizer.encode_fitted("x y z"), ElementsAre(0, *plain_.id_of("x"), 1));
}

TEST_F(Tokenizing, PrepareRefusesWhatCannotHoldItsTexts) {
  const json bert = {{"type", "BertProcessing"}, {"cls", {"<s>", 0}}, {"sep", {"</s>", 1}}};
  const Ids text = {7, 8};
  const Tokenizer once = changed({{"post_processor", bert}});
  EXPECT_THAT(once.prepare(text, 3).ids, ElementsAre(0, 7, 1));
  expect_error([&] { once.prepare(text, text, 3); }, {"no room beside the 3 special"});

  const Tokenizer twice =
      changed({{"post_processor", {{"type", "Sequence"}, {"processors", {bert, bert}}}}});
  EXPECT_THAT(twice.prepare(text, 9).ids, ElementsAre(0, 0, 7, 8, 1, 1));
  expect_error([&] { twice.prepare(text, text, 99); }, {"tokenizer.json", "a pair of texts"});
}

TEST_F(Tokenizing, DamagedCharacterMapIsAnError) {
  // Empty, not base64, a trie longer than the table, and a key "\x01" whose value lies outside it.
  for (const char* table : {"", "*", "CAAAAAAAAAA=", "CAAAAAAAAAABAQAA"}) {
    const json normalizer = {{"type", "Precompiled"}, {"precompiled_charsmap", table}};
    expect_error(
        [&] {
          changed({{"normalizer", normalizer}}).encode("\x01");
        },
        {"tokenizer.json", "'precompiled_charsmap' is damaged"});
  }
}

TEST_F(Tokenizing, FileCannotAskForUnboundedTimeOrMemory) {
  const auto refuses = [&](const char* entry, const json& value, const std::string& cause) {
    expect_error([&] { changed({{entry, value}}).encode("a"); }, {"tokenizer.json", cause});
  };
  const auto repeated = [](const char* key, int count, const json& stage) {
    return json{{"type", "Sequence"}, {key, json::array_t(count, stage)}};
  };
  const json doubling = {{"type", "Replace"}, {"pattern", {{"String", "a"}}}, {"content", "aa"}};
  const json spelling = {{"type", "ByteLevel"}, {"add_prefix_space", true}};
  refuses("normalizer", repeated("normalizers", 30, doubling), "grows to more than 32 times");
  refuses("normalizer", repeated("normalizers", 6, repeated("normalizers", 6, doubling)),
          "more than 32 normalizers");
  refuses("normalizer", {{"type", "Prepend"}, {"prepend", std::string(65, 'a')}}, "64 bytes");
  refuses("pre_tokenizer", repeated("pretokenizers", 2, spelling), "second pre-tokenizer");
  refuses("padding", {{"strategy", {{"Fixed", 1 << 30}}}, {"pad_id", 0}}, "'padding' must be");
  refuses("added_tokens", {{{"content", std::string(5000, 'a')}}}, "4096 bytes in a token");
  refuses("version", json::array_t(20'000, 0), "10000 settings");
  refuses("version", json::parse(std::string(40, '[') + std::string(40, ']')), "nesting");
}

TEST_F(Tokenizing, ManyAddedTokensAreNotTooManySettings) {
  json tokens;
  for (int i = 0; i < 20'000; ++i) tokens.push_back({{"content", "<" + std::to_string(i) + ">"}});
  EXPECT_THAT(changed({{"added_tokens", tokens}}).encode("<19999>", false),
              ElementsAre(plain_.size() + 19'999));
}

TEST_F(Tokenizing, BrokenFileIsNamedWithTheCause) {
  expect_error([&] { load(source_.substr(0, 2000)); }, {"tokenizer.json", "cut off"});
  expect_error([&] { load(lfs_pointer); }, {"tokenizer.json", "Git LFS pointer"});
  expect_error([&] { load("[]"); }, {"tokenizer.json", "not a tokenizer"});
  expect_error(
      [&] {
        changed(json::object(), {{"merges", json::array({"a 中"})}});
      },
      {"'中' is not in the vocabulary"});
  expect_error(
      [&] {
        changed(json::object(), {{"vocab", {{"a", -1}}}});
      },
      {"a token's id", "not -1"});
}

TEST_F(Tokenizing, FileWithAnyEntryOfTheWrongTypeWorksOrThrowsAnError) {
  json file = json::parse(source_);
  file["model"]["vocab"] = {{"a", 0}, {"aa", 1}};
  file["model"]["merges"] = json::parse(R"([["a", "a"]])");
  const json leaves = file.flatten();
  for (const auto& leaf : leaves.items()) {
    for (json::json_pointer at(leaf.key()); !at.empty(); at.pop_back()) {
      for (const json& junk : json::parse(R"([null, -1, "x", [[]], {"x": {}}])")) {
        json damaged = file;
        damaged[at] = junk;
        try {
          const Tokenizer tokenizer = load(damaged.dump());
          tokenizer.decode(tokenizer.encode("aaa<s>b"));
        } catch (const Error& error) {
          EXPECT_THAT(error.what(), testing::HasSubstr("tokenizer.json"));
        }
      }
    }
  }
}

class Streaming : public Tokenizing {
 protected:
  /// What each token shows, then what finishing does.
  std::vector<std::string> pieces(const std::vector<std::string>& tokens,
                                  const std::vector<std::string>& stops = {}) {
    TextStream stream(plain_, stops);
    std::vector<std::string> shown;
    for (const std::string& token : tokens) shown.push_back(stream.push(*plain_.id_of(token)));
    shown.push_back(stream.finish());
    stopped_ = stream.stopped();
    return shown;
  }

  bool stopped_ = false;
};

// "Ã" and "©" spell the two bytes of "é".
TEST_F(Streaming, CharacterAcrossTwoTokensComesWhole) {
  EXPECT_THAT(pieces({"a", "Ã", "©"}), ElementsAre("a", "", "é", ""));
}

TEST_F(Streaming, StrayBytesBecomeReplacementCharacters) {
  EXPECT_THAT(pieces({"©", "Ã", "a", "Ã"}), ElementsAre("\uFFFD", "", "\uFFFDa", "", "\uFFFD"));
}

TEST_F(Streaming, StopStringAcrossTokensIsNeverShown) {
  EXPECT_THAT(pieces({"x", "aa", "Ã", "©", "z"}, {"aé"}), ElementsAre("x", "a", "", "", "", ""));
  EXPECT_TRUE(stopped_);
}

TEST_F(Streaming, FalseStartOfAStopStringIsShownLater) {
  EXPECT_THAT(pieces({"a", "c", "a"}, {"ab", ""}), ElementsAre("", "ac", "", "a"));
  EXPECT_FALSE(stopped_);
}

TEST_F(Streaming, SpecialTokenShowsNothingAndMayBeAStop) {
  EXPECT_THAT(pieces({"<s>", "a", "</s>", "b"}, {"</s>"}), ElementsAre("", "a", "", "", ""));
  EXPECT_TRUE(stopped_);
}

TEST_F(Streaming, AnyIdsGiveValidPiecesThatAddUpToTheDecodedText) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    Ids ids(20);
    for (int32_t& id : ids) id = random() % plain_.size();
    TextStream stream(plain_, {"a"});
    std::string shown;
    for (const int32_t id : ids) {
      const std::string piece = stream.push(id);
      ASSERT_NO_THROW(json(piece).dump());  // It refuses invalid UTF-8.
      shown += piece;
    }
    const std::string whole = plain_.decode(ids);
    ASSERT_EQ(shown + stream.finish(), whole.substr(0, whole.find('a')));
  }
}

}  // namespace
}  // namespace snell
