// One GGUF file: a header, typed metadata, a table of tensors, padding, and the tensors' data. A
// large model is split into several such files, of which the first holds the metadata.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint.hpp"
#include "file.hpp"

namespace snell {

/// Numbered as in the file.
enum class GgufType : uint8_t { U8, I8, U16, I16, U32, I32, F32, Bool, Text, List, U64, I64, F64 };

/// A value of the metadata, left where it lies until it is asked for.
struct GgufValue {
  GgufType type = GgufType::U8;  ///< Of each item.
  bool is_list = false;
  uint64_t count = 1;
  std::string_view bytes;
};

/// A file that has been mapped and checked against the format.
class GgufPart {
 public:
  explicit GgufPart(const std::filesystem::path& file);

  enum class Arity : uint8_t { One, Any };
  std::vector<int64_t> integers(std::string_view key, Arity arity) const;
  std::vector<double> reals(std::string_view key, Arity arity) const;
  std::vector<std::string> texts(std::string_view key, Arity arity) const;
  int64_t integer_or(std::string_view key, int64_t otherwise) const;

  std::filesystem::path path;
  std::map<std::string_view, GgufValue> metadata;
  TensorEntries tensors;

 private:
  std::shared_ptr<const MappedFile> mapping_;
};

/// The name of a part of a split model: STEM-00002-of-00003.gguf.
struct SplitName {
  static std::optional<SplitName> parse(std::string_view name);
  /// The names of all the parts, in order.
  std::vector<std::string> all_parts() const;

  std::string stem;
  int number = 0;  ///< From 1.
  int count = 0;
};

}  // namespace snell
