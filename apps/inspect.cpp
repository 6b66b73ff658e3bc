// The commands that load no weights: `tokenize`, `devices` and `cache`.
#include <fmt/core.h>

#include "json.hpp"
#include "model.hpp"
#include "snell/cache.hpp"

namespace snell::cli {
namespace {

void print_count(std::string_view verb, size_t kernels, bool json) {
  if (json) return Json::object({{"kernels", kernels}}).print();
  print_result(
      fmt::format("{} the results for {} kernel{}\n", verb, kernels, kernels == 1 ? "" : "s"));
}

}  // namespace

void tokenize(const std::string& model) {
  StatusLine status;
  const Tokenizer tokenizer = load_tokenizer(model, show_downloads(status));
  status.clear();
  Json(tokenizer.encode_fitted(read_stdin())).print();
}

void devices(bool json) {
  std::vector<Json> list;
  std::string text;
  for (const auto& [name, usable, description] : list_devices()) {
    list.push_back(
        Json::object({{"name", name}, {"usable", usable}, {"description", description}}));
    text += fmt::format("{:10}{}{}\n", name, usable ? "" : "unavailable: ", description);
  }
  json ? Json(list).print() : print_result(text);
}

void cache_list(bool json) {
  std::vector<Json> list;
  std::string text;
  for (const cache::Entry& entry : cache::list()) {
    list.push_back(Json::object({{"kernel", entry.kernel},
                                 {"device", entry.device},
                                 {"schedule", entry.schedule},
                                 {"seconds", entry.seconds},
                                 {"deviation", entry.deviation},
                                 {"tried", entry.tried}}));
    text += fmt::format("{}  {}  {:>10}  {:>4} tried  {}\n", entry.kernel, entry.device,
                        format_seconds(entry.seconds), entry.tried, entry.schedule);
  }
  if (json) return Json(list).print();
  print_result(text);
  note(fmt::format("{} searched kernel{} in {}", list.size(), list.size() == 1 ? "" : "s",
                   cache::directory().string()));
}

void cache_export(const std::string& file, bool json) {
  print_count("exported", cache::export_to(file), json);
}

void cache_import(const std::string& file, bool json) {
  print_count("imported", cache::import_from(file), json);
}

void cache_prune(double days, bool json) { print_count("removed", cache::prune(days), json); }

}  // namespace snell::cli
