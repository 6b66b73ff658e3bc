// Tuning, and the cache that keeps its results. Each test has a cache of its own, which starts
// with the first plan's kernels and no results.
#include <gmock/gmock.h>

#include <chrono>
#include <csignal>
#include <nlohmann/json.hpp>
#include <set>

#include "command.hpp"

namespace snell {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;
using testing::HasSubstr;

class CliSearch : public testing::Test {
 protected:
  CliSearch() {
    const ScopedVariable shared("SNELL_CACHE_DIR", shared_cache_);
    answer("abc");
    std::error_code racing;  // Another test may be adding kernels.
    fs::copy(shared_cache_, cache_.path, fs::copy_options::recursive, racing);
    fs::remove(cache_.path / "results.sqlite");
  }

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
    return {fs::recursive_directory_iterator(cache_.path), fs::recursive_directory_iterator()};
  }

  TinyModel tiny_;
  const std::string shared_cache_ = std::getenv("SNELL_CACHE_DIR");
  EmptyCache cache_;
};

TEST_F(CliSearch, NoPromptLengthCausesACompile) {
  fs::remove_all(cache_.path);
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
  const json decode =
      json_of(on_model("tune", tiny_, {"--search", "4", "--max-batch", "1"})).at("decode");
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

/// A search that has found something, and whose compiler then has a child that takes long.
class CliStalledSearch : public CliSearch {
 protected:
  void SetUp() override {
    // The script becomes the compiler only in a worker, so that the cached kernels still serve.
    const ScopedVariable worker("SNELL_WORKER", cache_.script(R"sh(
case $0 in
  */script) SNELL_CXX="$here/c++" exec ")sh" SNELL_WORKER_PROGRAM R"sh(" "$@";;
  *) touch "$here/stalled"; sleep 20 & wait;;
esac)sh"));
    fs::create_symlink("script", cache_.folder / "c++");
    tune_.emplace(Words{"tune", tiny_.folder, "--search", "600", "--device", "cpu"}, cache_.folder);
    ASSERT_TRUE(eventually(60s, [&] { return exists(cache_.folder / "stalled"); }));
    ASSERT_TRUE(tune_->await_on_stderr("searching decode"));
  }

  Descendants descendants_;
  std::optional<Command> tune_;
};

TEST_F(CliStalledSearch, CtrlCStopsItWithinASecondKeepsTheResultsAndLeavesNoProcess) {
  const auto start = std::chrono::steady_clock::now();
  tune_->press_ctrl_c();
  const Outcome outcome = tune_->wait();
  EXPECT_LT(std::chrono::steady_clock::now() - start, 1s);
  EXPECT_TRUE(descendants_.all_end_within_a_second());
  EXPECT_EQ(outcome.status, 128 + SIGINT);
  EXPECT_THAT(outcome.err, HasSubstr("kept"));
  EXPECT_FALSE(json_of({"cache"}).empty());
}

TEST_F(CliStalledSearch, AKillKeepsTheResultsAndLeavesNoProcess) {
  tune_->kill_outright();
  EXPECT_EQ(tune_->wait().status, 128 + SIGKILL);
  EXPECT_TRUE(descendants_.all_end_within_a_second());
  EXPECT_FALSE(json_of({"cache"}).empty());
}

TEST_F(CliSearch, TwoSearchesMayShareTheCache) {
  const std::string expected = answer("abc").out;
  fs::remove(fs::directory_iterator(cache_.path / "kernels")->path());
  // Both must time a kernel, though they share the cores with each other and with another test.
  Command one(on_model("tune", tiny_, {"--search", "9", "--max-batch", "1"}), cache_.folder);
  Command other(on_model("tune", tiny_, {"--search", "9", "--max-batch", "1"}), tiny_.folder);
  for (const Outcome& outcome : {one.wait(), other.wait()}) {
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("as fast"));
  }
  const Outcome tuned = answer("abc");
  EXPECT_EQ(tuned.out, expected);
  EXPECT_EQ(tuned.err, "");
}

TEST_F(CliSearch, AFullDiskIsOneWarningAndLeavesNoPartOfAFile) {
  const ScopedVariable mock("LD_PRELOAD", SNELL_FULL_DISK);
  const ScopedVariable despite_the_mock("ASAN_OPTIONS", "verify_asan_link_order=0");
  const std::set<fs::path> before = cached_files();
  const Outcome outcome =
      snell_command(tiny_, on_model("tune", tiny_, {"--search", "1", "--max-batch", "1"}));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("as fast"));
  EXPECT_THAT(outcome.err, testing::ContainsRegex("warning: the cache.*(disk is full|No space)"));
  EXPECT_EQ(outcome.err.find("warning"), outcome.err.rfind("warning"));
  fs::remove(cache_.path / "results.sqlite");
  EXPECT_EQ(cached_files(), before);
}

}  // namespace
}  // namespace snell
