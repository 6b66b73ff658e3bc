// `snell compile`: a model's programs, or a graph's, in one compiled file.
#include <fmt/core.h>

#include "cluster.hpp"
#include "json.hpp"
#include "model.hpp"
#include "page.hpp"

namespace snell::cli {
namespace {

Programs compile_model_graphs(const ModelArguments& arguments, const Device& target) {
  constexpr double decode_share = 0.7;
  const LanguageModel model = load_model(arguments);
  Programs programs;
  for (auto& [name, graph, options] : model.graphs()) {
    options.device = target;
    options.search = std::chrono::duration<double>(
        arguments.search_seconds * (name == "decode" ? decode_share : 1 - decode_share));
    programs[name] = compile_showing_progress(name, graph, options);
  }
  return programs;
}

std::string declaration(const Port& port) {
  return fmt::format("{}{}", name_of(port.type), to_string(port.shape));
}

Json ports_json(const std::vector<Port>& ports) {
  Json::Members members;
  for (const Port& port : ports) members.emplace_back(port.name, declaration(port));
  return Json::object(members);
}

}  // namespace

void compile_to_file(const ModelArguments& given, const CompileArguments& arguments, bool json) {
  require_one_rank(given, "a compiled file");
  check_output_path(arguments.output, given.name);
  ModelArguments source = given;
  if (!arguments.target.empty())
    source.device = (arguments.target.starts_with("sm_") ? "cuda:" : "cpu:") + arguments.target;
  const Device target(source.device, source.threads);
  Programs programs;
  if (is_snell_file(source.name, "graph")) {
    programs["graph"] = compile_graph_file(source);
  } else {
    // Loading a model runs programs, which another machine's device cannot.
    if (!arguments.target.empty()) source.device = "cpu";
    source.options.target = target;
    programs = compile_model_graphs(source, target);
  }
  CompiledFile::save(arguments.output, programs);

  const std::string instruction_set = CompiledFile::inspect(arguments.output).instruction_set;
  const uintmax_t bytes = std::filesystem::file_size(arguments.output);
  std::string text =
      fmt::format("{}: {:.1f} MB, for {}\n", arguments.output, bytes / 1e6, instruction_set);
  Json::Members members;
  for (const auto& [name, program] : programs) {
    const Ports ports = program.ports();
    members.emplace_back(name, Json::object({{"inputs", ports_json(ports.inputs)},
                                             {"outputs", ports_json(ports.outputs)}}));
    text += name + "\n";
    for (const Port& port : ports.inputs)
      text += fmt::format("  input  {}: {}\n", port.name, declaration(port));
    for (const Port& port : ports.outputs)
      text += fmt::format("  output {}: {}\n", port.name, declaration(port));
  }
  if (!json) return print_result(text);
  Json::object({{"file", arguments.output},
                {"bytes", bytes},
                {"target", instruction_set},
                {"programs", Json::object(members)}})
      .print();
}

}  // namespace snell::cli
