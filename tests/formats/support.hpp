// What the tests of files share.
#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "../core/expect_error.hpp"
#include "snell/formats.hpp"

namespace snell {

namespace fs = std::filesystem;

inline const std::string lfs_pointer =
    "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n";

inline std::vector<std::string> files_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

/// Gives each test an empty folder, with a space and an accent in its path.
class FolderTest : public testing::Test {
 protected:
  FolderTest() {
    std::string pattern = fs::temp_directory_path() / "snell modèle XXXXXX";
    folder_ = ::mkdtemp(pattern.data());
  }
  ~FolderTest() override { fs::remove_all(folder_); }

  fs::path write(const fs::path& name, const std::string& content) const {
    fs::path path = folder_ / name;
    fs::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << content;
    return path;
  }

  fs::path folder_;
};

}  // namespace snell
