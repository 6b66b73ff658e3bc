#include "compile/report.hpp"

#include <set>

#include "search/estimate.hpp"

namespace snell {
namespace {

KernelReport describe(const Step& step, const Selection& selection, Space& space,
                      const Target& target) {
  KernelReport kernel{.name = hex(step.hash),
                      .schedule = space.print(step, selection.candidate),
                      .estimated_seconds = space.estimate(step, selection.candidate)};
  std::set<std::string_view> rules;
  for (size_t k = 0; k < step.kernels.size(); k++) {
    const Form& form = space.form(*step.kernels[k], selection.candidate[k]);
    rules.insert(form.rules.begin(), form.rules.end());
    const auto declare = [](const Param& param) {
      return fmt::format("{}{}", name_of(param.type), to_string(param.shape));
    };
    kernel.terms += fmt::format("with p = {}:\n", join(form.params, ", ", declare));
    for (size_t stage = 0; stage < form.stages.size(); stage++) {
      kernel.terms += to_string(form.stages[stage]);
      kernel.limit_seconds += touched_bytes(Nest(form, stage)) / target.bandwidth;
    }
  }
  kernel.rules.assign(rules.begin(), rules.end());
  for (const Source& launch : selection.draft.launches) kernel.source += launch.text;
  if (selection.result) {
    kernel.measured_seconds = selection.result->seconds;
    kernel.deviation = selection.result->deviation;
  }
  return kernel;
}

}  // namespace

Report make_report(Executable& executable, Space& space, const Selections& selections,
                   const Target& target) {
  Report report{.scratch_bytes =
                    executable.scratch_bytes(executable.plan().signature.typical_symbols())};
  std::map<Hash, size_t> places;
  for (const Step& step : executable.plan().steps) {
    const auto [place, is_new] = places.try_emplace(step.hash, report.kernels.size());
    if (is_new) report.kernels.push_back(describe(step, selections.at(step.hash), space, target));
    report.kernels[place->second].count++;
  }
  return report;
}

std::string Report::str(bool with_source) const {
  std::string text;
  double total = 0;
  int launches = 0;
  for (const KernelReport& kernel : kernels) {
    const double seconds = kernel.measured_seconds.value_or(kernel.estimated_seconds);
    total += kernel.count * seconds;
    launches += kernel.count;
    text += fmt::format("kernel {} × {}\n{}", kernel.name, kernel.count, kernel.terms);
    text += fmt::format("  rules:    {}\n  schedule: {}\n",
                        kernel.rules.empty() ? "none" : join(kernel.rules, ", "), kernel.schedule);
    text += fmt::format("  time:     {:.2f} µs {}, against {:.2f} µs for its bytes alone\n",
                        1e6 * seconds, kernel.measured_seconds ? "measured" : "estimated",
                        1e6 * kernel.limit_seconds);
    if (kernel.deviation)
      text += fmt::format("  error:    {:.1e} against f64\n", *kernel.deviation);
    text += (with_source ? kernel.source : "") + "\n";
  }
  return text +
         fmt::format("{} launches of {} kernels: {:.1f} µs, with {} bytes of intermediates\n",
                     launches, kernels.size(), 1e6 * total, scratch_bytes);
}

}  // namespace snell
