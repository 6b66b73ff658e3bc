#include "search/reference.hpp"

#include <algorithm>
#include <cmath>

#include "algebra/contraction.hpp"
#include "algebra/evaluate.hpp"
#include "runtime/system.hpp"
#include "search/moves.hpp"

namespace snell {
namespace {

/// A prime, so that no two rows of a tensor are alike.
constexpr int64_t period = 65521;
constexpr size_t most_copied = 16 << 20;
constexpr int most_samples = 64;
constexpr double sampling_seconds = 0.15;
constexpr double longest_sample_seconds = 10;

void randomise(Operand& operand, uint64_t seed, double least) {
  const int64_t count = std::min(operand.count, period);
  operand.pattern.resize(count * size_of(operand.type));
  for (int64_t i = 0; i < count; i++) {
    const Hash bits = hash_of(seed, i);
    const double real = least + (1 - least) * static_cast<double>(bits >> 11) * 0x1p-53;
    const Scalar whole{static_cast<int64_t>(operand.type == DType::Bool ? bits & 1 : bits)};
    write_element(
        operand.type, operand.pattern.data(), i,
        is_float(operand.type) ? make_scalar(operand.type, real) : fit(operand.type, whole));
  }
}

Operand::Use use_of_output(const Term& store, int64_t count, std::span<const int64_t> symbols) {
  const bool once_each = store->write == Write::Scan ||
                         (store->write == Write::Set && store->loaded.empty() &&
                          store->index.back().constant() && is_number(store->operands[1], 1));
  int64_t stores = 1;
  for (const Expr& axis : store->axes) stores *= evaluate(extent_of(axis), symbols);
  return once_each && stores >= count ? Operand::Use::Filled : Operand::Use::Updated;
}

/// Evaluates some of what one store of a kernel writes.
class Sampler {
 public:
  Sampler(const Kernel& kernel, const Term& store, std::span<const Operand> operands,
          const std::vector<int64_t>& symbols, const Tick& tick)
      : store_(store),
        output_(operands[store->id]),
        random_(kernel.hash),
        evaluator_(symbols,
                   [this, operands, &tick](const Term& load, std::span<const int64_t> index) {
                     if (++loads_ % 4096 == 0) tick();
                     if (loads_ % 4096 == 0 && watch_.seconds() > longest_sample_seconds)
                       fail("its reference takes too long");
                     return operands[load->id].at(offset(load->id, index));
                   }) {
    for (const Param& param : kernel.params) shapes_.push_back(evaluate(param.shape, symbols));
    if (std::ranges::any_of(
            store_->axes, [&](const Expr& axis) { return evaluator_.value(extent_of(axis)) == 0; }))
      return;
    std::span<const Expr> moving = store_->axes;
    double first_seconds = 0;
    for (int number = 0; number < most_samples &&
                         (number < 2 || watch_.seconds() < first_seconds + sampling_seconds);
         number++) {
      if (number == 1) first_seconds = watch_.seconds();
      // Neighbours along the last axis mostly share their inner folds.
      if (first_seconds > sampling_seconds && moving.size() > 1) moving = moving.last(1);
      for (const Expr& axis : moving)
        evaluator_.bind(axis, position(number, evaluator_.value(extent_of(axis))));
      follow_order(number);
    }
  }

  std::map<int64_t, Scalar> values;  ///< By offset.

 private:
  /// The last corner, the first, and then anywhere with a liking for edges.
  int64_t position(int number, int64_t extent) {
    const size_t kind = number < 2 ? number : draw(random_, 8);
    return kind == 0 ? extent - 1 : kind == 1 ? 0 : static_cast<int64_t>(draw(random_, extent));
  }

  int64_t offset(int param, std::span<const int64_t> index) const {
    int64_t result = 0;
    for (size_t axis = 0; axis < index.size(); axis++)
      result = result * shapes_[param][axis] + index[axis];
    return result;
  }

  int64_t destination() {
    std::vector<int64_t> index;
    for (const Expr& e : std::span(store_->index).first(store_->index.size() - 1))
      index.push_back(evaluator_.value(e));
    return offset(store_->id, index);
  }

  /// Only stores along the ordered axis can bear on the same element.
  void follow_order(int number) {
    const Expr& ordered = store_->index.back();
    const int64_t length = ordered.constant() ? 1 : evaluator_.value(extent_of(ordered));
    const auto go_to = [&](int64_t step) {
      if (!ordered.constant()) evaluator_.bind(ordered, step);
    };
    const int64_t chosen = position(number, length);
    go_to(chosen);
    const int64_t wanted = destination();
    const bool scans = store_->write == Write::Scan;
    const DType type = store_->type;
    Scalar total = scans ? identity(store_->op, type) : output_.at(wanted);
    for (int64_t step = 0; step < (scans ? chosen + 1 : length); step++) {
      go_to(step);
      if (!scans && (destination() != wanted || evaluator_.value(store_->operands[1]).bits == 0))
        continue;
      const Scalar pair[] = {total, evaluator_.value(store_->operands[0])};
      total = store_->write == Write::Set ? pair[1] : apply(store_->op, type, type, pair);
    }
    values[wanted] = fit(output_.type, total);
  }

