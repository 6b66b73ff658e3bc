// Stands in for a model, for tests in Python: walk_constraint TOKENIZER EOS_ID.
//
// Each line of stdin is {"kind", "source", "texts", "walks"}. The line that answers it has "error",
// or else "accepted", for each text whether the masks let its tokens through, and "walks", answers
// of tokens drawn at random from the masks.
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "constraint/matcher.hpp"

namespace {

using namespace snell;
using constraint::Mask, constraint::Matcher;

bool has(const Mask& mask, int32_t id) { return (mask[id / 32] >> id % 32 & 1) != 0; }

class Walker {
 public:
  Walker(const char* tokenizer, int32_t eos) : tokenizer_(tokenizer), eos_(eos) {
    // Without a liking for these, few answers would end.
    for (const char* text : {"\"", "}", "]", ",", ".", "@"}) {
      closers_.push_back(tokenizer_.encode(text, false).back());
    }
  }

  bool accepts(const Constraint& constraint, const std::string& text) const {
    std::vector<int32_t> ids = tokenizer_.encode(text, false);
    ids.push_back(eos_);
    Matcher matcher(constraint, vocabulary_, eos_);
    for (size_t i = 0; i < ids.size(); i++) {
      if (!has(matcher.mask_after(std::span(ids).first(i)), ids[i])) return false;
    }
    return true;
  }

  /// Nothing if it has not ended after many tokens.
  std::optional<std::string> walk(const Constraint& constraint) {
    Matcher matcher(constraint, vocabulary_, eos_);
    for (std::vector<int32_t> ids; ids.size() < 1000;) {
      const int32_t id = draw(matcher.mask_after(ids), ids.size());
      if (id == eos_) return tokenizer_.decode(ids);
      ids.push_back(id);
    }
    return std::nullopt;
  }

 private:
  int32_t draw(const Mask& mask, size_t length) {
    if (has(mask, eos_) && random_() % 4 == 0) return eos_;
    for (size_t tries = 0; tries <= length / 20; tries++) {
      const int32_t closer = closers_[random_() % closers_.size()];
      if (has(mask, closer)) return closer;
    }
    std::vector<int32_t> words;
    for (int32_t word = 0; word < std::ssize(mask); word++) {
      if (mask[word] != 0) words.push_back(word);
    }
    while (true) {
      const auto id = static_cast<int32_t>(32 * words[random_() % words.size()] + random_() % 32);
      if (has(mask, id)) return id;
    }
  }

  Tokenizer tokenizer_;
  int32_t eos_;
  constraint::Vocabulary vocabulary_{
      tokenizer_, static_cast<int64_t>(tokenizer_.size()), {&eos_, 1}};
  std::vector<int32_t> closers_;
  std::mt19937 random_{1};
};

nlohmann::json answer_to(const nlohmann::json& request, Walker& walker) try {
  const std::string kind = request["kind"], source = request["source"];
  const Constraint constraint = kind == "regex"     ? Constraint::regex(source)
                                : kind == "grammar" ? Constraint::grammar(source)
                                                    : Constraint::json_schema(source);
  std::vector<bool> accepted;
  for (const nlohmann::json& text : request["texts"])
    accepted.push_back(walker.accepts(constraint, text));
  std::vector<std::string> walks;
  for (int i = 0; i < request["walks"]; i++) {
    if (const std::optional<std::string> text = walker.walk(constraint)) walks.push_back(*text);
  }
  return {{"accepted", accepted}, {"walks", walks}};
} catch (const Error& error) {
  return {{"error", error.what()}};
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  Walker walker(arguments[1], std::stoi(arguments[2]));
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << answer_to(nlohmann::json::parse(line), walker) << std::endl;
  }
}
