// Terms: tensor programs in index notation, as immutable DAGs that are equal when their hashes are.
//
// Free axes have ids from 0 up. A fold's own axis is named by the depth of the folds inside it
// (-1, -2, ...), so equal folds are equal terms. To work inside one, `open` it on a free axis.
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
  Literal,   ///< `value`
  Index,     ///< `index[0]`, as an i64
  Load,      ///< parameter `id` at `index`; a type wider than its own takes several elements
  Read,      ///< e-class `id` at `index`; only inside the e-graph
  Map,       ///< `op` of the operands
  Fold,      ///< a Loop over `index[0]`; the operands are its begin, its end and its members
  Member,    ///< folds `operands[0]` with `op`; `operands[1]`, if there is one, is its repair
  Pick,      ///< the result of member `id` of the fold `operands[0]`
  Running,   ///< inside a fold: the state of an earlier member, with the current elements in it
  Previous,  ///< inside a repair: the state of a member before the current elements
  Store,     ///< writes `operands[0]` to parameter `id` if `operands[1]`; see `store`
  Group,     ///< several terms
};

enum class Write : uint8_t { Set, Add, Scan };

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
  std::vector<Term> loaded;  ///< The values that `index` holds.
  std::vector<Expr> axes;    ///< The free ones, by id.
  int height = 0;            ///< How deep the folds in it nest.
  bool stateful = false;     ///< Whether it reads the state of an enclosing fold.
  Hash hash = 0;
};

/// Completes a node, and folds constants.
Term make(TermNode node);

Term literal(DType type, Scalar value);
Term number(DType type, double value);
Term index_term(const Expr& value);
Term load(int param, DType type, std::vector<Expr> index);
Term map(Op op, std::vector<Term> operands);
Term cast(DType type, const Term& x, Op mode = Op::Cast);
Term group(std::vector<Term> terms);
/// Stores with the same destination happen in the order of the axis `ordered` (0 for none). A scan
/// writes the fold with `op` of the values so far.
Term store(int param, std::vector<Expr> index, const Term& value, const Term& guard,
           Write write = Write::Set, const Expr& ordered = 0, Op op = Op::Add);
/// The value of `term` as an index, clamped to [0, extent).
Expr clamped(const Term& term, const Expr& extent);
inline Term term_of(const Atom& loaded) {
  return std::static_pointer_cast<const TermNode>(loaded.term);
}

/// A fold from the inside. It takes the axis a few elements at a time, in any order. For each such
/// step, member by member, the state is repaired and then the body's values are folded in. Two
/// partial states merge likewise. Outside [begin, end) every body is its identity.
struct Loop {
  Expr axis;
  Term begin, end;
  std::vector<Term> members;

  explicit Loop(const Expr& axis, std::vector<Term> members = {});
  bool bounded() const;
};

Term member(Op op, const Term& body, const Term& repair = nullptr);
/// `kind` is Running or Previous. A member is known by its op and its body.
Term state_of(Kind kind, const Term& member, const Expr& axis);
inline Hash member_key(const Term& term) { return hash_of(term->op, term->operands[0]->hash); }
Term close(const Loop& loop);
Loop open(const Term& fold, int axis_id);
Term pick(const Term& fold, int index);
/// The plain fold of `body` over `axis`.
Term fold(Op op, const Expr& axis, const Term& body);

inline int id_of(const Expr& axis) { return as_atom(axis)->id; }
inline const Expr& extent_of(const Expr& axis) { return as_atom(axis)->a; }
inline bool same(const Term& a, const Term& b) { return a->hash == b->hash; }
inline bool is_map(const Term& term, Op op) { return term->kind == Kind::Map && term->op == op; }
bool is_number(const Term& term, double value);
bool depends_on(const Term& term, const Expr& axis);
/// How many values the term has, over its free axes at their typical sizes.
double volume(const Term& term);
/// An id that no free axis of the term has.
int fresh_id(const Term& term);
/// How much an integer term grows with each step of `axis`, if that is a constant.
std::optional<int64_t> slope(const Term& term, const Expr& axis);

// ---- Traversal ----

/// Visits each distinct node once, parents first, and goes inside those for which `visit` is true.
void walk(const Term& term, const std::function<bool(const Term&)>& visit);
bool contains(const Term& term, const Term& part);

/// Replaces free axes, by id.
Term substitute(const Term& term, const std::map<int, Expr>& axes);
/// Replaces axes 0, 1, ... by `index`.
Term instantiate(const Term& term, std::span<const Expr> index);
/// Renames the free axes 0, 1, ... in order.
Term renumber(const Term& term);

/// Rebuilds a term, taking each distinct node once. The step sees the insides of folds opened.
class Rewriter {
 public:
  using Step = std::function<Term(const Term&, Rewriter&)>;
  Rewriter(const Term& root, Step step) : step_(std::move(step)), next_id_(fresh_id(root)) {}
  Term operator()(const Term& term);
  /// The term with each child rewritten.
  Term descend(const Term& term);

 private:
  Step step_;
  int next_id_;
  std::unordered_map<Hash, Term> done_;
};

inline Term rewrite(const Term& root, Rewriter::Step step) {
  return Rewriter(root, std::move(step))(root);
}
Term replace(const Term& term, const Term& from, const Term& to);
/// The node with each operand and each loaded index replaced by `change` of it.
TermNode with_children(const Term& term, const std::function<Term(const Term&)>& change);

std::string to_string(const Term& term);

}  // namespace snell
