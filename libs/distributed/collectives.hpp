// One rank's parts of tensors, and the collectives that turn them into other parts.
#pragma once

#include "channel.hpp"
#include "mesh.hpp"

namespace snell::distributed {

/// By the dimensions that their groups lie across. The world's is under none. A cluster that is
/// absent has no channels.
using Channels = std::map<Dimensions, Channel*>;

class Collectives {
 public:
  Collectives(Mesh mesh, int rank, Channels channels)
      : mesh_(std::move(mesh)), rank_(rank), channels_(std::move(channels)) {}

  const Mesh& mesh() const { return mesh_; }
  int stage() const { return rank_ / mesh_.stage_size(); }
  Span span(const Dim& extent, const Cut& cut, int turn) const;
  Shape local_shape(Shape whole, const Layout& layout, int turn) const;

  /// This rank's part of `x`, which is whole along the cut's axis.
  Tensor slice(const Tensor& x, const Cut& cut, int turn) const;
  /// The reverse. `parts` has this rank's for each micro-batch, and the axis is `extent` long.
  Tensor gather(const std::vector<Tensor>& parts, const Cut& cut, const Dim& extent) const;
  /// Both at once.
  Tensor exchange(const Tensor& x, const Cut& undone, const Dim& extent, const Cut& made) const;
  /// The sum or the maximum of the group's tensors.
  Tensor combine(const Tensor& x, Dimensions across, bool sums) const;

  /// To and from the rank that has this one's place in another stage.
  void send(const Tensor& x, int stage) const;
  Tensor receive(const Tensor& like, int stage) const;
  /// From the first rank of a stage, to every rank.
  Tensor broadcast(const Tensor& x, int stage) const;

 private:
  Tensor call(const Tensor& x, Collective kind, Dimensions across, int peer = 0) const;
  /// [members, ...]: each one's `x`.
  Tensor from_each(const Tensor& x, Dimensions across) const;
  int peer_in(int stage) const { return stage * mesh_.stage_size() + rank_ % mesh_.stage_size(); }

  Mesh mesh_;
  int rank_;
  Channels channels_;
};

}  // namespace snell::distributed
