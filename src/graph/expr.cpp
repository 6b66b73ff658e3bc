// Expressions as polynomials: construction, arithmetic, traversal and printing.
#include "graph/expr.hpp"

#include <algorithm>
#include <cmath>

namespace snell {

struct Dim::Sum {
  std::vector<Monomial> monomials;  // Sorted by hash; no coefficient is 0.
  int64_t min = 0, max = 0;
  Hash hash = 0;
};

namespace {

// Bounds saturate, and a saturated bound stays so.
int64_t saturate(__int128 x) {
  return static_cast<int64_t>(std::clamp<__int128>(x, -unbounded, unbounded));
}

int64_t add_bounds(int64_t a, int64_t b) {
  if (a == unbounded || a == -unbounded) return a;
  if (b == unbounded || b == -unbounded) return b;
  return saturate(static_cast<__int128>(a) + b);
}

int64_t last_index(const Expr& extent) {
  return std::max<int64_t>(add_bounds(extent.max(), -1), 0);
}

std::pair<int64_t, int64_t> bounds(const Monomial& monomial) {
  int64_t low = monomial.coefficient;
  int64_t high = low;
  for (const AtomPtr& atom : monomial.atoms) {
    const auto times = [](int64_t a, int64_t b) { return saturate(static_cast<__int128>(a) * b); };
    std::tie(low, high) = std::minmax({times(low, atom->min), times(low, atom->max),
                                       times(high, atom->min), times(high, atom->max)});
  }
  return {low, high};
}

/// A lower bound on a sum of products of sizes, for cases such as b * n - b >= 0 that bounding each
/// term separately misses. Write each size as its minimum plus an excess, and expand. If no product
/// of excesses has a negative coefficient, the sum is least where every size is at its minimum.
std::optional<int64_t> least_at_corner(const std::vector<Monomial>& sum) {
  const auto is_size = [](const AtomPtr& x) { return x->kind != Atom::Kind::Axis && x->min >= 0; };
  const auto of_sizes = [&](const Monomial& m) {
    return m.atoms.size() <= 6 && std::ranges::all_of(m.atoms, is_size);
  };
  if (std::ranges::none_of(sum, [](const Monomial& m) { return m.atoms.size() > 1; }) ||
      !std::ranges::all_of(sum, of_sizes))
    return std::nullopt;
  std::map<Hash, double> coefficients;  // By the hash of a product of excesses.
  for (const Monomial& monomial : sum) {
    for (size_t chosen = 0; chosen < size_t{1} << monomial.atoms.size(); chosen++) {
      Hash product = 0;
      auto coefficient = static_cast<double>(monomial.coefficient);
      for (size_t i = 0; i < monomial.atoms.size(); i++) {
        if (chosen >> i & 1) product = mix(product, monomial.atoms[i]->hash);
        if (!(chosen >> i & 1)) coefficient *= static_cast<double>(monomial.atoms[i]->min);
      }
      if (std::abs(coefficient) > 0x1p40) return std::nullopt;  // The sums must be exact.
      coefficients[product] += coefficient;
    }
  }
  const double corner = coefficients.extract(0).mapped();
  if (std::ranges::any_of(coefficients, [](const auto& entry) { return entry.second < 0; }))
    return std::nullopt;
  return static_cast<int64_t>(corner);
}

int64_t checked(__int128 x) {
  if (x != saturate(x)) fail("a size or an index does not fit in 64 bits");
  return static_cast<int64_t>(x);
}

std::optional<Expr> substitute_atom(const Atom& atom, const Replacement& replace) {
  if (atom.is_variable()) return replace(atom);
  const Expr a = substitute(atom.a, replace);
  const Expr b = substitute(atom.b, replace);
  if (a == atom.a && b == atom.b) return std::nullopt;
  return apply_atom(atom.kind, a, b);
}

}  // namespace

struct DimAccess {
  static const Dim::Sum* sum(const Expr& e) { return e.sum_.get(); }
  static int64_t offset(const Expr& e) { return e.offset_; }

  static Expr shifted(Expr e, int64_t by) {
    e.offset_ = checked(static_cast<__int128>(e.offset_) + by);
    return e;
  }

