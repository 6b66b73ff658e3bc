#include "search/tester.hpp"

#include <algorithm>

namespace snell {
namespace {

constexpr double most_work_for_one_result = 1e7;
constexpr Effort ordinary_effort{.work = 1e7, .results = 64};
constexpr Effort hard_effort{.work = 1e6, .results = 16, .only_accurate = true};

/// Compares each kernel's results with its reference, and consumes them from the front of `probed`.
Reference::Verdict judge_all(const std::vector<Reference>& references,
                             std::span<const Scalar>& probed) {
  Reference::Verdict all;
  for (const Reference& reference : references) {
    const size_t count = reference.samples().size();
    if (probed.size() < count) fail("its worker gave too few results");
    const Reference::Verdict own = reference.judge(probed.first(count));
    probed = probed.subspan(count);
    all = {std::max(all.deviation, own.deviation), own.wrong ? own.wrong : all.wrong};
  }
  return all;
}

}  // namespace

Hash code_hash(const Draft& draft, const Target& target) {
  return mix(draft.hash, hash_text(target.prelude));
}

Tester::Tester(Space& space, const Step& step, Setup setup, Worker& runner, Tick tick)
    : space_(space),
      step_(step),
      setup_(std::move(setup)),
      runner_(runner),
      tick_(std::move(tick)) {}

void Tester::prepare_ordinary_data() {
  repeat_to_save_work(setup_, step_, most_work_for_one_result);
  size_t first = 0;
  for (const auto& kernel : step_.kernels) {
    const auto choose = [&] {
      return choose_probes(setup_, first, *kernel, space_.target(), ordinary_effort, tick_);
    };
    // A logarithm or a root of negative data would leave nothing to compare.
    if (references_.emplace_back(choose()).found_nan()) {
      make_positive(setup_, first, kernel->params.size());
      references_.pop_back();
      references_.push_back(choose());
    }
    first += kernel->params.size();
  }
}

void Tester::prepare_hard_data() {
  std::vector<HardCase> cases;
  for (auto& [name, setup, references] : make_hard_cases(setup_, step_)) {
    size_t first = 0, samples = 0;
    for (const auto& kernel : step_.kernels) {
      references.push_back(
          choose_probes(setup, first, *kernel, space_.target(), hard_effort, tick_));
      samples += references.back().samples().size();
      first += kernel->params.size();
    }
    for (size_t i = 0; i < setup.operands.size(); i++) {
      if (setup.operands[i].pattern == setup_.operands[i].pattern) setup.operands[i].pattern = {};
    }
    if (samples > 0) cases.push_back({name, std::move(setup), std::move(references)});
  }
  hard_cases_ = std::move(cases);
}

Outcome Tester::run(const Selection& selection, Trial trial, double time_limit) {
  for (const Source& source : selection.draft.launches) {
    const std::string& binary = selection.binaries[trial.launches.size()];
    if (binary.empty()) fail("it did not build");
    trial.launches.push_back({binary, source.grid(setup_.symbols)});
  }
  for (const Param& param : selection.draft.temporaries)
    trial.temporaries.push_back(bytes_of(param, setup_.symbols));
  // Opening a vendor library can take many seconds.
  const double loading = selection.draft.calls_library ? 19 : space_.target().load_seconds;
  return runner_.run(setup_, std::move(trial), time_limit + loading, tick_);
}

int Tester::measure(Selection& selection, double to_beat, int most_stack_bytes, double time_limit) {
  if (references_.empty()) prepare_ordinary_data();
  const Outcome outcome =
      run(selection, {.to_beat = to_beat, .most_stack_bytes = most_stack_bytes}, time_limit);
  if (outcome.stack_bytes > most_stack_bytes) fail("it spills {} bytes", outcome.stack_bytes);
  std::span<const Scalar> probed = outcome.probed;
  const auto [deviation, wrong] = judge_all(references_, probed);
  if (wrong) {
    runner_.stop();
    throw Deviation(fmt::format("it deviates from its terms by {:.2g}", deviation), deviation);
  }
  selection.result = {space_.print(step_, selection.candidate),
                      code_hash(selection.draft, space_.target()), outcome.seconds, deviation};
  return outcome.stack_bytes;
}

void Tester::check_on_hard_data(const Selection& selection) {
  // Some CPUs take hundreds of times longer over results that underflow.
  constexpr double slowest = 1000;
  failed_.clear();
  if (!hard_cases_) prepare_hard_data();
  std::vector<HardCase>& cases = hard_cases_.value();
  if (cases.empty()) return;
  Trial trial;
  for (const HardCase& each : cases) trial.other_data.push_back(each.setup);
  const Outcome outcome = run(selection, std::move(trial), 30 + slowest * selection.seconds());
  std::span<const Scalar> probed = outcome.probed;
  double largest = 0;
  for (const HardCase& each : cases) {
    const auto [deviation, wrong] = judge_all(each.references, probed);
    if (!wrong) continue;
    failed_.insert(each.name);
    largest = std::max(largest, deviation);
  }
  if (failed_.empty()) return;
  throw Deviation(
      fmt::format("it deviates from its terms by {:.2g} on {}", largest, join(failed_, " and on ")),
      largest);
}

void Tester::forget_failed_data() {
  if (hard_cases_)
    std::erase_if(*hard_cases_, [&](const HardCase& each) { return failed_.contains(each.name); });
}

}  // namespace snell
