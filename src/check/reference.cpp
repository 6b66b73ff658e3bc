#include "check/reference.hpp"

#include <algorithm>
#include <cmath>
#include <random>

namespace snell {
namespace {

/// A store as two terms over its free axes: the offset that it writes, and the final value there.
struct Written {
  Term offset, value;
  Term chain;  ///< The fold in `value`, if the kernel must accumulate it sequentially.
};

/// The term with a bounded fold in place of each scan.
Term without_scans(const Term& term) {
  return rewrite(term, [](const Term& t, Rewriter& self) {
    if (t->kind != Kind::Scan) return t->has_scans ? self.descend(t) : t;
    const Expr &own = t->index[0], other = make_axis(fresh_id(t), extent_of(own));
    Loop loop(other, {member(t->op, substitute(t->operands[0], {{id_of(own), other}}))});
    if (is_reversed(t)) loop.begin = index_term(own);
    if (!is_reversed(t)) loop.end = index_term(own + 1);
    return pick(close(loop), 0);
  });
}

Written written_by(const Kernel& kernel, const Term& given) {
  const Term store = without_scans(given);
  const Param& param = kernel.params[store->id];
  const std::vector<Expr> index(store->index.begin(), store->index.end() - 1);
  const Term offset = index_term(flatten(index, param.shape));
  const Term &value = store->operands[0], &guard = store->operands[1];
  const Term old = cast(store->type, load(store->id, param.type, index));
  const Expr& ordered = store->index.back();
  const auto select = [](const Term& condition, const Term& yes, const Term& no) {
    return map(Op::Select, {condition, yes, no});
  };
  if (ordered.constant()) {
    return {offset,
            select(guard, store->write == Write::Add ? map(store->op, {old, value}) : value, old)};
  }

  // Only stores along the ordered axis can write the same element.
  const Expr other = make_axis(fresh_id(store), extent_of(ordered));
  const auto at = [&](const Term& term, const Expr& position) {
    return substitute(term, {{id_of(ordered), position}});
  };
  const Term hits = map(Op::And, {at(guard, other), map(Op::Equal, {at(offset, other), offset})});
  if (store->write == Write::Add) {
    const Term nothing = literal(store->type, identity(store->op, store->type));
    const Term start = select(map(Op::LessThan, {index_term(other), index_term(1)}), old, nothing);
    const Term total =
        fold(store->op, other, map(store->op, {start, select(hits, at(value, other), nothing)}));
    return {offset, total, total};
  }
  const Term last = fold(Op::Max, other, select(hits, index_term(other), index_term(-1)));
  return {offset, select(map(Op::LessThan, {last, index_term(0)}), old,
                         at(value, clamped(last, extent_of(ordered))))};
}

/// Evaluates some or all of what one store writes, a piece of its last axis at a time.
class StoreSampler {
 public:
  StoreSampler(TermRunner& runner, const Term& store, Written written,
               const std::vector<int64_t>& symbols, const Effort& effort)
      : runner_(runner),
        axes_(store->axes),
        written_(std::move(written)),
        effort_(effort),
        random_(mix(effort.seed, store->hash)) {
    double count = 1;
    for (const Expr& axis : axes_)
      count *= static_cast<double>(extents_.emplace_back(evaluate(extent_of(axis), symbols)));
    if (count == 0) return;
    if (axes_.empty()) {
      evaluate_piece(0, 1);
    } else if (count <= static_cast<double>(effort.results) &&
               runner.repetition().work(written_.value, axes_) <= effort.work) {
      evaluate_all(0);
    } else {
      evaluate_some();
    }
  }

  std::map<int64_t, Versions> values;  ///< By offset.

 private:
  void evaluate_piece(int64_t first, int64_t count) {
    const Expr axis = axes_.empty() ? Expr(0) : axes_.back();
    const std::vector<Versions> offsets = runner_.run(written_.offset, axis, first, count);
    const std::vector<Versions> results = runner_.run(written_.value, axis, first, count);
    for (int64_t i = 0; i < count; i++) {
      if (all_equal(offsets[i])) values.emplace_hint(values.end(), offsets[i][0].bits, results[i]);
    }
  }

