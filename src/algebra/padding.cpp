// pad: a fold reads overlapping windows of a tensor, with a fill value where they pass its edges.
// Earlier stages store the tensor with its border, so that the fold's loads need no masks and no
// clamps, and neighbouring results share them.
#include <algorithm>
#include <numeric>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

/// A sum of axes, such as an output's place plus a tap's, that the mask holds between two bounds.
struct Coordinate {
  Expr sum;
  Expr least, extent;  ///< Of the values that the sum takes.
  Expr begin, end;     ///< Where the mask holds, counted from the least.
  Expr solved;         ///< An axis of the sum whose coefficient is 1 or −1.
};

/// Adds what `guard` ≥ 0 says to the coordinates. False if it is not of their kind.
bool add_guard(const Expr& guard, std::vector<Coordinate>& coordinates) {
  Expr sum, solved;
  for (const Monomial& monomial : monomials(guard)) {
    if (index_term(to_expr(monomial))->axes.empty()) continue;
    if (monomial.atoms.size() > 1 || monomial.atoms[0]->kind != Atom::Kind::Axis) return false;
    sum = sum + to_expr(monomial);
    const Expr axis = to_expr(monomial.atoms[0]);
    if (std::abs(monomial.coefficient) == 1 && (solved == 0 || id_of(axis) > id_of(solved)))
      solved = axis;
  }
  if (solved == 0) return false;
  // The sum grows with its first axis, which is the result's.
  const Term term = index_term(sum);
  const bool is_upper = slope(term, term->axes[0]) < 0;
  const Expr rest = guard - sum;
  sum = is_upper ? -sum : sum;
  auto own = std::ranges::find(coordinates, sum, &Coordinate::sum);
  if (own == coordinates.end()) {
    Coordinate added{sum, 0, 1, 0, 0, solved};
    for (const Monomial& monomial : monomials(sum)) {
      const Expr reach = monomial.coefficient * (monomial.atoms[0]->a - 1);
      added.extent = added.extent + (monomial.coefficient < 0 ? -reach : reach);
      added.least = added.least + (monomial.coefficient < 0 ? reach : 0);
    }
    added.end = added.extent;
    own = coordinates.insert(own, added);
  }
  if (is_upper) own->end = min(own->end, rest + 1 - own->least);
  if (!is_upper) own->begin = max(own->begin, -rest - own->least);
  return true;
}

bool add_guards(const Term& condition, std::vector<Coordinate>& coordinates) {
  const std::vector<Term>& x = condition->operands;
  if (is_map(condition, Op::And))
    return add_guards(x[0], coordinates) && add_guards(x[1], coordinates);
  return is_map(condition, Op::LessThan) && is_number(x[0], -1) && x[1]->kind == Kind::Index &&
         add_guard(x[1]->index[0], coordinates);
}

class Padder {
 public:
  explicit Padder(Form& form) : form_(form) {}

  std::vector<Term> stages;

  /// With `down_first`, a fold takes the elements in the order of memory, except that it goes down
  /// a window's columns and not along its rows.
  Term run(const Term& stage, bool down_first) {
    return rewrite(stage, [&](const Term& t, Rewriter& self) {
      const auto plain = t->height == 1 ? as_plain(t, first_id) : std::nullopt;
      if (!plain) return t->height > 0 ? self.descend(t) : t;
      std::vector<Expr> digits = digits_of(plain->body, plain->axis, first_id + 1);
      const Term masked = with_digits(plain->body, plain->axis, digits);
      const Term body = rewrite(masked, [&](const Term& part, Rewriter& inner) {
        const Term copy = is_map(part, Op::Select) ? padded(part) : nullptr;
        return copy ? copy : inner.descend(part);
      });
      if (down_first && !same(body, masked)) {
        std::ranges::stable_sort(digits, std::greater(),
                                 [&](const Expr& x) { return distance_along(body, x); });
        const auto slides = [&](const Expr& digit) { return mentions(sliding_, digit); };
        if (digits.size() > 1 && slides(digits.back()) && slides(digits.end()[-2]))
          std::swap(digits.back(), digits.end()[-2]);
      }
      return same(body, masked)
                 ? t
                 : fold(plain->op, plain->axis, without_digits(body, plain->axis, digits));
    });
  }

 private:
  static constexpr int first_id = 500;  // Above the axis ids that a Rewriter uses.
  static constexpr int first_coordinate = 600;

  /// The term with `places[i]`, counted from the least, for the sum of coordinate i.
  static Term at_places(Term term, const std::vector<Coordinate>& coordinates,
                        const std::vector<Expr>& places) {
    for (size_t i = 0; i < places.size(); i++) {
      const Coordinate& own = coordinates[i];
      const int64_t sign = slope(index_term(own.sum), own.solved).value_or(1);
      term = substitute(
          term, {{id_of(own.solved), own.solved + sign * (places[i] + own.least - own.sum)}});
    }
    return term;
  }

