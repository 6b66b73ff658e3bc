// Each reader of files from strangers, as a function of bytes, for libFuzzer and for a plain test.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace snell::fuzz {

struct Reader {
  std::string_view name;
  /// Whether the input was accepted. Any exception is a fault of the reader.
  bool (*read)(std::string_view bytes);
  /// Sound inputs to start from.
  std::vector<std::string> (*seeds)();
};

std::span<const Reader> readers();

std::vector<std::string> safetensors_seeds();
std::vector<std::string> gguf_seeds();
std::vector<std::string> tokenizer_seeds();
std::vector<std::string> jinja_seeds();
std::vector<std::string> graph_seeds();
std::vector<std::string> constraint_seeds();

/// A file under tests/.
std::string read_test_file(const std::string& name);

}  // namespace snell::fuzz