  void evaluate_all(size_t depth) {
    const bool is_last = depth + 1 == axes_.size();
    for (int64_t i = 0; i < extents_[depth]; i += is_last ? TermRunner::chunk : 1) {
      runner_.bind(axes_[depth], i);
      is_last ? evaluate_piece(i, std::min(TermRunner::chunk, extents_[depth] - i))
              : evaluate_all(depth + 1);
    }
  }

  /// The position for sample `number`: the last, then the first, then random with a bias to the
  /// ends.
  int64_t position(int64_t number, int64_t extent) {
    const uint64_t kind = number < 2 ? number : random_() % 8;
    return kind == 0 ? extent - 1 : kind == 1 ? 0 : static_cast<int64_t>(random_() % extent);
  }

  void evaluate_some() {
    constexpr double least_pieces = 64;
    Repetition& repetition = runner_.repetition();
    const double first = repetition.work(written_.value);
    const double further = repetition.work(written_.value, std::span(axes_).last(1)) /
                           static_cast<double>(extents_.back());
    const double affordable =
        std::min(effort_.work / further, static_cast<double>(effort_.results));
    const auto length = static_cast<int64_t>(
        std::clamp(affordable / least_pieces, 1.0,
                   static_cast<double>(std::min(TermRunner::chunk, extents_.back()))));
    double limit = INFINITY;
    for (int64_t number = 0;
         number < 2 || (number * length < effort_.results && runner_.work() < limit); number++) {
      // If one result alone exceeds the budget, move only along the last axis, where neighbours
      // mostly share their inner folds.
      const bool stays = number > 0 && first > effort_.work && further < first / 2;
      for (size_t i = 0; i + 1 < axes_.size() && !stays; i++)
        runner_.bind(axes_[i], position(number, extents_[i]));
      evaluate_piece(position(number, extents_.back() - length + 1), length);
      if (number == 0) limit = runner_.work() + effort_.work;
    }
  }

