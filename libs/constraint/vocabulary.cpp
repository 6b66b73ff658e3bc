#include "vocabulary.hpp"

#include "characters.hpp"
#include "text/unicode.hpp"

namespace snell::constraint {
namespace {

constexpr uint8_t not_plain = 255;
constexpr int longest_short_run = 24;

bool is_whole_characters(const std::string& bytes) {
  std::string copy = bytes;
  return text::take_text(copy, /*at_end=*/true) == bytes;
}

uint8_t plain_length_of(const std::string& bytes) {
  if (!is_whole_characters(bytes)) return not_plain;
  const std::u32string characters = text::to_utf32(bytes);
  for (const char32_t character : characters) {
    const auto holds = [&](Range range) {
      return range.first <= character && character <= range.last;
    };
    if (std::ranges::none_of(plain_characters(), holds)) return not_plain;
  }
  return std::min<size_t>(characters.size(), not_plain);
}

std::vector<int32_t> without_short_runs(const std::vector<std::string>& texts,
                                        std::vector<int32_t> ids) {
  std::erase_if(ids, [&](int32_t id) { return plain_length_of(texts[id]) <= longest_short_run; });
  return ids;
}

/// Tokenizers such as Qwen's do not call `<think>` or `<tool_call>` special, since those are shown.
bool is_tag(const std::string& bytes) {
  return bytes.starts_with('<') && bytes.ends_with('>') &&
         std::ranges::any_of(bytes, [](uint8_t byte) { return std::isalpha(byte) != 0; });
}

}  // namespace

TokenTrie::TokenTrie(const std::vector<std::string>& texts, std::vector<int32_t> ids)
    : branches_(1), ids_(std::move(ids)) {
  std::ranges::sort(ids_, [&](int32_t a, int32_t b) { return texts[a] < texts[b]; });
  std::vector<uint32_t> path = {0};
  const auto close_down_to = [&](size_t nodes) {
    for (; path.size() > nodes; path.pop_back()) branches_[path.back()].end = branches_.size();
  };
  std::string_view previous;
  for (uint32_t i = 0; i < ids_.size(); i++) {
    const std::string& bytes = texts[ids_[i]];
    const size_t shared = std::ranges::mismatch(bytes, previous).in1 - bytes.begin();
    close_down_to(shared + 1);
    for (uint32_t depth = shared + 1; depth <= bytes.size(); depth++) {
      path.push_back(branches_.size());
      branches_.push_back(
          {.depth = depth, .first_token = i, .byte = static_cast<uint8_t>(bytes[depth - 1])});
    }
    const uint8_t length = plain_length_of(bytes);
    for (const uint32_t node : path) {
      branches_[node].plain_length = std::max(branches_[node].plain_length, length);
    }
    deepest_ = std::max<uint32_t>(deepest_, bytes.size());
    previous = bytes;
  }
  close_down_to(0);
  branches_.push_back({.first_token = static_cast<uint32_t>(ids_.size())});
}

void TokenTrie::allow_readable(Recognizer& recognizer, Recognizer::State state, int run,
                               Mask& mask) const {
  std::vector<Recognizer::State> states(deepest_ + 1, state);  // By depth.
  for (uint32_t at = 1; at < branches_[0].end;) {
    const Branch& branch = branches_[at];
    const bool is_settled = branch.plain_length <= run ||
                            (states[branch.depth] = recognizer.next(
                                 states[branch.depth - 1], branch.byte)) == Recognizer::dead;
    if (is_settled) {
      at = branch.end;
      continue;
    }
    at++;
    for (uint32_t i = branch.first_token; i < branches_[at].first_token; i++) allow(mask, ids_[i]);
  }
}

TokenSet::TokenSet(const std::vector<std::string>& texts, const std::vector<int32_t>& ids)
    : plain_(longest_short_run + 1, Mask((texts.size() + 31) / 32)),
      all_(texts, ids),
      others_(texts, without_short_runs(texts, ids)) {
  for (const int32_t id : ids) {
    for (int most = plain_length_of(texts[id]); most <= longest_short_run; most++)
      allow(plain_[most], id);
  }
}

Mask TokenSet::readable(Recognizer& recognizer, Recognizer::State state) const {
  const int run = std::min(recognizer.plain_run(state), longest_short_run);
  const bool length_decides =
      run == longest_short_run || (run > 0 && recognizer.ends_plain_run(state, run));
  Mask mask = plain_[run];
  (length_decides ? others_ : all_).allow_readable(recognizer, state, run, mask);
  return mask;
}

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int64_t size, std::span<const int32_t> eos_ids)
    : texts_(size), is_special_(size), is_hidden_(size) {
  for (const int32_t id : eos_ids) {
    if (id < 0 || id >= size) continue;
    eos_ids_.push_back(id);
    is_special_[id] = true;
  }
  std::vector<int32_t> ordinary;
  for (int32_t id = 0; id < size; id++) {
    const std::string& bytes = texts_[id] = tokenizer.token_bytes(id);
    // A space decodes to nothing too, if it is dropped for being first.
    is_hidden_[id] = bytes.empty() || (bytes.find_first_not_of(' ') != std::string::npos &&
                                       tokenizer.decode({&id, 1}).empty());
    if (is_hidden_[id] || is_tag(bytes)) is_special_[id] = true;
    if (!is_special_[id]) {
      ordinary.push_back(id);
    } else if (!bytes.empty()) {
      specials_.emplace(bytes, id);
      longest_special_ = std::max(longest_special_, bytes.size());
    }
  }
  read_first_texts(tokenizer, ordinary);
  if (!first_texts_.empty()) first_ordinary_.emplace(first_texts_, ordinary);
  ordinary_.emplace(texts_, ordinary);
}

void Vocabulary::read_first_texts(const Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  for (const int32_t id : ids) {
    if (texts_[id].find(' ') == std::string::npos || !is_whole_characters(texts_[id])) continue;
    std::string as_first = tokenizer.decode({&id, 1});
    if (as_first == texts_[id]) continue;
    if (first_texts_.empty()) first_texts_ = texts_;
    first_texts_[id] = std::move(as_first);
  }
}

std::vector<int32_t> Vocabulary::specials_at_start(std::string_view text) const {
  std::vector<int32_t> ids;
  for (size_t length = 1; length <= std::min(text.size(), longest_special_); length++) {
    const std::string_view start = text.substr(0, length);
    auto entry = specials_.lower_bound(start);
    if (entry == specials_.end() || !entry->first.starts_with(start)) break;
    for (; entry != specials_.end() && entry->first == start; ++entry) ids.push_back(entry->second);
  }
  return ids;
}

}  // namespace snell::constraint