  static Expr make(std::vector<Monomial> parts, int64_t offset) {
    std::sort(parts.begin(), parts.end(),
              [](const auto& a, const auto& b) { return a.hash < b.hash; });
    Dim::Sum sum;
    for (Monomial& part : parts) {
      if (part.atoms.empty()) {
        offset = checked(static_cast<__int128>(offset) + part.coefficient);
      } else if (!sum.monomials.empty() && sum.monomials.back().hash == part.hash) {
        int64_t& total = sum.monomials.back().coefficient;
        total = checked(static_cast<__int128>(total) + part.coefficient);
      } else {
        sum.monomials.push_back(std::move(part));
      }
    }
    std::erase_if(sum.monomials, [](const Monomial& m) { return m.coefficient == 0; });
    for (const Monomial& monomial : sum.monomials) {
      const auto [low, high] = bounds(monomial);
      sum.min = add_bounds(sum.min, low);
      sum.max = add_bounds(sum.max, high);
      sum.hash = hash_of(sum.hash, monomial.hash, monomial.coefficient);
    }
    if (sum.min < 0) sum.min = least_at_corner(sum.monomials).value_or(sum.min);
    Expr result = offset;
    if (!sum.monomials.empty()) result.sum_ = std::make_shared<const Dim::Sum>(std::move(sum));
    return result;
  }
};

int64_t Dim::min() const { return sum_ ? add_bounds(sum_->min, offset_) : offset_; }
int64_t Dim::max() const { return sum_ ? add_bounds(sum_->max, offset_) : offset_; }

std::span<const Monomial> monomials(const Expr& e) {
  const auto* sum = DimAccess::sum(e);
  return sum ? std::span(sum->monomials) : std::span<const Monomial>();
}

int64_t offset_of(const Expr& e) { return DimAccess::offset(e); }

Hash hash(const Expr& e) {
  const auto* sum = DimAccess::sum(e);
  return mix(sum ? sum->hash : 0, offset_of(e));
}

Hash hash(std::span<const Expr> list) {
  Hash result = list.size();
  for (const Expr& e : list) result = mix(result, hash(e));
  return result;
}

Monomial make_monomial(int64_t coefficient, std::vector<AtomPtr> atoms) {
  std::sort(atoms.begin(), atoms.end(),
            [](const auto& a, const auto& b) { return a->hash < b->hash; });
  Hash result = 0;
  for (const AtomPtr& atom : atoms) result = mix(result, atom->hash);
  return {coefficient, std::move(atoms), result};
}

Expr to_expr(const Monomial& monomial) { return DimAccess::make({monomial}, 0); }
Expr to_expr(const AtomPtr& atom) { return to_expr(make_monomial(1, {atom})); }

Expr make_atom(Atom atom) {
  if (atom.min == atom.max) return atom.min;
  atom.hash =
      hash_of(atom.hash, atom.kind, atom.id, hash(atom.a), hash(atom.b), atom.min, atom.max);
  return to_expr(std::make_shared<const Atom>(std::move(atom)));
}

const Atom* as_atom(const Expr& e) {
  const auto parts = monomials(e);
  const bool single = parts.size() == 1 && offset_of(e) == 0 && parts[0].coefficient == 1;
  return single && parts[0].atoms.size() == 1 ? parts[0].atoms[0].get() : nullptr;
}

Expr make_symbol(int id, const std::string& name, int64_t min, int64_t max, int64_t typical) {
  return make_atom(
      {.kind = Atom::Kind::Symbol, .id = id, .a = typical, .min = min, .max = max, .name = name});
}

Expr make_axis(int id, const Expr& extent) {
  if (extent == 1) return 0;
  // An axis that may be empty has to stay a variable, or the loop over it would be lost.
  const int64_t last = std::max<int64_t>(last_index(extent), 1);
  return make_atom({.kind = Atom::Kind::Axis, .id = id, .a = extent, .max = last});
}

Expr make_loaded(std::shared_ptr<const void> term, Hash hash, const Expr& extent) {
  return make_atom({.kind = Atom::Kind::Loaded,
                    .a = extent,
                    .max = last_index(extent),
                    .hash = hash,
                    .term = std::move(term)});
}

std::vector<Expr> make_axes(const Shape& shape) {
  std::vector<Expr> axes;
  for (const Dim& extent : shape) axes.push_back(make_axis(static_cast<int>(axes.size()), extent));
  return axes;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (b.constant()) return DimAccess::shifted(a, offset_of(b));
  if (a.constant()) return DimAccess::shifted(b, offset_of(a));
  std::vector<Monomial> parts(monomials(a).begin(), monomials(a).end());
  parts.insert(parts.end(), monomials(b).begin(), monomials(b).end());
  return DimAccess::shifted(DimAccess::make(std::move(parts), offset_of(a)), offset_of(b));
}

Dim operator*(const Dim& a, const Dim& b) {
  const auto times = [](int64_t x, int64_t y) { return checked(static_cast<__int128>(x) * y); };
  if (a.constant() == 1) return b;
  if (b.constant() == 1) return a;
  std::vector<Monomial> parts;
  for (const Monomial& x : monomials(a)) {
    if (offset_of(b) != 0) parts.push_back({times(x.coefficient, offset_of(b)), x.atoms, x.hash});
    for (const Monomial& y : monomials(b)) {
      std::vector<AtomPtr> atoms = x.atoms;
      atoms.insert(atoms.end(), y.atoms.begin(), y.atoms.end());
      parts.push_back(make_monomial(times(x.coefficient, y.coefficient), std::move(atoms)));
    }
  }
  for (const Monomial& y : monomials(b)) {
    if (offset_of(a) != 0) parts.push_back({times(y.coefficient, offset_of(a)), y.atoms, y.hash});
  }
  return DimAccess::make(std::move(parts), times(offset_of(a), offset_of(b)));
}

Dim operator-(const Dim& a) { return a * -1; }
Dim operator-(const Dim& a, const Dim& b) { return a + -b; }
bool operator==(const Dim& a, const Dim& b) { return hash(a) == hash(b); }

Dim numel(const Shape& shape) {
  Dim count = 1;
  for (const Dim& extent : shape) count = count * extent;
  return count;
}

void for_each_atom(const Expr& e, const std::function<void(const AtomPtr&)>& visit) {
  for (const Monomial& monomial : monomials(e)) {
    for (const AtomPtr& atom : monomial.atoms) {
      visit(atom);
      if (atom->is_variable()) continue;
      for_each_atom(atom->a, visit);
      for_each_atom(atom->b, visit);
    }
  }
}

bool mentions(const Expr& e, const Expr& variable) {
  const Atom* wanted = as_atom(variable);
  bool found = false;
  if (wanted) for_each_atom(e, [&](const AtomPtr& atom) { found |= atom->hash == wanted->hash; });
  return found;
}

int64_t step_of(const Expr& index, const Expr& axis) {
  const auto moves = [&](const Monomial& monomial) { return mentions(to_expr(monomial), axis); };
  if (std::ranges::count_if(monomials(index), moves) != 1) return 0;
  const Monomial& moving = *std::ranges::find_if(monomials(index), moves);
  if (moving.atoms.size() != 1) return 0;
  const Atom& atom = *moving.atoms[0];
  if (atom.kind == Atom::Kind::Axis) return moving.coefficient;
  const bool clamps = atom.kind == Atom::Kind::Min || atom.kind == Atom::Kind::Max;
  if (!clamps || mentions(atom.a, axis) == mentions(atom.b, axis)) return 0;
  return moving.coefficient * step_of(mentions(atom.a, axis) ? atom.a : atom.b, axis);
}

Expr substitute(const Expr& e, const Replacement& replace) {
  std::vector<Monomial> parts;
  int64_t offset = offset_of(e);
  bool changed = false;
  for (const Monomial& monomial : monomials(e)) {
    Expr product = monomial.coefficient;
    std::vector<AtomPtr> kept;
    for (const AtomPtr& atom : monomial.atoms) {
      const auto replaced = substitute_atom(*atom, replace);
      if (replaced) product = product * *replaced;
      if (!replaced) kept.push_back(atom);
    }
    if (kept.size() == monomial.atoms.size()) {
      parts.push_back(monomial);
      continue;
    }
    changed = true;
    if (!kept.empty()) product = product * to_expr(make_monomial(1, std::move(kept)));
    parts.insert(parts.end(), monomials(product).begin(), monomials(product).end());
    offset = checked(static_cast<__int128>(offset) + offset_of(product));
  }
  return changed ? DimAccess::make(std::move(parts), offset) : e;
}

Expr AxisRenamer::operator()(const Expr& e) {
  if (e.constant()) return e;
  if (const auto found = sums_.find(hash(e)); found != sums_.end()) return found->second;
  std::vector<Monomial> parts;
  for (const Monomial& monomial : monomials(e)) {
    std::vector<AtomPtr> atoms;
    for (const AtomPtr& atom : monomial.atoms) atoms.push_back(renamed(atom));
    parts.push_back(make_monomial(monomial.coefficient, std::move(atoms)));
  }
  return sums_[hash(e)] = DimAccess::make(std::move(parts), offset_of(e));
}

AtomPtr AxisRenamer::renamed(const AtomPtr& atom) {
  if (atom->is_variable()) {
    const auto found = atom->kind == Atom::Kind::Axis ? axes_.find(atom->id) : axes_.end();
    return found == axes_.end() ? atom : monomials(found->second)[0].atoms[0];
  }
  if (const auto found = atoms_.find(atom->hash); found != atoms_.end()) return found->second;
  const Expr same_bounds =
      make_atom({atom->kind, atom->id, (*this)(atom->a), (*this)(atom->b), atom->min, atom->max});
  return atoms_[atom->hash] = monomials(same_bounds)[0].atoms[0];
}

int64_t evaluate(const Expr& e, const std::function<int64_t(const Atom&)>& variable) {
  int64_t sum = offset_of(e);
  for (const Monomial& monomial : monomials(e)) {
    int64_t product = monomial.coefficient;
    for (const AtomPtr& atom : monomial.atoms) {
      const int64_t value =
          atom->is_variable()
              ? variable(*atom)
              : apply_atom(atom->kind, evaluate(atom->a, variable), evaluate(atom->b, variable));
      product = checked(static_cast<__int128>(product) * value);
    }
    sum = checked(static_cast<__int128>(sum) + product);
  }
  return sum;
}

int64_t evaluate(const Expr& e, std::span<const int64_t> symbols) {
  return evaluate(e, [&](const Atom& symbol) { return symbols[symbol.id]; });
}

std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> symbols) {
  std::vector<int64_t> sizes;
  for (const Dim& extent : shape) sizes.push_back(evaluate(extent, symbols));
  return sizes;
}

