#include "algebra/kernel.hpp"

#include <algorithm>

namespace snell {

Term renumber_params(const Term& root, const std::vector<int>& numbers) {
  return edit_accesses(root, [&](TermNode& access) { access.id = numbers[access.id]; });
}

Kernel make_kernel(const std::vector<Param>& params, const Term& root, std::vector<int>& used,
                   std::optional<DType> operands) {
  Kernel kernel{.operands = operands, .hash = operands ? hash_of(*operands) : 0};
  std::vector<int> numbers(params.size(), -1);
  used.clear();
  walk(root, [&](const Term& t) {
    if ((t->kind != Kind::Load && t->kind != Kind::Store) || numbers[t->id] >= 0) return true;
    numbers[t->id] = static_cast<int>(used.size());
    used.push_back(t->id);
    const Param& param = kernel.params.emplace_back(params[t->id]);
    kernel.hash = hash_of(kernel.hash, param.type, hash(param.shape), param.constant);
    return true;
  });
  const bool unchanged = used.size() == params.size() && std::ranges::is_sorted(used);
  kernel.root = renumber(unchanged ? root : renumber_params(root, numbers));
  kernel.hash = mix(kernel.hash, kernel.root->hash);
  return kernel;
}

Term flatten_indices(const std::vector<Param>& params, const Term& root) {
  return edit_accesses(root, [&](TermNode& access) {
    std::vector<Expr> index = {flatten(access.index, params[access.id].shape)};
    if (access.kind == Kind::Store) index.push_back(access.index.back());
    access.index = std::move(index);
  });
}

double typical_elements(const Param& param) {
  double elements = 1;
  for (const Dim& extent : param.shape) elements *= static_cast<double>(typical(extent));
  return elements;
}

double typical_bytes(const Param& param) {
  return typical_elements(param) * static_cast<double>(size_of(param.type));
}

}  // namespace snell
