// Keeps this program's tests out of the user's cache. They get a new folder that is removed
// afterwards, or else $SNELL_TEST_CACHE, which lets one run use the kernels that another built.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

namespace {

class PrivateCache : public ::testing::Environment {
 public:
  void SetUp() override {
    const char* kept = std::getenv("SNELL_TEST_CACHE");
    if (!kept) {
      temporary_ = std::filesystem::temp_directory_path() / "snell-test-XXXXXX";
      ASSERT_NE(mkdtemp(temporary_.data()), nullptr);
    }
    setenv("SNELL_CACHE_DIR", kept ? kept : temporary_.c_str(), 1);
  }

  void TearDown() override {
    if (!temporary_.empty()) std::filesystem::remove_all(temporary_);
  }

 private:
  std::string temporary_;
};

[[maybe_unused]] const auto* const registered =
    ::testing::AddGlobalTestEnvironment(new PrivateCache);

}  // namespace
