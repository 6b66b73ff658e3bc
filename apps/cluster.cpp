#include "cluster.hpp"

#include <fmt/core.h>

#include <cmath>

#include "formats/json.hpp"
#include "model.hpp"

namespace snell::cli {
namespace {

using distributed::Cluster, distributed::Link, distributed::Plan, distributed::Shards;

/// Reads an object of a cluster's file.
class Description {
 public:
  Description(const nlohmann::json& object, std::initializer_list<std::string_view> known)
      : object_(object) {
    if (!object.is_object()) throw Error(fmt::format("{} is not an object", object.dump()));
    for (const auto& [key, value] : object.items()) {
      if (std::ranges::count(known, key) == 0)
        throw Error(fmt::format("there is no setting '{}'", key));
    }
  }

  bool has(const char* key) const { return object_.contains(key); }
  const nlohmann::json& at(const char* key) const {
    if (!has(key)) throw Error(fmt::format("'{}' is missing", key));
    return object_.at(key);
  }
  double number(const char* key) const {
    if (at(key).is_number() && std::isfinite(at(key).get<double>())) return at(key);
    throw Error(fmt::format("'{}' must be a number", key));
  }
  int count(const char* key) const {
    if (at(key).is_number_integer() && std::abs(number(key)) <= INT32_MAX) return at(key);
    throw Error(fmt::format("'{}' must be a whole number", key));
  }
  Link link(const char* key) const {
    const Description link(at(key), {"latency", "bandwidth"});
    return {link.number("latency"), link.number("bandwidth")};
  }

 private:
  const nlohmann::json& object_;
};

std::shared_ptr<Shards> described_shards(const std::string& file, int threads) {
  const nlohmann::json object = read_json_file(file);
  try {
    const Description all(object, {"device", "devices", "per_host", "memory", "near", "far"});
    if (!all.at("device").is_string())
      throw Error("'device' must be a name, such as \"cuda:sm_90\"");
    return std::make_shared<Shards>(
        Cluster{Device(all.at("device").get<std::string>(), threads), all.count("devices"),
                all.count(all.has("per_host") ? "per_host" : "devices"), all.number("memory"),
                all.link("near"), all.has("far") ? all.link("far") : Link()});
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", file, error.what()));
  }
}

std::string link_text(const Link& link) {
  return fmt::format("{} and {:.1f} GB/s", format_seconds(link.latency), link.bandwidth / 1e9);
}

}  // namespace

std::shared_ptr<Shards> shards_for(const ModelArguments& arguments) {
  const distributed::World world;
  if (world.size() == 1 && !arguments.memory) return nullptr;
  return std::make_shared<Shards>(world.device(arguments.device, arguments.threads),
                                  arguments.memory);
}

void require_one_rank(const ModelArguments& arguments, std::string_view what) {
  if (distributed::World().size() > 1 || arguments.memory)
    throw UsageError(fmt::format("{} cannot be split: it takes one rank, and no --memory", what));
}

std::string splits_text(Shards& shards) {
  const Cluster& cluster = shards.cluster();
  std::string text =
      fmt::format("== split ==\n{} × {}, each with {:.0f} bytes\nlinks: {}", cluster.devices,
                  cluster.device.description(), cluster.memory, link_text(cluster.near));
  if (cluster.per_host < cluster.devices)
    text += fmt::format(" in a host of {}, and {} between hosts", cluster.per_host,
                        link_text(cluster.far));
  text += "\n";
  for (const Plan& plan : shards.plans())
    text += (&plan == &shards.plans()[0] ? "\nchosen: " : "\nrival: ") + plan.str();
  return text;
}

Json splits_json(const Shards& shards) {
  std::vector<Json> splits;
  for (const Plan& plan : shards.plans()) {
    std::vector<Json> runs;
    for (const Plan::Run& run : plan.runs) {
      runs.push_back(Json::object({{"name", run.name},
                                   {"predicted_seconds", run.seconds},
                                   {"link_seconds", run.link_seconds},
                                   {"collectives", run.collectives},
                                   {"measured_seconds", run.measured_seconds}}));
    }
    splits.push_back(Json::object({{"description", plan.description},
                                   {"mesh", plan.split.mesh},
                                   {"stages", plan.split.stages},
                                   {"micro_batches", plan.split.micro_batches},
                                   {"runs", runs},
                                   {"bytes", plan.bytes},
                                   {"constant_bytes", plan.constant_bytes},
                                   {"whole_constant_bytes", plan.whole_constant_bytes}}));
  }
  return splits;
}

void plan_for_cluster(ModelArguments arguments, const std::string& file, bool json) {
  if (is_snell_file(arguments.name, "compiled"))
    throw UsageError("a compiled file cannot be split");
  const auto shards = arguments.options.shards = described_shards(file, arguments.threads);
  if (is_snell_file(arguments.name, "graph")) {
    shards->choose(Graph::load(arguments.name));
  } else {
    // A folder's settings say enough, so its weights are not fetched. A GGUF file has the formats.
    arguments.options.random_weights |= !std::filesystem::is_regular_file(arguments.name);
    load_model(arguments).choose_split();
  }
  if (json) return Json::object({{"splits", splits_json(*shards)}}).print();
  print_result(splits_text(*shards));
}

}  // namespace snell::cli
