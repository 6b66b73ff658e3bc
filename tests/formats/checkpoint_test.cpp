#include <random>

#include "support.hpp"

namespace snell {
namespace {

using testing::ElementsAre;

std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

StoredTensor tensor(DType dtype, const std::vector<int64_t>& shape, std::string_view bytes) {
  return {dtype, shape, std::as_bytes(std::span(bytes))};
}

std::string record(const std::string& name, const std::string& dtype, const std::string& shape,
                   const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

/// A file's content, made without the writer under test.
std::string safetensors(const std::string& records, const std::string& data) {
  const uint64_t length = records.size() + 2;
  return std::string(text_of(std::as_bytes(std::span(&length, 1)))) + '{' + records + '}' + data;
}

class Safetensors : public FolderTest {
 protected:
  void expect_refusal(const std::string& content, const std::string& cause) {
    const fs::path path = write("model.safetensors", content);
    expect_error([&] { Checkpoint{folder_}.names(); }, {path, cause});
  }

  void write_index(const std::string& weight_map) {
    write("model.safetensors.index.json", R"({"weight_map": {)" + weight_map + "}}");
  }

  const std::string valid_ = safetensors(record("w", "F16", "2,1", "0,4"), "abcd");
};

TEST_F(Safetensors, TensorOutlivesItsCheckpoint) {
  const fs::path path = write("any name", valid_);
  const StoredTensor w = Checkpoint(path).get("w", {2, 1});
  EXPECT_EQ(w.dtype, DType::F16);
  EXPECT_EQ(text_of(w.bytes), "abcd");
  EXPECT_EQ(w.file, path);
}

TEST_F(Safetensors, EveryDtypeIsReadBackAsWrittenAndAligned) {
  std::map<std::string, StoredTensor> tensors = {{"scalar", tensor(DType::U8, {}, "s")},
                                                 {"empty", tensor(DType::F32, {3, 0}, "")}};
  const std::string_view data = "abcdefghijklmnopqrstuvwx";
  for (int code = 0; code <= static_cast<int>(DType::F64); ++code) {
    const auto dtype = static_cast<DType>(code);
    tensors.emplace(name_of(dtype), tensor(dtype, {3}, data.substr(0, 3 * size_of(dtype))));
  }
  write_safetensors(folder_ / "model.safetensors", tensors);

  const Checkpoint checkpoint(folder_);
  EXPECT_EQ(checkpoint.names().size(), tensors.size());
  for (const auto& [name, written] : tensors) {
    const StoredTensor read = checkpoint.get(name, written.shape);
    EXPECT_EQ(read.dtype, written.dtype);
    EXPECT_EQ(text_of(read.bytes), text_of(written.bytes));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(read.bytes.data()) % size_of(read.dtype), 0) << name;
  }
}

TEST_F(Safetensors, WritingDisturbsNeitherAReaderNorAfterAMistakeTheFile) {
  const fs::path path = write("model.safetensors", valid_);
  const StoredTensor old = Checkpoint(path).get("w");
  write_safetensors(path, {{"w", tensor(DType::U8, {1}, "z")}});
  EXPECT_EQ(text_of(old.bytes), "abcd");

  const StoredTensor too_short = tensor(DType::F32, {2}, "abc");
  expect_error([&] { write_safetensors(path, {{"w", too_short}}); }, {"3 bytes", "needs 8"});
  EXPECT_EQ(text_of(Checkpoint(path).get("w").bytes), "z");
}

TEST_F(Safetensors, TensorMayHaveMoreThanTwoBillionElements) {
  const std::string records = record("big", "BF16", "65537,32768", "0,4295032832") + "," +
                              record("after", "U8", "2", "4295032832,4295032834");
  const fs::path path = write("model.safetensors", safetensors(records, ""));
  fs::resize_file(path, fs::file_size(path) + 4295032830);  // Sparse: it takes no disk space.
  std::ofstream(path, std::ios::app) << "yzok";

  const Checkpoint checkpoint(path);
  EXPECT_EQ(text_of(checkpoint.get("big", {65537, 32768}).bytes.subspan(4295032830)), "yz");
  EXPECT_EQ(text_of(checkpoint.get("after").bytes), "ok");
}

TEST_F(Safetensors, UnknownDtypeIsRefusedOnlyWhenAskedFor) {
  const std::string records =
      record("a", "F8_E4M3FNUZ", "2", "0,2") + "," + record("b", "U8", "", "2,3");
  const Checkpoint checkpoint(write("model.safetensors", safetensors(records, "xyz")));
  EXPECT_EQ(text_of(checkpoint.get("b").bytes), "z");
  expect_error([&] { checkpoint.get("a"); }, {"model.safetensors", "'a'", "F8_E4M3FNUZ"});
}

TEST_F(Safetensors, ExponentsAndFourBitFloatsAreReadAsBytes) {
  const std::string records =
      record("scales", "F8_E8M0", "2,1", "0,2") + "," + record("w", "F4", "2,4", "2,6");
  const Checkpoint checkpoint(write("model.safetensors", safetensors(records, "xyabcd")));
  EXPECT_EQ(checkpoint.get("scales", {2, 1}).dtype, DType::U8);
  EXPECT_EQ(checkpoint.get("w").dtype, DType::U8);
  EXPECT_EQ(text_of(checkpoint.get("w", {2, 2}).bytes), "abcd");
}

TEST_F(Safetensors, AxesNestingAndCountsHaveLimits) {
  std::string shape = "1";
  for (int axis = 0; axis < 64; ++axis) shape += ",1";
  expect_refusal(safetensors(record("w", "U8", shape, "0,1"), "x"), "65 axes");
  const std::string deep = std::string(100'000, '[') + std::string(100'000, ']');
  expect_refusal(safetensors(R"("__metadata__":)" + deep, ""), "nested deeper");
  expect_refusal(safetensors(std::string(1 << 23, ','), ""), "more values");
  const std::string in_a_string = R"("__metadata__":{"a":"\")" + deep + R"("})";
  EXPECT_TRUE(Checkpoint(write("a", safetensors(in_a_string, ""))).names().empty());
  fs::remove(folder_ / "model.safetensors");
  write_index(R"("w":)" + deep);
  expect_error([&] { Checkpoint{folder_}.names(); }, {"index.json", "nested deeper"});
}

TEST_F(Safetensors, MissingTensorAndWrongShapeAreNamed) {
  const fs::path path = write("model.safetensors", valid_);
  const Checkpoint checkpoint(folder_);
  EXPECT_FALSE(checkpoint.contains("v"));
  expect_error([&] { checkpoint.get("v"); }, {path, "no tensor 'v'"});
  expect_error([&] { checkpoint.get("w", {1, 2}); }, {path, "'w'", "[2, 1]", "[1, 2]"});
}

TEST_F(Safetensors, FileCutOffAnywhereSaysSo) {
  for (size_t size = 0; size < valid_.size(); ++size) {
    expect_refusal(valid_.substr(0, size), "cut off");
  }
}

TEST_F(Safetensors, FileThatBreaksTheFormatIsRefusedWithTheCause) {
  const auto one = [](const std::string& shape, const std::string& offsets) {
    return safetensors(record("w", "F32", shape, offsets), "abcd");
  };
  expect_refusal(lfs_pointer, "Git LFS pointer");
  expect_refusal("<!DOCTYPE html><html></html>", "not a safetensors file");
  expect_refusal(safetensors("oops", ""), "not valid JSON");
  expect_refusal(safetensors(R"("w": 1)", ""), "no valid dtype");
  expect_refusal(valid_ + "xy", "2 bytes after its last tensor");
  expect_refusal(one("2", "0,4"), "needs 8");
  expect_refusal(one("-1", "0,4"), "no valid shape");
  expect_refusal(one("1.5", "0,4"), "no valid shape");
  expect_refusal(one("4611686018427387905", "0,4"), "impossible");  // Times 4, it wraps round to 4.
  expect_refusal(one("1", "4,0"), "no valid data_offsets");
  expect_refusal(one("1", "0,18446744073709551615"), "no valid data_offsets");
  expect_refusal(one("0", "4,4"), "gap");
  expect_refusal(
      safetensors(record("a", "U8", "2", "0,2") + "," + record("b", "U8", "2", "1,3"), "xyz"),
      "overlaps");
}

TEST_F(Safetensors, DamagedFileLoadsOrThrowsAnError) {
  std::mt19937 random(1);
  const std::string_view alphabet = "0123456789-.,:[]{}\"e\xFF";
  for (int round = 0; round < 1000; ++round) {
    std::string content = valid_;
    content[random() % content.size()] = alphabet[random() % alphabet.size()];
    try {
      const Checkpoint checkpoint(write("model.safetensors", content));
      for (const std::string& name : checkpoint.names()) {
        EXPECT_EQ(checkpoint.get(name).bytes.size(), 4);
      }
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("model.safetensors"));
    }
  }
}

