#include "algebra/affine.hpp"

#include <cmath>

namespace snell {

std::optional<Affine> as_affine(const Term& term, const Expr& within, const Expr& word,
                                const Derivation& derivation) {
  if (is_integer(term->type)) {
    if (const auto bytes = as_bytes(term, within, word, derivation)) return Affine{*bytes};
  }
  if (term->kind != Kind::Map || (term->type != DType::F32 && !is_integer(term->type)))
    return std::nullopt;
  const bool swapped = !depends_on(term->operands[0], within);
  const Term& other = term->operands[swapped ? 0 : term->operands.size() - 1];
  if (term->op != Op::Cast && (term->operands.size() != 2 || depends_on(other, within)))
    return std::nullopt;
  std::optional<Affine> result = as_affine(term->operands[swapped], within, word, derivation);
  if (!result) return std::nullopt;
  auto& [bytes, scale, offset] = *result;
  const bool is_plain = is_number(scale, 1) && !offset;
  const double added = other->kind == Kind::Literal ? to_double(other->type, other->value) : NAN;
  if (term->op == Op::Add && is_plain && std::abs(added) < 1024 && std::rint(added) == added) {
    bytes.least += std::lrint(added);
    bytes.most += std::lrint(added);
  } else if (term->op == Op::Add && term->type == DType::F32) {
    offset = plus(offset, other);
  } else if (term->op == Op::Mul && term->type == DType::F32) {
    scale = map(Op::Mul, {scale, other});
    if (offset) offset = map(Op::Mul, {offset, other});
  } else if (term->op != Op::Cast) {
    return std::nullopt;
  }
  const auto holds = [&](int64_t x) { return to_double(term->type, fit(term->type, {x})) == x; };
  const bool is_exact =
      term->type == DType::F32 || (is_plain && holds(bytes.least) && holds(bytes.most));
  return is_exact ? result : std::nullopt;
}

}  // namespace snell
