// Trouble with the cache is a warning at most, and its files outlive a release.
#include "snell/cache.hpp"

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/binaries.hpp"
#include "runtime/system.hpp"
#include "runtime_support.hpp"
#include "search/results.hpp"
#include "tampering.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;
using namespace runtime_support;
using testing::HasSubstr;

/// Holds this thread to files' permissions, as root otherwise is not.
class Unprivileged {
 public:
  Unprivileged() {
    syscall(SYS_capget, &header_, held_.data());
    auto fewer = held_;
    fewer[0].effective &= ~CAP_TO_MASK(CAP_DAC_OVERRIDE);
    syscall(SYS_capset, &header_, fewer.data());
  }
  Unprivileged(const Unprivileged&) = delete;
  ~Unprivileged() { syscall(SYS_capset, &header_, held_.data()); }

 private:
  __user_cap_header_struct header_{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> held_{};
};

class Cache : public testing::Test {
 protected:
  Compiled compile_and_check(const CompileOptions& options = {.device = "cpu"}) const {
    Compiled compiled(squares_.graph, options);
    EXPECT_TRUE(agrees(squares_.graph, compiled.program, squares_.inputs));
    return compiled;
  }

  /// Expects a search to work, with one warning that holds `phrase`.
  void expect_one_warning(const std::string& phrase) const {
    const Compiled compiled = compile_and_check(search_for(2));
    EXPECT_GE(compiled.program.report().search.measured, 2);
    EXPECT_THAT(compiled.warnings, testing::MatchesRegex("snell: warning: the cache[^\n]*\n"));
    EXPECT_THAT(compiled.warnings, HasSubstr(phrase));
  }

  /// A copy of the results that the first release exported.
  fs::path sample(const fs::path& copy) const {
    fs::create_directories(copy.parent_path());
    fs::copy_file(SNELL_TEST_DATA "/results-v1.sqlite", copy);
    fs::permissions(copy, fs::perms::owner_write, fs::perm_options::add);
    return copy;
  }

  void set_writable(bool writable) const {
    const auto change = writable ? fs::perm_options::add : fs::perm_options::remove;
    for (const auto& entry : fs::recursive_directory_iterator(cache_.folder))
      fs::permissions(entry, fs::perms::owner_write, change);
  }