TEST_F(Safetensors, TheIndexSaysWhichShardCountsButASingleFileComesFirst) {
  const StoredTensor good = tensor(DType::U8, {}, "g");
  const StoredTensor stale = tensor(DType::U8, {}, "s");
  write_safetensors(folder_ / "1.safetensors", {{"a", good}, {"b", stale}, {"unlisted", stale}});
  write_safetensors(folder_ / "2.safetensors", {{"b", good}});
  write("consolidated.safetensors", "junk");
  write_index(R"("a": "1.safetensors", "b": "2.safetensors")");

  const Checkpoint checkpoint(folder_);
  EXPECT_THAT(checkpoint.names(), ElementsAre("a", "b", "unlisted"));
  EXPECT_EQ(text_of(checkpoint.get("b").bytes), "g");
  EXPECT_EQ(checkpoint.get("b").file, folder_ / "2.safetensors");

  write_safetensors(folder_ / "model.safetensors", {{"single", good}});
  EXPECT_THAT(Checkpoint(folder_).names(), ElementsAre("single"));
}

TEST_F(Safetensors, IndexThatMisleadsIsRefused) {
  const auto open = [&] { Checkpoint{folder_}.names(); };
  const fs::path shard = write("1.safetensors", valid_);
  write_index(R"("w": "2.safetensors")");
  expect_error(open, {"2.safetensors", "No such file"});
  write_index(R"("v": "1.safetensors")");
  expect_error(open, {shard, "no tensor 'v'"});
  for (const std::string& outside : {shard.string(), std::string("sub/../../1.safetensors")}) {
    write_index(R"("w": ")" + outside + '"');
    expect_error(open, {"index.json", "not a file of its folder"});
  }
  write("model.safetensors.index.json", "[]");
  expect_error(open, {"index.json", "no weight_map"});
}

TEST_F(Safetensors, FolderWithoutThemSaysWhatItLacks) {
  const auto open = [&] { Checkpoint{folder_}.names(); };
  expect_error(open, {folder_, "neither model.safetensors"});
  write("pytorch_model.bin", "PK");
  expect_error(open, {"pytorch_model.bin", "save_pretrained"});
}

}  // namespace
}  // namespace snell
