#include "check/term_runner.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include "algebra/rules.hpp"

namespace snell {
namespace {

/// A value at each position of a chunk.
struct Column {
  std::vector<Scalar> exact;       ///< The f64 values; only one if it is the same at all positions.
  std::vector<Versions> versions;  ///< Only if `is_rounded`.
  bool is_rounded = false;         ///< Whether any other version differs from the first.

  Scalar first(size_t i) const { return exact[exact.size() > 1 ? i : 0]; }
  Versions all(size_t i) const {
    return is_rounded ? versions[exact.size() > 1 ? i : 0] : all_versions(first(i));
  }
  void set_exact(const auto& value_at) {
    is_rounded = false;
    for (size_t i = 0; i < exact.size(); i++) exact[i] = value_at(i);
  }
  void set_versions(const auto& versions_at) {
    is_rounded = false;
    versions.resize(exact.size());
    for (size_t i = 0; i < exact.size(); i++) {
      versions[i] = versions_at(i);
      exact[i] = versions[i][0];
      is_rounded = is_rounded || !all_equal(versions[i]);
    }
  }
};

/// Whether the term may be a quantised weight, which can be packed in words of any size.
bool converts_loaded_integers(const Term& term) {
  const auto is_load = [](const Term& t) { return t->kind == Kind::Load && is_integer(t->type); };
  return any_part(term, [&](const Term& t) {
    return is_map(t, Op::Cast) && is_float(t->type) && is_integer(t->operands[0]->type) &&
           any_part(t, is_load);
  });
}

// Indices wrap around on overflow, since a masked-out position may compute anything.
constexpr auto index_sum = [](uint64_t a, uint64_t b) { return static_cast<int64_t>(a + b); };
constexpr auto index_product = [](uint64_t a, uint64_t b) { return static_cast<int64_t>(a * b); };

std::vector<int64_t> periods_of(std::span<const Elements> tensors) {
  std::vector<int64_t> periods;
  for (const Elements& tensor : tensors) periods.push_back(tensor.period());
  return periods;
}

}  // namespace

AllowedRounding::AllowedRounding(const Kernel& kernel, const Target& target) {
  if (target.dots.exist && target.dots.digits > 0) levels = target.dots.digits == 1 ? 127 : 16256;
  const Instruction* instruction = permitted_instruction(kernel, target);
  if (!instruction || instruction->operand == DType::F64) return;
  operands = rounding_of(instruction->operand);
  // TF32 has as many significant bits as f16.
  operands->unit = std::max(operands->unit, rounding_of(DType::F16).unit);
  const auto in_bytes = [&](const Param& param) {
    return is_byte_float(param.type) && target.instruction_for(param.type);
  };
  sum_bias = std::ranges::any_of(kernel.params, in_bytes) ? 0x1p-10 : 0x1p-13;
}

/// A term compiled to a list of operations, each of which computes a column of values along one
/// axis. A fold inside the term is one operation, with a block of its own.
class TermRunner::Block {
 public:
  struct Node {
    std::function<void(Column&)> compute;
    bool varies = false;  ///< Whether it varies along the block's axis.
    int64_t stamp = -1;   ///< Identifies the chunk that `column` was computed for.
    Column column;
  };

  Block(TermRunner& runner, Expr axis) : runner_(runner), axis_(std::move(axis)) {}

  /// Forgets all columns, since the other axes have moved.
  void restart() { restarted_ = ++stamp_; }
  void go_to(int64_t first, int64_t count) {
    first_ = first;
    count_ = count;
    stamp_++;
  }

  const Column& column(Node& node) {
    if (node.varies ? node.stamp == stamp_ : node.stamp >= restarted_) return node.column;
    node.stamp = stamp_;
    node.column.exact.resize(node.varies ? count_ : 1);
    node.compute(node.column);
    runner_.work_ += static_cast<double>(node.column.exact.size());
    return node.column;
  }

  Node& add(const Term& term) {
    Node*& known = by_hash_[term->hash];
    if (!known) known = &add_new(term);
    return *known;
  }