  Term store_;
  const Operand& output_;
  Random random_;
  Stopwatch watch_;
  int64_t loads_ = 0;
  std::vector<std::vector<int64_t>> shapes_;
  Evaluator evaluator_;
};

}  // namespace

Setup make_setup(const Plan& plan, const Step& step, std::vector<int64_t> symbols, Backend& backend,
                 const std::vector<void*>& addresses) {
  const auto lasts = [](const Slot& slot) {
    return slot.param.constant || slot.kind == Slot::Kind::State || slot.kind == Slot::Kind::Input;
  };
  double lasting_bytes = 0;
  for (const Slot& slot : plan.slots) lasting_bytes += lasts(slot) ? typical_bytes(slot.param) : 0;
  Setup setup{.symbols = std::move(symbols)};
  for (const auto& kernel : step.kernels) {
    for (size_t param = 0; param < kernel->params.size(); param++) {
      const int id = step.slots[setup.operands.size()];
      const DType type = kernel->params[param].type;
      Operand& operand = setup.operands.emplace_back(Operand{type});
      operand.count =
          static_cast<int64_t>(bytes_of(kernel->params[param], setup.symbols) / size_of(type));
      if (lasts(plan.slots[id]) && lasting_bytes > backend.target().cache_bytes &&
          operand.bytes() > 64)
        operand.use = Operand::Use::ReadCold;
      const auto store = std::ranges::find(kernel->root->operands, param, &TermNode::id);
      const bool is_output = store != kernel->root->operands.end();
      if (is_output) operand.use = use_of_output(*store, operand.count, setup.symbols);
      // Some bytes are exponents, which at random would overflow.
      const bool are_codes = size_of(type) == 1 && type != DType::Bool;
      if (is_float(type) || is_output || (!are_codes && operand.bytes() > most_copied)) {
        randomise(operand, setup.operands.size(), -1);
      } else {
        operand.pattern.resize(std::min<size_t>(operand.bytes(), are_codes ? period : most_copied));
        backend.copy(operand.pattern.data(), addresses[id], operand.pattern.size());
      }
    }
  }
  return setup;
}

Reference::Reference(const Step& step, Setup& setup, const Tick& tick) {
  size_t first = 0;
  for (const auto& kernel : step.kernels) {
    const std::span<Operand> operands =
        std::span(setup.operands).subspan(first, kernel->params.size());
    const std::vector<Term>& stores = kernel->root->operands;
    std::vector<std::map<int64_t, Scalar>> values;
    const auto has_nan = [&] {
      bool found = false;
      values.clear();
      for (const Term& store : stores) {
        values.push_back(Sampler(*kernel, store, operands, setup.symbols, tick).values);
        for (const auto& [offset, value] : values.back())
          found |= is_float(operands[store->id].type) && std::isnan(value.real());
      }
      return found;
    };
    // A logarithm or a root of negative data would leave nothing to compare.
    if (has_nan()) {
      for (size_t i = 0; i < operands.size(); i++) {
        if (is_float(operands[i].type)) randomise(operands[i], first + i, 0.1);
      }
      has_nan();
    }
    for (size_t k = 0; k < stores.size(); k++) {
      Operand& output = operands[stores[k]->id];
      Sample& sample = samples_.emplace_back(Sample{output.type, kernel});
      for (const auto& [offset, value] : values[k]) {
        output.probes.push_back(offset);
        sample.values.push_back(value);
      }
    }
    first += operands.size();
  }
}

double Reference::deviation(const std::vector<Scalar>& probed) const {
  double worst = 0;
  size_t next = 0;
  for (const auto& [type, kernel, values] : samples_) {
    double typical_size = 0;
    for (const Scalar value : values) {
      const double size = std::abs(to_double(type, value));
      typical_size += std::isfinite(size) ? size / static_cast<double>(values.size()) : 0;
    }
    for (const Scalar value : values) {
      const Scalar got = probed.at(next++);
      if (got == value ||
          (is_float(type) &&
           (got.real() == value.real() || (std::isnan(got.real()) && std::isnan(value.real())))))
        continue;
      const double error = is_float(type) ? std::abs(got.real() - value.real()) /
                                                (std::abs(value.real()) + typical_size + 1e-30)
                                          : 1;
      worst = std::max(worst, error < 1 ? error : 1);
    }
  }
  return worst;
}

double Reference::tolerance(const Target& target) const {
  double loosest = 0;
  const auto allow = [&](DType type) {
    loosest = std::max(loosest, is_byte_float(type)   ? 0x1p-2
                                : type == DType::BF16 ? 0x1p-6
                                : type == DType::F16  ? 0x1p-9
                                : type == DType::F32  ? 1e-4
                                                      : 1e-10);
  };
  for (const Sample& sample : samples_) {
    allow(sample.type);
    const std::optional<DType> operands = sample.kernel->operands;
    // TF32 has the digits of an f16.
    if (operands && target.matrix.takes(*operands))
      allow(operands == DType::BF16 ? DType::BF16 : DType::F16);
    for (const Param& param : sample.kernel->params) {
      if (operands && is_byte_float(param.type) && target.matrix.takes(param.type))
        allow(DType::BF16);
      const int digits =
          is_integer(param.type) && size_of(param.type) == 1 ? target.dots.digits : 0;
      if (digits > 0) loosest = std::max(loosest, digits == 1 ? 0x1p-4 : 0x1p-9);
    }
  }
  return loosest;
}

}  // namespace snell
