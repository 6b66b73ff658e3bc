// The fuzzers' entry points with no sanitizer: a fixed run of small changes to their seeds.
#include <gtest/gtest.h>

#include <random>

#include "readers.hpp"

namespace snell::fuzz {
namespace {

using namespace std::string_view_literals;

/// A changed byte, an extreme number, or a stretch of another seed in place of one of this.
std::string mutated(const std::vector<std::string>& seeds, std::mt19937& random) {
  constexpr std::string_view numbers[] = {
      "\0\0\0\0"sv, "\xFF\xFF\xFF\x7F", "\xFF\xFF\xFF\xFF",   "-1",
      "0",          "4294967296",       "9223372036854775807"};
  std::string bytes = seeds[random() % seeds.size()];
  const size_t at = random() % bytes.size();
  const size_t kind = random() % 3;
  if (kind == 0) {
    bytes[at] ^= static_cast<char>(1 << random() % 8);
  } else if (kind == 1) {
    const std::string_view number = numbers[random() % std::size(numbers)];
    bytes.replace(at, random() % 2 ? number.size() : 1, number);
  } else {
    const std::string& donor = seeds[random() % seeds.size()];
    const size_t from = random() % donor.size();
    const size_t length = random() % 12;
    bytes.replace(at, random() % 12, donor, from, length);
  }
  return bytes;
}

class Mutation : public testing::TestWithParam<Reader> {};

TEST_P(Mutation, IsReadOrRefusedWithAnError) {
  const Reader& reader = GetParam();
  const std::vector<std::string> seeds = reader.seeds();
  for (const std::string& seed : seeds) EXPECT_TRUE(reader.read(seed)) << seed;

  constexpr int rounds = 5000;
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < rounds; ++round) {
    const std::string bytes = mutated(seeds, random);
    ASSERT_NO_THROW(accepted += reader.read(bytes)) << testing::PrintToString(bytes);
  }
  EXPECT_GT(accepted, rounds / 50);
  EXPECT_LT(accepted, rounds);
}

INSTANTIATE_TEST_SUITE_P(, Mutation, testing::ValuesIn(readers().begin(), readers().end()),
                         [](const auto& test) { return std::string(test.param.name); });

}  // namespace
}  // namespace snell::fuzz
