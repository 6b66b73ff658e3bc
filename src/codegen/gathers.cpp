// A gathered tile: each thread of the producers copies one unit of 16 bytes in every sixteenth row
// of each panel. The producers are few, so a unit must cost them few instructions and registers.
// Its address and its mask are therefore sums of a part for the row and a part for the unit's place
// in the row, and the eight threads of a row share the work on the first.
#include <bit>

#include "codegen/emitter.hpp"

namespace snell {
namespace {

constexpr int units_in_row = Rings::panel_bytes / 16;

/// An expression's addends, by which of a window's two axes they vary with.
struct Addends {
  Expr along, across, both, neither;

  Addends(const Expr& e, const Window& window) : neither(offset_of(e)) {
    for (const Monomial& monomial : monomials(e)) {
      const Term term = index_term(to_expr(monomial));
      const bool is_along = depends_on(term, window.along);
      Expr& sum = depends_on(term, window.across) ? (is_along ? both : across)
                                                  : (is_along ? along : neither);
      sum = sum + to_expr(monomial);
    }
  }
};

/// A window's address and mask, taken apart.
struct Parts {
  Expr index;
  /// Tests of the form `row + place ≥ 0`, each in a field of bits. They all hold if the sum of
  /// these two has all of `passed` set.
  Expr row_fields, place_fields;
  int64_t passed = 0;
  std::vector<Term> other_tests;

  explicit Parts(const Window& window) : index(window.access->index[0]) {
    // A masked unit is not read, so its address needs no clamps. Those are nested two deep.
    for (int pass = 0; pass < 2 && window.condition; pass++)
      add(window.condition, window, pass == 1);
  }

 private:
  void add(const Term& test, const Window& window, bool keeps) {
    if (is_map(test, Op::And)) {
      for (const Term& each : test->operands) add(each, window, keeps);
      return;
    }
    const bool is_guard = is_map(test, Op::LessThan) && is_number(test->operands[0], -1) &&
                          test->operands[1]->kind == Kind::Index;
    if (is_guard) index = assuming_not_negative(index, test->operands[1]->index[0]);
    if (keeps && !(is_guard && add_field({test->operands[1]->index[0], window})))
      other_tests.push_back(test);
  }

  bool add_field(const Addends& guard) {
    constexpr int64_t most_bits = 30;
    const int64_t low = guard.along.min(), high = guard.along.max();
    if (guard.both != 0 || guard.across == 0 || low < -INT16_MAX || high > INT16_MAX) return false;
    const auto top = static_cast<int64_t>(std::bit_ceil<uint64_t>(high - low + 1));
    const int64_t unit = int64_t{1} << std::bit_width<uint64_t>(passed);
    if (top * unit >= int64_t{1} << most_bits) return false;
    row_fields = row_fields + (max(min(guard.across + guard.neither + low, 0), -top) + top) * unit;
    place_fields = place_fields + (guard.along - low) * unit;
    passed += top * unit;
    return true;
  }
};

/// The element that has to lie in this row of a tile, for a thread to hold runs of `digits.vector`.
Expr element_in_row(const Expr& row, const Instruction::Side& side, const Digits& digits) {
  const int span = side.lanes * side.vector;
  const Expr lane = row / side.vector % side.lanes;
  const Expr point = row / span * side.vector + row % side.vector;
  return (point / digits.vector * side.lanes + lane) * digits.vector + point % digits.vector;
}

}  // namespace

void Emitter::gather(const Buffer& buffer, Scope* scope) {
  const Window& window = buffer.operand->window.value();
  const int producers = layout_.producer_warps * target_.lanes, step = unit_of(buffer.type);
  const int rows_apart = producers / units_in_row, across = buffer.across;
  const Expr unit = code_.named(thread_ % units_in_row, units_in_row);
  const Expr first_row = code_.named(thread_ % producers / units_in_row, rows_apart);
  const Parts parts(window);
  const Addends index(parts.index, window);
  const bool is_reordered = buffer.is_matrix() && nest_.axes[across].is_gathered &&
                            tiling_[across].vector != nest_.side(across).vector;

  Value wanted;
  std::map<int, Expr> at;
  const auto position = [&](int axis) {
    return at.contains(axis) ? at[axis] : axes_[axis].tile_start;
  };
  const auto value_of = [&](const Expr& e) { return code_.index(uniform(e, position)); };
  // Past a free axis's end anything will do, but a sum needs zeros.
  const auto place = [&](int axis, const Expr& offset, int size) {
    const Expr number = (axes_[axis].tile_start + offset) / size;
    const Expr end = nest_.axes[axis].extent / size;
    const auto exists = less(number, end);
    if (exists && nest_.axes[axis].folded) wanted = code_.infix(wanted, "&", *exists);
    at[axis] = size * code_.named(min(number, end - 1), end);
  };
  const auto place_row = [&](const Expr& number) {
    const Expr row = first_row + number * rows_apart;
    place(across, is_reordered ? element_in_row(row, nest_.side(across), tiling_[across]) : row, 1);
  };
  const DType offset_type = index_type(parts.index);
  const auto sum = [&](DType type, const Value& a, const Value& b) {
    return code_.infix(code_.convert(type, a), "+", code_.convert(type, b));
  };

  for (int panel = 0; panel < buffer.slot_bytes / buffer.pitch; panel++) {
    for (int number = 0; number * rows_apart < tiling_[across].tile(); number++) {
      wanted = code_.integer(DType::Bool, 1);
      place_row(number / units_in_row * units_in_row + unit);
      const auto of_row = [&](const Expr& e) {
        const Value owner = code_.integer(DType::I32, number % units_in_row);
        return code_.call("from_unit", index_type(uniform(e, position)),
                          {value_of(e), code_.index(unit), owner});
      };
      const Value row_offset = of_row(index.across);
      const Value row_fields = parts.passed != 0 ? of_row(parts.row_fields) : Value();

      wanted = code_.integer(DType::Bool, 1);
      place(buffer.along, (panel * units_in_row + unit) * step, step);
      place_row(number);
      for (const Term& test : parts.other_tests)
        wanted = code_.infix(wanted, "&", uniform(test, position));
      if (parts.passed != 0) {
        const Value passed = code_.integer(DType::I32, parts.passed);
        const Value fields = sum(DType::I32, row_fields, value_of(parts.place_fields));
        wanted = code_.infix(
            wanted, "&",
            code_.call("op_equal", DType::Bool, {code_.infix(fields, "&", passed), passed}));
      }
      const Value offset =
          sum(offset_type, row_offset, value_of(index.along + index.both + index.neither));
      code_.statement(scope, fmt::format("c{}.put({}, {}, p{} + {}, {}, {});", number_of(buffer),
                                         panel, number * rows_apart, window.access->id, offset.text,
                                         wanted.text, buffer.operand->rows_overlap));
    }
  }
}

}  // namespace snell
