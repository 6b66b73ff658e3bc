// Sharing, forgetting and never mixing up the pages of the KV cache.
#include "models/page_pool.hpp"

#include <gtest/gtest.h>

#include <random>

namespace snell::models {
namespace {

/// Puts `tokens` into the pool and leaves them there. Returns how many pages it found.
size_t visit(PagePool& pool, const std::vector<int32_t>& tokens, uint32_t tenant = 0) {
  PageTable table{tenant};
  pool.reuse(table, tokens);
  const size_t found = table.known;
  EXPECT_TRUE(pool.grow(table, std::ssize(tokens)));
  pool.publish(table, tokens);
  pool.release(table);
  return found;
}

TEST(PagePool, APageIsFoundOnlyBehindTheSameStartAndByItsOwnTenant) {
  PagePool pool(16, 2);
  EXPECT_EQ(visit(pool, {1, 2, 3, 4, 5}), 0u);
  EXPECT_EQ(visit(pool, {1, 2, 3, 4, 5, 6}), 2u);
  EXPECT_EQ(visit(pool, {1, 2, 3, 9, 5, 6}), 1u);
  EXPECT_EQ(visit(pool, {3, 4, 5, 6}), 0u);
  EXPECT_EQ(visit(pool, {1, 2, 3, 4}, 1), 0u);
}

TEST(PagePool, TheEndOfWhatIsLongestUnusedIsForgottenFirst) {
  PagePool pool(4, 1);
  visit(pool, {1, 2});
  visit(pool, {3, 4});
  visit(pool, {1, 2});
  visit(pool, {5});
  EXPECT_EQ(visit(pool, {1, 2}), 2u);
  EXPECT_EQ(visit(pool, {3, 4}), 1u);
}

TEST(PagePool, ALastPageIsTakenOverButAFullOneStays) {
  PagePool pool(8, 4, /*keeps_last_pages=*/true);
  const auto reused = [&](const std::vector<int32_t>& tokens) {
    PageTable table;
    const int64_t count = pool.reuse(table, tokens);
    pool.grow(table, std::ssize(tokens));
    pool.publish(table, tokens);
    pool.release(table, tokens);
    return count;
  };
  EXPECT_EQ(reused({1, 2, 3, 4, 5, 6}), 0);
  EXPECT_EQ(reused({1, 2, 3, 4, 5, 6, 7}), 6);
  EXPECT_EQ(reused({9}), 0);
  EXPECT_EQ(reused({1, 2, 3, 4, 5, 0}), 5);
  EXPECT_EQ(reused({1, 2, 7}), 0);
  EXPECT_EQ(reused({1, 2, 3, 4, 5}), 5);
}

void check_random_tables(bool keeps_last_pages) {
  constexpr int pages = 12;
  PagePool pool(pages, 2, keeps_last_pages);
  // Each place holds all the tokens up to its own, as keys and values depend on them.
  std::vector<std::vector<int32_t>> cache(2 * (pages + 1));
  std::vector<std::pair<PageTable, std::vector<int32_t>>> sequences(5);
  std::mt19937 random(0);
  for (int round = 0; round < 5000; round++) {
    auto& [table, tokens] = sequences[random() % sequences.size()];
    size_t computed = tokens.size();
    for (int i = random() % 5; i >= 0; i--) tokens.push_back(random() % 8 == 0);
    if (computed == 0) computed = pool.reuse(table, tokens);
    if (random() % 4 == 0 || !pool.grow(table, std::ssize(tokens))) {
      pool.release(table, std::span(tokens).first(computed));
      tokens.clear();
    }
    for (size_t at = computed; at < tokens.size(); at++) {
      cache.at(2 * table.pages[at / 2] + at % 2).assign(tokens.begin(), tokens.begin() + at + 1);
    }
    pool.publish(table, tokens);
    for (const auto& [other, own] : sequences) {
      for (size_t at = 0; at < own.size(); at++) {
        ASSERT_EQ(cache[2 * other.pages[at / 2] + at % 2],
                  std::vector(own.begin(), own.begin() + at + 1));
      }
    }
  }
  for (auto& [table, tokens] : sequences) pool.release(table);
  EXPECT_EQ(pool.available(), pages);
}

TEST(PagePool, EveryTableAlwaysReadsItsOwnTokens) {
  for (const bool keeps_last_pages : {false, true}) check_random_tables(keeps_last_pages);
}

}  // namespace
}  // namespace snell::models
