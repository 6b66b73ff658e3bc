#include "snell/gguf.hpp"

#include "gguf_writer.hpp"
#include "support.hpp"

namespace snell {
namespace {

using testing::ElementsAre;
using W = GgufWriter;

std::string_view text_of(const StoredTensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
}

class GgufFile : public FolderTest {
 protected:
  Gguf open(const W& writer) const { return Gguf(write("model.gguf", writer.str())); }

  void expect_refusal(const std::string& content, const std::string& cause) const {
    const fs::path path = write("model.gguf", content);
    expect_error([&] { Gguf{path}.keys(); }, {path, cause});
  }

  /// Part `number` of three, from 1. Each has one tensor.
  fs::path write_part(int number, const std::string& tensor, int claims_to_be = 0) const {
    W part;
    part.key("split.no", W::u16, raw<uint16_t>((claims_to_be > 0 ? claims_to_be : number) - 1))
        .key("split.count", W::u16, raw<uint16_t>(3))
        .key("split.tensors.count", W::i32, raw(3));
    if (number == 1) part.key("name", W::text, raw_text("first"));
    if (!tensor.empty()) part.tensor(tensor, {1}, W::f32_tensor, "abc" + tensor);
    return write("m-0000" + std::to_string(number) + "-of-00003.gguf", part.str());
  }
};

TEST_F(GgufFile, MetadataOfEveryTypeIsRead) {
  W writer;
  writer.key("u8", 0, "\xFF").key("i8", 1, "\xFF").key("u16", 2, raw<uint16_t>(65535));
  writer.key("i16", 3, raw<int16_t>(-2)).key("u32", 4, raw(UINT32_MAX)).key("i32", 5, raw(-3));
  writer.key("f32", 6, raw(0.5F)).key("bool", 7, "\1").key("text", 8, raw_text("é"));
  writer.key("u64", 10, raw(INT64_MAX)).key("i64", 11, raw(INT64_MIN)).key("f64", 12, raw(0.1));
  writer.list_key("ints", W::i32, 2, raw(7) + raw(-7));
  writer.list_key("texts", W::text, 2, raw_text("") + raw_text("b"));
  const Gguf file = open(writer);

  const std::map<std::string, int64_t> integers = {
      {"u8", 255}, {"i8", -1},  {"u16", 65535},     {"i16", -2},       {"u32", UINT32_MAX},
      {"i32", -3}, {"bool", 1}, {"u64", INT64_MAX}, {"i64", INT64_MIN}};
  for (const auto& [key, value] : integers) EXPECT_EQ(file.integer(key), value) << key;
  EXPECT_EQ(file.real("f32"), 0.5);
  EXPECT_EQ(file.real("f64"), 0.1);
  EXPECT_EQ(file.text("text"), "é");
  EXPECT_THAT(file.integers("ints"), ElementsAre(7, -7));
  EXPECT_THAT(file.reals("ints"), ElementsAre(7, -7));
  EXPECT_THAT(file.integers("i32"), ElementsAre(-3));
  EXPECT_THAT(file.texts("texts"), ElementsAre("", "b"));
  EXPECT_EQ(file.keys().front(), "bool");
}

TEST_F(GgufFile, KeyThatIsMissingOrOfAnotherKindIsNamed) {
  const Gguf file = open(W().key("real", W::f32, raw(1.0F))
                             .key("vast", 10, raw(UINT64_MAX))
                             .list_key("none", W::i32, 0, ""));
  EXPECT_FALSE(file.contains("absent"));
  expect_error([&] { file.text("absent"); }, {file.path(), "has no 'absent'"});
  for (const char* key : {"real", "vast", "none"}) {
    expect_error([&] { file.integer(key); }, {file.path(), key, "not a single integer"});
  }
  expect_error([&] { file.texts("real"); }, {"'real' is not a list of strings"});
}

TEST_F(GgufFile, TensorsHaveTheOutermostAxisFirstAndOutliveTheFile) {
  for (const uint32_t alignment : {8, 32, 256}) {
    W writer{.version = alignment == 8 ? 2U : 3U, .alignment = alignment};
    if (alignment != 32) writer.key("general.alignment", W::u32, raw(alignment));
    writer.tensor("norm", {1}, W::f32_tensor, "abcd");
    writer.tensor("w", {64, 3}, W::q8_0_tensor, std::string(size_t{6} * 34, 'q'));
    const StoredTensor w = open(writer).tensors().get("w", {3, 64});
    EXPECT_EQ(w.blocks, Quantization::Q8_0);
    EXPECT_EQ(w.dtype, DType::U8);
    EXPECT_EQ(text_of(w), std::string(size_t{6} * 34, 'q'));
  }
}

TEST_F(GgufFile, OtherTypeIsRefusedByNameOnlyWhenAskedFor) {
  const Gguf file = open(W().tensor("a", {256}, 15, std::string(292, 'x'))
                             .tensor("b", {1}, 999, "x")
                             .tensor("c", {2}, 30, "wxyz"));
  EXPECT_EQ(file.tensors().get("c").dtype, DType::BF16);
  expect_error([&] { file.tensors().get("a"); }, {file.path(), "'a'", "Q8_K"});
  expect_error([&] { file.tensors().get("b"); }, {"'b'", "999"});
}

TEST_F(GgufFile, FileCutOffAnywhereSaysSo) {
  const std::string whole =
      W().list_key("a", W::text, 1, raw_text("b")).tensor("w", {1}, W::f32_tensor, "abcd").str();
  for (size_t size = 0; size < whole.size(); ++size) {
    expect_refusal(whole.substr(0, size), "cut off");
  }
}

TEST_F(GgufFile, FileThatBreaksTheFormatIsRefusedWithTheCause) {
  expect_refusal(lfs_pointer, "Git LFS pointer");
  expect_refusal("<!DOCTYPE html>", "not a GGUF file");
  expect_refusal("tjgg and so on", "before GGUF");
  expect_refusal(W{.version = 3U << 24}.str(), "big-endian");
  expect_refusal(W{.version = 1}.str(), "version 1");
  expect_refusal(W{.version = 4}.str(), "version 4");
  expect_refusal(W().key("a", 13, "").str(), "unknown type 13");
  expect_refusal(W().key("a", 0, "x").key("a", 0, "y").str(), "'a' twice");
  for (const uint32_t alignment : {0, 24}) {
    expect_refusal(W().key("general.alignment", W::u32, raw(alignment)).str(), "power of two");
  }
  const W one = W().tensor("w", {16}, W::f32_tensor, std::string(128, 'x'));
  expect_refusal(W(one).record("w", {1}, W::f32_tensor, 64).str(), "'w' twice");
  expect_refusal(W(one).record("v", {1}, W::f32_tensor, 32).str(), "overlaps");
  expect_refusal(W(one).record("v", {1}, W::f32_tensor, 68).str(), "not aligned");
  expect_refusal(W(one).record("v", {8}, W::f32_tensor, -32).str(), "impossible offset");
  expect_refusal(W().record("v", {-1}, W::f32_tensor, 0).str(), "impossible shape");
  expect_refusal(W().record("v", {1L << 32, 1L << 32}, W::f32_tensor, 0).str(), "impossible shape");
  expect_refusal(W().record("v", {48, 2}, W::q8_0_tensor, 0).str(), "rows of 48");
}

TEST_F(GgufFile, CountsLengthsAndNestingHaveLimits) {
  const std::string start = "GGUF" + raw(3);
  const std::string vast = raw(UINT64_MAX);
  expect_refusal(start + vast, "tensors; the limit is 262144");
  expect_refusal(start + raw(0L) + vast, "keys; the limit is 65536");
  expect_refusal(start + raw(0L) + raw(1L) + vast, "bytes in a name; the limit");
  expect_refusal(W().key("a", W::text, vast).str(), "bytes in a string; the limit");
  expect_refusal(W().list_key("a", W::i32, 1L << 62, "").str(), "items in a list; the limit");
  expect_refusal(W().list_key("a", W::list, 1, "").str(), "list of lists");
  expect_refusal(W().record("w", {1, 1, 1, 1, 1}, 0, 0).str(), "5 axes");
}

TEST_F(GgufFile, AnyPartOfASplitModelOpensTheWhole) {
  const std::vector<fs::path> parts = {write_part(1, "a"), write_part(2, "b"), write_part(3, "c")};
  for (const fs::path& part : parts) {
    const Gguf file(part);
    EXPECT_EQ(file.path(), parts[0]);
    EXPECT_EQ(file.text("name"), "first");
    EXPECT_THAT(file.tensors().names(), ElementsAre("a", "b", "c"));
    EXPECT_EQ(text_of(file.tensors().get("c")), "abcc");
    EXPECT_EQ(file.tensors().get("c").file, parts[2]);
  }
}

TEST_F(GgufFile, PartsThatDoNotMakeAWholeAreRefused) {
  const fs::path first = write_part(1, "a");
  const auto open_first = [&] { Gguf{first}.keys(); };
  write_part(3, "c");
  expect_error(open_first, {"m-00002-of-00003.gguf", "is missing"});
  write_part(2, "b", 3);
  expect_error(open_first, {"m-00002-of-00003.gguf", "not part 2 of 3"});
  write_part(2, "a");
  expect_error(open_first, {"m-00002-of-00003.gguf", "'a'", "earlier part"});
  write_part(2, "");
  expect_error(open_first, {first, "expects 3 tensors"});
  fs::rename(first, folder_ / "renamed.gguf");
  expect_error([&] { Gguf{folder_ / "renamed.gguf"}.keys(); }, {"NAME-00001-of-00003.gguf"});
}

}  // namespace
}  // namespace snell
