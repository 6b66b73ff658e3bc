// A nest is one stage of a kernel as a tile program: its folds opened, each on an axis of its own,
// and for every value the axes that it varies with. Schedules, costs and code all start from it.
#pragma once

#include <algorithm>
#include <bit>

#include "algebra/contraction.hpp"
#include "algebra/window.hpp"

namespace snell {

/// A set of axes, by id.
using Axes = uint64_t;
inline constexpr int max_axes = 64;
constexpr Axes only(int axis) { return Axes{1} << axis; }

template <class Visit>
void for_each_axis(Axes axes, const Visit& visit) {
  for (; axes != 0; axes &= axes - 1) visit(std::countr_zero(axes));
}

struct Nest {
  /// A value has one register for each point of `tile`'s register digits, and differs between
  /// threads along `spread`. The two differ for a fold's partial results.
  struct Span {
    Axes tile = 0, spread = 0;
    Span operator|(const Span& other) const { return {tile | other.tile, spread | other.spread}; }
    auto operator<=>(const Span&) const = default;
  };

  /// What matrix instructions demand of an axis's digits.
  enum class Role : uint8_t {
    Free,
    Single,  ///< They take one element of it at a time.
    Rows,
    Columns,
    Depth,  ///< As for columns, in whole instructions.
  };

  /// Who takes the tiles of the free axes.
  enum class Pace : uint8_t {
    Jobs,
    Streamed,  ///< A job on each unit takes its share in turn.
    Alone,     ///< Each job of a later, streamed stage takes them all.
  };

  /// Rows of a constant, which follow each other along a free axis. Sizes are in elements.
  struct Rows {
    int param = 0, element_bytes = 0, axis = 0;
    int64_t length = 0;
    Expr start;
    bool operator==(const Rows&) const = default;
  };

  struct Axis {
    Expr extent;
    int64_t length = 0;  ///< How much of it is expected to run.
    bool folded = false;
    bool ordered = false;  ///< Runs in one thread, in order.
    Axes around = 0;       ///< What its fold depends on.
    Axes meets = 0;        ///< Those that some value varies with as well.
    Role role = Role::Free;
    bool can_stage = false;  ///< Whether its fold has any `operands`.
  };

  /// An operand that arrives through a ring of slots in shared memory.
  struct Channel {
    Window window;
    Axes axes = 0;
    int users = 1;
  };

  /// A member that runs on matrix instructions.
  struct Product {
    int columns = 0;
    Term left;  ///< If it is computed in registers.
    int left_channel = -1, right_channel = -1;
  };

  struct Member {
    Span span;      ///< Of its state.
    Axes over = 0;  ///< The axes along which threads hold parts of the result.
    /// The result is only a factor in an enclosing sum, which adds the threads' parts up for it.
    bool deferred = false;
    std::optional<Product> product;
  };

  /// What a fold's sums of floats add up, which decides how long one chain of additions may be.
  enum class Addends : uint8_t {
    None,
    Products,  ///< Of two matrices.
    Weighted,  ///< Of a matrix with a vector, or exponentials under a running maximum.
    Plain,
  };

  /// A part of a fold's terms that lacks some of their axes, so that many of them use one value of
  /// it. A schedule may stage it in shared memory.
  struct Operand {
    Term term;
    Axes axes = 0, users = 0;  ///< Its own, and those of the terms that use it.
    std::vector<int> order;    ///< Its axes, the one that is most contiguous in memory first.
    int loaded_bytes = 0;      ///< Of an element of its largest load.
  };

  struct Fold {
    Loop loop;
    std::vector<Member> members;
    std::vector<Operand> operands;
    Addends addends = Addends::None;
    bool has_products = false;
    bool parked = false;  ///< In a stream, the warps' parts are added up after several tiles.

    /// Null if the term is none of its `operands`.
    const Operand* operand(const Term& term) const {
      const auto found = std::ranges::find_if(
          operands, [&](const Operand& each) { return same(each.term, term); });
      return found == operands.end() ? nullptr : &*found;
    }
  };

  /// A load or a store, as the cost model sees it.
  struct Access {
    Span span;
    int param;
    double element_bytes;
    double total_bytes;
    /// In elements, least first. An index that is divided has a stride under 1.
    std::vector<std::pair<double, int>> strides;
    Axes contiguous = 0;
    bool by_channel = false;
    bool stores = false;
    Term term;
  };

  /// Throws Error if the stage has more than `max_axes` axes.
  Nest(const Form& form, size_t stage);

  Expr variable(int axis) const { return make_axis(axis, axes[axis].extent); }
  const Span& span(const Term& term) const { return spans.at(term->hash); }

  /// What a load or a store moves.
  DType element_of(const Term& access) const {
    return access->kind == Kind::Load ? access->type : params[access->id].type;
  }

  /// The elements in a panel's row, and in one instruction's depth.
  int panel() const { return MatrixUnit::panel_bytes / static_cast<int>(size_of(operands)); }
  int depth() const { return MatrixUnit::depth_bytes / static_cast<int>(size_of(operands)); }

  std::vector<Param> params;
  Term root;
  std::vector<Axis> axes;       ///< The free ones first.
  std::map<Hash, Fold> folds;   ///< By their closed terms.
  std::vector<int> job_order;   ///< The free axes, slowest first.
  std::vector<int> lane_order;  ///< All axes, those that are most contiguous in memory first.
  std::unordered_map<Hash, Span> spans;

  bool has_dots = false;

  // For matrix instructions.
  int rows = -1;     ///< The axis; -1 if none are used.
  int columns = -1;  ///< The free axis of that role, if there is one.
  DType operands = DType::F32;
  std::vector<Channel> channels;
  bool gathers = false;  ///< For any channel.
  /// A comparison that has one value throughout a fold's range, up to its end.
  struct Mask {
    int axis;
    bool inside;
  };
  std::map<Hash, Mask> masks;
  std::optional<Window> outlet;  ///< If the result can leave through shared memory.

  // For streams.
  Pace pace = Pace::Jobs;
  std::map<Hash, Rows> streamed;  ///< By load.
  std::map<int, int64_t> locals;  ///< By parameter: its place in shared memory.
  int64_t local_bytes = 0;

  // Summaries, for limits and costs.
  std::vector<std::pair<Span, double>> work;  ///< Instructions for each point.
  std::vector<Access> accesses;
  std::vector<std::pair<Span, Span>> reused;  ///< A value, and its users where they have more axes.
};

/// Fills in the folds' `operands`.
void find_operands(Nest& nest);
/// Fills in what is for streams.
void find_stream(Nest& nest, size_t first_local);

}  // namespace snell
