// Tuning, and the cache that keeps its results. Each test starts with an empty cache of its own.
#include <gmock/gmock.h>

#include <chrono>
#include <csignal>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "command.hpp"

namespace snell {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;
using testing::HasSubstr;

class CliSearch : public testing::Test {
 protected:
  CliSearch() { setenv("SNELL_CACHE_DIR", cache_.c_str(), 1); }
  ~CliSearch() override { setenv("SNELL_CACHE_DIR", shared_cache_.c_str(), 1); }

  json json_of(Words arguments) const {
    arguments.push_back("--json");
    const Outcome outcome = snell_command(tiny_, arguments);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return json::parse(outcome.out);
  }

  Outcome answer(const std::string& prompt) const {
    return snell_command(tiny_, on_model("run", tiny_, {"--raw", "--max-tokens", "8"}), prompt);
  }

  std::set<fs::path> cached_files() const {
    return {fs::recursive_directory_iterator(cache_), fs::recursive_directory_iterator()};
  }

  TinyModel tiny_;
  const fs::path cache_ = tiny_.folder / "cache";
  const std::string shared_cache_ = std::getenv("SNELL_CACHE_DIR");
};

TEST_F(CliSearch, NoPromptLengthCausesACompile) {
  ASSERT_EQ(answer("abc").status, 0);
  const std::set<fs::path> first = cached_files();
  ASSERT_GT(first.size(), 3u);
  for (const size_t length : {0, 1, 17, 64, 95}) {
    EXPECT_EQ(answer(std::string(length, 'a')).status, 0);
    EXPECT_EQ(cached_files(), first) << length;
  }
}

TEST_F(CliSearch, WinnersAreUsedLaterAndSurviveExportPruneAndImport) {
  const Outcome untuned = answer("abc");
  const json decode = json_of(on_model("tune", tiny_, {"--search", "6"})).at("decode");
  EXPECT_GT(decode.at("measured"), 0);
  EXPECT_GT(decode.at("best_seconds"), 0);

  const Outcome tuned = answer("abc");
  EXPECT_EQ(tuned.out, untuned.out);
  EXPECT_THAT(untuned.err, HasSubstr("hint"));
  EXPECT_EQ(tuned.err, "");

  const json winners = json_of({"cache", "list"});
  ASSERT_FALSE(winners.empty());
  const json explained = json_of(on_model("explain", tiny_, {"--source"}));
  std::set<std::string> schedules;
  for (const json& kernel : explained.at("decode").at("kernels")) {
    EXPECT_NE(kernel.at("source"), "");
    if (!kernel.at("measured_seconds").is_null()) schedules.insert(kernel.at("schedule"));
  }
  ASSERT_FALSE(schedules.empty());
  EXPECT_THAT(snell_command(tiny_, on_model("explain", tiny_)).out, HasSubstr(*schedules.begin()));

  const std::string file = tiny_.folder / "exported results";
  EXPECT_EQ(json_of({"cache", "export", file}).at("kernels"), winners.size());
  EXPECT_EQ(json_of({"cache", "prune"}).at("kernels"), 0);
  EXPECT_EQ(json_of({"cache", "prune", "--days", "0"}).at("kernels"), winners.size());
  EXPECT_EQ(json_of({"cache"}), json::array());
  EXPECT_EQ(json_of({"cache", "import", file}).at("kernels"), winners.size());
  EXPECT_EQ(json_of({"cache"}), winners);
  EXPECT_EQ(snell_command(tiny_, {"cache", "import", tiny_.folder / "config.json"}).status, 1);
}

TEST_F(CliSearch, CtrlCStopsWithinASecondAndKeepsTheResults) {
  const fs::path scratch = tiny_.folder / "tune";
  fs::create_directory(scratch);
  Command tune(on_model("tune", tiny_, {"--search", "600"}), scratch);
  ASSERT_TRUE(tune.await_on_stderr("searching decode"));
  for (int tries = 0; tries < 150 && json_of({"cache"}).empty(); tries++) {
    std::this_thread::sleep_for(200ms);
  }

  const auto start = std::chrono::steady_clock::now();
  tune.press_ctrl_c();
  const Outcome outcome = tune.wait();
  EXPECT_LT(std::chrono::steady_clock::now() - start, 1s);
  EXPECT_EQ(outcome.status, 128 + SIGINT);
  EXPECT_THAT(outcome.err, HasSubstr("kept"));
  EXPECT_FALSE(json_of({"cache"}).empty());
}

}  // namespace
}  // namespace snell
