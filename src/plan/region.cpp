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

Region Region::on(const std::vector<int>& ids) const {
  Region region = *this;
  for (int& tensor : region.tensors) tensor = ids[tensor];
  return region;
}

Region make_region(const Term& root, const std::vector<Param>& all, const std::vector<int>& ids,
                   std::optional<OperandType> operands) {
  Kernel kernel{.operands = operands, .hash = operands ? hash_of(operands->type) : 0};
  if (operands && operands->tf32) kernel.hash = hash_of(kernel.hash, *operands->tf32);
  std::vector<int> numbers(ids.size(), -1), used;
  walk(root, [&](const Term& t) {
    if ((t->kind != Kind::Load && t->kind != Kind::Store) || numbers[t->id] >= 0) return true;
    numbers[t->id] = static_cast<int>(used.size());
    used.push_back(t->id);
    const Param& param = kernel.params.emplace_back(all[ids[t->id]]);
    kernel.hash = hash_of(kernel.hash, param.type, hash(param.shape), param.constant);
    return true;
  });
  const bool unchanged = used.size() == ids.size() && std::ranges::is_sorted(used);
  kernel.root = renumber(unchanged ? root : renumber_params(root, numbers));
  kernel.hash = mix(kernel.hash, kernel.root->hash);
  return {std::make_shared<const Kernel>(std::move(kernel)), std::move(used)};
}

Renaming renaming(const Term& store, const std::vector<Expr>& index) {
  Renaming renamed;
  for (size_t axis = 0; axis + 1 < store->index.size(); axis++) {
    if (!store->index[axis].constant()) renamed[id_of(store->index[axis])] = index[axis];
  }
  return renamed;
}

bool reads_own_element(const Region& region, const Term& store, int param) {
  const Term& root = region.kernel->root;
  const Shape &shape = region.kernel->params[store->id].shape,
              &other = region.kernel->params[param].shape;
  const Expr place = flatten({store->index.begin(), store->index.end() - 1}, shape);
  bool own = root->height == 0 && !root->has_scans && store->axes == root->axes &&
             numel(other) == numel(shape);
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
