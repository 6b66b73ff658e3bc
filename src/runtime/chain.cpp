#include "runtime/chain.hpp"

#include <algorithm>
#include <array>
#include <bit>

namespace snell {

const Chain::Link* Chain::find(Hash step) const {
  const auto found = std::ranges::find(links, step, &Link::step);
  return found == links.end() ? nullptr : &*found;
}

void ChainTable::add(Hash step, std::vector<Call> calls, bool has_external_calls) {
  if (calls.empty()) return;
  const Chain::Link* link = has_external_calls ? nullptr : chain_.find(step);
  const auto is_countable = [&](const Chain::Stage& x) {
    return evaluate(x.jobs, symbols_) <= INT32_MAX;
  };
  if (!link || !std::ranges::all_of(link->stages, is_countable)) {
    close();
    std::ranges::move(calls, std::back_inserter(done_));
    return;
  }
  size_t words = 0;
  for (const Chain::Stage& stage : link->stages) words += Chain::header_words + stage.words;
  if (words_ + words > chain_.words) close();
  words_ += words;
  const std::vector<uint64_t>& arguments = calls[0].arguments;
  for (const Chain::Stage& stage : link->stages) {
    const Entry entry{static_cast<uint32_t>(evaluate(stage.jobs, symbols_)), 0,
                      static_cast<uint16_t>(stage.kind), static_cast<uint16_t>(stage.words), 0};
    if (entry.jobs > 0)
      stages_.emplace_back(entry, std::vector(arguments.begin(), arguments.begin() + stage.words));
  }
  std::ranges::move(calls, std::back_inserter(replaced_));
}

void ChainTable::close() {
  if (stages_.size() > 1) {
    Call call{chain_.kernel.function,
              chain_.kernel.source.grid(symbols_),
              {reinterpret_cast<uintptr_t>(counter_), 0}};
    call.is_chain = true;
    uint32_t arrivals = 0;
    for (size_t i = 0; i < stages_.size(); i++) {
      auto& [entry, arguments] = stages_[i];
      entry.arrivals_needed = arrivals;
      entry.is_awaited =
          i + 1 < stages_.size() && (entry.jobs > 1 || stages_[i + 1].first.jobs > 1);
      if (entry.is_awaited) arrivals += std::min<int64_t>(entry.jobs, call.grid.jobs);
      std::ranges::copy(std::bit_cast<std::array<uint64_t, Chain::header_words>>(entry),
                        std::back_inserter(call.arguments));
      std::ranges::copy(arguments, std::back_inserter(call.arguments));
    }
    call.arguments[1] = call.arguments.size();
    call.arguments.resize(chain_.words);
    replaced_ = {std::move(call)};
  }
  std::ranges::move(replaced_, std::back_inserter(done_));
  replaced_.clear();
  stages_.clear();
  words_ = Chain::header_words;
}

std::vector<Call> ChainTable::finish() {
  close();
  return std::move(done_);
}

}  // namespace snell
