#include "gguf_part.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <type_traits>
#include <utility>

namespace snell {
namespace {

namespace fs = std::filesystem;

// The limits that gguf.hpp states.
constexpr uint64_t max_keys = 1 << 16;
constexpr uint64_t max_tensors = 1 << 18;
constexpr uint64_t max_name_bytes = (1 << 16) - 1;
constexpr uint64_t max_string_bytes = 1 << 26;
constexpr uint64_t max_list_items = 1 << 22;
constexpr uint64_t max_tensor_axes = 4;

/// One of ggml's tensor types. Those that Snell does not read have only a name.
struct TensorType {
  uint32_t code;
  std::string_view name;
  DType dtype = DType::U8;
  Quantization blocks = Quantization::None;
  uint64_t block_weights = 0;
  uint64_t block_bytes = 0;
};

constexpr TensorType plain(uint32_t code, std::string_view name, DType dtype) {
  return {code, name, dtype, Quantization::None, 1, size_of(dtype)};
}

constexpr TensorType tensor_types[] = {
    plain(0, "F32", DType::F32),
    plain(1, "F16", DType::F16),
    {2, "Q4_0", DType::U8, Quantization::Q4_0, 32, 18},
    {3, "Q4_1", DType::U8, Quantization::Q4_1, 32, 20},
    {6, "Q5_0", DType::U8, Quantization::Q5_0, 32, 22},
    {7, "Q5_1", DType::U8, Quantization::Q5_1, 32, 24},
    {8, "Q8_0", DType::U8, Quantization::Q8_0, 32, 34},
    {9, "Q8_1"},
    {10, "Q2_K", DType::U8, Quantization::Q2_K, 256, 84},
    {11, "Q3_K", DType::U8, Quantization::Q3_K, 256, 110},
    {12, "Q4_K", DType::U8, Quantization::Q4_K, 256, 144},
    {13, "Q5_K", DType::U8, Quantization::Q5_K, 256, 176},
    {14, "Q6_K", DType::U8, Quantization::Q6_K, 256, 210},
    {15, "Q8_K"},
    {16, "IQ2_XXS", DType::U8, Quantization::IQ2_XXS, 256, 66},
    {17, "IQ2_XS", DType::U8, Quantization::IQ2_XS, 256, 74},
    {18, "IQ3_XXS", DType::U8, Quantization::IQ3_XXS, 256, 98},
    {19, "IQ1_S", DType::U8, Quantization::IQ1_S, 256, 50},
    {20, "IQ4_NL", DType::U8, Quantization::IQ4_NL, 32, 18},
    {21, "IQ3_S", DType::U8, Quantization::IQ3_S, 256, 110},
    {22, "IQ2_S", DType::U8, Quantization::IQ2_S, 256, 82},
    {23, "IQ4_XS", DType::U8, Quantization::IQ4_XS, 256, 136},
    {24, "I8"},
    {25, "I16"},
    {26, "I32"},
    {27, "I64"},
    {28, "F64"},
    {29, "IQ1_M", DType::U8, Quantization::IQ1_M, 256, 56},
    plain(30, "BF16", DType::BF16),
    {31, "Q4_0_4_4"},
    {32, "Q4_0_4_8"},
    {33, "Q4_0_8_8"},
    {34, "TQ1_0", DType::U8, Quantization::TQ1_0, 256, 54},
    {35, "TQ2_0", DType::U8, Quantization::TQ2_0, 256, 66},
    {39, "MXFP4", DType::U8, Quantization::MXFP4, 32, 17},
    {40, "NVFP4", DType::U8, Quantization::NVFP4, 64, 36},
    {41, "Q1_0"},
};

/// Reads bytes in order, and never past their end.
class Cursor {
 public:
  Cursor(const fs::path& path, std::string_view bytes) : path_(path), bytes_(bytes) {}

  size_t position() const { return position_; }
  std::string_view since(size_t start) const { return bytes_.substr(start, position_ - start); }
  Error error(std::string_view cause) const { return file_error(path_, cause); }

  std::string_view take(uint64_t size) {
    if (size > bytes_.size() - position_) throw cut_off(path_, bytes_.size(), position_ + size);
    position_ += size;
    return since(position_ - size);
  }

