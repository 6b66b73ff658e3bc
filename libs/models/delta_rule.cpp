#include "delta_rule.hpp"

#include <algorithm>
#include <cmath>

#include "snell/ops.hpp"

namespace snell::models {
namespace {

/// The tokens of a chunk are solved together, and the chunks one after another.
constexpr int64_t longest_chunk = 64;

Tensor turned(const Tensor& x) { return transpose(x, -2, -1); }

/// (1 + `lower`)⁻¹, for matrices that are 0 from the diagonal up.
///
/// It doubles the size of the inverted blocks along the diagonal. The series in the matrix's powers
/// would be shorter, but its terms cancel beyond f32's digits where keys are alike.
Tensor inverse_of_one_plus(const Tensor& lower) {
  const int64_t size = lower.size(-1).max();
  const Tensor columns = arange(lower.graph(), size, DType::I32), rows = unsqueeze(columns, 1);
  const auto in_one_block = [&](int64_t block) {
    return floor_divide(rows, block) == floor_divide(columns, block);
  };
  const auto corners = [&](int64_t block) {
    return where(in_one_block(block), 0, where(in_one_block(2 * block), lower, 0));
  };
  Tensor inverse = eye(lower.graph(), size, size) - corners(1);
  for (int64_t block = 2; block < size; block *= 2)
    inverse = inverse - matmul(matmul(inverse, corners(block)), inverse);
  return inverse;
}

}  // namespace

DeltaResult delta_step(const DeltaInputs& inputs, const Tensor& state) {
  const auto& [queries, keys, values, rates, decays] = inputs;
  const Tensor kept = exp(decays);
  // Both read the old state, so that one pass over it serves both.
  const auto recalled = [&](const Tensor& by) { return sum(state * unsqueeze(by, -1), -2) * kept; };
  const Tensor change = rates * (values - recalled(keys));
  return {recalled(queries) + sum(queries * keys, -1, true) * change,
          state * unsqueeze(kept, -1) + unsqueeze(keys, -1) * unsqueeze(change, -2)};
}

DeltaResult delta_run(const DeltaInputs& inputs, const Tensor& state) {
  const Dim tokens = inputs.keys.size(1);
  const int64_t size = std::min(longest_chunk, tokens.max());
  const int64_t chunks = (tokens.max() + size - 1) / size;
  const auto cut = [&](const Tensor& x) {
    return unflatten(pad(x, {0, 0, 0, chunks * size - tokens}), 1, {chunks, size});
  };
  const Tensor queries = cut(inputs.queries), keys = cut(inputs.keys), rates = cut(inputs.rates);
  const Tensor so_far = cumsum(cut(inputs.decays), 2), in_all = narrow(so_far, 2, size - 1, 1);
  const Tensor columns = arange(state.graph(), size, DType::I32), rows = unsqueeze(columns, 1);
  // How much of the column's token is left at the row's.
  const Tensor left = exp(where(columns <= rows, so_far - turned(so_far), -INFINITY));

  // Each token's change depends on those before it. Solved for, it is `own` − `by_state` · state.
  const Tensor overlaps = where(columns < rows, matmul(keys, turned(keys)) * left * rates, 0);
  const Tensor solution = inverse_of_one_plus(overlaps);
  const Tensor own = matmul(solution, cut(inputs.values) * rates);
  const Tensor by_state = matmul(solution, keys * (rates * exp(so_far)));

  const Tensor scores = matmul(queries, turned(keys)) * left;
  const Tensor faded_queries = queries * exp(so_far), faded_keys = keys * exp(in_all - so_far);
  Tensor now = state;
  std::vector<Tensor> mixed;
  for (int64_t chunk = 0; chunk < chunks; chunk++) {
    const auto here = [&](const Tensor& x) { return select(x, 1, chunk); };
    const Tensor changes = here(own) - matmul(here(by_state), now);
    mixed.push_back(matmul(here(faded_queries), now) + matmul(here(scores), changes));
    now = now * exp(here(in_all)) + matmul(turned(here(faded_keys)), changes);
  }
  return {narrow(cat(mixed, 1), 1, 0, tokens), now};
}

}  // namespace snell::models
