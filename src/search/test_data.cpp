#include "search/test_data.hpp"

#include <algorithm>
#include <cmath>

namespace snell {
namespace {

/// The lengths that a pattern may have, the usual one first. They are primes, so that no two
/// neighbouring rows of a tensor are alike.
constexpr int64_t pattern_lengths[] = {65521, 4093, 251, 61, 13, 3};
constexpr size_t most_copied = 16 << 20;

int64_t pattern_length(const Operand& operand) {
  return static_cast<int64_t>(operand.pattern.size() / size_of(operand.type));
}

/// Fills the pattern with values that are uniform between `least` and `most`. If the two are equal,
/// integers get random bits instead.
void randomise(Operand& operand, uint64_t seed, double least, double most) {
  const int64_t count =
      operand.pattern.empty() ? operand.count : std::min(operand.count, pattern_length(operand));
  operand.pattern.resize(std::min(count, pattern_lengths[0]) * size_of(operand.type));
  for (int64_t i = 0; i < pattern_length(operand); i++) {
    const Hash bits = hash_of(seed, i);
    const double real = least + (most - least) * static_cast<double>(bits >> 11) * 0x1p-53;
    const Scalar whole{static_cast<int64_t>(operand.type == DType::Bool ? bits & 1 : bits)};
    const bool in_range = is_float(operand.type) || least < most;
    write_element(operand.type, operand.pattern.data(), i,
                  in_range ? make_scalar(operand.type, real) : fit(operand.type, whole));
  }
}

bool may_be_index(const Param& param) {
  return !param.constant && is_integer(param.type) && size_of(param.type) >= 4;
}

/// Indices that reach past the first tile of most loops, and repeat among themselves.
void randomise_integers(Operand& operand, uint64_t seed, const Param& param) {
  constexpr double largest_index = 1000;
  randomise(operand, seed, 0, may_be_index(param) ? largest_index : 0);
}

Operand::Use use_of_output(const Term& store, int64_t count, std::span<const int64_t> symbols) {
  const bool once_each = store->write == Write::Set && store->loaded.empty() &&
                         store->index.back().constant() && is_number(store->operands[1], 1);
  int64_t stores = 1;
  for (const Expr& axis : store->axes) stores *= evaluate(extent_of(axis), symbols);
  return once_each && stores >= count ? Operand::Use::Filled : Operand::Use::Updated;
}

bool is_written(const Operand& operand) {
  return operand.use == Operand::Use::Filled || operand.use == Operand::Use::Updated;
}

/// What a kernel does with a parameter.
struct Role {
  const Param* param = nullptr;
  bool in_fold = false;    ///< Whether its kernel has a fold.
  bool is_summed = false;  ///< Whether it varies along a fold's axis, unlike a scale.
};

std::vector<Role> roles_in(const Step& step) {
  std::vector<Role> roles;
  for (const auto& kernel : step.kernels) {
    const size_t first = roles.size();
    for (const Param& param : kernel->params) roles.push_back({&param, kernel->root->height > 0});
    for (const Term& load : parts_of(kernel->root, Kind::Load))
      roles[first + load->id].is_summed |= !load->axes.empty() && id_of(load->axes[0]) < 0;
  }
  return roles;
}

/// The bounds of the floats that are summed, and of the other floats.
struct Ranges {
  const char* name;
  std::pair<double, double> summed, others;
};

constexpr Ranges hard_ranges[] = {
    {"values near 1e5", {1e5 - 1, 1e5 + 1}, {1e5 - 1, 1e5 + 1}},
    {"constant rows", {100.1, 100.1}, {0.1, 1}},
    {"values near 1e25", {1e24, 1e25}, {1e24, 1e25}},
    {"values near 1e-25", {1e-26, 1e-25}, {1e-26, 1e-25}},
    {"values near 1e25 with scales near 1e-25", {1e24, 1e25}, {1e-26, 1e-25}},
    {"values near 1e-25 with scales near 1e25", {1e-26, 1e-25}, {1e24, 1e25}},
};

/// Scales one of those bounds down for a half type, which has fewer digits or less range.
double within_type(double bound, DType type) {
  if (size_of(type) == 2 && std::abs(bound - 1e5) <= 1) return bound - 1e5 + 100;
  return type == DType::F16 && (bound > 1e20 || bound < 1e-20) ? std::pow(bound, 0.16) : bound;
}

}  // namespace

Setup make_setup(const Plan& plan, const Step& step, std::vector<int64_t> symbols, Backend& backend,
                 const std::vector<void*>& addresses) {
  const auto outlives_run = [](const Slot& slot) {
    return slot.param.constant || slot.kind == Slot::Kind::State || slot.kind == Slot::Kind::Input;
  };
  double resident_bytes = 0;
  for (const Slot& slot : plan.slots)
    resident_bytes += outlives_run(slot) ? typical_bytes(slot.param) : 0;
  Setup setup{.symbols = std::move(symbols)};
  for (const auto& kernel : step.kernels) {
    for (size_t param = 0; param < kernel->params.size(); param++) {
      const int id = step.slots[setup.operands.size()];
      const DType type = kernel->params[param].type;
      Operand& operand = setup.operands.emplace_back(Operand{type});
      operand.count =
          static_cast<int64_t>(bytes_of(kernel->params[param], setup.symbols) / size_of(type));
      if (outlives_run(plan.slots[id]) && resident_bytes > backend.target().cache_bytes &&
          operand.bytes() > 64)
        operand.use = Operand::Use::ReadCold;
      const auto store = std::ranges::find(kernel->root->operands, param, &TermNode::id);
      const bool is_output = store != kernel->root->operands.end();
      if (is_output) operand.use = use_of_output(*store, operand.count, setup.symbols);
      // Quantised weights are copied: some of their bytes are exponents, and random ones would
      // overflow.
      const bool is_quantised = size_of(type) == 1 && type != DType::Bool;
      if (is_float(type)) {
        randomise(operand, setup.operands.size(), -1, 1);
      } else if (!addresses[id]) {
        randomise_integers(operand, setup.operands.size(), kernel->params[param]);
      } else if (is_output || (!is_quantised && operand.bytes() > most_copied)) {
        randomise(operand, setup.operands.size(), 0, 0);
      } else {
        operand.pattern.resize(
            std::min<size_t>(operand.bytes(), is_quantised ? pattern_lengths[0] : most_copied));
        backend.copy(operand.pattern.data(), addresses[id], operand.pattern.size());
      }
    }
  }
  return setup;
}

void make_positive(Setup& setup, size_t first, size_t count) {
  for (size_t i = first; i < first + count; i++) {
    if (is_float(setup.operands[i].type)) randomise(setup.operands[i], i, 0.1, 1);
  }
}

void repeat_to_save_work(Setup& setup, const Step& step, double most_work) {
  size_t first = 0;
  for (const auto& kernel : step.kernels) {
    const std::span<Operand> operands =
        std::span(setup.operands).subspan(first, kernel->params.size());
    first += operands.size();
    const auto work_within = [&](int64_t length) {
      std::vector<int64_t> periods;
      for (const Operand& operand : operands)
        periods.push_back(std::min(pattern_length(operand), length));
      return work_for_one_result(*kernel, periods, setup.symbols);
    };
    int64_t chosen = INT64_MAX;
    double work = work_within(chosen);
    for (const int64_t length : pattern_lengths) {
      if (work <= most_work) break;
      if (const double less = work_within(length); less < work / 2)
        std::tie(chosen, work) = std::pair(length, less);
    }
    for (Operand& operand : operands)
      operand.pattern.resize(std::min(pattern_length(operand), chosen) * size_of(operand.type));
  }
}

std::vector<HardCase> make_hard_cases(const Setup& setup, const Step& step) {
  const std::vector<Role> roles = roles_in(step);
  std::vector<HardCase> list;
  const auto add = [&](const char* name, const auto& change) {
    Setup changed = setup;
    for (size_t i = 0; i < roles.size(); i++) {
      if (!roles[i].param->constant && !is_written(changed.operands[i]))
        change(changed.operands[i], i);
    }
    const auto has_these_values = [&](const Setup& other) {
      return std::ranges::equal(changed.operands, other.operands, {}, &Operand::pattern,
                                &Operand::pattern);
    };
    if (!has_these_values(setup) && std::ranges::none_of(list, has_these_values, &HardCase::setup))
      list.push_back({name, std::move(changed)});
  };
  // Only folds are rewritten in ways that change what is rounded.
  for (const Ranges& ranges : hard_ranges) {
    add(ranges.name, [&](Operand& operand, size_t i) {
      if (!roles[i].in_fold || !is_float(operand.type) || is_byte_float(operand.type)) return;
      const auto [least, most] = roles[i].is_summed ? ranges.summed : ranges.others;
      randomise(operand, i, within_type(least, operand.type), within_type(most, operand.type));
    });
  }
  add("other indices and masks", [&](Operand& operand, size_t i) {
    if (operand.type == DType::Bool || may_be_index(*roles[i].param))
      randomise_integers(operand, i, *roles[i].param);
  });
  return list;
}

Reference choose_probes(Setup& setup, size_t first, const Kernel& kernel, const Target& target,
                        const Effort& effort, const Tick& tick) {
  const std::span<Operand> operands =
      std::span(setup.operands).subspan(first, kernel.params.size());
  std::vector<Elements> tensors;
  for (Operand& operand : operands) {
    tensors.emplace_back(operand.type, operand.count, operand.pattern);
    operand.probes.clear();
  }
  Reference reference(kernel, tensors, setup.symbols, target, effort, tick);
  for (const Reference::Sample& sample : reference.samples())
    operands[sample.param].probes.push_back(sample.offset);
  return reference;
}

}  // namespace snell
