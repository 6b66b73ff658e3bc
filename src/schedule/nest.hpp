// A nest is one stage of a kernel, ready to be scheduled: each fold is opened on an axis of its
// own, and each value knows the axes that it varies with. Nothing in it depends on a schedule.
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
constexpr bool has(Axes axes, int axis) { return (axes & only(axis)) != 0; }
/// The one with the highest id, which for folds is the innermost; -1 if there is none.
constexpr int last_axis(Axes axes) { return max_axes - 1 - std::countl_zero(axes); }
Axes axes_of(const Term& term);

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

  struct Axis {
    Expr extent;
    int64_t length = 0;  ///< How much of it is expected to run.
    bool folded = false;
    bool ordered = false;  ///< One job takes its tiles in order.
    bool scanned = false;  ///< It is ordered for a scan, so its tiles may be more than one element.
    Axes around = 0;       ///< What its fold depends on.
    std::vector<int64_t> divisors;  ///< For a fold: what its indices divide it by.
    Axes meets = 0;                 ///< Those that some value varies with as well.
    Role role = Role::Free;
    /// For rows or columns: whether a gather fetches each element along it by itself. It can then
    /// put them in any order, so a thread may hold longer runs than the instruction gives it.
    bool is_gathered = false;
  };

  /// Rows of a constant, which follow each other along a free axis. Sizes are in elements.
  struct Rows {
    int param = 0, element_bytes = 0, axis = 0;
    int64_t length = 0;
    Expr start;
    std::optional<Axes> chosen;  ///< If a loaded index says which matrix: the axes of that index.
    bool operator==(const Rows&) const = default;
  };

  /// The part of each row that a packed operand's load reads as the depth goes on. For each `span`
  /// elements of the depth, it reads within the next `length` of the row. Both are powers of two.
  struct Strip {
    int64_t span = 1, length = 1;
    Expr start;  ///< In the row.
    bool operator==(const Strip&) const = default;
  };

  /// What a schedule may send through shared memory: a load, a part of a term that lacks some of
  /// the term's axes, a side of a product, or a product's result on its way out.
  struct Operand {
    enum class Use : uint8_t { Scalar, Left, Right, Result };
    Term term;
    Use use = Use::Scalar;
    Axes axes = 0, users = 0;      ///< Its own, and those of the terms that use it.
    int own = -1, depth = -1;      ///< Its axes in a product.
    int products = 0;              ///< That read it.
    Term copied;                   ///< What threads would copy for it. Null if they cannot.
    std::vector<int> order;        ///< Its axes, the one that is most contiguous in memory first.
    int loaded_bytes = 4;          ///< Of an element of its largest load.
    std::optional<Window> window;  ///< If a ring can take its tiles.
    /// Whether neighbouring rows of a panel are partly the same memory, as narrow windows are.
    bool rows_overlap = false;
    std::optional<Rows> rows;    ///< If a stream can take it.
    std::optional<Strip> strip;  ///< If its window's rows are not an element for each of the depth.
    bool is_unpacked = false;    ///< For a left operand: see `FormProperty::Unpacked`.
    Term word;  ///< For such an operand, if it is made two halves at a time: the word of both.
  };

  /// What must be ready before a term can be computed.
  struct Needs {
    std::vector<Term> folds;
    std::vector<int> operands;
  };

  /// A summand of a member that runs on matrix instructions. A member's have the same columns.
  struct Product {
    int columns = 0;          ///< The axis.
    int left = 0, right = 0;  ///< The operands.
  };

  struct Member {
    Span span;      ///< Of its state.
    Axes over = 0;  ///< The axes along which threads hold parts of the result.
    /// The result is only a factor in an enclosing sum, which adds the threads' parts up for it.
    bool deferred = false;
    std::vector<Product> products;
    Needs needs;
    std::vector<size_t> reads;  ///< The earlier members whose states it uses.

    bool multiplies() const { return !products.empty(); }
  };

  /// What a fold's sums of floats add up, which decides how long one chain of additions may be.
  enum class Addends : uint8_t {
    None,
    Products,  ///< Of two matrices.
    Weighted,  ///< Of a matrix with a vector, or exponentials under a running maximum.
    Plain,
  };

  struct Fold {
    Loop loop;
    int axis = 0;
    std::vector<Member> members;
    Addends addends = Addends::None;
    bool has_products = false;
    bool has_masks = false;  ///< Among the nest's `masks`.
    /// Whether its warps' parts may wait, and be merged after several tiles of the free axes.
    bool can_wait = false;
  };

  struct Scan {
    Term term;
    int axis;
    Axes rows;  ///< Its other axes.
    /// The values in a total. A product of f32 has a second, for what rounding has lost.
    int words;
    Needs needs;
  };

  /// A comparison that has one value throughout a fold's range, up to its end.
  struct Mask {
    int axis;
    bool inside;
  };

  // Summaries, for limits and costs. Each names the `operand` that it is a part of, or -1.
  struct Work {
    Span span;
    int operand;
    /// In an unpacked operand: the depth, and its binary digits that the value does not vary with.
    int depth = -1;
    uint32_t unused_digits = 0;
    auto operator<=>(const Work&) const = default;
  };
  struct Reuse {
    Span span, users;
    int operand;
  };
  struct Access {
    Term term;
    Span span;
    int operand;
    double element_bytes;
    double total_bytes;
    /// In elements, least first. An index that is divided has a stride under 1.
    std::vector<std::pair<double, int>> strides;
    Axes contiguous = 0;
    Axes divided = 0;  ///< By its index, other than by a power of two.
    Axes clamped = 0;
    /// Along these, a core loads a step's worth of registers and shuffles their lanes into one.
    Axes shuffled = 0;
    Axes looked_up = 0;  ///< Those that a loaded index varies with.
    Axes broken = 0;     ///< Contiguous, but in runs too short to fill a SIMD register.
    static constexpr int most_shuffled_step = 2;
    int aligned = 1;  ///< How many elements along one of those axes can move as one word.
    int run = 1;      ///< How many along one of them follow each other in memory, up to 64.
    /// For a store, by axis: the offsets of some consecutive elements from the middle of the
    /// tensor.
    std::vector<std::vector<int64_t>> offsets;
    Work work;  ///< Of one element.
  };

  /// Throws Error if the stage has more than `max_axes` axes.
  Nest(const Form& form, size_t stage);

  Expr variable(int axis) const { return make_axis(axis, axes[axis].extent); }
  /// "i0" for a free axis, and "k1" for a folded one.
  std::string name(int axis) const {
    return fmt::format("{}{}", axes[axis].folded ? 'k' : 'i', axis);
  }
  const Span& span(const Term& term) const { return spans.at(term->hash); }
  Axes free_axes() const { return only(static_cast<int>(job_order.size())) - 1; }
  /// How the instruction spreads its sums along the axis, which is the rows or some columns.
  const Instruction::Side& side(int axis) const {
    return axis == rows ? instruction->rows : instruction->columns;
  }
  /// How many of a thread's elements have one value of this work, in tiles of this depth.
  double repeats(const Work& work, int64_t tile) const {
    if (work.depth < 0) return 1;
    const auto [registers, lanes, vector] = instruction->columns;
    const auto in_registers = static_cast<uint32_t>((tile - 1) & ~((lanes - 1) * vector));
    return 1 << std::popcount(work.unused_digits & in_registers);
  }
  /// What a load or a store moves.
  DType element_of(const Term& access) const {
    return access->kind == Kind::Load ? access->type : params[access->id].type;
  }

  std::vector<Param> params;
  size_t first_temporary;
  bool is_last_stage;
  Term root;
  /// A flag from an earlier stage, without which nothing is stored, or null. It is seldom set.
  Term condition;
  std::vector<Needs> needs;    ///< By store.
  std::vector<Axis> axes;      ///< The free ones first.
  std::map<Hash, Fold> folds;  ///< By their closed terms.
  std::vector<Scan> scans;
  std::vector<int> job_order;   ///< The free axes, slowest first.
  std::vector<int> lane_order;  ///< All axes, those that are most contiguous in memory first.
  std::unordered_map<Hash, Span> spans;
  std::vector<Operand> operands;
  std::unordered_map<Hash, int> scalar_operands;  ///< By term.
  /// By load: where in its strip's `length` it reads, along the depth cut to one `span`.
  std::unordered_map<Hash, Expr> places_in_strips;
  std::map<Hash, Mask> masks;
  bool has_dots = false;
  /// Whether it stores only halves and tests no floats for equality, so that an f32's last bits
  /// hardly show. Known only beside matrix instructions.
  bool hides_last_bits = false;
  bool rounds_operands = true;  ///< False if its products are of an f32's exact parts.
  bool unpacks = false;         ///< Whether its form is `FormProperty::Unpacked`.

  const Instruction* instruction = nullptr;  ///< That its products run on.
  std::vector<Product> products;             ///< Of all its members.
  int rows = -1;                             ///< Their rows' axis.
  int columns = -1;                          ///< The free axis of that role, if there is one.

  std::vector<std::pair<Work, double>> work;  ///< Instructions for each point.
  std::vector<Span> slow_functions;  ///< Beside products, where `work` counts them as quick ones.
  std::map<Hash, Axes> divisions;    ///< In its indices, other than by powers of two.
  std::vector<Access> accesses;
  std::vector<Reuse> reused;  ///< The values whose users have more axes.
};

// operands.cpp
/// Adds the scalar operands in a term that is computed for each element of `users`.
void add_operands(Nest& nest, const Term& term, Axes users);
/// Finds the ways in which each operand can be copied, and what each member and store needs.
void describe_operands(Nest& nest);

// strips.cpp
/// Adds an operand for each strip that the left operand loads from.
void add_strips(Nest& nest, const Nest::Operand& left);

}  // namespace snell