int64_t typical(const Expr& e) {
  return evaluate(e, [](const Atom& symbol) { return offset_of(symbol.a); });
}

std::string to_string(const Expr& e, const std::function<std::string(const Atom&)>& name) {
  const auto operand = [&](const Expr& x) {
    return x.constant() || as_atom(x) ? to_string(x, name) : "(" + to_string(x, name) + ")";
  };
  const auto show = [&](const AtomPtr& atom) {
    using enum Atom::Kind;
    if (atom->is_variable()) return name(*atom);
    if (atom->kind == Div || atom->kind == Mod) {
      return fmt::format("({} {} {})", operand(atom->a), atom->kind == Div ? '/' : '%',
                         operand(atom->b));
    }
    return fmt::format("{}({}, {})", atom->kind == Min ? "min" : "max", to_string(atom->a, name),
                       to_string(atom->b, name));
  };
  std::string text;
  const auto append = [&](int64_t coefficient, const std::string& product) {
    text += text.empty() ? (coefficient < 0 ? "-" : "") : (coefficient < 0 ? " - " : " + ");
    const std::string size = std::to_string(std::abs(coefficient));
    text += product.empty() ? size : size == "1" ? product : size + "*" + product;
  };
  for (const Monomial& m : monomials(e)) append(m.coefficient, join(m.atoms, "*", show));
  if (offset_of(e) != 0 || text.empty()) append(offset_of(e), "");
  return text;
}

std::string Dim::str() const {
  return to_string(*this, [](const Atom& atom) {
    return atom.kind == Atom::Kind::Symbol ? atom.name : fmt::format("i{}", atom.id);
  });
}

std::vector<std::string> Dim::symbols() const {
  std::vector<std::string> names;
  for_each_atom(*this, [&](const AtomPtr& atom) {
    if (atom->kind == Atom::Kind::Symbol && std::ranges::count(names, atom->name) == 0)
      names.push_back(atom->name);
  });
  return names;
}

std::string to_string(const Shape& shape) {
  return "[" + join(shape, ", ", [](const Dim& extent) { return extent.str(); }) + "]";
}

}  // namespace snell
