// `snell tune` and `snell explain`: what compiling a model came to.
#include <fmt/core.h>

#include "json.hpp"
#include "model.hpp"

namespace snell::cli {
namespace {

Json search_json(const SearchProgress& search) {
  return Json::object({{"first_seconds", search.first_seconds},
                       {"best_seconds", search.best_seconds},
                       {"measured", search.measured},
                       {"dropped", search.dropped},
                       {"search_seconds", search.elapsed_seconds}});
}

std::string search_line(std::string_view program, const SearchProgress& search) {
  if (search.best_seconds <= 0) return fmt::format("{:8} nothing was measured\n", program);
  return fmt::format("{:8} {} → {}, {:.2f}× as fast ({} candidates measured, {} dropped)\n",
                     program, format_seconds(search.first_seconds),
                     format_seconds(search.best_seconds),
                     search.first_seconds / search.best_seconds, search.measured, search.dropped);
}

Json report_json(const Report& report, bool with_source) {
  std::vector<Json> kernels;
  for (const KernelReport& kernel : report.kernels) {
    Json::Members members = {{"name", kernel.name},
                             {"count", kernel.count},
                             {"terms", kernel.terms},
                             {"rules", kernel.rules},
                             {"schedule", kernel.schedule},
                             {"estimated_seconds", kernel.estimated_seconds},
                             {"measured_seconds", kernel.measured_seconds},
                             {"limit_seconds", kernel.limit_seconds},
                             {"deviation", kernel.deviation}};
    if (with_source) members.emplace_back("source", kernel.source);
    kernels.push_back(Json::object(members));
  }
  return Json::object({{"kernels", kernels}, {"scratch_bytes", report.scratch_bytes}});
}

}  // namespace

void tune(const ModelArguments& arguments, bool json) {
  LanguageModel model = load_model(arguments);
  const auto [decode, prefill] = compile_model(model, arguments);
  if (json) {
    return Json::object({{"decode", search_json(decode.search)},
                         {"prefill", search_json(prefill.search)},
                         {"device", model.device().name()}})
        .print();
  }
  print_result(search_line("decode", decode.search) + search_line("prefill", prefill.search));
}

void explain(const ModelArguments& arguments, bool with_source, bool json) {
  if (is_graph_file(arguments.name)) {
    const Program program = compile_graph_file(arguments);
    if (!json) return print_result(program.report().str(with_source));
    return Json::object({{"graph", report_json(program.report(), with_source)},
                         {"device", program.device().name()}})
        .print();
  }
  LanguageModel model = load_model(arguments);
  const auto [decode, prefill] = compile_model(model, arguments);
  if (json) {
    return Json::object({{"decode", report_json(decode, with_source)},
                         {"prefill", report_json(prefill, with_source)},
                         {"device", model.device().name()}})
        .print();
  }
  print_result(fmt::format("== decode ==\n{}\n== prefill ==\n{}", decode.str(with_source),
                           prefill.str(with_source)));
}

}  // namespace snell::cli