  template <class T>
  T number() {
    T value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  template <class T = uint64_t>
  uint64_t count(std::string_view what, uint64_t limit) {
    const uint64_t value = number<T>();
    if (value > limit) throw error(fmt::format("has {} {}; the limit is {}", value, what, limit));
    return value;
  }

  std::string_view name() { return take(count("bytes in a name", max_name_bytes)); }
  std::string_view text() { return take(count("bytes in a string", max_string_bytes)); }

 private:
  const fs::path& path_;
  std::string_view bytes_;
  size_t position_ = 0;
};

/// Calls `visit` with each of a value's items, as its own type.
template <class Visit>
void read_items(Cursor& cursor, const GgufValue& value, const Visit& visit) {
  for (uint64_t index = 0; index < value.count; ++index) {
    switch (value.type) {
      using enum GgufType;
      // clang-format off
      case Bool:
      case U8: visit(cursor.number<uint8_t>()); break;
      case I8: visit(cursor.number<int8_t>()); break;
      case U16: visit(cursor.number<uint16_t>()); break;
      case I16: visit(cursor.number<int16_t>()); break;
      case U32: visit(cursor.number<uint32_t>()); break;
      case I32: visit(cursor.number<int32_t>()); break;
      case U64: visit(cursor.number<uint64_t>()); break;
      case I64: visit(cursor.number<int64_t>()); break;
      case F32: visit(cursor.number<float>()); break;
      case F64: visit(cursor.number<double>()); break;
      case Text: visit(cursor.text()); break;
      case List: throw cursor.error("has a list of lists in its metadata");
        // clang-format on
    }
  }
}

void check_magic_and_version(Cursor& cursor) {
  const std::string_view magic = cursor.take(4);
  if (magic == "lmgg" || magic == "fmgg" || magic == "tjgg") {
    throw cursor.error("is in the GGML format that came before GGUF; convert the model again");
  }
  if (magic != "GGUF") throw cursor.error("is not a GGUF file");
  const auto version = cursor.number<uint32_t>();
  if (version != 0 && (version & 0xFFFF) == 0) {
    throw cursor.error("is big-endian; gguf-convert-endian, of the gguf package, can turn it");
  }
  if (version != 2 && version != 3) {
    throw cursor.error(fmt::format("is GGUF version {}, and Snell reads 2 and 3", version));
  }
}

GgufValue read_value(Cursor& cursor, std::string_view key) {
  const auto read_type = [&] {
    const auto code = cursor.number<uint32_t>();
    if (code <= static_cast<uint32_t>(GgufType::F64)) return static_cast<GgufType>(code);
    throw cursor.error(fmt::format("'{}' has the unknown type {}", key, code));
  };
  GgufValue value{.type = read_type()};
  if (value.type == GgufType::List) {
    value.is_list = true;
    value.type = read_type();
    value.count = cursor.count("items in a list", max_list_items);
  }
  const size_t start = cursor.position();
  read_items(cursor, value, [](auto) {});
  value.bytes = cursor.since(start);
  return value;
}

/// A row of the table of tensors. The offset counts from the start of the data.
struct TensorRecord {
  std::string_view name;
  TensorEntry entry;
  uint64_t offset = 0;
  uint64_t size = 0;
};

TensorRecord read_record(Cursor& cursor) {
  TensorRecord record{.name = cursor.name()};
  StoredTensor& tensor = record.entry.tensor;
  tensor.shape.resize(cursor.count<uint32_t>("axes in a tensor", max_tensor_axes));
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    tensor.shape[axis] = cursor.number<int64_t>();
  }
  const auto code = cursor.number<uint32_t>();
  record.offset = cursor.number<uint64_t>();

  // Far more than any disk holds, and small enough that no size or offset below can overflow.
  constexpr int64_t vast = int64_t{1} << 56;
  int64_t bound = 1;
  uint64_t weights = 1;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || extent > vast / bound) {
      throw cursor.error(
          fmt::format("tensor '{}' has the impossible shape {}", record.name, tensor.shape));
    }
    bound *= std::max<int64_t>(extent, 1);
    weights *= extent;
  }
  if (record.offset > static_cast<uint64_t>(vast)) {
    throw cursor.error(fmt::format("tensor '{}' has an impossible offset", record.name));
  }

  const auto* const type = std::ranges::find(tensor_types, code, &TensorType::code);
  if (type == std::end(tensor_types)) {
    record.entry.unsupported_type = fmt::format("number {}", code);
  } else if (type->block_weights == 0) {
    record.entry.unsupported_type = type->name;
  } else {
    const uint64_t width = tensor.shape.empty() ? 1 : tensor.shape.back();
    if (width % type->block_weights != 0) {
      throw cursor.error(fmt::format("tensor '{}' has rows of {}, but a block of {} holds {}",
                                     record.name, width, type->name, type->block_weights));
    }
    tensor.dtype = type->dtype;
    tensor.blocks = type->blocks;
    record.size = weights / type->block_weights * type->block_bytes;
  }
  return record;
}

