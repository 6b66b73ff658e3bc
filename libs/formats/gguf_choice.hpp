// Which of the GGUF files in a folder or a repository is meant.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace snell {

struct GgufChoice {
  /// The one file, or all the parts of a split model. Empty if there is no clear choice.
  std::vector<std::string> parts;
  /// Why there is none, with what there is to choose from.
  std::string problem;
};

/// Whether any of `files` is a model in GGUF, rather than a companion such as a vision projector.
bool has_gguf_model(std::span<const std::string> files);

/// `tag` is a piece of a file's name, such as Q4_K_M, in either case. Without one the choice is
/// llama.cpp's, Q4_K_M and then Q8_0, and otherwise the only model that there is.
GgufChoice choose_gguf(std::span<const std::string> files, std::string_view tag);

}  // namespace snell
