#include "safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>

#include "file.hpp"
#include "json.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "tensors are used in place");

constexpr size_t length_bytes = sizeof(uint64_t);
constexpr uint64_t max_header_bytes = 100'000'000;  // The format's own limit.
constexpr size_t max_axes = 64;                     // PyTorch's and NumPy's.
constexpr const char* metadata_key = "__metadata__";

// In the order of DType.
constexpr std::array<std::string_view, 15> dtype_names = {
    "BOOL", "I8",      "U8",      "I16", "U16",  "I32", "U32", "I64",
    "U64",  "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64"};

std::optional<DType> parse_dtype(std::string_view name) {
  const auto found = std::ranges::find(dtype_names, name);
  if (found == dtype_names.end()) return std::nullopt;
  return static_cast<DType>(found - dtype_names.begin());
}

void check_size(const fs::path& path, std::string_view name, const StoredTensor& tensor) {
  uint64_t needed = size_of(tensor.dtype);
  bool fits = true;
  for (const int64_t extent : tensor.shape) {
    fits = fits && extent >= 0 && !__builtin_mul_overflow(needed, extent, &needed);
  }
  if (fits && needed == tensor.bytes.size()) return;
  const std::string need = fits ? fmt::format("needs {}", needed) : "is impossible";
  throw file_error(path,
                   fmt::format("tensor '{}' has {} bytes, but {} {} {}", name, tensor.bytes.size(),
                               name_of(tensor.dtype), tensor.shape, need));
}

std::string_view header_of(const fs::path& path, std::string_view file) {
  reject_lfs_pointer(path, file);
  if (file.size() <= length_bytes) throw cut_off(path, file.size(), length_bytes + 1);
  uint64_t length = 0;
  std::memcpy(&length, file.data(), length_bytes);
  if (length > max_header_bytes || file[length_bytes] != '{') {
    throw file_error(path, "is not a safetensors file");
  }
  if (length_bytes + length > file.size()) throw cut_off(path, file.size(), length_bytes + length);
  return file.substr(length_bytes, length);
}

/// What the header says of one tensor. The offsets count from the end of the header.
struct Record {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  uint64_t begin = 0;
  uint64_t end = 0;
};

bool is_list_of_sizes(const json& list) {
  return list.is_array() && std::all_of(list.begin(), list.end(), [](const json& item) {
           return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
         });
}

Record parse_record(const fs::path& path, const std::string& name, const json& fields) {
  const auto field = [&](const char* key, auto is_valid) -> const json& {
    if (fields.contains(key) && is_valid(fields.at(key))) return fields.at(key);
    throw file_error(path, fmt::format("tensor '{}' has no valid {}", name, key));
  };
  const json& dtype = field("dtype", [](const json& value) { return value.is_string(); });
  const json& shape = field("shape", is_list_of_sizes);
  if (shape.size() > max_axes) {
    throw file_error(path, fmt::format("tensor '{}' has {} axes; the limit is {}", name,
                                       shape.size(), max_axes));
  }
  const json& offsets = field("data_offsets", [](const json& value) {
    return is_list_of_sizes(value) && value.size() == 2 && value[0] <= value[1];
  });
  return {name, dtype, shape, offsets[0], offsets[1]};
}

/// In the order of their data.
std::vector<Record> parse_header(const fs::path& path, std::string_view text) {
  check_json_limits(path, text);
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) throw file_error(path, "the safetensors header is not valid JSON");
  std::vector<Record> records;
  for (const auto& item : header.items()) {
    if (item.key() != metadata_key) records.push_back(parse_record(path, item.key(), item.value()));
  }
  std::ranges::sort(records, {},
                    [](const Record& record) { return std::pair(record.begin, record.end); });
  return records;
}

void check_coverage(const fs::path& path, const std::vector<Record>& records, uint64_t data_start,
                    uint64_t file_size) {
  uint64_t covered = 0;
  for (const Record& record : records) {
    if (record.begin != covered) {
      const char* fault = record.begin < covered ? "overlaps another" : "follows a gap";
      throw file_error(path, fmt::format("tensor '{}' {}", record.name, fault));
    }
    covered = record.end;
  }
  const uint64_t end = data_start + covered;
  if (file_size < end) throw cut_off(path, file_size, end);
  if (file_size > end) {
    throw file_error(path, fmt::format("has {} bytes after its last tensor", file_size - end));
  }
}

}  // namespace

TensorEntries read_safetensors(const fs::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view header = header_of(path, file->text());
  const size_t data_start = length_bytes + header.size();
  const std::vector<Record> records = parse_header(path, header);
  check_coverage(path, records, data_start, file->bytes().size());

  TensorEntries entries;
  for (const Record& record : records) {
    const auto bytes = file->bytes().subspan(data_start + record.begin, record.end - record.begin);
    TensorEntry& entry = entries[record.name];
    entry.tensor = {.shape = record.shape, .bytes = bytes, .owner = file, .file = path};
    std::vector<int64_t>& shape = entry.tensor.shape;
    const bool is_pairs = record.dtype == "F4" && !shape.empty() && shape.back() % 2 == 0;
    if (is_pairs) shape.back() /= 2;
    const bool as_bytes = is_pairs || record.dtype == "F8_E8M0";
    if (const auto dtype = as_bytes ? DType::U8 : parse_dtype(record.dtype)) {
      entry.tensor.dtype = *dtype;
      check_size(path, record.name, entry.tensor);
    } else {
      entry.unsupported_type = record.dtype;
    }
  }
  return entries;
}

ShardIndex read_shard_index(const fs::path& path) {
  const json index = read_json_file(path);
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    throw file_error(path, "has no weight_map");
  }
  ShardIndex shards;
  for (const auto& item : index["weight_map"].items()) {
    const json& shard = item.value();
    if (!shard.is_string() || !stays_inside(shard.get<std::string>())) {
      throw file_error(
          path, fmt::format("puts tensor '{}' in {}, which is not a file of its folder", item.key(),
                            shard.dump()));
    }
    shards[shard].push_back(item.key());
  }
  return shards;
}

void write_safetensors(const fs::path& path, const std::map<std::string, StoredTensor>& tensors) {
  if (tensors.contains(metadata_key)) {
    throw file_error(path, fmt::format("a tensor cannot be named '{}'", metadata_key));
  }
  // transformers refuses a file that does not say whose conventions it follows.
  json header = {{metadata_key, {{"format", "pt"}}}};
  std::vector<std::span<const std::byte>> pieces;
  uint64_t offset = 0;
  // The format allows no padding, so wide elements go first to keep every tensor aligned.
  for (const size_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (size_of(tensor.dtype) != width) continue;
      check_size(path, name, tensor);
      header[name] = {{"dtype", dtype_names[static_cast<size_t>(tensor.dtype)]},
                      {"shape", tensor.shape},
                      {"data_offsets", {offset, offset + tensor.bytes.size()}}};
      offset += tensor.bytes.size();
      pieces.push_back(tensor.bytes);
    }
  }
  std::string text = header.dump();
  constexpr size_t alignment = 64;
  while ((length_bytes + text.size()) % alignment != 0) text += ' ';
  const uint64_t length = text.size();
  pieces.insert(pieces.begin(),
                {std::as_bytes(std::span(&length, 1)), std::as_bytes(std::span(text))});
  write_atomically(path, pieces);
}

}  // namespace snell
