#include "page_pool.hpp"

#include <algorithm>
#include <utility>

namespace snell::models {

PagePool::PagePool(int64_t pages, int64_t page_size, bool keeps_last_pages)
    : page_size_(page_size), keeps_last_pages_(keeps_last_pages), pages_(pages + 1) {
  for (auto page = static_cast<int32_t>(pages); page > 0; page--) blank_.push_back(page);
}

PagePool::Content PagePool::next_content(const PageTable& table,
                                         std::span<const int32_t> tokens) const {
  const std::span<const int32_t> rest = tokens.subspan(table.known * page_size_);
  const std::span<const int32_t> own = rest.first(std::min(rest.size(), page_size_));
  const uint64_t start = 2 * uint64_t{table.tenant} + (table.is_long ? 1 : 0);
  return {table.known > 0 ? last_serial(table) : start, {own.begin(), own.end()}};
}

void PagePool::hold(int32_t page) {
  if (pages_[page].holders++ == 0) idle_.erase(pages_[page].place_in_idle);
}

void PagePool::let_go(int32_t page) {
  if (--pages_[page].holders > 0) return;
  if (!pages_[page].content) return blank_.push_back(page);
  pages_[page].place_in_idle = idle_.insert(idle_.end(), page);
}

int64_t PagePool::reuse(PageTable& table, std::span<const int32_t> tokens) {
  for (; table.known < tokens.size() / page_size_; table.known++) {
    const auto found = known_.find(next_content(table, tokens));
    if (found == known_.end()) break;
    hold(table.pages.emplace_back(found->second));
  }
  const auto whole = static_cast<int64_t>(table.known * page_size_);
  return whole + (keeps_last_pages_ ? take_over_page(table, tokens) : 0);
}

int64_t PagePool::take_over_page(PageTable& table, std::span<const int32_t> tokens) {
  const Content wanted = next_content(table, tokens);
  auto best = known_.end();
  int64_t count = 0;
  for (auto entry = known_.lower_bound({wanted.first, {}});
       entry != known_.end() && entry->first.first == wanted.first; ++entry) {
    const std::vector<int32_t>& own = entry->first.second;
    const int64_t same = std::ranges::mismatch(own, wanted.second).in1 - own.begin();
    if (own.size() < page_size_ && same > count) std::tie(best, count) = std::pair(entry, same);
  }
  if (count == 0) return 0;
  hold(table.pages.emplace_back(best->second));
  pages_[best->second].content.reset();
  known_.erase(best);
  return count;
}

std::vector<uint64_t> PagePool::reusable(const PageTable& table,
                                         std::span<const int32_t> tokens) const {
  std::vector<uint64_t> serials;
  PageTable unheld = table;
  for (; unheld.known < tokens.size() / page_size_; unheld.known++) {
    const auto found = known_.find(next_content(unheld, tokens));
    if (found == known_.end()) break;
    serials.push_back(pages_[unheld.pages.emplace_back(found->second)].serial);
  }
  return serials;
}

bool PagePool::grow(PageTable& table, int64_t tokens, int64_t spare) {
  const size_t wanted = (tokens + page_size_ - 1) / page_size_;
  if (static_cast<int64_t>(wanted) - std::ssize(table.pages) + spare > available()) return false;
  while (table.pages.size() < wanted) {
    if (blank_.empty()) {
      known_.erase(*pages_[idle_.front()].content);
      blank_.push_back(idle_.front());
      idle_.pop_front();
    }
    pages_[table.pages.emplace_back(blank_.back())] = {.holders = 1};
    blank_.pop_back();
  }
  return true;
}

void PagePool::publish(PageTable& table, std::span<const int32_t> tokens) {
  for (; table.known < tokens.size() / page_size_; table.known++) {
    int32_t& own = table.pages[table.known];
    const auto [entry, is_new] = known_.try_emplace(next_content(table, tokens), own);
    if (is_new) {
      pages_[own].content = entry;
      pages_[own].serial = ++last_serial_;
    } else {
      hold(entry->second);
      let_go(std::exchange(own, entry->second));
    }
  }
}

void PagePool::release(PageTable& table, std::span<const int32_t> tokens) {
  if (keeps_last_pages_ && table.known < table.pages.size() &&
      tokens.size() > table.known * page_size_) {
    const int32_t last = table.pages[table.known];
    const auto [entry, is_new] = known_.try_emplace(next_content(table, tokens), last);
    if (is_new) pages_[last].content = entry;
  }
  // From the end, so that a start is forgotten after all that follows it.
  for (; !table.pages.empty(); table.pages.pop_back()) let_go(table.pages.back());
  table.known = 0;
}

}  // namespace snell::models
