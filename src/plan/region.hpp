// A region is a kernel together with the tensors that it runs on. Planning starts with one for each
// primitive, and grows them by recomputing a tensor where it is used instead of storing it.
#pragma once

#include <set>

#include "algebra/kernel.hpp"
#include "plan/decisions.hpp"

namespace snell {

struct Region {
  std::shared_ptr<const Kernel> kernel;
  std::vector<int> tensors;  ///< By parameter; the first is one that it writes.
  const primitive::External* external = nullptr;  ///< Called on that tensor after the kernel.
  std::vector<int> nodes;                         ///< See `note_computed_nodes`.

  const Term& store() const { return kernel->root->operands[0]; }
  /// The parameter through which it reads the tensor, or 0.
  int param_of(int tensor) const;
  std::vector<int> writes() const;
  std::vector<int> reads() const;
  /// The same kernel, with tensor `ids[t]` in place of each tensor t.
  Region on(const std::vector<int>& ids) const;
};

/// The region for `root`, whose parameter i has the type and shape `all[ids[i]]`. Its kernel is
/// canonical: axes and parameters are numbered in order, and unused ones are gone. Its tensors are
/// positions in `ids`, so that equal layers can share it; `on(ids)` gives the real ones.
Region make_region(const Term& root, const std::vector<Param>& all, const std::vector<int>& ids,
                   std::optional<OperandType> operands = std::nullopt);

using Renaming = std::map<int, Expr>;
/// Maps each axis of the store to its expression in `index`, where the stored tensor is read.
Renaming renaming(const Term& store, const std::vector<Expr>& index);
/// Whether the store may overwrite `param`: the kernel reads only the element that it replaces.
bool reads_own_element(const Region& region, const Term& store, int param);
/// A smaller intermediate is not written over its operand.
inline constexpr double least_bytes_in_place = 1 << 20;
bool is_copy(const Region& region);

/// `Kernel::operands` for the fusion of two kernels: f32 if they permit different types.
std::optional<OperandType> stricter(std::optional<OperandType> a, std::optional<OperandType> b);

/// A program as regions. Tensors are numbered as the graph's nodes are.
struct Regions {
  std::vector<Param> tensors;
  std::vector<bool> pinned;     ///< Must be stored.
  std::vector<bool> maximised;  ///< Feeds a max reduction, directly or through maps and views.
  std::vector<bool> scattered;  ///< Is a scatter's result.
  std::vector<bool> is_state;
  std::set<int> kept, inlined;  ///< The tensors for which the search has decided.
  std::vector<int> replaced;    ///< The state or the input whose next value it is, or -1.
  /// The regions by id, which is an order in which they can run. Until regions are joined, region
  /// 2t writes tensor t. For a scatter, region 2t copies the base and region 2t + 1 writes into the
  /// copy.
  std::map<int, Region> list;
};

/// The seconds that a kernel would take.
using CostModel = std::function<double(const Kernel&)>;

/// A tensor's axes as they lie in memory, slowest first.
using Order = std::vector<int>;
/// Each node's order in memory. The nodes that are `fixed` are row-major. Another node's
/// `innermost` axis comes last, if it has an entry there that is not negative.
std::vector<Order> choose_orders(const GraphData& graph, const std::vector<bool>& fixed,
                                 std::span<const int> innermost);
inline std::vector<Expr> in_order(const std::vector<Expr>& by_axis, const Order& order) {
  std::vector<Expr> result;
  for (const int axis : order) result.push_back(by_axis[axis]);
  return result;
}

/// For each node that is a contraction (a sum of products of tensors whose elements are each used
/// many times): the type that its operands came in. The kernel may round them to that type.
std::vector<std::optional<OperandType>> operand_types(const GraphData& graph);
/// By node: whether it is a half that has a reduction of itself added to it, as in x − mean(x). The
/// mean is rounded if it is stored, so x must be too, or equal elements would not cancel.
std::vector<bool> centred_halves(const GraphData& graph);
/// Fills in `Regions::maximised`. Also pins a value that is compared with its own maximum: it must
/// have the same bits on both sides, which a recomputed value may not.
void mark_maximised(const GraphData& graph, const std::vector<bool>& live, Regions& regions);

/// One region for each live primitive. Halves are computed in f32, and rounded only where they are
/// stored or before a discontinuous operation, such as a comparison.
Regions lower(const GraphData& graph, std::span<const int> innermost = {});
void fuse(Regions& regions, const CostModel& cost);
/// Both of those, as the decisions say.
Regions lower_and_fuse(const GraphData& graph, const CostModel& cost, Decisions& decisions);
enum class Rehearsal : uint8_t {
  None,
  Sure,      ///< It leaves alone whatever is near a move with an unknown cost.
  Guessing,  ///< It goes on there, as if that move did not gain.
};
/// Finds out which costs `fuse` will ask for, so that they can be estimated side by side. `cost`
/// may give NaN for one that it does not know yet, and fusion then goes on everywhere else. That is
/// repeated in the way that `next` says.
void rehearse_fusion(Regions regions, const CostModel& cost,
                     const std::function<Rehearsal()>& next);
void join_regions(Regions& regions, const CostModel& cost, Decisions& decisions);
/// Once the regions are final: lists in each the graph's nodes that it computes.
void note_computed_nodes(const GraphData& graph, Regions& regions);

}  // namespace snell
