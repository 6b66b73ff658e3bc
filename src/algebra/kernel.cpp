#include "algebra/kernel.hpp"

namespace snell {

Term renumber_params(const Term& root, const std::vector<int>& numbers) {
  return rewrite(root, [&](const Term& t, Rewriter& self) {
    Term inner = self.descend(t);
    if ((t->kind != Kind::Load && t->kind != Kind::Store) || numbers[t->id] == t->id) return inner;
    TermNode node = *inner;
    node.id = numbers[t->id];
    return make(std::move(node));
  });
}

Kernel make_kernel(const std::vector<Param>& params, const Term& root, std::vector<int>& used) {
  std::vector<bool> needed(params.size());
  walk(root, [&](const Term& t) {
    if (t->kind == Kind::Load || t->kind == Kind::Store) needed[t->id] = true;
    return true;
  });
  Kernel kernel;
  std::vector<int> numbers(params.size());
  used.clear();
  for (int old = 0; old < std::ssize(params); old++) {
    if (!needed[old]) continue;
    numbers[old] = static_cast<int>(used.size());
    used.push_back(old);
    kernel.params.push_back(params[old]);
    kernel.hash =
        hash_of(kernel.hash, params[old].type, hash(params[old].shape), params[old].constant);
  }
  kernel.root = renumber(used.size() == params.size() ? root : renumber_params(root, numbers));
  kernel.hash = mix(kernel.hash, kernel.root->hash);
  return kernel;
}

Term flatten_indices(const std::vector<Param>& params, const Term& root) {
  return rewrite(root, [&](const Term& t, Rewriter& self) {
    Term inner = self.descend(t);
    if (t->kind != Kind::Load && t->kind != Kind::Store) return inner;
    TermNode node = *inner;
    node.index = {flatten(inner->index, params[t->id].shape)};
    if (t->kind == Kind::Store) node.index.push_back(inner->index.back());
    return make(std::move(node));
  });
}

double typical_bytes(const Param& param) {
  auto bytes = static_cast<double>(size_of(param.type));
  for (const Dim& extent : param.shape) bytes *= static_cast<double>(typical(extent));
  return bytes;
}

}  // namespace snell
