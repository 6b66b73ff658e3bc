// Several inputs as the rows of a graph's inputs. Both sizes are symbols, so that one program
// serves every batch.
#pragma once

#include "snell/embedding_model.hpp"

namespace snell::embed {

struct BatchLimits {
  static BatchLimits of(const Device& device);

  size_t tokens;   ///< With the padding. A longer input is a batch by itself.
  size_t padding;  ///< More would cost more than another run.
};

/// All in i32. Each text is padded at its end.
struct Batch {
  /// Adds the inputs to the model's graph, and gives it examples for a search.
  static Batch add_to(ModelGraph& model, BatchLimits limits, int64_t max_tokens);
  static Buffers values(std::span<const EmbeddingInput* const> inputs);

  Tensor ids, types;  ///< [texts, tokens]
  Tensor lengths;     ///< [texts, 1]
  Tensor unpooled;    ///< [texts, 1]: how many tokens at the start the pooling leaves out.
};

}  // namespace snell::embed