  /// An addend of a sum, with its factors rounded as matrix instructions may round them.
  Node& add_product(const Term& term, const Rounding& rounding) {
    if (!is_map(term, Op::Mul)) return add_rounded(add(term), rounding);
    return add_map(term, {&add_rounded(add(term->operands[0]), rounding),
                          &add_rounded(add(term->operands[1]), rounding)});
  }

 private:
  Node& add_node(bool varies, std::function<void(Column&)> compute) {
    return nodes_.emplace_back(Node{std::move(compute), varies});
  }

  Node& add_constant(Scalar value) {
    return add_node(false, [value](Column& y) { y.exact[0] = value; });
  }

  Node& add_new(const Term& term) {
    if (term->kind == Kind::Literal) return add_constant(term->value);
    if (term->kind == Kind::Index) return add_index(term->index[0]);
    if (term->kind == Kind::Load) return add_load(term);
    if (term->kind == Kind::Pick) return add_fold(term);
    ensure(term->kind == Kind::Map, "a kernel's terms have been rewritten before their check");
    std::vector<Node*> operands;
    for (const Term& operand : term->operands) operands.push_back(&add(operand));
    return term->op == Op::Select ? add_select(*operands[0], *operands[1], *operands[2])
                                  : add_map(term, operands);
  }

  /// An exact function of two nodes.
  Node& add_exact(Node& a, Node& b, const auto& function) {
    return add_node(a.varies || b.varies, [this, &a, &b, function](Column& y) {
      const Column &left = column(a), &right = column(b);
      if (!left.is_rounded && !right.is_rounded)
        return y.set_exact([&](size_t i) { return function(left.first(i), right.first(i)); });
      y.set_versions([&](size_t i) {
        Versions result = left.all(i);
        std::ranges::transform(result, right.all(i), result.begin(), function);
        return result;
      });
    });
  }

  Node& add_index(const auto& function, Node& a, Node& b) {
    return add_exact(a, b, [=](Scalar x, Scalar y) { return Scalar{function(x.bits, y.bits)}; });
  }

  Node& add_index(Atom::Kind kind, Node& a, Node& b) {
    const bool divides = kind == Atom::Kind::Div || kind == Atom::Kind::Mod;
    return add_index(
        [=](int64_t x, int64_t y) { return divides && y <= 0 ? 0 : apply_atom(kind, x, y); }, a, b);
  }

  Node& add_axis(const Expr& axis) {
    if (axis == axis_) {
      return add_node(true, [this](Column& y) {
        y.set_exact([&](size_t i) { return Scalar{first_ + static_cast<int64_t>(i)}; });
      });
    }
    const int64_t* position = &runner_.positions_[id_of(axis)];
    return add_node(false, [position](Column& y) { y.exact[0] = {*position}; });
  }

  Node& add_atom(const AtomPtr& atom) {
    using enum Atom::Kind;
    if (atom->kind == Symbol) return add_constant({runner_.symbols_[atom->id]});
    if (atom->kind == Axis) return add_axis(to_expr(atom));
    if (atom->kind != Loaded) return add_index(atom->kind, add_index(atom->a), add_index(atom->b));
    Node& at_most_last = add_index(Min, add(term_of(*atom)), add_index(atom->a - 1));
    return add_index(Max, at_most_last, add_index(0));
  }

  Node& add_index(const Expr& e) {
    Node*& known = by_index_[hash(e)];
    if (known) return *known;
    std::vector<Node*> parts;
    if (offset_of(e) != 0 || e.constant()) parts.push_back(&add_constant({offset_of(e)}));
    for (const Monomial& monomial : monomials(e)) {
      Node* part = monomial.coefficient == 1 ? nullptr : &add_index(monomial.coefficient);
      for (const AtomPtr& atom : monomial.atoms)
        part = part ? &add_index(index_product, *part, add_atom(atom)) : &add_atom(atom);
      parts.push_back(part);
    }
    // What is the same for the whole chunk is added up first, and so only once.
    std::ranges::stable_sort(parts, {}, &Node::varies);
    for (Node* part : parts) known = known ? &add_index(index_sum, *known, *part) : part;
    return *known;
  }

  Node& add_load(const Term& term) {
    Node& offset = add_index(flatten(term->index, runner_.kernel_.params[term->id].shape));
    Elements* tensor = &runner_.tensors_[term->id];
    return add_exact(offset, offset, [tensor](Scalar at, Scalar) { return tensor->at(at.bits); });
  }

