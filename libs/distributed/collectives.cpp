// A collective works in place, on slots of one size. Views pad the parts into them and read the
// results out, and the compiler fuses those with the kernels on either side.
#include "collectives.hpp"

#include "snell/external.hpp"
#include "snell/ops.hpp"

namespace snell::distributed {
namespace {

std::vector<Dim> preceded(std::vector<Dim> front, const std::vector<Dim>& rest) {
  front.insert(front.end(), rest.begin(), rest.end());
  return front;
}

/// A view of `x` with zeros wherever the index runs off its end or a guard is negative.
Tensor padded(const Tensor& x, const Shape& shape, IndexMap map, const std::vector<int>& open) {
  if (numel(x.shape()) == 0) return zeros(x.graph(), shape, x.dtype());
  for (const int axis : open) map.guards.push_back(x.size(axis) - 1 - map.index[axis]);
  std::erase_if(map.guards, [](const Dim& guard) { return guard.min() >= 0; });
  return view_of(x, shape, map);
}

/// Joins parts along `axis`. They lie in `slots`, after the leading indices that `slot_of` gives
/// for each one's number.
Tensor joined(const Tensor& slots, const Shape& shape, int axis, const Dim& longest, int parts,
              const std::function<std::vector<Dim>(const Dim&)>& slot_of) {
  if (numel(shape) == 0) return zeros(slots.graph(), shape, slots.dtype());
  std::vector<Dim> index = axes_of(shape);
  const Dim part = parts == 1 ? 0 : index[axis] / longest;
  if (parts > 1) index[axis] = index[axis] % longest;
  return view_of(slots, shape, {preceded(slot_of(part), index)});
}

}  // namespace

Span Collectives::span(const Dim& extent, const Cut& cut, int turn) const {
  if (!cut) return {0, extent, extent};
  const int turns = mesh_.parts(cut.across & in_time);
  return span_of(extent, cut.units->count, mesh_.member(rank_, cut.across) * turns + turn % turns,
                 mesh_.parts(cut.across));
}

Shape Collectives::local_shape(Shape whole, const Layout& layout, int turn) const {
  for (int axis = 0; axis < std::ssize(whole); axis++)
    whole[axis] = span(whole[axis], layout.on(axis), turn).length;
  return whole;
}

Tensor Collectives::slice(const Tensor& x, const Cut& cut, int turn) const {
  const Span own = span(x.size(cut.axis), cut, turn);
  Shape shape = x.shape();
  shape[cut.axis] = own.length;
  if (numel(shape) == 0) return zeros(x.graph(), shape, x.dtype());
  std::vector<Dim> index = axes_of(shape);
  index[cut.axis] = index[cut.axis] + own.first;
  return view_of(x, shape, {index});
}

Tensor Collectives::gather(const std::vector<Tensor>& parts, const Cut& cut,
                           const Dim& extent) const {
  Shape shape = parts[0].shape();
  const Dim longest = shape[cut.axis] = span(extent, cut, 0).longest;
  std::vector<Tensor> equal;
  for (const Tensor& x : parts)
    equal.push_back(x.shape() == shape ? x : padded(x, shape, {axes_of(shape)}, {cut.axis}));
  const Tensor slots = from_each(stack(equal), cut.across);
  shape[cut.axis] = extent;
  return joined(slots, shape, cut.axis, longest, mesh_.parts(cut.across), [&](const Dim& part) {
    return std::vector{part / parts.size(), part % parts.size()};
  });
}

Tensor Collectives::exchange(const Tensor& x, const Cut& undone, const Dim& extent,
                             const Cut& made) const {
  const int members = mesh_.members(made.across);
  const Span old = span(extent, undone, 0), own = span(x.size(made.axis), made, 0);
  Shape shape = x.shape();
  shape[undone.axis] = old.longest;
  shape[made.axis] = own.longest;
  const Shape slots = preceded({2, members}, shape);
  const std::vector<Dim> axes = axes_of(slots);
  IndexMap map{{axes.begin() + 2, axes.end()}, {-axes[0]}};
  map.index[made.axis] = map.index[made.axis] + axes[1] * own.longest;
  const Tensor both =
      call(padded(x, slots, map, {undone.axis, made.axis}), Collective::Exchange, made.across);
  shape[undone.axis] = extent;
  shape[made.axis] = own.length;
  return joined(both, shape, undone.axis, old.longest, members, [](const Dim& part) {
    return std::vector<Dim>{1, part};
  });
}

Tensor Collectives::combine(const Tensor& x, Dimensions across, bool sums) const {
  if (across == in_time) return x;
  if (sums && (x.dtype() == DType::F32 || x.dtype() == DType::F64))
    return call(x, x.dtype() == DType::F32 ? Collective::SumF32 : Collective::SumF64, across);
  // The libraries' own maximum may drop a NaN.
  return sums ? sum(from_each(x, across), 0) : amax(from_each(x, across), 0);
}

void Collectives::send(const Tensor& x, int stage) const {
  call(x, Collective::Send, 0, peer_in(stage));
}

Tensor Collectives::receive(const Tensor& like, int stage) const {
  return call(like, Collective::Receive, 0, peer_in(stage));
}

Tensor Collectives::broadcast(const Tensor& x, int stage) const {
  return call(x, Collective::Broadcast, 0, stage * mesh_.stage_size());
}

Tensor Collectives::from_each(const Tensor& x, Dimensions across) const {
  if (across == in_time) return unsqueeze(x, 0);
  const Shape slots = preceded({mesh_.members(across)}, x.shape());
  const std::vector<Dim> axes = axes_of(slots);
  const Dim away = axes[0] - mesh_.member(rank_, across);
  return call(padded(x, slots, {{axes.begin() + 1, axes.end()}, {away, -away}}, {}),
              Collective::Gather, across);
}

Tensor Collectives::call(const Tensor& x, Collective kind, Dimensions across, int peer) const {
  Channel* const channel = channels_.empty() ? nullptr : channels_.at(across & ~in_time);
  return external(x, [channel, kind, peer](void* data, size_t bytes, void* stream) {
    if (!channel) throw Error("this cluster is only described, so nothing can run on it");
    if (bytes > 0) channel->call(kind, peer, data, bytes, stream);
  });
}

}  // namespace snell::distributed
