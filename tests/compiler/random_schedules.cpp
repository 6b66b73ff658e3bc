#include "random_schedules.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "compile/checker.hpp"
#include "devices.hpp"
#include "dice.hpp"
#include "emulated_cpu.hpp"
#include "host_cuda.hpp"
#include "runtime/binaries.hpp"
#include "runtime/system.hpp"

using namespace snell;

std::vector<uint64_t> test_seeds(uint64_t count) {
  uint64_t first = 0;
  char colon = 0;
  const std::string text = environment("SNELL_TEST_SEEDS");
  if (!text.empty() && !(std::istringstream(text) >> first >> colon >> count && colon == ':'))
    fail("SNELL_TEST_SEEDS is '{}', not first:count", text);
  std::vector<uint64_t> seeds(count);
  std::iota(seeds.begin(), seeds.end(), first);
  return seeds;
}

static std::vector<Device> gpus_as_ampere() {
  static const auto& devices = *[] {
    auto* all = new std::vector<Device>;
    for (const Device& device : test_gpus())
      all->emplace_back(open_cuda_as_ampere(std::stoi(device.name().substr(sizeof("cuda")))));
    return all;
  }();
  return devices;
}

std::vector<Device> devices_of_kind(const std::string& kind) {
  if (kind == "cpu" || kind == "host_cuda") return {kind == "cpu" ? Device("cpu") : host_cuda()};
  if (kind == "gpu") return test_gpus();
  if (kind == "ampere_gpu") return gpus_as_ampere();
  std::string name = kind;
  std::ranges::replace(name, '_', '-');
  const std::optional<Device> device = emulated_cpu(name);
  return device ? std::vector{*device} : std::vector<Device>();
}

std::string why_missing(const std::string& kind) {
  std::string reason;
  if (kind == "gpu") test_gpus(&reason);
  return kind == "gpu"              ? reason
         : kind.starts_with("neon") ? "it needs aarch64-linux-gnu-g++ and qemu-aarch64"
                                    : "this CPU lacks " + kind;
}

Part part_with(const Nest& nest, const Digits& digits, const Target& target) {
  Schedule schedule(nest);
  schedule[0] = digits;
  return {lower(nest, schedule, target), {0, 1}};
}

