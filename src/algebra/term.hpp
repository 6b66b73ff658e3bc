// Terms: tensor programs in index notation, as immutable DAGs that are equal when their hashes are.
//
// A fold is a reduction loop. It carries one accumulator or several, called its members.
//
// Free axes have ids from 0 up. A fold's own axis has minus the fold's height as its id (-1 for an
// innermost fold), so equal folds are equal terms. To work inside a fold, `open` it on a free axis.
// Every load is in range for every value of its axes, so none needs a guard.
#pragma once

#include <map>
#include <unordered_map>

#include "graph/expr.hpp"
#include "graph/scalar.hpp"

namespace snell {

struct TermNode;
using Term = std::shared_ptr<const TermNode>;

enum class Kind : uint8_t {
  Literal,  ///< `value`
  Index,    ///< `index[0]`, as an i64
  Load,     ///< parameter `id` at `index`; a type wider than the parameter's reads several elements
  Read,     ///< e-class `id` at `index`; only inside the e-graph
  Map,      ///< `op` of the operands
  Fold,     ///< a Loop over `index[0]`; the operands are its begin, its end and its members
  Member,   ///< accumulates `operands[0]` with `op`; `operands[1]`, if any, is its repair
  Pick,     ///< the result of member `id` of the fold `operands[0]`
  Running,  ///< inside a fold: an earlier member's accumulator, after the current step
  Previous,  ///< inside a repair: a member's accumulator, before the current step
  Store,     ///< writes `operands[0]` to parameter `id` if `operands[1]`; see `store`
  Group,     ///< several terms
  Scan,      ///< `op` of `operands[0]` so far along the free axis `index[0]`; see `scan`
};

enum class Write : uint8_t {
  Set,
  Add,    ///< combines the value with what is there, by `op`
  Raise,  ///< an atomic maximum, which needs no order
};

struct TermNode {
  Kind kind;
  DType type = DType::Bool;
  Op op = Op::Add;
  Write write = Write::Set;
  int id = 0;
  Scalar value;
  std::vector<Expr> index;
  std::vector<Term> operands;

  // Derived by `make`.
  std::vector<Term> loaded;  ///< The terms that `index` depends on, as in a gather.
  std::vector<Expr> axes;    ///< Its free axes, sorted by id.
  int height = 0;            ///< How deep the folds in it nest.
  bool stateful = false;     ///< Whether it reads an accumulator of an enclosing fold.
  bool has_scans = false;
  Hash hash = 0;
};

/// Makes a term of a node: simplifies it, and fills in the derived fields.
Term make(TermNode node);

Term literal(DType type, Scalar value);
Term number(DType type, double value);
Term index_term(const Expr& value);
Term load(int param, DType type, std::vector<Expr> index);
Term map(Op op, std::vector<Term> operands);
Term cast(DType type, const Term& x, Op mode = Op::Cast);
Term group(std::vector<Term> terms);
/// Stores with the same destination happen in the order of the axis `ordered` (0 for none).
Term store(int param, std::vector<Expr> index, const Term& value,
           const Term& guard = number(DType::Bool, 1), Write write = Write::Set,
           const Expr& ordered = 0, Op op = Op::Add);
/// The value of `term` as an index, clamped to [0, extent).
Expr clamped(const Term& term, const Expr& extent);
inline Term term_of(const Atom& loaded) {
  return std::static_pointer_cast<const TermNode>(loaded.term);
}

/// An opened fold. It takes the axis a few elements at a time, in any order. In each such step,
/// member by member, the accumulator is repaired and then the body's values are added to it. A
/// repair is a term that corrects an accumulator when an earlier member's has changed, as online
/// softmax rescales its sum. Two partial results merge in the same way. Outside [begin, end), every
/// body is the identity of its op.
struct Loop {
  Expr axis;
  Term begin, end;
  std::vector<Term> members;

  explicit Loop(const Expr& axis, std::vector<Term> members = {});
  bool bounded() const;
};

Term member(Op op, const Term& body, const Term& repair = nullptr);
/// Reads a member's accumulator. `kind` is Running or Previous. The op and the body identify it.
Term state_of(Kind kind, const Term& member, const Expr& axis);
inline Hash member_key(const Term& term) { return hash_of(term->op, term->operands[0]->hash); }
Term close(const Loop& loop);
Loop open(const Term& fold, int axis_id);
Term pick(const Term& fold, int index);
/// The ordinary reduction of `body` over `axis`.
Term fold(Op op, const Expr& axis, const Term& body);

/// The reduction of `body` over the axis up to each position, or from the end down to it. The axis
/// stays free. scans.hpp says where a kernel may have one.
Term scan(Op op, const Expr& axis, const Term& body, bool reversed = false);
inline bool is_reversed(const Term& scan) { return scan->id != 0; }

inline int id_of(const Expr& axis) { return as_atom(axis)->id; }
inline const Expr& extent_of(const Expr& axis) { return as_atom(axis)->a; }
inline bool same(const Term& a, const Term& b) { return a->hash == b->hash; }
inline bool is_map(const Term& term, Op op) { return term->kind == Kind::Map && term->op == op; }
bool is_number(const Term& term, double value);
/// The term as an index expression, if it is an Index, an exact cast of one or a small integer.
std::optional<Expr> as_index(const Term& term);
bool depends_on(const Term& term, const Expr& axis);
/// Whether `term` depends on every free axis of `other`.
bool has_all_axes_of(const Term& term, const Term& other);
Shape extents_of(std::span<const Expr> axes);
/// How many values the term has, over its free axes at their typical sizes.
double volume(const Term& term);
/// An id that no free axis of the term has.
int fresh_id(const Term& term);
/// How much an integer term grows with each step of `axis`, if that is a constant.
std::optional<int64_t> slope(const Term& term, const Expr& axis);

// ---- Traversal ----

/// Visits each distinct node once, parents first, and goes inside those for which `visit` is true.
void walk(const Term& term, const std::function<bool(const Term&)>& visit);
/// The distinct nodes of one kind in the term, in the order of `walk`.
std::vector<Term> parts_of(const Term& term, Kind kind);
/// Whether `test` holds for the term or for any node in it.
bool any_part(const Term& term, const std::function<bool(const Term&)>& test);
bool contains(const Term& term, const Term& part);

/// Replaces free axes, by id.
Term substitute(const Term& term, const std::map<int, Expr>& axes);
/// Replaces axes 0, 1, ... by `index`.
Term instantiate(const Term& term, std::span<const Expr> index);
/// Renames the free axes 0, 1, ... in order.
Term renumber(const Term& term);

/// Rebuilds a term, calling `step` once for each distinct node. `descend` opens each fold on a free
/// axis, so the step sees that axis as free inside the fold.
class Rewriter {
 public:
  using Step = std::function<Term(const Term&, Rewriter&)>;
  Rewriter(const Term& root, Step step) : step_(std::move(step)), next_id_(fresh_id(root)) {}
  Term operator()(const Term& term);
  /// The term with each child rewritten, and with these axes replaced in its own index.
  Term descend(const Term& term, const std::map<int, Expr>& axes = {});

 private:
  Step step_;
  int next_id_;
  std::unordered_map<Hash, Term> done_;
};

inline Term rewrite(const Term& root, Rewriter::Step step) {
  return Rewriter(root, std::move(step))(root);
}
Term replace(const Term& term, const Term& from, const Term& to);
/// Calls `edit` on a copy of every load and store in the term, and puts the copy in its place.
Term edit_accesses(const Term& root, const std::function<void(TermNode& access)>& edit);

std::string to_string(const Term& term);

}  // namespace snell
