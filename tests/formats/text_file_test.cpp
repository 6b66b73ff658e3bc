#include <cmath>

#include "json.hpp"
#include "support.hpp"

namespace snell {
namespace {

using namespace std::string_literals;
using TextFile = FolderTest;
using JsonFile = FolderTest;

TEST_F(TextFile, LosesItsByteOrderMarkAndNothingElse) {
  EXPECT_EQ(read_text_file(write("a", "\xEF\xBB\xBFé\r\n")), "é\r\n");
  EXPECT_EQ(read_text_file(write("a", "")), "");
}

TEST_F(TextFile, InUtf16OfEitherOrderBecomesUtf8) {
  EXPECT_EQ(read_text_file(write("a", "\xFF\xFEx\0\xE9\0\x2D\x4E\x3D\xD8\0\xDE"s)), "xé中😀");
  EXPECT_EQ(read_text_file(write("a", "\xFE\xFF\0x\0\xE9\x4E\x2D\xD8\x3D\xDE\0"s)), "xé中😀");
}

TEST_F(TextFile, ThatCannotBeReadIsNamedWithTheCause) {
  const auto refuses = [](const fs::path& path, const std::string& cause) {
    expect_error([&] { read_text_file(path); }, {path, cause});
  };
  refuses(folder_ / "absent", "No such file");
  refuses(folder_, "is a folder");
  refuses(write("a", lfs_pointer), "Git LFS pointer");
  refuses(write("a", "\xFF\xFEx"), "ends inside a character");
  refuses(write("a", "\xFF\xFE\x3D\xD8xx"), "unpaired surrogate");
}

TEST_F(JsonFile, WithAByteOrderMarkAndCrlfReadsAsClean) {
  EXPECT_EQ(read_json_file(write("a", "\xEF\xBB\xBF{\r\n\"n\": 1\r\n}\r\n")).at("n"), 1);
}

TEST_F(JsonFile, MayHoldPythonsNonFiniteNumbers) {
  const auto list = read_json_file(write("a", R"([NaN, {"x": Infinity}, -Infinity, "\" NaN"])"));
  EXPECT_TRUE(std::isnan(list[0].get<double>()));
  EXPECT_EQ(list[1]["x"].get<double>(), HUGE_VAL);
  EXPECT_EQ(list[2].get<double>(), -HUGE_VAL);
  EXPECT_EQ(list[3], "\" NaN");
}

TEST_F(JsonFile, ThatIsCutOffIsNamedWithThePlace) {
  expect_error([&] { read_json_file(write("config.json", "{\n\"n\": ")); },
               {"config.json", "line 2", "unexpected end of input"});
}

}  // namespace
}  // namespace snell