  Node& add_fold(const Term& pick) {
    Fold* fold = &runner_.fold_for(pick);
    const bool varies = depends_on(pick, axis_);
    int64_t* position = varies ? &runner_.positions_[id_of(axis_)] : nullptr;
    return add_node(varies, [this, fold, position](Column& y) {
      y.set_versions([&](size_t i) {
        if (position) *position = first_ + static_cast<int64_t>(i);
        return runner_.run_fold(*fold);
      });
    });
  }

  /// A branch that no position in the chunk selects is not computed, which skips masked folds.
  Node& add_select(Node& condition, Node& yes, Node& no) {
    return add_node(condition.varies || yes.varies || no.varies, [&, this](Column& y) {
      const Column& holds = column(condition);
      const auto needs = [&](bool side) {
        return holds.is_rounded || std::ranges::any_of(holds.exact, [&](Scalar each) {
                 return (each.bits != 0) == side;
               });
      };
      const Column &a = column(needs(true) ? yes : no), &b = column(needs(false) ? no : yes);
      if (!holds.is_rounded && !a.is_rounded && !b.is_rounded)
        return y.set_exact([&](size_t i) { return (holds.first(i).bits ? a : b).first(i); });
      y.set_versions([&](size_t i) {
        const Versions which = holds.all(i), other = b.all(i);
        Versions result = a.all(i);
        for (int v = 0; v < version_count; v++) result[v] = which[v].bits ? result[v] : other[v];
        return result;
      });
    });
  }

  Node& add_rounded(Node& x, const Rounding& rounding) {
    return add_node(x.varies, [this, &x, rounding](Column& y) {
      const Column& source = column(x);
      y.set_versions([&](size_t i) {
        Versions value = source.all(i);
        rounding.disturb(value, true);
        return value;
      });
    });
  }

  /// How the result of `op` is rounded. Nothing if it is exact, or if `op` is itself a rounding.
  std::optional<Rounding> rounding_after(Op op, DType type) const {
    if (!is_float(type) || !info(op).continuous || op == Op::Max) return std::nullopt;
    Rounding rounding = rounding_of(type);
    if (op != Op::Add && op != Op::Mul) rounding.unit *= 2;
    if (op == Op::Exp2 && type == DType::F32) rounding.smallest = 0x1p-125;
    if (op == Op::Tanh && runner_.allowed_.operands) rounding.unit = 0x1p-11;
    return rounding;
  }

  Node& add_map(const Term& term, const std::vector<Node*>& operands) {
    const Op op = term->op;
    const DType type = term->type, from = term->operands.back()->type;
    if (op == Op::Cast && is_float(from) && is_float(type) && size_of(from) < size_of(type))
      return *operands[0];
    const std::optional<Rounding> rounding = rounding_after(op, type);
    const bool is_basic = is_float(type) && (op == Op::Add || op == Op::Mul);
    const bool may_be_exact =
        is_basic || (!rounding && !(op == Op::Cast && is_float(from) && is_integer(type)));
    const size_t count = operands.size();
    Node &a = *operands.front(), &b = *operands.back();
    ensure(count <= 2, "a kernel's terms have been rewritten before their check");
    return add_node(a.varies || b.varies, [=, this, &a, &b](Column& y) {
      const Column &left = column(a), &right = column(b);
      const auto basic = [op](Scalar p, Scalar q) {
        return Scalar::from_real(op == Op::Add ? p.real() + q.real() : p.real() * q.real());
      };
      if (may_be_exact && !left.is_rounded && !right.is_rounded) {
        y.set_exact([&](size_t i) {
          const Scalar x[] = {left.first(i), right.first(i)};
          return is_basic ? basic(x[0], x[1]) : apply(op, type, from, std::span(x, count));
        });
        const auto is_exact = [&](Scalar x) { return rounding->is_exact(x.real()); };
        if (!rounding || std::ranges::all_of(y.exact, is_exact)) return;
      }
      y.set_versions([&](size_t i) {
        Versions x[] = {left.all(i), right.all(i)};
        for (int v = 0; is_basic && v < version_count; v++) x[0][v] = basic(x[0][v], x[1][v]);
        if (!is_basic) x[0] = apply_to_versions(op, type, from, x, count);
        if (rounding) rounding->disturb(x[0], is_basic);
        return x[0];
      });
    });
  }