  TermRunner& runner_;
  std::vector<Expr> axes_;
  std::vector<int64_t> extents_;
  Written written_;
  Effort effort_;
  std::mt19937_64 random_;
};

bool has_long_sums(const Kernel& kernel) {
  return kernel.root->height > 0 || kernel.root->has_scans ||
         std::ranges::any_of(kernel.root->operands,
                             [](const Term& x) { return !x->index.back().constant(); });
}

/// The relative error that is always allowed, since rewritten terms round other values.
double least_tolerance(const Kernel& kernel) {
  bool only_f64 = true;
  walk(kernel.root, [&](const Term& t) {
    only_f64 &= t->kind == Kind::Load || !is_float(t->type) || t->type == DType::F64;
    return only_f64;
  });
  return only_f64 ? 1e-10 : has_long_sums(kernel) ? 1e-4 : 1e-5;
}

double median_of(std::vector<double> values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

double work_for_one_result(const Kernel& kernel, std::vector<int64_t> periods,
                           const std::vector<int64_t>& symbols) {
  Repetition repetition(kernel, std::move(periods), symbols);
  double work = 0;
  for (const Term& store : kernel.root->operands)
    work += repetition.work(written_by(kernel, store).value);
  return work;
}

Reference::Reference(const Kernel& kernel, std::span<Elements> tensors,
                     const std::vector<int64_t>& symbols, const Target& target,
                     const Effort& effort, const Tick& tick)
    : kernel_(kernel) {
  TermRunner runner(kernel, tensors, symbols, target, tick);
  std::vector<Term> stores = kernel.root->operands;
  std::ranges::sort(stores, {}, &TermNode::id);
  for (const Term& store : stores) {
    const Written written = written_by(kernel, store);
    // A scatter accumulates in memory, where equal addends all round the same way. So its error
    // grows linearly with the length.
    if (written.chain) runner.add_chain(written.chain, kernel.params[store->id].type);
    add_samples(store->id, StoreSampler(runner, store, written, symbols, effort).values,
                effort.only_accurate);
  }
}

void Reference::add_samples(int param, const std::map<int64_t, Versions>& values,
                            bool only_accurate) {
  const DType type = kernel_.params[param].type;
  if (!is_float(type)) {
    for (const auto& [offset, versions] : values) {
      if (all_equal(versions)) samples_.push_back({param, offset, fit(type, versions[0])});
    }
    return;
  }
  const Rounding rounding = rounding_of(type);
  const double relative = least_tolerance(kernel_) + 2 * rounding.unit;
  const double absolute = std::max(rounding.smallest, type == DType::F64 ? 0 : 0x1p-126);
  const auto tolerance_of = [&](const Versions& x) {
    return spread_factor * spread_of(x) + relative * std::abs(x[0].real()) + absolute;
  };
  std::vector<double> sizes, tolerances;
  for (const auto& [offset, versions] : values) {
    found_nan_ |= std::isnan(versions[0].real());
    if (!std::isfinite(spread_of(versions))) continue;
    sizes.push_back(std::abs(versions[0].real()));
    tolerances.push_back(tolerance_of(versions));
  }
  double& mean_size = mean_sizes_[param];
  for (const double size : sizes) mean_size += size / static_cast<double>(sizes.size());
  // One result's seven perturbed versions may lie close together by chance, so no tolerance is less
  // than the median over all results.
  const double usual_size = median_of(sizes), usual_tolerance = median_of(tolerances);
  const bool may_skip_terms = has_long_sums(kernel_);

  for (const auto& [offset, versions] : values) {
    const double value = versions[0].real();
    if (!std::isfinite(value)) {
      const auto is_nan = [](Scalar x) { return std::isnan(x.real()); };
      // A masked-out term may contribute nothing even beside a NaN.
      const bool is_certain = std::isnan(value)
                                  ? std::ranges::all_of(versions, is_nan) && !may_skip_terms
                                  : all_equal(versions);
      if (is_certain && !only_accurate)
        samples_.push_back({param, offset, make_scalar(type, value), absolute});
      continue;
    }
    // Skip a result that may overflow in the terms' own types: a correct kernel may or may not
    // overflow.
    const double spread = spread_of(versions);
    const double tolerance = std::max(tolerance_of(versions), usual_tolerance);
    if (std::isnan(spread) || std::isinf(make_scalar(type, std::abs(value) + tolerance).real()))
      continue;
    if (!only_accurate || spread <= 0.1 * (std::abs(value) + usual_size))
      samples_.push_back({param, offset, make_scalar(type, value), tolerance});
  }
}

Reference::Verdict Reference::judge(std::span<const Scalar> got) const {
  const bool regroups = has_long_sums(kernel_);
  Verdict verdict;
  double farthest = 1;
  for (size_t i = 0; i < samples_.size(); i++) {
    const Sample& sample = samples_[i];
    if (got[i] == sample.value) continue;
    double excess = INFINITY, deviation = 1;
    if (is_float(kernel_.params[sample.param].type)) {
      const double value = sample.value.real();
      // A reassociated sum may give NaN for an infinity: from 0 times infinity, or from infinities
      // of both signs.
      if (std::isnan(got[i].real()) && (std::isnan(value) || (std::isinf(value) && regroups)))
        continue;
      if (const double error = std::abs(got[i].real() - value); std::isfinite(error)) {
        excess = error / sample.tolerance;
        deviation = error / (std::abs(value) + mean_sizes_.at(sample.param) + sample.tolerance);
      }
    }
    verdict.deviation = std::max(verdict.deviation, std::min(deviation, 1.0));
    if (excess > farthest) std::tie(farthest, verdict.wrong) = std::pair(excess, i);
  }
  return verdict;
}

}  // namespace snell
