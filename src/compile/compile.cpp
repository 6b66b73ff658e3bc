// From a graph to a program, stage by stage.
#include <algorithm>

#include "compile/report.hpp"
#include "runtime/binaries.hpp"
#include "runtime/system.hpp"

namespace snell {

struct Program::Data {
  Data(Plan plan, const Device& device, std::map<Hash, Routine> routines)
      : device(device), executable(std::move(plan), device, std::move(routines)) {}

  Device device;
  Executable executable;
  Report report;
};

namespace {

Device device_for(const Graph& graph) {
  for (const Node& node : GraphAccess::data(graph).nodes) {
    const auto* constant = node.as<primitive::Constant>();
    const auto* state = node.as<primitive::State>();
    if (const auto held = constant ? constant->data.device()
                          : state  ? state->data.device()
                                   : std::nullopt)
      return *held;
  }
  return {"auto"};
}

/// The cost model's answers hold for one build of it.
std::string subject_of_notes(const Graph& graph, const Target& target) {
  std::error_code ignored;
  const auto built = std::filesystem::last_write_time(own_executable(), ignored);
  return fmt::format("{} {} {} {}\n{}", built.time_since_epoch().count(), target.kind,
                     target.matrix.rounds_f32, target.dots.digits, graph.str());
}

/// For each step, its stored winner if it has one, else the cost model's choice.
Selections select(const Plan& plan, Space& space, Results& results) {
  Selections selections;
  for (const Step& step : plan.steps) {
    if (selections.contains(step.hash)) continue;
    const std::optional<Result> stored = results.winner(space.key(step));
    const std::optional<Candidate> winner =
        stored ? space.parse(step, stored->candidate) : std::nullopt;
    Selection& selection = selections[step.hash] = {winner ? *winner : space.first(step)};
    selection.draft = space.draft(step, selection.candidate);
    // If this release writes other code for it, it counts as unmeasured until the next search.
    if (winner && stored && stored->source == selection.draft.hash) selection.result = stored;
  }
  return selections;
}

std::map<Hash, Routine> build(Selections& selections, Backend& backend) {
  std::vector<std::string> sources;
  for (const auto& [hash, selection] : selections) {
    for (const Source& launch : selection.draft.launches) sources.push_back(launch.text);
  }
  if (debug_level() >= 4) fmt::print(stderr, "{}", join(sources, "\n"));
  const std::vector<std::string> binaries = get_binaries(backend, sources);
  std::map<Hash, Routine> routines;
  auto next = binaries.begin();
  for (auto& [hash, selection] : selections) {
    while (selection.binaries.size() < selection.draft.launches.size())
      selection.binaries.push_back(*next++);
    routines[hash] = selection.draft.load(backend, selection.binaries);
  }
  return routines;
}

}  // namespace

Program compile(const Graph& graph, const CompileOptions& options) {
  const Stopwatch watch;
  const auto done = [&](std::string_view stage) {
    if (debug_level() >= 1) fmt::print(stderr, "{:7.3f} s: {}\n", watch.seconds(), stage);
  };
  const Device device = options.device ? *options.device : device_for(graph);
  Target target = device.backend()->target();
  target.matrix.rounds_f32 = options.tf32;
  if (options.activation_bits != 0 && options.activation_bits != 8 && options.activation_bits != 16)
    fail("activation_bits must be 0, 8 or 16, not {}", options.activation_bits);
  target.dots.digits = options.activation_bits / 8;
  if (debug_level() >= 2) fmt::print(stderr, "{}", graph.str());

  Space space(target, options.libraries ? device.backend()->libraries() : Libraries());
  const std::string subject = subject_of_notes(graph, target);
  const std::string notes = find_binary(*device.backend(), subject).value_or("");
  space.recall(notes);
  Plan plan = make_plan(graph, [&](const Kernel& kernel) { return space.cost(kernel); });
  done("planned");
  Results results(target.kind);
  Selections selections = select(plan, space, results);
  if (space.notes() != notes) keep_binary(*device.backend(), subject, space.notes());
  done("scheduled");
  std::map<Hash, Routine> routines = build(selections, *device.backend());
  done("built");
  Program program;
  program.data_ = std::make_shared<Program::Data>(std::move(plan), device, std::move(routines));
  Executable& executable = program.data_->executable;
  done("loaded");
  const SearchProgress searched =
      options.search.count() > 0 ? search(executable, space, selections, results, options, device)
                                 : SearchProgress();

  program.data_->report = make_report(executable, space, selections, target);
  program.data_->report.search = searched;
  done(fmt::format("ready, with {} steps of {} kinds", executable.plan().steps.size(),
                   program.report().kernels.size()));
  if (debug_level() >= 2)
    fmt::print(stderr, "{}{}", executable.plan().str(), program.report().str());
  return program;
}

Buffers Program::run(const Buffers& inputs, const Buffers& outputs) const {
  return data().executable.run(inputs, outputs);
}
void Program::issue(const Invocation& invocation) const { data().executable.issue(invocation); }

size_t Program::scratch_bytes(const std::vector<int64_t>& symbols) const {
  return data().executable.scratch_bytes(symbols);
}

bool Program::checks_indices() const {
  return std::ranges::any_of(data().executable.plan().slots, [](const Slot& slot) {
    return slot.kind == Slot::Kind::Output && slot.port < 0;
  });
}

double Program::time(const std::vector<Buffers>& inputs) const {
  return data().executable.time(inputs);
}
const Report& Program::report() const { return data().report; }
Device Program::device() const { return data().device; }

Program::Data& Program::data() const {
  if (!data_) fail("this Program is empty: compile() makes one");
  return *data_;
}

}  // namespace snell
