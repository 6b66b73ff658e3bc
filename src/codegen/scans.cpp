// A scan of a tile, digit by digit: a chain through adjacent registers, shuffles across lanes, a
// chain through the runs of registers, a table for the warps, and a total that the loop carries.
#include "codegen/emitter.hpp"

namespace snell {

/// `a` and then `b`. Where a product keeps what rounding has lost, that is Graillat's method.
Emitter::Total Emitter::combine(const Nest::Scan& scan, const Total& a, const Total& b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  const DType type = scan.term->type;
  const Value both = code_.apply(scan.term->op, type, {a[0], b[0]});
  if (scan.words == 1) return {both};
  const Value negated = code_.infix(both, "*", code_.literal(type, Scalar::from_real(-1)));
  Value lost = code_.call("multiply_add", type, {a[0], b[0], negated});
  if (a.size() > 1) lost = code_.call("multiply_add", type, {a[1], b[0], lost});
  if (b.size() > 1) lost = code_.call("multiply_add", type, {a[0], b[1], lost});
  return {both, lost};
}

/// The total with all of the scan's words. An empty one becomes the identity.
Emitter::Total Emitter::completed(const Nest::Scan& scan, Total total) {
  const DType type = scan.term->type;
  if (total.empty()) total = {code_.literal(type, identity(scan.term->op, type))};
  total.resize(scan.words, code_.literal(type, {}));
  return total;
}

Emitter::Total Emitter::choose(const Nest::Scan& scan, const Value& condition, const Total& yes,
                               const Total& no) {
  Total chosen = completed(scan, yes);
  const Total other = completed(scan, no);
  for (size_t word = 0; word < chosen.size(); word++)
    chosen[word] = code_.apply(Op::Select, scan.term->type, {condition, chosen[word], other[word]});
  return chosen;
}

/// Leaves the total of all the lanes in each, and returns that of the lanes before it.
Emitter::Total Emitter::scan_lanes(const Nest::Scan& scan, Total& total) {
  const int axis = scan.axis;
  const Expr lane = is_simd(only(axis)) ? simd_lane_ : axes_[axis].lane;
  Total before;
  for (int distance = 1; distance < tiling_[axis].lanes; distance *= 2) {
    const Expr side = lane / distance % 2;
    const Value is_first = less(is_reversed(scan.term) ? 1 - side : side, 1).value_or(Value());
    Total other;
    for (const Value& word : total)
      other.push_back(code_.swap_lanes(word, distance * layout_.strides[axis].lane));
    before = choose(scan, is_first, before, combine(scan, other, before));
    // Of two equal zeros a maximum keeps the later one, whatever their signs.
    total = scan.term->op == Op::Max && is_float(scan.term->type)
                ? combine(scan, choose(scan, is_first, total, other),
                          choose(scan, is_first, other, total))
                : combine(scan, total, other);
  }
  return before;
}

/// A table has a column for each warp along the axis, and in it a total for each row of the tile.
Value Emitter::total_address(const Nest::Scan& scan, const Expr& warp, const Point& row, int word) {
  Expr place = warp;
  for_each_axis(scan.rows,
                [&](int axis) { place = place * tiling_[axis].tile() + in_tile(axis, row); });
  const auto bytes = static_cast<int64_t>(size_of(scan.term->type));
  return shared_address(scan.term->type,
                        layout_.scan_tables.at(&scan) + (place * scan.words + word) * bytes);
}

Emitter::ScannedRow Emitter::scan_row(const Nest::Scan& scan, Point point) {
  const Term& term = scan.term;
  const Digits& digits = tiling_[scan.axis];
  const int run = digits.lanes > 1 ? digits.vector : digits.points();
  ScannedRow row;
  for (int first = 0; first < digits.points(); first += run) {
    ScannedRun& own = row.runs.emplace_back();
    Total total;
    for (int i = first; i < first + run; i++) {
      point[scan.axis] = is_reversed(term) ? digits.points() - 1 - i : i;
      Value element = value(term->operands[0], point);
      if (is_simd(nest_.span(term).tile)) element = code_.broadcast(element);
      // In a forward scan, what lies past the end comes after every element that is stored.
      if (const auto exists = is_reversed(term) ? in_range(scan.axis, point) : std::nullopt)
        element = code_.apply(Op::Select, term->type, {*exists, element, completed(scan, {})[0]});
      total = combine(scan, total, {element});
      own.prefixes.emplace_back(point, total[0]);
    }
    own.before = combine(scan, row.total, scan_lanes(scan, total));
    row.total = combine(scan, row.total, total);
  }
  return row;
}

void Emitter::scan_in_warps(const Nest::Scan& scan, Scope* scope) {
  for_each_point(scan.rows, origin(), [&](const Point& point) {
    const ScannedRow& row = scanned_[key(scan.term->hash, scan.rows, point)] =
        scan_row(scan, point);
    if (tiling_[scan.axis].warps == 1) return;
    const Total total = completed(scan, row.total);
    for (int word = 0; word < scan.words; word++) {
      code_.statement(
          scope, leads(scan.rows, scan.rows | only(scan.axis)),
          store_elements(total_address(scan, axes_[scan.axis].warp, point, word), {total[word]}));
    }
  });
}

/// Sets `total` to that of all the warps, and returns that of the warps before this one.
Emitter::Total Emitter::scan_warps(const Nest::Scan& scan, const Point& row, Total& total,
                                   Scope* scope) {
  const int warps = tiling_[scan.axis].warps;
  const DType type = scan.term->type;
  const auto in_turn = [&](const Expr& warp) {
    return is_reversed(scan.term) ? warps - 1 - warp : warp;
  };
  Total before;
  total = {};
  for (int turn = 0; turn < warps; turn++) {
    if (turn > 0) {
      const auto is_earlier = less(in_turn(axes_[scan.axis].warp), turn);
      before = choose(scan, is_earlier.value_or(Value()), before, total);
    }
    Total part;
    for (int word = 0; word < scan.words; word++) {
      const Value address = total_address(scan, in_turn(turn), row, word);
      part.push_back(
          code_.snapshot(scope, type, false, code_.syntax().load(name_of(type), address.text)));
    }
    total = combine(scan, total, part);
  }
  return before;
}

/// Adds a tile's total to the one that the loop of `scope` carries, and returns that of the earlier
/// tiles. A sum of floats also carries what rounding has lost (Kahan).
Emitter::Total Emitter::scan_tiles(const Nest::Scan& scan, const Total& tile, Scope* scope) {
  const DType type = scan.term->type;
  const bool sums_floats = scan.term->op == Op::Add && is_float(type), simd = tile[0].simd;
  Total start = completed(scan, {});
  if (sums_floats) start.push_back(start[0]);
  Total variables, before;
  for (const Value& word : start) {
    variables.push_back(code_.snapshot(scope->parent, type, simd,
                                       (simd ? code_.broadcast(word) : word).text, true));
    before.push_back(code_.snapshot(scope, type, simd, variables.back().text));
  }
  Total after;
  if (sums_floats) {
    const Value addend = code_.infix(tile[0], "+", before[1]);
    after = {code_.infix(before[0], "+", addend)};
    after.push_back(code_.call("lost_by_adding", type, {before[0], addend, after[0]}));
  } else {
    after = combine(scan, before, tile);
  }
  for (size_t word = 0; word < after.size(); word++)
    code_.statement(scope, fmt::format("{} = {};", variables[word].text, after[word].text));
  before.resize(scan.words);
  return before;
}

void Emitter::finish_scan(const Nest::Scan& scan, bool carries, Scope* scope) {
  const Term& term = scan.term;
  for_each_point(scan.rows, origin(), [&](const Point& point) {
    ScannedRow& row = scanned_.at(key(term->hash, scan.rows, point));
    Total earlier;
    if (tiling_[scan.axis].warps > 1) earlier = scan_warps(scan, point, row.total, scope);
    if (carries) earlier = combine(scan, scan_tiles(scan, row.total, scope), earlier);
    for (const ScannedRun& run : row.runs) {
      Total start = combine(scan, earlier, run.before);
      if (start.size() > 1)
        start[0] = code_.infix(start[0], "+", code_.call("correction", term->type, {start[1]}));
      for (const auto& [at, prefix] : run.prefixes) {
        values_[key(term->hash, nest_.span(term).tile, at)] =
            start.empty() ? prefix : code_.apply(term->op, term->type, {start[0], prefix});
      }
    }
  });
}

}  // namespace snell