void check_layout(const fs::path& path, std::vector<TensorRecord>& records, uint64_t alignment,
                  uint64_t data_start, uint64_t file_size) {
  std::ranges::sort(records, {}, [](const TensorRecord& record) {
    return std::pair(record.offset, record.size);
  });
  uint64_t end = 0;
  for (const TensorRecord& record : records) {
    if (record.offset % alignment != 0) {
      throw file_error(
          path, fmt::format("tensor '{}' is not aligned to {} bytes", record.name, alignment));
    }
    if (record.offset < end) {
      throw file_error(path, fmt::format("tensor '{}' overlaps another", record.name));
    }
    end = record.offset + record.size;
  }
  if (!records.empty() && data_start + end > file_size) {
    throw cut_off(path, file_size, data_start + end);
  }
}

template <class Wanted>
std::vector<Wanted> items_of(const GgufPart& part, std::string_view key, GgufPart::Arity arity,
                             std::string_view kind) {
  const auto found = part.metadata.find(key);
  if (found == part.metadata.end()) throw file_error(part.path, fmt::format("has no '{}'", key));
  const GgufValue& value = found->second;
  const bool one = arity == GgufPart::Arity::One;
  const auto mismatch = [&] {
    return file_error(part.path, fmt::format("'{}' is not {} {}{}", key,
                                             one ? "a single" : "a list of", kind, one ? "" : "s"));
  };
  if (one && value.is_list) throw mismatch();
  std::vector<Wanted> items;
  Cursor cursor(part.path, value.bytes);
  read_items(cursor, value, [&]<class Item>(Item item) {
    if constexpr (std::is_arithmetic_v<Item> != std::is_arithmetic_v<Wanted> ||
                  (std::is_floating_point_v<Item> && std::is_integral_v<Wanted>)) {
      throw mismatch();
    } else {
      if constexpr (std::is_integral_v<Wanted>) {
        if (std::cmp_greater(item, INT64_MAX)) throw mismatch();
      }
      items.emplace_back(item);
    }
  });
  return items;
}

}  // namespace

GgufPart::GgufPart(const fs::path& file)
    : path(file), mapping_(std::make_shared<const MappedFile>(file)) {
  reject_lfs_pointer(path, mapping_->text());
  Cursor cursor(path, mapping_->text());
  check_magic_and_version(cursor);
  const uint64_t tensor_count = cursor.count("tensors", max_tensors);
  const uint64_t key_count = cursor.count("keys", max_keys);
  while (metadata.size() < key_count) {
    const std::string_view key = cursor.name();
    if (!metadata.emplace(key, read_value(cursor, key)).second) {
      throw file_error(path, fmt::format("has '{}' twice", key));
    }
  }
  std::vector<TensorRecord> records;
  while (records.size() < tensor_count) records.push_back(read_record(cursor));

  const auto alignment = static_cast<uint64_t>(integer_or("general.alignment", 32));
  if (!std::has_single_bit(alignment) || alignment > UINT32_MAX) {
    throw file_error(path, "general.alignment is not a power of two of 32 bits");
  }
  const uint64_t data_start = (cursor.position() + alignment - 1) / alignment * alignment;
  check_layout(path, records, alignment, data_start, mapping_->bytes().size());
  for (TensorRecord& record : records) {
    StoredTensor& tensor = record.entry.tensor;
    tensor.bytes = mapping_->bytes().subspan(data_start + record.offset, record.size);
    tensor.owner = mapping_;
    tensor.file = path;
    if (!tensors.emplace(record.name, std::move(record.entry)).second) {
      throw file_error(path, fmt::format("has tensor '{}' twice", record.name));
    }
  }
}

std::vector<int64_t> GgufPart::integers(std::string_view key, Arity arity) const {
  return items_of<int64_t>(*this, key, arity, "integer");
}

std::vector<double> GgufPart::reals(std::string_view key, Arity arity) const {
  return items_of<double>(*this, key, arity, "number");
}

std::vector<std::string> GgufPart::texts(std::string_view key, Arity arity) const {
  return items_of<std::string>(*this, key, arity, "string");
}

int64_t GgufPart::integer_or(std::string_view key, int64_t otherwise) const {
  return metadata.contains(key) ? integers(key, Arity::One).front() : otherwise;
}

std::optional<SplitName> SplitName::parse(std::string_view name) {
  constexpr std::string_view pattern = "-00000-of-00000.gguf";
  if (name.size() < pattern.size()) return std::nullopt;
  SplitName split{std::string(name.substr(0, name.size() - pattern.size()))};
  const std::string_view ending = name.substr(split.stem.size());
  std::from_chars(&ending[1], &ending[6], split.number);
  std::from_chars(&ending[10], &ending[15], split.count);
  const bool matches = split.number >= 1 && split.number <= split.count &&
                       ending == fmt::format("-{:05}-of-{:05}.gguf", split.number, split.count);
  return matches ? std::optional(split) : std::nullopt;
}

std::vector<std::string> SplitName::all_parts() const {
  std::vector<std::string> names;
  for (int part = 1; part <= count; ++part) {
    names.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", stem, part, count));
  }
  return names;
}

}  // namespace snell
