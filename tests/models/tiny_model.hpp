// A two-layer Llama in a temporary folder.
//
// Every test uses the same shapes and one cache of kernels, so that few are ever compiled. The
// tokenizer has one token for each byte, whose id is the byte's value, and three special ones.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "snell/formats.hpp"

namespace snell {

namespace fs = std::filesystem;

class TinyModel {
 public:
  static constexpr int32_t bos = 256;
  static constexpr int32_t eos = 257;
  static constexpr int32_t end_of_turn = 258;
  static constexpr int64_t vocabulary = 272;
  static constexpr int64_t width = 64;
  static constexpr int64_t context = 96;
  /// BOS, then "u:TEXT" and the end of a turn for each message, and ">" to prompt the answer.
  static const char* const chat_template;

  /// Writes the files, with random f32 weights, under a path that has a space and an accent.
  TinyModel();
  TinyModel(const TinyModel&) = delete;
  ~TinyModel();

  /// Changes the weights so that each of these tokens is followed by the next, whatever came
  /// before.
  void script(const std::vector<int32_t>& tokens);
  /// Sets a key of config.json to a JSON value.
  void configure(const std::string& key, const std::string& value);
  void write(const std::string& name, const std::string& content) const;
  void save_weights() const;

  fs::path folder;
  std::map<std::string, StoredTensor> tensors;

 private:
  std::map<std::string, std::string> config_;
};

/// An f32 tensor of values that are uniform within ±`limit`.
StoredTensor random_tensor(const std::vector<int64_t>& shape, float limit, unsigned seed);

/// The ids of the bytes of `text`, followed by `more`.
std::vector<int32_t> ids_of(std::string_view text, const std::vector<int32_t>& more = {});

/// $SNELL_TEST_DEVICE, else "cpu".
std::string test_device();

/// Whether $SNELL_TEST_MODELS asks for the slow tests.
bool runs_slow_tests();

}  // namespace snell
