#include "plan/region.hpp"

#include <algorithm>

namespace snell {

int Region::param_of(int tensor) const {
  const auto found = std::find(tensors.begin() + 1, tensors.end(), tensor);
  return found == tensors.end() ? 0 : static_cast<int>(found - tensors.begin());
}

std::vector<int> Region::writes() const {
  std::vector<int> written;
  for (const Term& each : kernel->root->operands) written.push_back(tensors[each->id]);
  return written;
}

std::vector<int> Region::reads() const {
  std::vector<int> read;
  for (int param = 0; param < std::ssize(tensors); param++) {
    if (std::ranges::count(kernel->root->operands, param, &TermNode::id) == 0)
      read.push_back(tensors[param]);
  }
  return read;
}

bool reads_own_element(const Region& region, const Term& store, int param) {
  const Term& root = region.kernel->root;
  const Shape &shape = region.kernel->params[store->id].shape,
              &other = region.kernel->params[param].shape;
  const Expr place = flatten({store->index.begin(), store->index.end() - 1}, shape);
  bool own = root->height == 0 && store->axes == root->axes && numel(other) == numel(shape);
  walk(root, [&](const Term& t) {
    // A value is loaded once, so the other stores see it as it was before this one.
    if (t->kind == Kind::Load && t->id == param)
      own = own && flatten(t->index, other) == place && contains(store, t);
    return own;
  });
  return own;
}

bool is_copy(const Region& region) {
  const std::vector<Param>& params = region.kernel->params;
  const Term& value = region.store()->operands[0];
  const bool is_load = (is_map(value, Op::Cast) ? value->operands[0] : value)->kind == Kind::Load;
  return is_load && region.store()->write == Write::Set && params.size() == 2 &&
         params[0].type == params[1].type && params[0].shape == params[1].shape &&
         reads_own_element(region, region.store(), 1);
}

}  // namespace snell
