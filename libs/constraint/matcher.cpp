#include "matcher.hpp"

namespace snell::constraint {
namespace {

constexpr int64_t steps_in_reserve = 2'000'000;
constexpr int64_t steps_per_token = 100'000;
constexpr size_t cache_bytes = 16 << 20;

constexpr const char* too_costly =
    "the constraint is too ambiguous, or the answer nests too deeply: following it passes the "
    "limit on a sequence's work or memory";

}  // namespace

Matcher::Matcher(Constraint constraint, const Vocabulary& vocabulary, int32_t last_prompt_token)
    : constraint_(std::move(constraint)),
      vocabulary_(vocabulary),
      budget_(steps_in_reserve, too_costly),
      is_first_(vocabulary.is_hidden(last_prompt_token)) {}

const Mask& Matcher::mask_after(std::span<const int32_t> answer) {
  if (!state_) state_ = recognizer_.start();
  for (; tokens_read_ < answer.size(); tokens_read_++) read(answer[tokens_read_]);
  limit_memory();
  Mask& mask = masks_[{*state_, is_first_}];
  if (mask.empty()) mask = find_mask();
  return mask;
}

void Matcher::read(int32_t id) {
  budget_.refill(steps_per_token);
  const std::string& bytes = vocabulary_.text(id, is_first_);
  state_ = vocabulary_.is_special(id) ? recognizer_.next_in_literal(*state_, bytes)
                                      : recognizer_.next(*state_, bytes);
  if (state_ == Recognizer::dead) throw InternalError("a token was chosen that the mask forbade");
  is_first_ = is_first_ && vocabulary_.is_hidden(id);
}

void Matcher::limit_memory() {
  const size_t mask_bytes = masks_.empty() ? 0 : 4 * masks_.begin()->second.size();
  if (recognizer_.bytes() + masks_.size() * mask_bytes <= cache_bytes) return;
  masks_.clear();
  state_ = recognizer_.keep_only(*state_);
  if (recognizer_.bytes() > cache_bytes / 2) throw Error(too_costly);
}

Mask Matcher::find_mask() {
  Mask mask = vocabulary_.ordinary(is_first_).readable(recognizer_, *state_);
  const std::vector<int32_t>& eos_ids = vocabulary_.eos_ids();
  for (const std::string_view literal : recognizer_.literals(*state_)) {
    budget_.spend(2);
    for (const int32_t id : vocabulary_.specials_at_start(literal)) {
      const bool would_end_too_soon = std::ranges::count(eos_ids, id) > 0 &&
                                      !recognizer_.is_complete(recognizer_.next_in_literal(
                                          *state_, vocabulary_.text(id, is_first_)));
      if (!would_end_too_soon) allow(mask, id);
    }
  }
  if (recognizer_.is_complete(*state_)) {
    for (const int32_t id : eos_ids) allow(mask, id);
  }
  if (std::ranges::count(mask, 0u) == std::ssize(mask)) {
    throw Error("the model has no token that the constraint allows next");
  }
  return mask;
}

}  // namespace snell::constraint
