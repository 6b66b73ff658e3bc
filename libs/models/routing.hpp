// Sending each token to the experts that it has chosen, in blocks of rows that share an expert.
//
// No shape may depend on data, so there are as many blocks as the worst case needs, and each
// expert's last one is padded. A few tokens have one block of one row for each of their choices.
#pragma once

#include "config.hpp"
#include "snell/graph.hpp"

namespace snell::models {

class Routing {
 public:
  /// `scores` is the router's [tokens, experts]. The two vectors are as in Part, and may be
  /// undefined. With a `choice_bias`, the shares come from a sigmoid, and not from a softmax.
  Routing(const Tensor& scores, const ExpertConfig& config, const Tensor& choice_bias,
          const Tensor& scales);

  /// i32 [blocks]
  const Tensor& experts() const { return experts_; }
  /// [tokens, width] to [blocks, rows, width].
  Tensor dispatch(const Tensor& x) const;
  /// [blocks, rows, width] to [tokens, width], by the router's shares.
  Tensor combine(const Tensor& blocks) const;

 private:
  /// Makes the tables, and returns each block's expert.
  Tensor group(const Tensor& choices, int64_t count);

  Tensor shares_;  // [tokens, chosen]
  Tensor experts_;
  // A few tokens need neither of these.
  Tensor tokens_;  // [blocks, rows]: whose each row is
  Tensor places_;  // [tokens, chosen]: the row of each choice
};

}  // namespace snell::models
