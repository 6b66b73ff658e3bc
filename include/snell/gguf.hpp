// GGUF, the file format of llama.cpp: settings, a tokenizer and weights in one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "snell/formats.hpp"

namespace snell {

/// A GGUF file, or all the parts of a split one, memory-mapped. Cheap to copy.
///
/// Versions 2 and 3 are read, little-endian. A file may have 2^16 keys and 2^18 tensors of up to 4
/// axes; a name under 64 KiB, a string 64 MiB, and a list 2^22 items, which may not be lists.
class Gguf {
 public:
  /// `file` may be any part of a split model.
  explicit Gguf(const std::filesystem::path& file);

  /// The part that holds the metadata.
  const std::filesystem::path& path() const;

  /// The metadata's keys, in sorted order.
  std::vector<std::string> keys() const;
  bool contains(std::string_view key) const;
  /// These throw an Error that names the file and the key if it is missing or of another kind.
  /// A bool is an integer, an integer is a real too, and a single number is a list of one.
  int64_t integer(std::string_view key) const;
  double real(std::string_view key) const;
  std::string text(std::string_view key) const;
  std::vector<int64_t> integers(std::string_view key) const;
  std::vector<double> reals(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;

  /// By the file's own names. Shapes have the outermost axis first: the reverse of the file's.
  const Checkpoint& tensors() const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

}  // namespace snell
