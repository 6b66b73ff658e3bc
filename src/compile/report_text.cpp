// A Report as text.
#include <algorithm>

#include "graph/base.hpp"
#include "snell/program.hpp"

namespace snell {
namespace {

/// The distinct values of one field of the labels: the first few, and how many more there are.
std::string some_of(const std::vector<Label>& labels, std::string Label::*field, size_t most) {
  std::set<std::string_view> seen = {""};
  std::vector<std::string_view> values;
  for (const Label& label : labels) {
    if (seen.insert(label.*field).second) values.emplace_back(label.*field);
  }
  const size_t more = values.size() > most + 1 ? values.size() - most : 0;
  values.resize(values.size() - more);
  return join(values, ", ") + (more > 0 ? fmt::format(" and {} more", more) : "");
}

double seconds_of(const std::vector<KernelReport>& kernels) {
  double total = 0;
  for (const KernelReport& kernel : kernels) total += kernel.total_seconds();
  return total;
}

std::string share_of(double part, double whole) {
  return fmt::format("{:.1f}%", whole > 0 ? 100 * part / whole : 0);
}

std::string table_row(const KernelReport& kernel, double total) {
  return fmt::format("{:>6} {:>11.1f} {:9} {:>11.1f} {:>5}  {}  {}{}\n",
                     share_of(kernel.total_seconds(), total), 1e6 * kernel.total_seconds(),
                     kernel.measured_seconds ? "measured" : "estimated",
                     1e6 * kernel.count * kernel.limit_seconds, kernel.count, kernel.name,
                     kernel.labels.empty() ? "" : kernel.origin(),
                     kernel.missed_by_search ? " (not searched)" : "");
}

/// One op may have many kernels, none of them large. A kernel's time is shared equally among its
/// ops.
std::string shares_by_op(const std::vector<KernelReport>& kernels) {
  constexpr size_t most = 5;
  std::map<std::string, double> seconds;
  for (const KernelReport& kernel : kernels) {
    std::set<std::string> ops;
    for (const Label& label : kernel.labels) ops.insert(label.op);
    ops.erase("");
    for (const std::string& op : ops)
      seconds[op] += kernel.total_seconds() / static_cast<double>(ops.size());
  }
  if (seconds.size() < 2) return "";
  std::vector<std::pair<std::string, double>> slowest(seconds.begin(), seconds.end());
  std::ranges::stable_sort(slowest, std::greater(), [](const auto& x) { return x.second; });
  slowest.resize(std::min(slowest.size(), most));
  return fmt::format("By op: {}\n", join(slowest, ", ", [&](const auto& x) {
                       return fmt::format("{} {}", x.first,
                                          share_of(x.second, seconds_of(kernels)));
                     }));
}

}  // namespace

std::string KernelReport::origin() const {
  std::string text = some_of(labels, &Label::op, 8);
  for (const auto& [word, field] : {std::pair("in", &Label::module), {"at", &Label::line}}) {
    if (const std::string values = some_of(labels, field, 2); !values.empty())
      text += fmt::format("{}{} {}", text.empty() ? "" : "; ", word, values);
  }
  return text;
}

std::string Report::summary(size_t most) const {
  std::vector<const KernelReport*> slowest;
  for (const KernelReport& kernel : kernels) slowest.push_back(&kernel);
  std::ranges::stable_sort(slowest, std::greater(), &KernelReport::total_seconds);
  const double total = seconds_of(kernels);
  std::string text =
      " share          µs              bytes µs count  kernel            ops, modules and lines\n";
  double unlisted = 0, missed_seconds = 0;
  int launch_count = 0, missed = 0;
  for (size_t rank = 0; rank < slowest.size(); rank++) {
    const KernelReport& kernel = *slowest[rank];
    launch_count += kernel.count;
    missed += kernel.missed_by_search;
    if (kernel.missed_by_search) missed_seconds += kernel.total_seconds();
    if (rank < most) text += table_row(kernel, total);
    if (rank >= most) unlisted += kernel.total_seconds();
  }
  if (slowest.size() > most)
    text += fmt::format("{:>6} in {} more\n", share_of(unlisted, total), slowest.size() - most);
  const auto counted = [](size_t count, std::string_view one, std::string_view several) {
    return fmt::format("{} {}", count, count == 1 ? one : several);
  };
  text += fmt::format("{} of {}: {:.1f} µs, with {} bytes of intermediates\n",
                      counted(launch_count, "launch", "launches"),
                      counted(kernels.size(), "kernel", "kernels"), 1e6 * total, scratch_bytes);
  if (chained_launches > 0)
    text += "Its steps run as the stages of one persistent kernel, where they have no rings.\n";
  text += shares_by_op(kernels);
  if (missed > 0) {
    text += fmt::format("The search had no time for {} of the kernels, which take {} of a run.\n",
                        missed, share_of(missed_seconds, total));
  }
  return text;
}

std::string Report::str(bool with_source) const {
  std::string text;
  for (const KernelReport& kernel : kernels) {
    text += fmt::format("kernel {} × {}\n{}", kernel.name, kernel.count, kernel.terms);
    if (!kernel.labels.empty()) text += fmt::format("  ops:      {}\n", kernel.origin());
    text += fmt::format("  rules:    {}\n  schedule: {}\n",
                        kernel.rules.empty() ? "none" : join(kernel.rules, ", "), kernel.schedule);
    text +=
        fmt::format("  time:     {:.2f} µs {}, against {:.2f} µs for its bytes alone\n",
                    1e6 * kernel.measured_seconds.value_or(kernel.estimated_seconds),
                    kernel.measured_seconds ? "measured" : "estimated", 1e6 * kernel.limit_seconds);
    if (kernel.deviation)
      text += fmt::format("  error:    {:.1e} against f64\n", *kernel.deviation);
    text += (with_source ? kernel.source : "") + "\n";
  }
  return text + (with_source ? chain_source : "") + summary();
}

}  // namespace snell
