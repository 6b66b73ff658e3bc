// Source text as a tree of loops. A statement goes in the outermost loop that has its operands, and
// is written once, so callers ask for values wherever they need them.
#pragma once

#include <deque>
#include <unordered_map>

#include "graph/expr.hpp"
#include "graph/scalar.hpp"
#include "target/syntax.hpp"

namespace snell {

/// Within a loop on a GPU, statements are written phase by phase, so that loads are in flight
/// together and constants are on their way before the previous launch has ended.
enum class Phase : uint8_t { Independent, Fetch, Compute };

struct Scope {
  struct Statement {
    std::string text;  ///< Of a loop, its head.
    Phase phase;
    const Scope* body = nullptr;
  };
  Scope* parent = nullptr;
  int depth = 0;
  std::string counter = "job";  ///< What differs each time that it runs.
  std::vector<Statement> statements;
  size_t last_barrier = 0;  ///< How many statements it takes to pass the last one.
};

struct Value {
  std::string text;
  DType type = DType::I32;
  Scope* scope = nullptr;  ///< Null for what needs no statement.
  Phase phase = Phase::Independent;
  bool simd = false;
  /// If it is one element of a wider load: that load's name, the element's number, and how many.
  std::string pack;
  int element = 0, pack_width = 0;
};
using Values = std::vector<Value>;
inline std::string list(const Values& values) {
  return join(values, ", ", [](const Value& x) { return x.text; });
}

class Code {
 public:
  /// `syntax` is a target's.
  Code(const Syntax* syntax, bool in_phases)
      : syntax_(syntax ? *syntax : Syntax()), in_phases_(in_phases) {}
  const Syntax& syntax() const { return syntax_; }

  Value literal(DType type, Scalar value) const;
  Value integer(DType type, int64_t value) const { return literal(type, {value}); }
  static std::string type_name(DType type, bool simd);

  /// Names `text`, which is computed from the operands and has no effect.
  Value define(DType type, bool simd, const std::string& text, const Values& operands,
               Phase phase = Phase::Compute);
  /// The same for any type of the prelude's. `result` is completed and returned.
  Value name(const std::string& type, Value result, const std::string& text,
             const Values& operands);
  /// A function of the prelude. If one operand is a SIMD value, all are made so.
  Value call(const std::string& function, DType type, Values operands,
             Phase phase = Phase::Compute);
  Value infix(const Value& a, std::string_view symbol, const Value& b,
              Phase phase = Phase::Compute);
  Value convert(DType type, const Value& x, Phase phase = Phase::Compute);
  Value apply(Op op, DType type, const Values& x);
  Value broadcast(const Value& x);
  /// `x` in the lane whose number differs by these bits.
  Value swap_lanes(const Value& x, int distance);

  /// The value of `text` at this point of `scope`, for what reads memory or variables that change.
  Value snapshot(Scope* scope, DType type, bool simd, const std::string& text,
                 bool assignable = false);
  void statement(Scope* scope, std::string text);
  /// The same, only where `guard` holds.
  void statement(Scope* scope, const std::optional<Value>& guard, const std::string& text);
  std::string fresh_name() { return fmt::format("v{}", names_++); }
  void barrier(Scope* scope);
  Scope* root() { return &scopes_.front(); }
  /// The innermost scope of the values.
  Scope* scope_of(const Values& values);
  /// Returns the counter, whose scope is the body. The loop takes its place when it is closed.
  Value open_loop(Scope* parent, DType type);
  void close_loop(const Value& counter, const Value& begin, const Value& end);

  /// An index that stands for a value in [0, extent).
  Expr variable(const Value& value, const Expr& extent);
  Value index(const Expr& e);
  /// `e` as a variable of its own, which keeps the indices that it is in simple.
  Expr named(const Expr& e, const Expr& extent) {
    return e.constant() ? e : variable(index(e), extent);
  }
  bool is_simd(const Expr& e) const;
  /// `offset` elements past `pointer`, as an expression.
  Value address(DType type, const std::string& pointer, const Expr& offset);

  /// `waiting` goes between the phases that need no earlier launch and those that do.
  std::string text(const std::string& waiting = "") const;

 private:
  Value atom(const Atom& atom);
  /// The monomials' values, those of outer loops first.
  Values addends(const Expr& e, DType type);
  void print(const Scope& scope, const std::string& waiting, std::string& text) const;

  Syntax syntax_;
  bool in_phases_;
  std::deque<Scope> scopes_{1};
  std::unordered_map<std::string, Value> known_;
  std::unordered_map<Hash, Value> indices_;
  std::unordered_map<std::string, int> variable_ids_;
  Values variables_;
  int names_ = 0;
};

/// The narrower of i32 and i64 in which every partial sum of `e` fits.
DType index_type(const Expr& e);

}  // namespace snell
