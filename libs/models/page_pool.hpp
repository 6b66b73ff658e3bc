// Which sequences hold which pages of the KV cache, and what the full pages contain.
//
// A full page is known by its tokens and by the page before it, so sequences with the same start
// share their first pages. It stays known after its last holder has gone, until its room is needed.
//
// A pool may also keep the last page of a sequence that has ended, though it is not full. One other
// sequence can then take it over, if its start suits that one.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace snell::models {

/// One sequence's pages, in order.
struct PageTable {
  uint32_t tenant = 0;
  std::vector<int32_t> pages;
  size_t known = 0;      ///< How many of them others can find.
  bool is_long = false;  ///< As in ContextMemory. Long and short sequences share no pages.
};

class PagePool {
 public:
  /// The pages are numbered from 1. Page 0 takes what the padding of a batch writes.
  PagePool(int64_t pages, int64_t page_size, bool keeps_last_pages = false);

  /// The pages that no table holds.
  int64_t available() const { return std::ssize(blank_) + std::ssize(idle_); }
  /// Gives an empty table the known pages that `tokens` start with. Returns how many of the
  /// tokens they hold.
  int64_t reuse(PageTable& table, std::span<const int32_t> tokens);
  /// The serials of the whole pages that `reuse` would give. Each stands for a prefix.
  std::vector<uint64_t> reusable(const PageTable& table, std::span<const int32_t> tokens) const;
  /// Of the last page of the table that others can find. There must be one.
  uint64_t last_serial(const PageTable& table) const {
    return pages_[table.pages[table.known - 1]].serial;
  }
  /// Makes room for `tokens` in all, if that leaves `spare` pages available.
  bool grow(PageTable& table, int64_t tokens, int64_t spare = 0);
  /// Makes the full pages of `tokens`, which have been computed, known. One that is known already
  /// takes the place of the table's own.
  void publish(PageTable& table, std::span<const int32_t> tokens);
  /// `tokens` are those that have been computed, and published.
  void release(PageTable& table, std::span<const int32_t> tokens = {});

 private:
  /// The serial of the page before, or for a first page the tenant and `is_long`; and the tokens.
  using Content = std::pair<uint64_t, std::vector<int32_t>>;
  using Known = std::map<Content, int32_t>;
  struct Page {
    int holders = 0;
    std::optional<Known::iterator> content;
    uint64_t serial = 0;  ///< Never used again, so nothing is found behind a page that has changed.
    std::list<int32_t>::iterator place_in_idle;
  };

  Content next_content(const PageTable& table, std::span<const int32_t> tokens) const;
  /// Returns how many tokens the table has gained.
  int64_t take_over_page(PageTable& table, std::span<const int32_t> tokens);
  void hold(int32_t page);
  void let_go(int32_t page);

  size_t page_size_;
  bool keeps_last_pages_;
  std::vector<Page> pages_;
  std::vector<int32_t> blank_;
  std::list<int32_t> idle_;  ///< Known but not held, the longest unused first.
  Known known_;
  uint64_t last_serial_ = 2 * uint64_t{UINT32_MAX} + 1;
};

}  // namespace snell::models
