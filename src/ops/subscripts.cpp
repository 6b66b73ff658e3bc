// Python's x[i, :, j], to read and to write. The indexed axes are flattened into one.
#include "ops/promotion.hpp"

namespace snell {
using namespace ops;
namespace {

struct Subscript {
  Subscript(Name op, const Tensor& x, const std::vector<Tensor>& indices) {
    if (std::ssize(indices) > x.dim())
      fail("{}: {} indices are too many for {}", op, indices.size(), to_string(x.shape()));
    std::vector<TensorLike> given;
    std::vector<int> chosen;
    for (int a = 0; a < x.dim(); a++) {
      const bool indexed = a < std::ssize(indices) && indices[a].defined();
      (indexed ? chosen : order).push_back(a);
      if (!indexed) continue;
      require_integer(op, "indices", indices[a]);
      given.emplace_back(as_type(indices[a], DType::I64));
    }
    if (chosen.empty()) fail("{}: needs an index into {}", op, to_string(x.shape()));
    // Indexed axes that are side by side stay where they are. Otherwise they go in front.
    const int count = static_cast<int>(chosen.size());
    axis = chosen.back() - chosen.front() + 1 == count ? chosen.front() : 0;
    order.insert(order.begin() + axis, chosen.begin(), chosen.end());
    arranged = permute(x, order);
    flat = count == 1 ? arranged : flatten(arranged, axis, axis + count - 1);

    const Common common(op, given);
    Tensor outside;
    for (int i = 0; i < count; i++) {
      const Dim size = x.size(chosen[i]);
      const Tensor own = common(given[i]);
      const Tensor wrapped = where(own < 0, own + size, own);
      place = i == 0 ? wrapped : place * size + wrapped;
      const Tensor astray = (wrapped < 0) | (wrapped >= size);
      outside = i == 0 ? astray : outside | astray;
    }
    // An index that is out of range on its own axis must not alias a valid element of the next row.
    if (count > 1) place = where(outside, -1, place);
  }

  std::vector<int> order;  ///< The axes of `x` in `arranged`.
  Tensor arranged, flat;
  int axis;      ///< Of `flat`.
  Tensor place;  ///< Along that axis.
};

}  // namespace

Tensor index(const Tensor& x, const std::vector<Tensor>& indices) {
  const Subscript subscript("index", x, indices);
  return take(subscript.flat, subscript.axis, subscript.place);
}

Tensor index_put(const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values,
                 bool accumulate) {
  require_same_type("index_put", x, values);
  const auto [order, arranged, flat, axis, place] = Subscript("index_put", x, indices);
  const Shape shape = splice(flat.shape(), axis, axis + 1, place.shape());
  Tensor given = values;
  while (given.dim() > std::ssize(shape) && given.size(0) == 1) given = squeeze(given, 0);
  if (!broadcasts_to(given.shape(), shape))
    fail("index_put: cannot broadcast {} to {}", to_string(values.shape()), to_string(shape));
  const Tensor slices = reshape(broadcast(given, shape),
                                splice(flat.shape(), axis, axis + 1, {numel(place.shape())}));
  const Tensor written = (accumulate ? index_add : index_copy)(flat, axis, flatten(place), slices);
  std::vector<int> back(order.size());
  for (int a = 0; a < x.dim(); a++) back[order[a]] = a;
  return permute(reshape(written, arranged.shape()), back);
}

}  // namespace snell
