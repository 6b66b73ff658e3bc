// A kernel's reference is evaluated before the kernel runs, so what it overwrites needs no copy.
#include "compile/checker.hpp"

#include <algorithm>

#include "search/test_data.hpp"

namespace snell {
namespace {

/// Budgets for the reference, in scalar operations. A core evaluates about 10⁸ in a second.
constexpr double work_for_a_run = 2e7, least_work_for_a_step = 2e4;
/// The least budget for a step on its first run.
constexpr double work_for_a_new_step = 2e7;
constexpr int64_t most_results = 1 << 18;
/// A kernel is checked on periodic data instead of the caller's if one result takes more work than
/// the first limit, and more than the second for each element of the kernel's parameters.
constexpr double most_work_on_own_data = 5e8, most_work_for_an_element = 100;

class Checker {
 public:
  Checker(Device device, Target target)
      : device_(std::move(device)), backend_(*device_.backend()), target_(std::move(target)) {}

  void run(const StepRun& run) {
    const Step& step = run.step;
    const double share = std::max(least_work_for_a_step,
                                  work_for_a_run / static_cast<double>(run.plan.steps.size()));
    const double work = seen_.insert(step.hash).second ? work_for_a_new_step : share;
    const Effort effort{work / static_cast<double>(step.kernels.size()), most_results, ++runs_};
    std::vector<Part> parts;
    size_t first = 0;
    for (const auto& kernel : step.kernels) {
      const Part part{kernel.get(), first};
      first += kernel->params.size();
      if (is_too_long(*kernel, run.symbols)) {
        check_on_repeating_data(run, part, effort);
        continue;
      }
      std::vector<Elements> tensors = tensors_of(run, part);
      parts.emplace_back(part).reference =
          std::make_shared<Reference>(*kernel, tensors, run.symbols, target_, effort, no_tick_);
    }
    run.launch();
    for (const Part& part : parts) {
      std::vector<Elements> tensors = tensors_of(run, part);
      std::vector<Scalar> got;
      for (const Reference::Sample& sample : part.reference->samples())
        got.push_back(tensors[sample.param].at(sample.offset));
      compare(run, part, *part.reference, got);
    }
  }

 private:
  /// One of a step's kernels.
  struct Part {
    const Kernel* kernel;
    size_t first;  ///< The index of its first parameter in the step's slots.
    std::shared_ptr<Reference> reference;
  };

  static int64_t count_of(const Param& param, const std::vector<int64_t>& symbols) {
    return evaluate(numel(param.shape), symbols);
  }

  static bool is_too_long(const Kernel& kernel, const std::vector<int64_t>& symbols) {
    double elements = 0;
    for (const Param& param : kernel.params)
      elements += static_cast<double>(count_of(param, symbols));
    return work_for_one_result(kernel, std::vector<int64_t>(kernel.params.size()), symbols) >
           std::max(most_work_on_own_data, most_work_for_an_element * elements);
  }

  std::vector<Elements> tensors_of(const StepRun& run, const Part& part) const {
    std::vector<Elements> tensors;
    for (const Param& param : part.kernel->params) {
      tensors.emplace_back(param.type, count_of(param, run.symbols), backend_,
                           run.addresses[run.step.slots[part.first + tensors.size()]]);
    }
    return tensors;
  }

  /// Runs the step's code once more, on tensors that repeat the first elements of the caller's.
  void check_on_repeating_data(const StepRun& run, const Part& part, const Effort& effort) {
    Setup setup = make_setup(run.plan, run.step, run.symbols, backend_, run.addresses);
    for (size_t i = 0; i < setup.operands.size(); i++) {
      Operand& operand = setup.operands[i];
      if (operand.use == Operand::Use::ReadCold) operand.use = Operand::Use::Read;
      if (operand.use == Operand::Use::Read)
        backend_.copy(operand.pattern.data(), run.addresses[run.step.slots[i]],
                      operand.pattern.size());
    }
    repeat_to_save_work(setup, run.step, work_for_a_new_step);
    const Reference reference =
        choose_probes(setup, part.first, *part.kernel, target_, {effort.work, 256}, no_tick_);
    Trial trial{.other_data = {setup}};
    for (const Routine::Launch& launch : run.routine.launches)
      trial.launches.push_back({launch.binary, launch.source.grid(run.symbols)});
    for (const Param& param : run.routine.temporaries)
      trial.temporaries.push_back(bytes_of(param, run.symbols));
    Stopwatch idle;
    compare(run, part, reference, Bench(backend_, std::move(setup), idle).run(trial).probed);
  }

  static void compare(const StepRun& run, const Part& part, const Reference& reference,
                      const std::vector<Scalar>& got) {
    const std::optional<size_t> wrong = reference.judge(got).wrong;
    if (!wrong) return;
    const Reference::Sample& sample = reference.samples()[*wrong];
    const Param& param = part.kernel->params[sample.param];
    const std::string& name = run.plan.slots[run.step.slots[part.first + sample.param]].name;
    const std::vector<int64_t> sizes = evaluate(param.shape, run.symbols);
    const auto show = [&](Scalar x) {
      return is_float(param.type) ? fmt::format("{:.9g}", x.real()) : to_string(param.type, x);
    };
    fail(
        "check: kernel {} deviates from its terms: p{}[{}]{} is {}, and should be {}{}. With p = "
        "{}, its terms are\n{}",
        hex(run.step.hash), sample.param,
        join(evaluate(unflatten(sample.offset, Shape(sizes.begin(), sizes.end())), {}), ", "),
        name.empty() ? "" : " of '" + name + "'", show(got[*wrong]), show(sample.value),
        is_float(param.type) ? fmt::format(" to within {:.2g}", sample.tolerance) : "",
        join(part.kernel->params, ", ",
             [](const Param& x) { return std::string(name_of(x.type)) + to_string(x.shape); }),
        to_string(part.kernel->root));
  }

  Device device_;
  Backend& backend_;
  Target target_;
  Tick no_tick_ = [] {};
  std::set<Hash> seen_;
  Hash runs_ = 0;  ///< Seeds the samples, so that each run looks at other results.
};

}  // namespace

bool environment_asks_for_checks() {
  const std::string value = environment("SNELL_CHECK");
  if (!value.empty() && value != "0" && value != "1")
    fail("SNELL_CHECK must be 0 or 1, not '{}'", value);
  return value == "1";
}

StepRunner make_checker(const Device& device, const Target& target) {
  return [checker = std::make_shared<Checker>(device, target)](const StepRun& run) {
    checker->run(run);
  };
}

}  // namespace snell
