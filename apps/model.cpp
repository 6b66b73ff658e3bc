#include "model.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <iomanip>

#include "cluster.hpp"

namespace snell::cli {

std::function<void(const DownloadProgress&)> show_downloads(StatusLine& status) {
  return [&status](const DownloadProgress& progress) {
    const double done = progress.done_bytes / 1e6;
    const double total = progress.total_bytes / 1e6;
    // A small file has arrived before a bar could say anything.
    if (std::max(done, total) < 1) return status.label("loading");
    const std::string detail = total > 0 ? fmt::format("{:.1f} of {:.1f} MB", done, total)
                                         : fmt::format("{:.1f} MB", done);
    status.bar("downloading " + progress.file, total > 0 ? done / total : 0, detail);
    if (done == total) status.label("loading");
  };
}

ModelOptions showing_progress(ModelOptions options, StatusLine& status) {
  options.on_download = show_downloads(status);
  options.on_warning = [&status](std::string_view warning) {
    status.clear();
    note(fmt::format("snell: {}", warning));
  };
  return options;
}

namespace {

template <class Model>
Model load_with_progress(const ModelArguments& arguments, const auto&... more) {
  StatusLine status;
  ModelOptions options = showing_progress(arguments.options, status);
  if (!options.shards) options.shards = shards_for(arguments);
  if (!options.shards) options.device = Device(arguments.device, arguments.threads);
  status.label("loading");
  return Model(arguments.name, options, more...);
}

/// Calls `compile` with a function that shows a search's progress, and ends it at Ctrl-C.
template <class Compile>
auto with_progress(const Compile& compile) {
  StatusLine status;
  // Until the search starts there is nothing to keep, and Ctrl-C may end the process at once.
  std::optional<InterruptGuard> guard;
  const auto show = [&](std::string_view program, const SearchProgress& progress) {
    if (!guard) guard.emplace(InterruptGuard::Deadline::OneSecond);
    status.bar(
        fmt::format("searching {}", program), progress.elapsed_seconds / progress.budget_seconds,
        fmt::format("{} → {}, {} measured, {} dropped", format_seconds(progress.first_seconds),
                    format_seconds(progress.best_seconds), progress.measured, progress.dropped));
    return !guard->interrupted();
  };

  status.label("compiling");
  try {
    auto report = compile(show);
    if (!guard || !guard->interrupted()) return report;
  } catch (const Error&) {
    // Ctrl-C reaches the C compiler too, whose failure is then no news.
    if (!guard || !guard->interrupted()) throw;
  }
  status.clear();
  note("snell: the search was interrupted; its results so far are kept");
  exit_interrupted();
}

/// A model has several programs, so no one of them can refuse a pin that is not its own.
void note_stray_pins(const ModelArguments& arguments,
                     std::initializer_list<const Report*> reports) {
  std::map<std::string, std::string> stray = arguments.options.steering.pins;
  for (const Report* report : reports) {
    for (const KernelReport& kernel : report->kernels) stray.erase(kernel.name);
  }
  for (const auto& [name, schedule] : stray)
    note(fmt::format("snell: the pinned kernel {} is not one that `snell explain` lists", name));
}

ModelReport noting_stray_pins(const ModelArguments& arguments, ModelReport report) {
  note_stray_pins(arguments, {&report.decode, &report.prefill});
  return report;
}

}  // namespace

LanguageModel load_model(const ModelArguments& arguments) {
  return load_with_progress<LanguageModel>(arguments);
}

BatchedModel load_batched_model(const ModelArguments& arguments, const BatchOptions& batch) {
  return load_with_progress<BatchedModel>(arguments, batch);
}

ModelReport compile_model(BatchedModel& model, const ModelArguments& arguments, int64_t position) {
  const std::chrono::duration<double> budget(arguments.search_seconds);
  return noting_stray_pins(arguments, with_progress([&](const auto& show) {
                             return model.compile({budget, position, show});
                           }));
}

ModelReport compile_model(LanguageModel& model, const ModelArguments& arguments, int64_t position,
                          bool measure) {
  const std::chrono::duration<double> budget(arguments.search_seconds);
  const auto compile = [&](const auto& show) {
    return model.compile(arguments.sampling, {budget, position, show, measure});
  };
  return noting_stray_pins(arguments, with_progress(compile));
}

bool is_snell_file(const std::string& name, std::string_view kind) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(name, ignored)) return false;
  std::string first, second;
  std::ifstream(name) >> std::setw(8) >> first >> std::setw(16) >> second;
  return first == "snell" && second == kind;
}

Program compile_showing_progress(std::string_view name, const Graph& graph, CompileOptions options,
                                 distributed::Shards* shards) {
  return with_progress([&](const auto& show) {
    options.on_progress = [&](const SearchProgress& progress) { return show(name, progress); };
    return shards ? shards->compile(graph, options) : compile(graph, options);
  });
}

Program compile_graph_file(const ModelArguments& arguments) {
  distributed::Shards* const shards = arguments.options.shards.get();
  const Device device = shards ? shards->device() : Device(arguments.device, arguments.threads);
  const Program program = compile_showing_progress(
      "the graph", Graph::load(arguments.name, shards ? std::nullopt : std::optional(device)),
      {.search = std::chrono::duration<double>(arguments.search_seconds),
       .device = device,
       .libraries = arguments.options.libraries,
       .activation_bits = arguments.options.int8_activations ? 8 : 0,
       .steering = arguments.options.steering},
      shards);
  note_stray_pins(arguments, {&program.report()});
  return program;
}

void hint_if_untuned(const ModelReport& report, const ModelArguments& arguments) {
  const auto searched = [](const KernelReport& kernel) {
    return kernel.measured_seconds.has_value();
  };
  const std::vector<KernelReport>& kernels = report.decode.kernels;
  if (arguments.search_seconds > 0 || std::any_of(kernels.begin(), kernels.end(), searched)) return;
  note(
      "hint: these kernels are untuned; `snell tune` with the same model and options searches for "
      "faster ones");
}

}  // namespace snell::cli