void expect_nvrtc_builds(const std::vector<std::string>& sources, const CudaHardware& hardware) {
  std::optional<Nvrtc> nvrtc;
  try {
    nvrtc.emplace(13);
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  const std::string prelude = describe_cuda(hardware).prelude;
  for (const std::string& source : sources)
    EXPECT_NO_THROW(nvrtc->compile(prelude + source, hardware.capability)) << source;
}

double error_of(const Buffer& actual, const Buffer& expected) {
  const std::vector<double> got = actual.to_doubles(), wanted = expected.to_doubles();
  double squares = 0, worst = 0;
  for (size_t i = 0; i < wanted.size(); i++) {
    squares += wanted[i] * wanted[i];
    worst = std::abs(got[i] - wanted[i]) <= worst ? worst : std::abs(got[i] - wanted[i]);
    if (std::isnan(worst)) return INFINITY;
  }
  return worst / std::sqrt(squares / static_cast<double>(wanted.size()));
}

static double work_of(const Kernel& kernel) {
  double work = 0;
  walk(kernel.root, [&](const Term& term) {
    work += volume(term);
    return true;
  });
  return work;
}

static Plan random_plan(const Graph& graph, Space& space, uint64_t seed) {
  const CostModel model = [&](const Kernel& kernel) {
    const double cost = space.cost(kernel);
    if (seed % 2 == 0 || std::isinf(cost)) return cost;
    // This mostly favours fusing, since one kernel replaces two, until a test would take too long.
    return 1e-5 * Dice(mix(seed, kernel.hash)).real(0.3, 1) + 2e-11 * work_of(kernel);
  };
  const auto work = [](const Plan& plan) {
    double sum = 0;
    for (const Step& step : plan.steps) {
      for (const auto& kernel : step.kernels) sum += work_of(*kernel);
    }
    return sum;
  };
  Decisions decisions;
  Plan plan = make_plan(graph, model, std::nullopt, decisions);
  if (seed % 3 != 0) return plan;
  // A third of the plans have some decisions overruled, as a search may leave them.
  Dice dice(seed);
  for (const auto& [change, stake] : decisions.open) {
    if (stake.bytes < 1e7 && dice.chance(0.15)) decisions.overruled[change.first] = change.second;
  }
  Plan other = make_plan(graph, model, std::nullopt, decisions);
  return work(other) < 2 * work(plan) ? other : plan;
}

/// Gives digits odd sizes, and sizes far past their axes, which are legal but which no move
/// reaches.
static void distort(const Nest& nest, const Target& target, Schedule& schedule, Random& random) {
  constexpr int sizes[] = {1, 2, 3, 4, 5, 8, 16, 32};
  constexpr double most_statements = 1000;
  for (size_t tries = 2 * nest.axes.size(); tries > 0; tries--) {
    Schedule next = schedule;
    Digits& digits = next[draw(random, nest.axes.size())];
    const auto place = Digits::places[draw(random, Digits::places.size())];
    digits.*place = sizes[draw(random, std::size(sizes))];
    const Layout layout = lay_out(nest, next, target);
    if (!layout.problem && layout.statements < most_statements && layout.warps <= 8)
      schedule = std::move(next);
  }
}

static Candidate random_candidate(const Step& step, Space& space, const Target& target,
                                  Random& random) {
  const size_t way = draw(random, 4);
  // Near the cost model's choice, wide loads and whole warps are common.
  if (way == 0) return space.mutate(step, space.first(step), 3, random);
  Candidate candidate = space.random(step, random);
  for (size_t k = 0; way == 1 && k < candidate.size(); k++) {
    const Form& form = space.form(*step.kernels[k], candidate[k]);
    for (size_t stage = 0; stage < form.stages.size(); stage++)
      distort(Nest(form, stage), target, candidate[k].stages[stage], random);
  }
  return candidate;
}

/// Stages operands in any way that is legal, if one can be found.
static void stage_operands(const Nest& nest, const Target& target, Schedule& schedule,
                           Random& random) {
  using enum Staging::Way;
  constexpr Staging ways[] = {{}, {Shared}, {Shared, 2}, {Shared, 2}, {Packed}, {Ring}, {Ring, 3}};
  const std::vector<Schedule> starts = starting_schedules(nest, target, true);
  for (int tries = 0; tries < 100 && !starts.empty() && !schedule.hosted; tries++) {
    const Schedule& start = tries % 2 == 0 ? schedule : starts[draw(random, starts.size())];
    Schedule next = wander(nest, target, start, static_cast<int>(draw(random, 6)), random);
    for (size_t attempt = 0; attempt < 3 * next.operands.size(); attempt++) {
      Schedule changed = next;
      changed.operands[draw(random, next.operands.size())] = ways[draw(random, std::size(ways))];
      changed.persistent = changed.persistent != (draw(random, 8) == 0);
      if (!lay_out(nest, changed, target).problem) next = std::move(changed);
    }
    const Layout layout = lay_out(nest, next, target);
    if (layout.buffers.empty() || layout.statements > (nest.instruction ? 2500 : 1500)) continue;
    schedule = std::move(next);
    return;
  }
}

/// Whether the rule leads to a form of the kernel. "stream" stands for one that can be a stream.
static bool has_form_by(std::string_view rule, const Kernel& kernel, const Target& target) {
  return std::ranges::any_of(derive_forms(kernel, target), [&](const Form& form) {
    if (rule != "stream") return form.rules.contains(rule);
    const Nest last(form, form.stages.size() - 1);
    return !starting_schedules(last, target, false, Launching::Streamed).empty();
  });
}

static Plan plan_for(std::string_view rule, const Graph& graph, Space& space) {
  return make_plan(graph, [&](const Kernel& kernel) {
    const double cost = space.cost(kernel);
    if (std::isinf(cost)) return cost;
    const bool applies = has_form_by(rule, kernel, space.target());
    return 1e-5 + (applies ? 1e-14 : 1e-10) * work_of(kernel);
  });
}

/// Draws afresh each choice that matrix instructions leave open.
static void vary_products(const Nest& nest, const Target& target, Schedule& schedule, Dice dice) {
  constexpr double most_statements = 2500;
  const auto attempt = [&](const std::function<void(Schedule&)>& change) {
    Schedule next = schedule;
    change(next);
    const Layout layout = lay_out(nest, next, target);
    if (!layout.problem && layout.statements < most_statements) schedule = std::move(next);
  };
  const auto set = [&](int axis, int Digits::*place, int size) {
    attempt([&](Schedule& next) { next[axis].*place = size; });
  };
  // Beside 16 warps, ptxas may find no registers for an operand, and a search then drops the
  // kernel.
  bool all_copied = true;
  for (size_t i = 0; i < nest.operands.size(); i++)
    all_copied &= nest.operands[i].products == 0 || schedule.operands[i] != Staging();
  set(nest.rows, &Digits::warps, dice.pick({2, 4, 4, 4, 8, 8, 12, all_copied ? 16 : 8}));
  set(nest.rows, &Digits::registers, dice.pick({2, 4, 6}));
  set(nest.rows, &Digits::band, dice.pick({1, 2, 3, 16}));
  if (nest.columns >= 0) set(nest.columns, &Digits::warps, dice.pick({1, 1, 2}));
  attempt([&](Schedule& next) { next.persistent = dice.chance(0.7); });
  for (size_t i = 0; i < nest.operands.size(); i++) {
    if (nest.operands[i].strip && dice.chance(0.85))
      attempt([&](Schedule& next) { next.operands[i] = {Staging::Way::Ring}; });
  }
  for (int axis = 0; axis < std::ssize(nest.axes); axis++) {
    if (nest.unpacks && nest.axes[axis].role == Nest::Role::Depth) {
      set(axis, &Digits::registers, dice.pick({4, 8, 16, 16, 32, 32}));
      continue;
    }
    const int whole = static_cast<int>(nest.axes[axis].length + 15) / 16 * 2;
    if (nest.axes[axis].role >= Nest::Role::Columns)
      set(axis, &Digits::registers, dice.pick({2, 3, 4, 6, 8, 8, 16, whole, whole}));
    if (!nest.axes[axis].is_gathered) continue;
    attempt([&, run = dice.pick({2, 4, 8})](Schedule& next) {
      next[axis].registers = std::max(next[axis].points() / run, 1);
      next[axis].vector = run;
    });
  }
  for (size_t i = 0; i < nest.operands.size(); i++) {
    if (schedule.operands[i] != Staging())
      attempt([&](Schedule& next) { next.operands[i].slots = dice.pick({1, 2, 2, 3, 5}); });
    if (nest.operands[i].use != Nest::Operand::Use::Result || dice.chance(0.3)) continue;
    set(nest.columns, &Digits::registers, dice.pick({8, 8, 16, 24}));
    attempt([&](Schedule& next) { next.operands[i] = {Staging::Way::Shared}; });
    if (dice.chance(0.7))
      attempt([&](Schedule& next) { next.operands[i] = {Staging::Way::Ring, 2}; });
  }
}

/// One of the streams that the search would try, a few moves on.
static Candidate streamed_candidate(const Step& step, Space& space, Random& random) {
  std::vector<Candidate> streams = space.alternatives(step);
  std::erase_if(streams, [&](const Candidate& candidate) {
    return std::ranges::none_of(candidate, [&](const Choice& choice) {
      return choice.stages.back().persistent &&
             !space.form(*step.kernels[&choice - candidate.data()], choice).instruction;
    });
  });
  if (streams.empty()) return space.first(step);
  const Candidate& start = streams[draw(random, streams.size())];
  const Candidate moved = space.mutate(step, start, static_cast<int>(draw(random, 5)), random);
  return space.draft(step, moved).has_stream ? moved : start;
}

static Candidate candidate_for(std::string_view rule, const Step& step, Space& space,
                               const Target& target, Random& random) {
  if (rule == "stream") return streamed_candidate(step, space, random);
  Candidate candidate = space.random(step, random);
  // Most forms store an operand first, which leaves little for the product's kernel to get wrong.
  const bool fuses = draw(random, 3) > 0;
  for (size_t k = 0; k < candidate.size(); k++) {
    const auto merit = [&](const Choice& choice) {
      const Form& form = space.form(*step.kernels[k], choice);
      const bool applies = form.rules.contains(rule);
      return std::tuple(applies, applies && form.rules.contains("split"),
                        fuses ? -std::ssize(form.stages) : 0);
    };
    for (int tries = 0, most = 50; tries < most; tries++) {
      if (tries == 49 && !std::get<0>(merit(candidate[k])) &&
          has_form_by(rule, *step.kernels[k], target))
        most = 300;
      if (Choice other = space.random(step, random)[k]; merit(other) > merit(candidate[k]))
        candidate[k] = std::move(other);
    }
    const Form& form = space.form(*step.kernels[k], candidate[k]);
    for (size_t stage = 0; stage < form.stages.size(); stage++) {
      const Nest nest(form, stage);
      Schedule& schedule = candidate[k].stages[stage];
      if (!nest.instruction) {
        schedule = best_schedule(nest, target, false).value_or(schedule);
        if (rule == "narrow") schedule = wander(nest, target, schedule, draw(random, 5), random);
      } else if (draw(random, 4) > 0) {
        vary_products(nest, target, schedule, Dice(random()));
      }
    }
  }
  return candidate;
}

RandomSchedules::RandomSchedules(const Graph& graph, const Target& target, uint64_t seed,
                                 std::string_view preferred, Staged staged)
    : space_(target),
      plan_(preferred.empty() ? random_plan(graph, space_, seed)
                              : plan_for(preferred, graph, space_)) {
  Random random(seed);
  for (const Step& step : plan_.steps) {
    if (candidates_.contains(step.hash)) continue;
    Candidate& candidate = candidates_[step.hash] =
        preferred.empty() ? random_candidate(step, space_, target, random)
                          : candidate_for(preferred, step, space_, target, random);
    for (size_t k = 0; staged != Staged::ByChance && k < candidate.size(); k++) {
      const Form& form = space_.form(*step.kernels[k], candidate[k]);
      for (size_t stage = 0; stage < candidate[k].stages.size(); stage++)
        stage_operands(Nest(form, stage), target, candidate[k].stages[stage], random);
    }
    drafts_[step.hash] = space_.draft(step, candidate);
  }
  if (debug_level() >= 2) fmt::print(stderr, "{}", str());
  if (debug_level() >= 4) fmt::print(stderr, "{}", join(sources(), "\n"));
}

void RandomSchedules::pin(const std::string& text) {
  const Step& step = plan_.steps.at(0);
  const std::optional<Candidate> candidate = space_.parse(step, text);
  if (!candidate) fail("'{}' is not a legal candidate", text);
  drafts_[step.hash] = space_.draft(step, candidates_[step.hash] = *candidate);
}

bool RandomSchedules::uses(std::string_view rule) {
  for (const Step& step : plan_.steps) {
    if (rule == "stream" && drafts_.at(step.hash).has_stream) return true;
    for (size_t k = 0; k < step.kernels.size(); k++) {
      if (space_.form(*step.kernels[k], candidates_.at(step.hash)[k]).rules.contains(rule))
        return true;
    }
  }
  return false;
}

std::vector<std::string> RandomSchedules::sources() const {
  std::vector<std::string> texts;
  for (const auto& [hash, draft] : drafts_) {
    for (const Source& launch : draft.launches) texts.push_back(launch.text);
  }
  return texts;
}

Runner RandomSchedules::runner(const Device& device, bool in_place) const {
  const std::vector<std::string> binaries = get_binaries(*device.backend(), sources());
  std::map<Hash, Routine> routines;
  size_t next = 0;
  for (const auto& [hash, draft] : drafts_) {
    routines[hash] = draft.load(*device.backend(), std::span(binaries).subspan(next));
    next += draft.launches.size();
  }
  const auto executable = std::make_shared<Executable>(
      plan_, device, std::move(routines),
      environment_asks_for_checks() ? make_checker(device, space_.target()) : StepRunner());
  return [=](Buffers inputs) {
    if (!in_place) return executable->run(inputs, {});
    const std::vector<int64_t> symbols = executable->plan().signature.bind(inputs);
    for (auto& [name, buffer] : inputs) buffer = buffer.to(device);
    Buffers outputs;
    for (const Slot& slot : executable->plan().slots) {
      if (slot.kind != Slot::Kind::Output || is_hidden_output(slot.name)) continue;
      // An element that no kernel writes must not pass for a zero.
      const Buffer output(slot.param.type, evaluate(slot.param.shape, symbols), device);
      const std::vector<char> stale(output.bytes(), slot.param.type == DType::Bool ? 1 : 0x6b);
      output.write(stale.data(), stale.size());
      outputs[slot.name] = output;
    }
    outputs = executable->run(inputs, outputs);
    for (auto& [name, buffer] : outputs) buffer = buffer.to_host();
    return outputs;
  };
}

::testing::AssertionResult RandomSchedules::parse_back() {
  for (const Step& step : plan_.steps) {
    const Candidate& candidate = candidates_.at(step.hash);
    const std::string text = space_.print(step, candidate);
    const std::optional<Candidate> parsed = space_.parse(step, text);
    const auto equal = [](const Choice& a, const Choice& b) {
      return a.form == b.form && a.stages == b.stages;
    };
    if (!parsed || !std::ranges::equal(*parsed, candidate, equal))
      return ::testing::AssertionFailure() << "'" << text << "' is not read back";
  }
  return ::testing::AssertionSuccess();
}

std::string RandomSchedules::str() {
  std::string text = plan_.str();
  for (const Step& step : plan_.steps) {
    const Candidate& candidate = candidates_.at(step.hash);
    text += fmt::format("{}: {}\n", hex(step.hash), space_.print(step, candidate));
    for (size_t k = 0; k < candidate.size(); k++) {
      for (const Term& stage : space_.form(*step.kernels[k], candidate[k]).stages)
        text += to_string(stage) + "\n";
    }
  }
  return text;
}
