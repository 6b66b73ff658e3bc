#include "algebra/kernel.hpp"

namespace snell {

const Instruction* permitted_instruction(const Kernel& kernel, const Target& target) {
  if (!kernel.operands) return nullptr;
  const auto [type, tf32] = *kernel.operands;
  return type != DType::F32 || tf32.value_or(target.allows_tf32) ? target.instruction_for(type)
                                                                 : nullptr;
}

Term renumber_params(const Term& root, const std::vector<int>& numbers) {
  return edit_accesses(root, [&](TermNode& access) { access.id = numbers[access.id]; });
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