  /// How far apart in memory the largest load's elements are along the axis, away from the edges.
  int64_t distance_along(const Term& value, const Expr& axis) const {
    const Term largest = std::ranges::max(parts_of(value, Kind::Load), {}, [&](const Term& x) {
      return typical_elements(form_.params[x->id]);
    });
    const auto offset = [&](int64_t step) {
      return evaluate(largest->index[0], [&](const Atom& atom) -> int64_t {
        if (atom.kind != Atom::Kind::Axis)
          return atom.kind == Atom::Kind::Symbol ? offset_of(atom.a) : 0;
        return (typical(atom.a) - 1) / 2 + (atom.id == id_of(axis) ? step : 0);
      });
    };
    return std::abs(offset(1) - offset(0));
  }

  /// A load of the stored Select, or null if it is not a window with a border.
  Term padded(const Term& select) {
    const Term &inside = select->operands[1], &fill = select->operands[2];
    std::vector<Coordinate> coordinates;
    if (fill->kind != Kind::Literal || parts_of(inside, Kind::Load).empty() ||
        !add_guards(select->operands[0], coordinates))
      return nullptr;
    std::vector<Expr> whole, interior;
    for (const Coordinate& own : coordinates) {
      const int id = first_coordinate + static_cast<int>(whole.size());
      if (own.extent.max() < 2 || (own.end - own.begin).min() < 1) return nullptr;
      whole.push_back(make_axis(id, own.extent));
      interior.push_back(make_axis(id, own.end - own.begin) + own.begin);
    }
    // The value must depend on the coordinates' axes only through their sums.
    const Term everywhere = at_places(select, coordinates, whole);
    for (const Coordinate& own : coordinates) {
      if (std::ranges::any_of(everywhere->axes,
                              [&](const Expr& x) { return mentions(own.sum, x); }))
        return nullptr;
    }
    if (2 * volume(everywhere) > volume(select)) return nullptr;

    // The copy has the tensor's own order. Along its last axis, elements that are a stride of the
    // window apart become adjacent.
    std::vector<Expr> axes = everywhere->axes;
    std::ranges::stable_sort(axes, std::greater(),
                             [&](const Expr& x) { return distance_along(everywhere, x); });
    const auto number_of = [&](const Expr& axis) {
      return std::ranges::find(whole, axis) - whole.begin();
    };
    int64_t stride = 1;
    if (const auto last = number_of(axes.back()); last < std::ssize(whole)) {
      const Term sum = index_term(coordinates[last].sum);
      stride = slope(sum, sum->axes[0]).value_or(1);
    }
    Shape shape = extents_of(axes);
    shape.back() = ceil_div(shape.back(), stride);
    shape.insert(shape.end() - 1, stride);
    const auto offset = [&](const std::vector<Expr>& places) {
      std::vector<Expr> index;
      for (const Expr& axis : axes)
        index.push_back(number_of(axis) < std::ssize(whole) ? places[number_of(axis)] : axis);
      index.insert(index.end() - 1, index.back() % stride);
      index.back() = index.back() / stride;
      return flatten(index, shape);
    };

    const Term value = at_places(inside, coordinates, interior);
    const auto copy_to = [&](int param) {
      return renumber(group({store(param, {offset(interior)}, value)}));
    };
    const auto [entry, is_new] =
        stored_.try_emplace(mix(copy_to(0)->hash, fill->hash), form_.params.size());
    if (is_new) {
      form_.params.push_back({select->type, shape});
      stages.push_back(group({store(entry->second, {make_axis(0, numel(shape))}, fill)}));
      stages.push_back(copy_to(entry->second));
    }
    std::vector<Expr> places;
    for (const Coordinate& own : coordinates) places.push_back(own.sum - own.least);
    sliding_ = std::accumulate(places.begin(), places.end(), Expr());
    return load(entry->second, select->type, {offset(places)});
  }

  Form& form_;
  Expr sliding_;  ///< Has the axes that move the last window that was padded.
  std::map<Hash, int> stored_;
};

}  // namespace

std::vector<Form> store_with_borders(const Form& form, const Derivation& derivation) {
  Form padded = form;
  Padder padder(padded);
  const auto in_order = [&](bool down_first) {
    padded.stages = {padder.run(form.stages[0], down_first)};
    return padded;
  };
  // Where SIMD lanes run along a row, only the results above each other can share loads.
  const Form direct = in_order(true);
  if (padder.stages.empty()) return {};
  std::vector<Form> forms = {apply_replacing_rules(direct, derivation)};
  if (derivation.kernel.operands) {
    const Form along_rows = apply_replacing_rules(in_order(false), derivation);
    std::ranges::move(packed_forms(along_rows, nullptr, derivation.target),
                      std::back_inserter(forms));
  }
  for (Form& each : forms) {
    each.stages.insert(each.stages.begin(), padder.stages.begin(), padder.stages.end());
    each.matrix_rows.clear();
  }
  return forms;
}

}  // namespace snell
