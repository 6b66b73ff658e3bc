// Index arithmetic, ordered so that the part that a loop does not change is computed outside it.
#include <algorithm>

#include "codegen/code.hpp"

namespace snell {
namespace {

/// Above the ids of a nest's axes.
constexpr int first_variable = 1000;
constexpr Phase early = Phase::Independent;

}  // namespace

DType index_type(const Expr& e) {
  double reach = std::abs(static_cast<double>(offset_of(e)));
  for (const Monomial& monomial : monomials(e)) {
    double size = std::abs(static_cast<double>(monomial.coefficient));
    for (const AtomPtr& atom : monomial.atoms)
      size *= std::max({static_cast<double>(atom->max), -static_cast<double>(atom->min), 1.0});
    reach += size;
  }
  return reach < INT32_MAX ? DType::I32 : DType::I64;
}

Expr Code::variable(const Value& value, const Expr& extent) {
  const auto [entry, is_new] = variable_ids_.try_emplace(value.text, variables_.size());
  if (is_new) variables_.push_back(value);
  return make_axis(first_variable + entry->second, extent);
}

bool Code::is_simd(const Expr& e) const {
  bool simd = false;
  for_each_atom(e, [&](const AtomPtr& atom) {
    simd |= atom->kind == Atom::Kind::Axis && variables_[atom->id - first_variable].simd;
  });
  return simd;
}

Value Code::atom(const Atom& atom) {
  using enum Atom::Kind;
  if (atom.kind == Symbol) return {fmt::format("n{}", atom.id), DType::I64};
  if (atom.kind == Axis) return variables_.at(atom.id - first_variable);
  const DType type = std::max(index_type(atom.a), index_type(atom.b));
  const Values x = {convert(type, index(atom.a), early), convert(type, index(atom.b), early)};
  if (atom.kind == Min || atom.kind == Max)
    return call(atom.kind == Min ? "op_min" : "op_max", type, x, early);
  return call(fmt::format("{}_{}", atom.a.min() < 0 ? "floor" : "unsigned",
                          atom.kind == Div ? "div" : "mod"),
              type, x, early);
}

Values Code::addends(const Expr& e, DType type) {
  Values values;
  for (const Monomial& monomial : monomials(e)) {
    Value product = convert(type, atom(*monomial.atoms[0]), early);
    for (const AtomPtr& factor : std::span(monomial.atoms).subspan(1))
      product = infix(product, "*", convert(type, atom(*factor), early), early);
    values.push_back(monomial.coefficient == 1
                         ? product
                         : infix(product, "*", integer(type, monomial.coefficient), early));
  }
  std::ranges::stable_sort(
      values, {}, [](const Value& x) { return std::pair(x.scope ? x.scope->depth : 0, x.simd); });
  return values;
}

Value Code::index(const Expr& e) {
  const DType type = index_type(e);
  if (e.constant()) return integer(type, offset_of(e));
  if (const auto found = indices_.find(hash(e)); found != indices_.end()) return found->second;
  Values values = addends(e, type);
  if (offset_of(e) != 0) values.push_back(integer(type, offset_of(e)));
  Value sum = values[0];
  for (const Value& addend : std::span(values).subspan(1)) sum = infix(sum, "+", addend, early);
  return indices_[hash(e)] = sum;
}

Value Code::address(DType type, const std::string& pointer, const Expr& offset) {
  const Expr varying = offset - offset_of(offset);
  const auto [entry, is_new] =
      indices_.try_emplace(hash_of(hash_text(pointer), type, hash(varying)), Value{pointer});
  Value& base = entry->second;
  if (is_new) {
    for (const Value& addend : addends(varying, index_type(varying)))
      base = name(syntax_.address_type(), {},
                  syntax_.advanced(base.text, addend.text, size_of(type)), {base, addend});
  }
  Value result = base;
  if (offset_of(offset) != 0)
    result.text = syntax_.advanced(result.text, index(offset_of(offset)).text, size_of(type));
  return result;
}

}  // namespace snell
