// Rotary embeddings, and attention over a cache.
#include <cmath>

#include "snell/error.hpp"
#include "snell/nn.hpp"

namespace snell::nn {
namespace {

void check_positions(const std::string& module, const Tensor& x, const Tensor& positions) {
  if (x.dim() < 2 || positions.shape() != Shape{x.size(-2)}) {
    throw Error(module + ": the positions " + to_string(positions.shape()) +
                " are not one for each token of " + to_string(x.shape()));
  }
}

/// [..., tokens, heads * size] becomes [..., heads, tokens, size].
Tensor split_heads(const Tensor& x, const Dim& size) {
  if (x.size(-1) % size != 0) {
    throw Error("Attention: cannot cut " + to_string(x.shape()) + " into heads of size " +
                size.str());
  }
  return transpose(unflatten(x, -1, {-1, size}), -2, -3);
}

/// Writes `entries` into the state `cache`, and returns all that it then holds.
Tensor remember(const Tensor& cache, const Tensor& positions, const Tensor& entries) {
  const Tensor next = index_copy(cache, -2, positions, to(entries, cache.dtype()));
  cache.graph().update(cache, next);
  return to(next, entries.dtype());
}

/// [tokens, context]: which places in the cache each token sees.
Tensor visible(const Tensor& positions, const Dim& context, std::optional<int64_t> window) {
  const DType type = positions.dtype() == DType::I32 ? DType::I32 : DType::I64;
  const Tensor own = unsqueeze(to(positions, type), -1);
  const Tensor place = arange(positions.graph(), context, type);
  const Tensor so_far = place < own + 1;
  return window && *window < context.max() ? so_far & (own - *window < place) : so_far;
}

}  // namespace

std::vector<float> rotary_frequencies(int64_t size, double base) {
  std::vector<float> frequencies;
  // Rounded at each step as in transformers, since positions magnify the last bit.
  for (int64_t pair = 0; pair < size / 2; pair++) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(size);
    frequencies.push_back(1 / std::pow(static_cast<float>(base), exponent));
  }
  return frequencies;
}

Tensor RotaryEmbedding::operator()(const Tensor& x, const Tensor& positions) const {
  check_positions("RotaryEmbedding", x, positions);
  const Dim pairs = numel(frequencies.shape());
  const Dim rest = x.size(-1) - 2 * pairs;
  if (frequencies.dim() != 1 || rest.min() < 0) {
    throw Error("RotaryEmbedding: the frequencies " + to_string(frequencies.shape()) +
                " do not suit " + to_string(x.shape()));
  }
  const DType type = x.dtype() == DType::F64 ? DType::F64 : DType::F32;
  // A pair's two members lie along an axis of their own, where a flip exchanges them.
  const int member_axis = interleaved ? -1 : -2;
  const Tensor members = unflatten(to(narrow(x, -1, 0, 2 * pairs), type), -1,
                                   interleaved ? Shape{pairs, 2} : Shape{2, pairs});
  const Tensor signs =
      reshape(arange(x.graph(), -1, 2, 2, type), interleaved ? Shape{2} : Shape{2, 1});
  const Tensor angles = unsqueeze(unsqueeze(to(positions, type), -1) * frequencies, member_axis);
  const Tensor straight = members * cos(angles);
  Tensor turned = straight + flip(members, member_axis) * sin(angles) * signs;
  if (scale != 1) turned = turned * scale;
  return cat({to(flatten(turned, -2), x.dtype()), narrow(x, -1, 2 * pairs, rest)}, -1);
}

Tensor Attention::operator()(const Tensor& x, const Tensor& positions, const KVCache& cache) const {
  check_positions("Attention", x, positions);
  if (window && *window < 1) throw Error("Attention: the window is " + std::to_string(*window));
  const auto placed_heads = [&](const Linear& projection) {
    const Tensor heads = split_heads(projection(x), cache.keys.size(-1));
    return rotary ? (*rotary)(heads, positions) : heads;
  };
  const Tensor queries = placed_heads(query);
  const Tensor keys = remember(cache.keys, positions, placed_heads(key));
  const Tensor values =
      remember(cache.values, positions, split_heads(value(x), cache.values.size(-1)));
  const Tensor mixed = scaled_dot_product_attention(
      queries, keys, values, {.mask = visible(positions, keys.size(-2), window), .scale = scale});
  return output(flatten(transpose(mixed, -2, -3), -2));
}

}  // namespace snell::nn
