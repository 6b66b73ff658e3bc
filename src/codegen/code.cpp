// Statements, scopes and scalar functions.
#include "codegen/code.hpp"

#include <algorithm>
#include <cmath>

namespace snell {

std::string Code::type_name(DType type, bool simd) {
  return simd ? fmt::format("simd<{}>", name_of(type)) : std::string(name_of(type));
}

Value Code::literal(DType type, Scalar value) const {
  const auto text = [&]() -> std::string {
    if (type == DType::I32 && value.bits >= 0) return std::to_string(value.bits);
    if (!is_float(type)) {
      const bool small = value.bits > INT32_MIN && value.bits <= INT32_MAX;
      return small ? fmt::format("{}({})", name_of(type), value.bits)
                   : fmt::format("{}({:#x}ul)", name_of(type), static_cast<uint64_t>(value.bits));
    }
    if (size_of(type) <= 2)
      return fmt::format("to_{}({})", name_of(type), literal(DType::F32, value).text);
    if (std::isfinite(value.real())) return syntax_.real(name_of(type), value.real());
    const std::string bitcast = syntax_.instance("bitcast", name_of(type));
    if (type == DType::F64)
      return fmt::format("{}(u64({:#x}ul))", bitcast, static_cast<uint64_t>(value.bits));
    return fmt::format("{}({:#x}u)", bitcast,
                       std::bit_cast<uint32_t>(static_cast<float>(value.real())));
  };
  return {text(), type};
}

Scope* Code::scope_of(const Values& values) {
  Scope* scope = root();
  for (const Value& value : values) {
    if (value.scope && value.scope->depth > scope->depth) scope = value.scope;
  }
  return scope;
}

Value Code::name(const std::string& type, Value result, const std::string& text,
                 const Values& operands) {
  const auto [entry, is_new] = known_.try_emplace(type + text);
  if (!is_new) return entry->second;
  result.text = fresh_name();
  result.scope = scope_of(operands);
  for (const Value& operand : operands) {
    if (operand.scope == result.scope) result.phase = std::max(result.phase, operand.phase);
  }
  result.scope->statements.push_back({syntax_.constant(type, result.text, text), result.phase});
  return entry->second = result;
}

Value Code::define(DType type, bool simd, const std::string& text, const Values& operands,
                   Phase phase) {
  return name(type_name(type, simd), {.type = type, .phase = phase, .simd = simd}, text, operands);
}

Value Code::broadcast(const Value& x) {
  return x.simd ? x
                : define(x.type, true, fmt::format("broadcast<{}>({})", name_of(x.type), x.text),
                         {x}, x.phase);
}

Value Code::call(const std::string& function, DType type, Values operands, Phase phase) {
  const bool simd = std::ranges::any_of(operands, &Value::simd);
  for (Value& operand : operands) operand = simd ? broadcast(operand) : operand;
  return define(type, simd, fmt::format("{}({})", function, list(operands)), operands, phase);
}

Value Code::infix(const Value& a, std::string_view symbol, const Value& b, Phase phase) {
  const bool simd = a.simd || b.simd;
  const Values x = simd ? Values{broadcast(a), broadcast(b)} : Values{a, b};
  const Spelling spelling = a.type == DType::Bool ? syntax_.logical : Spelling{"{} {} {}"};
  return define(a.type, simd, spelling(x[0].text, symbol, x[1].text), x, phase);
}

Value Code::swap_lanes(const Value& x, int distance) {
  return call(syntax_.instance("swap_lanes", distance), x.type, {x});
}

Value Code::convert(DType type, const Value& x, Phase phase) {
  const auto is_short = [](DType t) { return is_float(t) && size_of(t) <= 2; };
  if (x.type == type) return x;
  const bool is_narrow = is_short(x.type) || x.type == DType::I8 || x.type == DType::U8;
  if (type == DType::F32 && is_narrow && x.pack_width > 0)
    return define(type, false, fmt::format("widen_{}({}, {})", name_of(x.type), x.pack, x.element),
                  {x});
  if (is_short(x.type))
    return convert(type, call(fmt::format("from_{}", name_of(x.type)), DType::F32, {x}));
  if (is_short(type))
    return call(fmt::format("to_{}", name_of(type)), type, {convert(DType::F32, x)});
  if (type == DType::Bool) return call("nonzero", type, {x});
  if (!x.scope && !x.simd) return {fmt::format("{}({})", name_of(type), x.text), type};
  return call(syntax_.instance("convert", name_of(type)), type, {x}, phase);
}

Value Code::apply(Op op, DType type, const Values& x) {
  if (op == Op::Cast) return convert(type, x[0]);
  if (op == Op::Bitcast)
    return call(syntax_.instance("bitcast", type_name(type, x[0].simd)), type, x);
  if (op == Op::Lookup) return define(type, x[2].simd, fmt::format("op_lookup({})", list(x)), x);
  if (is_float(type) && (op == Op::Add || op == Op::Mul || op == Op::Div))
    return infix(x[0], op == Op::Add ? "+" : op == Op::Mul ? "*" : "/", x[1]);
  if (op == Op::And || op == Op::Or || op == Op::Xor)
    return infix(x[0], op == Op::And ? "&" : op == Op::Or ? "|" : "^", x[1]);
  return call(fmt::format("op_{}", info(op).name), type, x);
}

Value Code::snapshot(Scope* scope, DType type, bool simd, const std::string& text,
                     bool assignable) {
  Value value{fresh_name(), type, scope, Phase::Compute, simd};
  statement(scope, fmt::format("{}{} {} = {};", assignable ? "" : "const ", type_name(type, simd),
                               value.text, text));
  return value;
}

void Code::statement(Scope* scope, std::string text) {
  scope->statements.push_back({std::move(text), Phase::Compute});
}

void Code::statement(Scope* scope, const std::optional<Value>& guard, const std::string& text) {
  statement(scope, guard ? fmt::format("if ({}) {}", guard->text, text) : text);
}

void Code::barrier(Scope* scope) {
  statement(scope, "barrier();");
  scope->last_barrier = scope->statements.size();
}

Value Code::open_loop(Scope* parent, DType type) {
  scopes_.push_back({parent, parent->depth + 1, fmt::format("s{}", names_++)});
  return {scopes_.back().counter, type, &scopes_.back()};
}

void Code::close_loop(const Value& counter, const Value& begin, const Value& end) {
  Scope& parent = *counter.scope->parent;
  const std::string head = fmt::format("for ({0} {1} = {0}({2}); {1} < {3}; {1}++) {{",
                                       name_of(counter.type), counter.text, begin.text, end.text);
  parent.statements.push_back({head, Phase::Compute, counter.scope});
  if (counter.scope->last_barrier > 0) parent.last_barrier = parent.statements.size();
}

void Code::print(const Scope& scope, const std::string& waiting, std::string& text) const {
  const std::string indent(2 * static_cast<size_t>(scope.depth + 1), ' ');
  for (const Phase phase : {Phase::Independent, Phase::Fetch, Phase::Compute}) {
    if (phase == Phase::Fetch && !scope.parent) text += waiting;
    for (const Scope::Statement& statement : scope.statements) {
      if ((in_phases_ ? statement.phase : Phase::Compute) != phase) continue;
      if (statement.body) text += indent + "ROLLED\n";
      text += indent + statement.text + "\n";
      if (!statement.body) continue;
      print(*statement.body, waiting, text);
      text += indent + "}\n";
    }
  }
}

std::string Code::text(const std::string& waiting) const {
  std::string text;
  print(scopes_.front(), waiting, text);
  return text;
}

}  // namespace snell
