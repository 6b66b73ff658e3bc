// `snell tune` and `snell explain`: what compiling a model came to.
#include <fmt/core.h>

#include "cluster.hpp"
#include "json.hpp"
#include "model.hpp"
#include "page.hpp"
#include "snell/metal.hpp"

namespace snell::cli {
namespace {

constexpr const char* schedule_legend = R"(
A schedule gives the kernel's form (f), and splits each free axis (i) and folded axis (k) into digits.
"|" separates the kernels of a launch, and ";" the stages of a form.
  s  rounds of a loop      w  warps      r  registers      l  lanes      v  adjacent registers
  b  tiles of rows that go through the columns together
An operand (x) that is listed goes through shared memory:
  m  slots that the threads fill      q  slots of a ring      a  all its tiles at once
p: each unit keeps one job, which takes tile after tile.      h: the stages are one launch.
d: two jobs with rings share each unit.      o: groups of warps lag, so their epilogues overlap.
)";

Json search_json(const SearchProgress& search) {
  return Json::object({{"first_seconds", search.first_seconds},
                       {"best_seconds", search.best_seconds},
                       {"measured", search.measured},
                       {"dropped", search.dropped},
                       {"search_seconds", search.elapsed_seconds}});
}

std::string search_line(std::string_view program, const SearchProgress& search) {
  if (search.best_seconds <= 0) return fmt::format("{:13} nothing was measured\n", program);
  return fmt::format("{:13} {} → {}, {:.2f}× as fast ({} candidates measured, {} dropped)\n",
                     program, format_seconds(search.first_seconds),
                     format_seconds(search.best_seconds),
                     search.first_seconds / search.best_seconds, search.measured, search.dropped);
}

Json report_json(const Report& report, bool with_source) {
  std::vector<Json> kernels;
  for (const KernelReport& kernel : report.kernels) {
    std::vector<Json> labels;
    for (const auto& [op, module, line] : kernel.labels)
      labels.push_back(Json::object({{"op", op}, {"module", module}, {"line", line}}));
    Json::Members members = {{"name", kernel.name},
                             {"count", kernel.count},
                             {"terms", kernel.terms},
                             {"rules", kernel.rules},
                             {"schedule", kernel.schedule},
                             {"tiles", kernel.tiles},
                             {"estimated_seconds", kernel.estimated_seconds},
                             {"measured_seconds", kernel.measured_seconds},
                             {"limit_seconds", kernel.limit_seconds},
                             {"deviation", kernel.deviation},
                             {"bytes", kernel.bytes},
                             {"operations", kernel.operations},
                             {"work_varies", kernel.work_varies},
                             {"feeds", kernel.feeds},
                             {"tensors", kernel.tensors},
                             {"labels", labels},
                             {"missed_by_search", kernel.missed_by_search}};
    if (with_source) members.emplace_back("source", kernel.source);
    kernels.push_back(Json::object(members));
  }
  return Json::object({{"kernels", kernels}, {"scratch_bytes", report.scratch_bytes}});
}

Explanation measure_compiled_file(const ModelArguments& arguments) {
  const Programs programs = CompiledFile::load(arguments.name, arguments.device, arguments.threads);
  const Device device = programs.begin()->second.device();
  Explanation explanation{arguments.name, device.name(), device.description()};
  for (const auto& [name, program] : programs)
    explanation.programs.emplace_back(name, program.measure());
  return explanation;
}

Explanation compile_to_explain(const ModelArguments& arguments, bool measure) {
  if (is_snell_file(arguments.name, "compiled")) {
    require_one_rank(arguments, "a compiled file");
    if (arguments.search_seconds > 0) throw UsageError("a compiled file cannot be searched");
    if (measure) return measure_compiled_file(arguments);
    const CompiledFile file = CompiledFile::inspect(arguments.name);
    return {arguments.name,
            file.instruction_set,
            file.hardware,
            {file.reports.begin(), file.reports.end()}};
  }
  if (is_snell_file(arguments.name, "graph")) {
    const Program program = compile_graph_file(arguments);
    return {arguments.name,
            program.device().name(),
            program.device().description(),
            {{"graph", measure ? program.measure() : program.report()}}};
  }
  LanguageModel model = load_model(arguments);
  const auto [decode, prefill] = compile_model(model, arguments, ModelSearch().position, measure);
  return {arguments.name,
          model.device().name(),
          model.device().description(),
          {{"decode", decode}, {"prefill", prefill}}};
}

void translate_to_metal(Explanation& explanation, const Device& device) {
  for (auto& [name, report] : explanation.programs) {
    for (KernelReport& kernel : report.kernels) kernel.source = metal_source(device, kernel.source);
  }
}

}  // namespace

void tune(const ModelArguments& given, const BatchOptions& batch, bool json) {
  // A server that is split among ranks searches for itself.
  const bool serves = batch.max_batch != 1 && distributed::World().size() == 1;
  ModelArguments arguments = given;
  if (serves) arguments.search_seconds /= 2;
  Json::Members members;
  std::string device;
  const auto note_search = [&](const std::string& name, const Report& report) {
    members.emplace_back(name, search_json(report.search));
    if (!json) print_result(search_line(name, report.search));
  };
  const auto search = [&](auto model, const std::string& prefix) {
    const auto [decode, prefill] = compile_model(model, arguments);
    note_search(prefix + "decode", decode);
    note_search(prefix + "prefill", prefill);
    device = model.device().name();
  };
  search(load_model(arguments), "");
  if (serves) search(load_batched_model(arguments, batch), "serve_");
  members.emplace_back("device", device);
  if (json) Json::object(members).print();
}

void explain(const ModelArguments& given, const ExplainArguments& arguments, bool json) {
  if (arguments.cluster) return plan_for_cluster(given, *arguments.cluster, json);
  ModelArguments model = given;
  const auto shards = model.options.shards = shards_for(model);
  if (arguments.html) check_output_path(*arguments.html, model.name);
  if (arguments.metal && !model.device.starts_with("vulkan"))
    throw UsageError("--metal needs --device vulkan");
  Explanation explanation = compile_to_explain(model, arguments.measure);
  if (arguments.metal) translate_to_metal(explanation, Device(model.device));
  const bool with_source = arguments.source || arguments.metal;
  if (arguments.html && distributed::World().rank() == 0) write_page(*arguments.html, explanation);
  if (json) {
    Json::Members members;
    for (const auto& [name, report] : explanation.programs)
      members.emplace_back(name, report_json(report, with_source));
    members.emplace_back("device", explanation.device);
    if (shards) members.emplace_back("splits", splits_json(*shards));
    return Json::object(members).print();
  }
  if (arguments.html) return;
  std::string text;
  for (const auto& [name, report] : explanation.programs) {
    if (explanation.programs.size() > 1)
      text += fmt::format("{}== {} ==\n", text.empty() ? "" : "\n", name);
    text += arguments.summary ? report.summary() : report.str(with_source);
    if (arguments.summary) continue;
    for (const KernelReport& kernel : report.kernels) {
      if (!kernel.tiles.empty())
        text += fmt::format("\ntiles of kernel {}\n{}", kernel.name, kernel.tiles);
    }
  }
  if (!arguments.summary) text += schedule_legend;
  print_result(shards ? text + "\n" + splits_text(*shards) : text);
}

}  // namespace snell::cli
