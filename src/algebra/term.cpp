// Building terms.
#include "algebra/term.hpp"

#include <algorithm>

namespace snell {
namespace {

bool is_exact_index_cast(const Term& term) {
  if (!is_map(term, Op::Cast) || !is_integer(term->type) || term->operands[0]->kind != Kind::Index)
    return false;
  const Expr& e = term->operands[0]->index[0];
  return fit(term->type, {e.min()}).bits == e.min() && fit(term->type, {e.max()}).bits == e.max() &&
         e.min() >= 0;
}

/// A simpler term for a scalar function, or null. Nothing here changes a float's bits.
Term simplify_map(const TermNode& node) {
  const std::vector<Term>& x = node.operands;
  if (std::all_of(x.begin(), x.end(), [](const Term& t) { return t->kind == Kind::Literal; })) {
    std::vector<Scalar> values;
    for (const Term& operand : x) values.push_back(operand->value);
    return literal(node.type, fit(node.type, apply(node.op, node.type, x.back()->type, values)));
  }
  if (node.op == Op::Select && x[0]->kind == Kind::Literal) return x[0]->value.bits ? x[1] : x[2];
  if (node.op == Op::Select && is_map(x[0], Op::Xor) && is_number(x[0]->operands[1], 1))
    return map(Op::Select, {x[0]->operands[0], x[2], x[1]});
  if (node.op == Op::Cast && x[0]->type == node.type) return x[0];
  const bool returns = node.op == Op::Cast && is_byte_float(node.type) && is_map(x[0], Op::Cast) &&
                       x[0]->type == DType::F32 && x[0]->operands[0]->type == node.type;
  if (returns) return x[0]->operands[0];
  if (node.op == Op::Cast && is_exact_index_cast(x[0])) return cast(node.type, x[0]->operands[0]);
  if (node.op == Op::Mul || (node.op == Op::Add && !is_float(node.type))) {
    const double unit = node.op == Op::Mul ? 1 : 0;
    if (is_number(x[0], unit)) return x[1];
    if (is_number(x[1], unit)) return x[0];
  }
  if (node.op == Op::And && node.type == DType::Bool) {
    for (const int side : {0, 1}) {
      if (x[side]->kind == Kind::Literal) return x[side]->value.bits ? x[1 - side] : x[side];
    }
  }
  if (node.op == Op::LessThan && as_index(x[0]) && as_index(x[1])) {
    if (provably_less(*as_index(x[0]), *as_index(x[1]))) return number(DType::Bool, 1);
    if (provably_less(*as_index(x[1]), *as_index(x[0]) + 1)) return number(DType::Bool, 0);
  }
  return nullptr;
}

/// Members are identified by their keys, so no two in a fold may be equal. Returns the same pick
/// from the fold without a duplicate member, or null if it has no duplicate.
Term pick_without_duplicate(const Term& fold, int index) {
  const std::span<const Term> members = std::span(fold->operands).subspan(2);
  for (int late = 1; late < std::ssize(members); late++) {
    for (int early = 0; early < late; early++) {
      if (member_key(members[early]) != member_key(members[late])) continue;
      TermNode fewer = *fold;
      fewer.operands.erase(fewer.operands.begin() + 2 + late);
      return pick(make(std::move(fewer)), index == late ? early : index - (index > late));
    }
  }
  return nullptr;
}

Term simplify(const TermNode& node) {
  if (node.kind == Kind::Map) return simplify_map(node);
  if (node.kind == Kind::Index && node.index[0].constant())
    return literal(DType::I64, {offset_of(node.index[0])});
  if (node.kind == Kind::Scan && node.index[0].constant()) return node.operands[0];
  if (node.kind != Kind::Pick) return nullptr;
  if (Term fewer = pick_without_duplicate(node.operands[0], node.id)) return fewer;
  const Expr& axis = node.operands[0]->index[0];
  const Term& picked = node.operands[0]->operands[2 + node.id];
  const bool repeats =
      picked->op == Op::Max && extent_of(axis).min() > 0 && !depends_on(picked, axis);
  return repeats ? picked->operands[0] : nullptr;
}

void add_axis(std::vector<Expr>& axes, const Expr& axis) {
  const auto place = std::find_if(axes.begin(), axes.end(),
                                  [&](const Expr& other) { return id_of(other) >= id_of(axis); });
  if (place == axes.end() || id_of(*place) != id_of(axis)) axes.insert(place, axis);
}

/// Most indices mention an axis that is there already.
void add_axis(std::vector<Expr>& axes, const AtomPtr& atom) {
  if (std::ranges::count(axes, atom->id, id_of) == 0) add_axis(axes, to_expr(atom));
}

void derive(TermNode& node) {
  node.loaded.clear();
  node.axes.clear();
  node.height = 0;
  node.stateful = node.kind == Kind::Running || node.kind == Kind::Previous;
  node.has_scans = node.kind == Kind::Scan;
  node.hash = hash_of(node.kind, node.type, node.op, node.write, node.id, node.value.bits,
                      hash(node.index));
  for (const Expr& e : node.index) {
    for_each_atom(e, [&](const AtomPtr& atom) {
      if (atom->kind == Atom::Kind::Axis) add_axis(node.axes, atom);
      if (atom->kind == Atom::Kind::Loaded) node.loaded.push_back(term_of(*atom));
    });
  }
  for (const auto* children : {&node.operands, &node.loaded}) {
    for (const Term& child : *children) {
      for (const Expr& axis : child->axes) add_axis(node.axes, axis);
      node.height = std::max(node.height, child->height);
      node.stateful |= child->stateful;
      node.has_scans |= child->has_scans;
      node.hash = mix(node.hash, child->hash);
    }
  }
  if (node.kind != Kind::Fold) return;
  std::erase(node.axes, node.index[0]);
  node.height++;
  node.stateful = false;
}

}  // namespace

std::optional<Expr> as_index(const Term& term) {
  if (term->kind == Kind::Index) return term->index[0];
  if (is_exact_index_cast(term)) return term->operands[0]->index[0];
  constexpr int64_t small = int64_t{1} << 40;
  const bool is_small = term->kind == Kind::Literal && is_integer(term->type) &&
                        term->value.bits > -small && term->value.bits < small;
  return is_small ? std::optional<Expr>(term->value.bits) : std::nullopt;
}

Term make(TermNode node) {
  if (Term simpler = simplify(node)) return simpler;
  if (node.kind == Kind::Scan) {
    const Atom* axis = as_atom(node.index[0]);
    ensure(axis && axis->kind == Atom::Kind::Axis, "a rule has split a scan's axis");
  }
  derive(node);
  return std::make_shared<const TermNode>(std::move(node));
}

Term literal(DType type, Scalar value) {
  return make({.kind = Kind::Literal, .type = type, .value = value});
}
Term number(DType type, double value) { return literal(type, make_scalar(type, value)); }
Term index_term(const Expr& value) {
  return make({.kind = Kind::Index, .type = DType::I64, .index = {value}});
}
Term group(std::vector<Term> terms) {
  return make({.kind = Kind::Group, .operands = std::move(terms)});
}

Term load(int param, DType type, std::vector<Expr> index) {
  return make({.kind = Kind::Load, .type = type, .id = param, .index = std::move(index)});
}

Term map(Op op, std::vector<Term> operands) {
  const DType type = op == Op::LessThan || op == Op::Equal     ? DType::Bool
                     : op == Op::LookupHalves                  ? DType::U64
                     : op == Op::TwoF16s || op == Op::TwoBF16s ? DType::U32
                     : op == Op::Dot                           ? DType::I32
                                                               : operands.back()->type;
  return make({.kind = Kind::Map, .type = type, .op = op, .operands = std::move(operands)});
}

Term cast(DType type, const Term& x, Op mode) {
  return make({.kind = Kind::Map, .type = type, .op = mode, .operands = {x}});
}

Term store(int param, std::vector<Expr> index, const Term& value, const Term& guard, Write write,
           const Expr& ordered, Op op) {
  index.push_back(ordered);
  return make({.kind = Kind::Store,
               .type = value->type,
               .op = op,
               .write = write,
               .id = param,
               .index = std::move(index),
               .operands = {value, guard}});
}

Expr clamped(const Term& term, const Expr& extent) {
  const Term wide = cast(DType::I64, term);
  if (const auto e = as_index(wide)) return max(min(*e, extent - 1), 0);
  return make_loaded(wide, wide->hash, extent);
}

Loop::Loop(const Expr& axis, std::vector<Term> members)
    : axis(axis),
      begin(index_term(0)),
      end(index_term(extent_of(axis))),
      members(std::move(members)) {}

bool Loop::bounded() const {
  return !is_number(begin, 0) || !same(end, index_term(extent_of(axis)));
}

Term member(Op op, const Term& body, const Term& repair) {
  TermNode node{.kind = Kind::Member, .type = body->type, .op = op, .operands = {body}};
  if (repair) node.operands.push_back(repair);
  return make(std::move(node));
}

Term state_of(Kind kind, const Term& member, const Expr& axis) {
  return make({.kind = kind,
               .type = member->type,
               .op = member->op,
               .index = {axis},
               .operands = {member->operands[0]}});
}

Term close(const Loop& loop) {
  Term inside = group(loop.members);
  const int height = std::max({inside->height, loop.begin->height, loop.end->height}) + 1;
  const Expr bound = make_axis(-height, extent_of(loop.axis));
  if (bound != loop.axis) inside = substitute(inside, {{id_of(loop.axis), bound}});
  TermNode node{.kind = Kind::Fold, .index = {bound}, .operands = {loop.begin, loop.end}};
  node.operands.insert(node.operands.end(), inside->operands.begin(), inside->operands.end());
  return make(std::move(node));
}

Loop open(const Term& fold, int axis_id) {
  Loop loop(make_axis(axis_id, extent_of(fold->index[0])));
  loop.begin = fold->operands[0];
  loop.end = fold->operands[1];
  const Term inside = group({fold->operands.begin() + 2, fold->operands.end()});
  loop.members = substitute(inside, {{id_of(fold->index[0]), loop.axis}})->operands;
  return loop;
}

Term pick(const Term& fold, int index) {
  return make({.kind = Kind::Pick,
               .type = fold->operands[2 + index]->type,
               .id = index,
               .operands = {fold}});
}

Term fold(Op op, const Expr& axis, const Term& body) {
  if (axis.constant()) return body;
  if (extent_of(axis) == 0) return literal(body->type, identity(op, body->type));
  return pick(close(Loop(axis, {member(op, body)})), 0);
}

Term scan(Op op, const Expr& axis, const Term& body, bool reversed) {
  return make({.kind = Kind::Scan,
               .type = body->type,
               .op = op,
               .id = reversed,
               .index = {axis},
               .operands = {body}});
}

bool is_number(const Term& term, double value) {
  return term->kind == Kind::Literal && to_double(term->type, term->value) == value;
}

bool depends_on(const Term& term, const Expr& axis) {
  return std::find(term->axes.begin(), term->axes.end(), axis) != term->axes.end();
}

bool has_all_axes_of(const Term& term, const Term& other) {
  return std::ranges::all_of(other->axes, [&](const Expr& axis) { return depends_on(term, axis); });
}

Shape extents_of(std::span<const Expr> axes) {
  Shape shape;
  for (const Expr& axis : axes) shape.push_back(extent_of(axis));
  return shape;
}

double volume(const Term& term) {
  double count = 1;
  for (const Expr& axis : term->axes) count *= static_cast<double>(typical(extent_of(axis)));
  return count;
}

int fresh_id(const Term& term) {
  return term->axes.empty() ? 0 : std::max(id_of(term->axes.back()) + 1, 0);
}

std::optional<int64_t> slope(const Term& term, const Expr& axis) {
  if (!depends_on(term, axis)) return 0;
  // Narrower integers overflow too easily to have a constant slope.
  if (term->type != DType::I32 && term->type != DType::I64) return std::nullopt;
  if (term->kind == Kind::Index) {
    for (const Monomial& monomial : monomials(term->index[0])) {
      const Expr part = axis * monomial.coefficient;
      if (to_expr(monomial) == part && !depends_on(index_term(term->index[0] - part), axis))
        return monomial.coefficient;
    }
  }
  if (term->kind != Kind::Map) return std::nullopt;
  const Term& a = term->operands.front();
  const Term& b = term->operands.back();
  const auto slope_a = slope(a, axis);
  const auto slope_b = term->operands.size() == 2 ? slope(b, axis) : slope_a;
  if (!slope_a || !slope_b) return std::nullopt;
  if (term->op == Op::Cast) return slope_a;
  if (term->op == Op::Add) return *slope_a + *slope_b;
  if (term->op == Op::Mul && (is_number(a, -1) || is_number(b, -1))) return -(*slope_a + *slope_b);
  return std::nullopt;
}

}  // namespace snell
