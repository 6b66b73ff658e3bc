#include "compile/report.hpp"

#include <algorithm>
#include <set>

#include "search/accesses.hpp"

namespace snell {
namespace {

/// The nest's arithmetic operations. Casts are not counted, nor are repairs, which run only once
/// for each tile.
double count_operations(const Nest& nest) {
  const auto points = [&](const Term& term) {
    double count = 1;
    for (const Expr& axis : term->axes) count *= static_cast<double>(nest.axes[id_of(axis)].length);
    return count;
  };
  double count = 0;
  std::vector<Term> values = {nest.root};
  for (const auto& [hash, fold] : nest.folds) {
    for (const Term& member : fold.loop.members) {
      values.push_back(member->operands[0]);
      count += points(member->operands[0]);
    }
  }
  walk(group(values), [&](const Term& term) {
    // A dot product of four bytes is four multiplications and three additions.
    if (term->kind == Kind::Map && term->op != Op::Cast && term->op != Op::Bitcast)
      count += points(term) * (term->op == Op::Dot ? 7 : 1);
    return term->kind != Kind::Fold;
  });
  return count;
}

bool has_bound_from_data(const Nest& nest) {
  bool found = false;
  for (const auto& [hash, fold] : nest.folds) {
    walk(group({fold.loop.begin, fold.loop.end}),
         [&](const Term& term) { return !(found |= term->kind == Kind::Load); });
  }
  return found;
}

template <class T>
void add_once(std::vector<T>& list, const T& item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

void add_limits(Report& report, const Target& target) {
  const double unit_cycles = target.units / target.cycle_seconds;
  report.bandwidth = target.bandwidth;
  report.plain_rate = 2 * target.lanes * target.issue_rate * unit_cycles;
  const Instruction* halves = target.instruction_for(DType::F16);
  report.product_rate = halves              ? 2 * halves->rate * unit_cycles
                        : target.dots.exist ? 4 * report.plain_rate
                                            : 0;
}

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
      const Nest nest(form, stage);
      if (const auto& stages = selection.candidate[k].stages; !stages.empty())
        kernel.tiles += to_string(lower(nest, stages[stage], target));
      kernel.bytes += touched_bytes(nest);
      kernel.operations += count_operations(nest);
      kernel.work_varies |= has_bound_from_data(nest);
    }
  }
  kernel.limit_seconds = kernel.bytes / target.bandwidth;
  kernel.rules.assign(rules.begin(), rules.end());
  for (const Source& launch : selection.draft.launches) kernel.source += launch.text;
  if (selection.result) {
    kernel.measured_seconds = selection.result->seconds;
    kernel.deviation = selection.result->deviation;
  }
  return kernel;
}

}  // namespace

Report make_report(const Graph& graph, Executable& executable, Space& space,
                   const Selections& selections, const SearchProgress& search) {
  const GraphData& data = GraphAccess::data(graph);
  const Target& target = space.target();
  Report report{
      .scratch_bytes = executable.scratch_bytes(executable.plan().signature.typical_symbols()),
      .search = search};
  add_limits(report, target);
  if (executable.chain()) report.chain_source = executable.chain()->kernel.source.text;
  const Plan& plan = executable.plan();
  std::map<Hash, size_t> places;
  std::vector<std::vector<size_t>> writers(plan.slots.size());
  std::set<std::pair<size_t, Label>> labels;
  for (const Step& step : plan.steps) {
    const auto [place, is_new] = places.try_emplace(step.hash, report.kernels.size());
    if (is_new) report.kernels.push_back(describe(step, selections.at(step.hash), space, target));
    KernelReport& kernel = report.kernels[place->second];
    kernel.count++;
    kernel.missed_by_search = search.budget_seconds > 0 && !selections.at(step.hash).was_searched;
    for (const int node : step.nodes) {
      // The planner adds nodes of its own, for checks and copies.
      if (node >= std::ssize(data.nodes) || data.label_of(node) == Label()) continue;
      if (labels.emplace(place->second, data.label_of(node)).second)
        kernel.labels.push_back(data.label_of(node));
    }
    report.launches.insert(report.launches.end(), selections.at(step.hash).draft.launches.size(),
                           place->second);
    if (executable.chain() && executable.chain()->find(step.hash))
      report.chained_launches += selections.at(step.hash).draft.launches.size();
    for (const int slot : step.slots) {
      for (const size_t writer : writers[slot])
        add_once(report.kernels[writer].feeds, place->second);
      if (!plan.slots[slot].name.empty()) add_once(kernel.tensors, plan.slots[slot].name);
    }
    for (const int slot : step.writes) add_once(writers[slot], place->second);
  }
  return report;
}

}  // namespace snell