  EmptyCache cache_;
  Squares squares_;
};

TEST_F(Cache, LiesWhereTheEnvironmentSays) {
  EXPECT_EQ(cache::directory(), cache_.path);
  const ScopedVariable own("SNELL_CACHE_DIR", "");
  const ScopedVariable home("HOME", "/home/a");
  const ScopedVariable shared("XDG_CACHE_HOME", "/b");
  EXPECT_EQ(cache::directory(), "/b/snell");
  const ScopedVariable none("XDG_CACHE_HOME", "");
  EXPECT_EQ(cache::directory(), "/home/a/.cache/snell");
}

TEST_F(Cache, ADamagedKernelFileIsBuiltAgain) {
  compile_and_check();
  const fs::path file = fs::directory_iterator(binaries_folder())->path();
  const std::string whole = read_file(file).value();
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  for (const std::string& damaged : {std::string(), whole.substr(0, whole.size() / 2), flipped}) {
    std::ofstream(file, std::ios::binary) << damaged;
    EXPECT_EQ(compile_and_check().warnings, "");
    EXPECT_NE(read_file(file), damaged);
  }
}

TEST_F(Cache, ResultsThatAreNoDatabaseAreSetAsideAndBegunAgain) {
  fs::create_directory(cache_.path);
  std::ofstream(results_file()) << std::string(5000, 'x');
  EXPECT_THAT([] { cache::list(); }, throws("results.sqlite"));
  expect_one_warning("set aside");
  EXPECT_EQ(cache::list().size(), 1u);
  EXPECT_EQ(fs::file_size(results_file().concat(".corrupt")), 5000u);
}

TEST_F(Cache, ResultsThatAreCutShortAreSetAsideAndBegunAgain) {
  fs::resize_file(sample(results_file()), 6000);
  expect_one_warning("set aside");
  EXPECT_EQ(cache::list().size(), 1u);
}

TEST_F(Cache, OneThatCannotBeMadeIsAWarning) {
  std::ofstream(cache_.path) << "a file";
  expect_one_warning(cache_.path);
}

TEST_F(Cache, AReadOnlyOneServesItsWinnersAndIsAWarningToASearch) {
  compile_and_check(search_for(2));
  const std::string results = read_file(results_file()).value();
  set_writable(false);
  {
    const Unprivileged user;
    const Compiled later = compile_and_check();
    EXPECT_EQ(later.warnings, "");
    EXPECT_TRUE(later.program.report().kernels.at(0).measured_seconds);
    expect_one_warning("readonly");
  }
  set_writable(true);
  EXPECT_EQ(read_file(results_file()), results);
}

TEST_F(Cache, ResultsThatAnotherHoldsLockedAreAWarningAndDoNotSlowTheSearch) {
  Database other(sample(results_file()), true);
  other.query("BEGIN EXCLUSIVE");
  int reports = 0;
  const Compiled compiled = compile_and_check(search_until([&](const SearchProgress& now) {
    reports++;
    return now.measured >= 5;
  }));
  EXPECT_THAT(compiled.warnings, HasSubstr("locked"));
  EXPECT_GE(reports, 5 * compiled.program.report().search.elapsed_seconds);
}

TEST_F(Cache, AWinnerOfAnotherReleaseIsUsedIfItIsStillLegal) {
  // A winner is kept only if it is about as fast as the first plan, so that is made slow.
  const TamperingCompiler slow(cache_, replace_kernel("for (int i = 0; i < 1000; i++) work();"));
  slow.arm();
  const std::string first = compile_and_check().program.report().kernels.at(0).schedule;
  const std::string other =
      compile_and_check(search_for(2)).program.report().kernels.at(0).schedule;
  ASSERT_NE(other, first);
  Database database(results_file(), true);
  const std::pair<std::string, std::string> cases[] = {{other, other}, {"f99 z:z", first}};
  for (const auto& [stored, used] : cases) {
    database.query("UPDATE winners SET source = '1', seconds = 1, candidate = ?", {stored});
    const KernelReport kernel = compile_and_check().program.report().kernels.at(0);
    EXPECT_EQ(kernel.schedule, used);
    EXPECT_EQ(kernel.measured_seconds.has_value(), stored == used);
    EXPECT_LT(kernel.measured_seconds.value_or(0), 1);
  }
}

TEST_F(Cache, AWinnerWhoseCodeHasChangedIsCheckedBeforeItIsUsed) {
  const TamperingCompiler compiler(cache_, replace_kernel("work(); y[0] = 9;"));
  compile_and_check(search_for(1));
  Database(results_file(), true).query("UPDATE winners SET source = '1'");
  fs::remove_all(binaries_folder());
  compiler.arm();
  EXPECT_THAT(compile_and_check().warnings, HasSubstr("is not used: it deviates"));
  EXPECT_TRUE(cache::list().empty());
}

TEST_F(Cache, AnImportedWinnerIsCheckedOnceAndTimedHere) {
  const std::string won = compile_and_check(search_for(2)).program.report().kernels.at(0).schedule;
  Database(results_file(), true).query("UPDATE winners SET seconds = 1");
  cache::export_to(cache_.folder / "exported");
  const EmptyCache elsewhere;
  cache::import_from(cache_.folder / "exported");
  const auto expect_used = [&] {
    const Compiled compiled = compile_and_check();
    EXPECT_EQ(compiled.warnings, "");
    EXPECT_EQ(compiled.program.report().kernels.at(0).schedule, won);
    EXPECT_LT(compiled.program.report().kernels.at(0).measured_seconds.value_or(1), 1);
  };
  {
    const ScopedVariable no_worker("SNELL_WORKER", cache_.folder / "absent");
    const Compiled unchecked = compile_and_check();
    EXPECT_THAT(unchecked.warnings, HasSubstr("cannot be checked"));
    EXPECT_FALSE(unchecked.program.report().kernels.at(0).measured_seconds);
  }
  expect_used();
  const ScopedVariable no_worker("SNELL_WORKER", cache_.folder / "absent");
  expect_used();
}

TEST_F(Cache, AnImportedWinnerThatIsWrongOrSlowHereLeavesTheOwnOneInPlace) {
  const TamperingCompiler wrong(
      cache_, "test -e \"$here/slow\" && {\n" +
                  replace_kernel("for (int i = 0; i < 1000; i++) work();") + "\n} || {\n" +
                  replace_kernel("work(); y[0] = 9;") + "\n}");
  compile_and_check(search_for(1));
  const cache::Entry own = cache::list().at(0);
  const fs::path exported = cache_.folder / "exported";
  cache::export_to(exported);
  Database(exported, true).query("UPDATE winners SET seconds = 1e-12");
  wrong.arm();
  for (const bool is_slow : {false, true}) {
    if (is_slow) std::ofstream{cache_.folder / "slow"};
    fs::remove(cache_.folder / "fired");
    cache::import_from(exported);
    const Compiled compiled = compile_and_check();
    EXPECT_TRUE(fs::exists(cache_.folder / "fired"));
    EXPECT_EQ(compiled.warnings.find("is not used: it deviates") == std::string::npos, is_slow);
    EXPECT_EQ(compiled.program.report().kernels.at(0).measured_seconds, own.seconds);
    EXPECT_EQ(cache::list().at(0).seconds, own.seconds);
  }
}

auto entry(const char* kernel, const char* device, const char* schedule, double seconds,
           double deviation, int tried) {
  return testing::FieldsAre(kernel, device, schedule, seconds, deviation, tried);
}

void expect_the_sample() {
  EXPECT_THAT(cache::list(),
              testing::ElementsAre(entry("6e179e7dde467630", "A CPU, 8 lanes, 2 threads",
                                         "f0 i0:r6 k1:r4l8", 2e-4, 1e-7, 3),
                                   entry("ee692c8d7a9b25a0", "A CPU, 8 lanes, 2 threads",
                                         "f1 i0:r12 k2:r2l8; i0:s2r24 k1:r4", 7e-5, 0, 1),
                                   entry("6e179e7dde467630", "A GPU, 132 multiprocessors",
                                         "f0 i0:w4 k1:l32", 3e-6, 2e-7, 1)));
}

TEST_F(Cache, ResultsOfFormatVersion1OpenWhole) {
  sample(results_file());
  expect_the_sample();
  EXPECT_EQ(compile_and_check(search_for(1)).warnings, "");
  EXPECT_EQ(cache::list().size(), 4u);
}

TEST_F(Cache, ResultsOfFormatVersion1ImportAndExportWhole) {
  EXPECT_EQ(cache::import_from(sample(cache_.folder / "sample")), 3u);
  expect_the_sample();
  const fs::path exported = cache_.folder / "exported";
  EXPECT_EQ(cache::export_to(exported), 3u);
  EXPECT_THAT([&] { cache::export_to(exported); }, throws("exists already"));
  const EmptyCache elsewhere;
  cache::import_from(exported);
  expect_the_sample();
}

TEST_F(Cache, AnImportKeepsTheFasterOfTwoWinners) {
  Database(sample(results_file()), true).query("UPDATE winners SET seconds = 1e-4");
  cache::import_from(sample(cache_.folder / "sample"));
  std::vector<double> seconds;
  for (const cache::Entry& winner : cache::list()) seconds.push_back(winner.seconds);
  EXPECT_THAT(seconds, testing::ElementsAre(1e-4, 7e-5, 3e-6));
}

TEST_F(Cache, AnImportOfImpossibleResultsIsRefused) {
  for (const std::string change : {"seconds = -1", "seconds = NULL", "candidate = char(27)"}) {
    const fs::path file = sample(cache_.folder / change);
    Database(file, true).query("UPDATE winners SET " + change);
    EXPECT_THAT([&] { cache::import_from(file); }, throws(file.string(), "damaged"));
  }
  EXPECT_TRUE(cache::list().empty());
}

TEST_F(Cache, ResultsOfANewerFormatAreRefusedWithTheReasonAndLeftAlone) {
  Database(sample(results_file()), true).query("PRAGMA user_version = 1000");
  const fs::path newer = results_file();
  const std::string content = read_file(newer).value();
  expect_one_warning("format version 1000");
  EXPECT_THAT([] { cache::list(); }, throws("format version 1000", "newer Snell"));
  EXPECT_EQ(read_file(newer), content);
  const EmptyCache elsewhere;
  EXPECT_THAT([&] { cache::import_from(newer); }, throws("format version 1000", "newer Snell"));
}

}  // namespace
}  // namespace snell