  TermRunner& runner_;
  Expr axis_;
  std::deque<Node> nodes_;
  std::unordered_map<Hash, Node*> by_hash_, by_index_;
  int64_t first_ = 0, count_ = 0, stamp_ = 0, restarted_ = 0;
};

struct TermRunner::Fold {
  Fold(TermRunner& runner, Term pick)
      : term(std::move(pick)), block(runner, term->operands[0]->index[0]) {}

  /// Calls `visit` for each chunk of the range, with its length and how often each of its
  /// positions recurs in the range.
  void for_each_chunk(int64_t from, int64_t to, const auto& visit) {
    const int64_t stop = period > 0 ? std::min(to, from + period) : to;
    for (int64_t first = from; first < stop; first += chunk) {
      const int64_t count = std::min(chunk, stop - first);
      block.go_to(first, count);
      visit(count, [&](int64_t i) { return period > 0 ? (to - 1 - first - i) / period + 1 : 1; });
    }
  }

  Term term;
  Op op = Op::Add;
  Block block;
  Block::Node *begin = nullptr, *end = nullptr, *body = nullptr;
  /// Each factor that may be small integers, with the product of the others.
  std::vector<std::pair<Block::Node*, Block::Node*>> quantised;
  int64_t extent = 0, period = 0;
  std::vector<std::pair<const int64_t*, int64_t>> outer;  ///< Each free axis's position and period.
  std::unordered_map<Hash, Versions> results;             ///< Memoised by those positions.
};

TermRunner::TermRunner(const Kernel& kernel, std::span<Elements> tensors,
                       std::vector<int64_t> symbols, const Target& target, const Tick& tick)
    : kernel_(kernel),
      tensors_(tensors),
      symbols_(std::move(symbols)),
      allowed_(kernel, target),
      tick_(tick),
      repetition_(kernel, periods_of(tensors), symbols_) {}

TermRunner::~TermRunner() = default;

TermRunner::Fold& TermRunner::fold_for(const Term& pick) {
  std::unique_ptr<Fold>& known = folds_[pick->hash];
  if (known) return *known;
  Fold& fold = *(known = std::make_unique<Fold>(*this, pick));
  const Term& loop = pick->operands[0];
  const Expr& axis = loop->index[0];
  const Term& member = loop->operands[2 + pick->id];
  const Term& body = member->operands[0];
  const bool may_be_product = member->op == Op::Add && member->type == DType::F32;
  fold.op = member->op;
  fold.begin = &fold.block.add(loop->operands[0]);
  fold.end = &fold.block.add(loop->operands[1]);
  fold.body = may_be_product && allowed_.operands
                  ? &fold.block.add_product(body, *allowed_.operands)
                  : &fold.block.add(body);
  const std::vector<Term> parts =
      may_be_product && allowed_.levels > 0 ? factors(body) : std::vector<Term>();
  for (size_t i = 0; parts.size() > 1 && i < parts.size(); i++) {
    if (!depends_on(parts[i], axis) || !converts_loaded_integers(parts[i])) continue;
    std::vector<Term> others = parts;
    others.erase(others.begin() + static_cast<ptrdiff_t>(i));
    fold.quantised.emplace_back(&fold.block.add(parts[i]),
                                &fold.block.add(product(DType::F32, others)));
  }
  fold.extent = evaluate(extent_of(axis), symbols_);
  fold.period = repetition_.period(body, axis);
  for (const Expr& free : pick->axes)
    fold.outer.emplace_back(&positions_[id_of(free)], repetition_.period(pick, free));
  return fold;
}

Versions TermRunner::add_floats(Fold& fold, int64_t begin, int64_t end) {
  UnorderedSum sum;
  fold.for_each_chunk(begin, end, [&](int64_t count, const auto& recurrences) {
    const Column& terms = fold.block.column(*fold.body);
    for (int64_t i = 0; i < count; i++) {
      const auto times = static_cast<double>(recurrences(i));
      terms.is_rounded ? sum.add(terms.all(i), times) : sum.add(terms.first(i).real(), times);
    }
    // Each version rounds the activations to a grid of its own, a little coarser than a kernel's.
    for (const auto& [codes, activations] : fold.quantised) {
      const Column &weights = fold.block.column(*codes), &x = fold.block.column(*activations);
      double peak = 0x1p-100;
      for (const Scalar each : x.exact) peak = std::max(peak, std::abs(each.real()));
      for (int v = 1; v < version_count; v++) {
        const double step = peak / allowed_.levels * (1 + v / 16.0);
        for (int64_t i = 0; i < count; i++) {
          const double error = std::rint(x.first(i).real() / step) * step - x.first(i).real();
          sum.add_error(v, static_cast<double>(recurrences(i)) * weights.first(i).real() * error);
        }
      }
    }
    sum.end_block();
    tick_();
  });
  // The error of a blocked summation is a few roundings of the sum of the addends' magnitudes.
  constexpr double roundings_in_levels = 8;
  const Rounding rounding = rounding_of(fold.term->type);
  double error = rounding.unit * std::clamp(sum.count() - 1, 0.0, roundings_in_levels);
  if (const auto chain = chains_.find(fold.term->hash); chain != chains_.end()) {
    const double roundings = std::max(sum.count() - 1, 0.0);
    error = std::max(error, rounding_of(chain->second).unit * roundings / 4);
  }
  return sum.finish(rounding, error, allowed_.sum_bias);
}

Versions TermRunner::run_fold(Fold& fold) {
  constexpr size_t most_remembered = 1 << 18;
  Hash place = 0;
  for (const auto& [position, period] : fold.outer)
    place = mix(place, period > 0 ? *position % period : *position);
  if (const auto found = fold.results.find(place); found != fold.results.end())
    return found->second;

  // An enclosing fold's axis may have the same id, so its position is saved and restored.
  int64_t& position = positions_[id_of(fold.term->operands[0]->index[0])];
  const int64_t enclosing = position;
  fold.block.restart();
  const int64_t begin = std::max<int64_t>(fold.block.column(*fold.begin).first(0).bits, 0);
  const int64_t end = std::min(fold.block.column(*fold.end).first(0).bits, fold.extent);
  const DType type = fold.term->type;
  Versions total = all_versions(identity(fold.op, type));
  if (fold.op == Op::Add && is_float(type)) {
    total = add_floats(fold, begin, end);
  } else {
    bool is_rounded = false;
    const auto combine = [&](const Versions& term, uint64_t copies) {
      for (int v = 0; v < (is_rounded ? version_count : 1); v++) {
        const Scalar pair[] = {total[v], {static_cast<int64_t>(copies * term[v].bits)}};
        total[v] = apply(fold.op, type, type, pair);
      }
    };
    const bool multiplies_floats = fold.op == Op::Mul && is_float(type);
    fold.for_each_chunk(begin, end, [&](int64_t count, const auto& recurrences) {
      const Column& terms = fold.block.column(*fold.body);
      if (!is_rounded) total = all_versions(total[0]);
      is_rounded = is_rounded || terms.is_rounded || multiplies_floats;
      for (int64_t i = 0; i < count; i++) {
        const int64_t times = fold.op == Op::Max ? 1 : recurrences(i);
        for (int64_t done = 0; done < times; done += fold.op == Op::Add ? times : 1) {
          combine(terms.all(i), fold.op == Op::Add ? times : 1);
          if (multiplies_floats) rounding_of(type).disturb(total, true);
        }
      }
      tick_();
    });
    if (!is_rounded) total = all_versions(total[0]);
  }
  position = enclosing;
  if (fold.results.size() == most_remembered) fold.results.clear();
  return fold.results[place] = total;
}

std::vector<Versions> TermRunner::run(const Term& term, const Expr& axis, int64_t first,
                                      int64_t count) {
  std::unique_ptr<Block>& block = roots_[hash(axis)];
  if (!block) block = std::make_unique<Block>(*this, axis);
  block->restart();
  block->go_to(first, count);
  const Column& column = block->column(block->add(term));
  std::vector<Versions> values;
  for (int64_t i = 0; i < count; i++) values.push_back(column.all(i));
  tick_();
  return values;
}

}  // namespace snell
