// The Open Inference Protocol, with Triton's extensions for binary tensors, configurations and the
// repository. Uploads and usage are Snell's own.
#include <fmt/core.h>

#include <charconv>
#include <semaphore>
#include <set>

#include "formats/json.hpp"
#include "serve/store/models.hpp"

namespace snell::serve {
namespace {

using nlohmann::json;

constexpr const char* json_length_header = "Inference-Header-Content-Length";
constexpr size_t longest_json = mebibytes(16);
constexpr int64_t most_json_elements = 1 << 21;

Response json_response(const json& value) { return {.body = json_text(value)}; }

struct Inference {
  std::optional<std::string> id;
  Buffers inputs;
  std::vector<std::pair<std::string, bool>> outputs;  ///< Each with whether it is wanted in binary.
};

bool flag_of(const json& object, const char* name, bool otherwise) {
  allow_parameter(object, name);
  const json* parameters = find_member(object, "parameters", json::object());
  const json* flag = parameters ? find_member(*parameters, name, true) : nullptr;
  return flag ? flag->get<bool>() : otherwise;
}

size_t json_length(const std::string& stated, size_t body) {
  size_t length = body;
  const auto [end, error] = std::from_chars(stated.data(), stated.data() + stated.size(), length);
  if (!stated.empty() && (error != std::errc() || *end != '\0' || length > body))
    throw Error(fmt::format("{} must be a number of up to {}", json_length_header, body));
  if (length > longest_json)
    throw HttpError(413, "the JSON is over the limit of 16 MiB: send the tensors in binary");
  return length;
}

Inference parse_inference(std::string_view text, std::string_view data, const Interface& model) {
  check_json_limits("the request", text);
  const json head = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (head.is_discarded())
    throw Error("the request is not valid JSON; a NaN or an infinity needs a binary tensor");
  const json& inputs = need_member(head, "inputs", json::array());
  if (inputs.size() > model.inputs.size())
    throw Error(fmt::format("the model has {} inputs, not {}", model.inputs.size(), inputs.size()));
  Inference inference{.inputs = read_tensors(inputs, data)};
  if (const json* id = find_member(head, "id", "")) inference.id = id->get<std::string>();
  const bool binary = flag_of(head, "binary_data_output", false);
  const json* wanted = find_member(head, "outputs", json::array());
  if (!wanted || wanted->empty()) {
    for (const Interface::Tensor& output : model.outputs)
      inference.outputs.emplace_back(output.name, binary);
    return inference;
  }
  for (std::set<std::string> seen; const json& output : *wanted) {
    const std::string name = need_member(output, "name", "");
    if (std::ranges::count(model.outputs, name, &Interface::Tensor::name) == 0)
      throw Error(fmt::format("the model has no output '{:.100}'", name));
    if (!seen.insert(name).second)
      throw Error(fmt::format("the output '{}' is asked for twice", name));
    inference.outputs.emplace_back(name, flag_of(output, "binary_data", binary));
  }
  return inference;
}

Response inference_response(const Upload& upload, const Inference& asked, const Buffers& results) {
  OrderedJson head;
  if (asked.id) head["id"] = *asked.id;
  head["model_name"] = upload.name;
  head["model_version"] = std::to_string(upload.version);
  OrderedJson& list = head["outputs"] = OrderedJson::array();
  std::string data;
  int64_t in_json = 0;
  bool has_binary = false;
  for (const auto& [name, binary] : asked.outputs) {
    has_binary |= binary;
    if (!binary && (in_json += results.at(name).numel()) > most_json_elements) {
      throw HttpError(413, fmt::format("the outputs have over {} elements: ask for them in binary",
                                       most_json_elements));
    }
    list.push_back(write_tensor(name, results.at(name), binary ? &data : nullptr));
  }
  Response response{.body = json_text(head)};
  if (!has_binary) return response;
  response.content_type = "application/octet-stream";
  response.headers.emplace_back(json_length_header, std::to_string(response.body.size()));
  response.body += data;
  return response;
}

class StoreRoutes {
 public:
  StoreRoutes(HttpServer& server, const StoreOptions& options)
      : server_(server), models_(server, options) {
    using enum Access;
    const auto nothing = [](Request&) { return json_response(json::object()); };
    add("GET", "/v2/health/live", Open, [](Request&) { return json_response({{"live", true}}); });
    add("GET", "/v2/health/ready", Open, [](Request&) { return json_response({{"ready", true}}); });
    add("GET", "/v2", Keyed, [](Request&) {
      return json_response(
          {{"name", "snell"},
           {"version", SNELL_VERSION},
           {"extensions", {"binary_tensor_data", "model_configuration", "model_repository"}}});
    });
    for (const std::string path : {"/v2/models/*", "/v2/models/*/versions/*"}) {
      add("GET", path, Keyed, [this](Request& r) { return metadata(find(r)); });
      add("GET", path + "/config", Keyed, [this](Request& r) { return configuration(find(r)); });
      add("GET", path + "/ready", Keyed, [this](Request& r) {
        return json_response({{"name", models_.status(find(r)).upload.name}, {"ready", true}});
      });
      add(
          "POST", path + "/infer", Queued, [this](Request& r) { return infer(r); },
          mebibytes(options.max_tensors));
    }
    const std::string model = "/v2/repository/models/*";
    add(
        "PUT", model, Queued,
        [this](Request& r) { return metadata(models_.upload(r.captures[0], r.query("batch"), r)); },
        mebibytes(options.max_upload));
    add("DELETE", model, Keyed, [=, this](Request& r) {
      models_.remove(r.captures[0]);
      return nothing(r);
    });
    add(
        "POST", model + "/load", Queued,
        [=, this](Request& r) {
          refuse_parameters(r);
          models_.infer(find(r), std::nullopt, r);
          return nothing(r);
        },
        4096);
    add(
        "POST", model + "/unload", Queued,
        [=, this](Request& r) {
          r.body();
          models_.unload(find(r));
          return nothing(r);
        },
        4096);
    add(
        "POST", "/v2/repository/index", Keyed, [this](Request& r) { return index(r); }, 4096);
    add("GET", "/v2/usage", Keyed, [this](Request& r) { return usage(r.key); });
  }

 private:
  void add(const char* method, const std::string& path, Access access,
           std::function<Response(Request&)> handler, size_t max_body = 0) {
    server_.add({method, path, std::move(handler), max_body, access, [](const HttpError& error) {
                   return json_text({{"error", error.what()}});
                 }});
  }

  /// Triton's would replace the configuration or the files.
  static void refuse_parameters(Request& request) {
    const std::string body = request.body();
    if (!body.empty()) allow_parameter(json::parse(body, nullptr, /*allow_exceptions=*/false), "");
  }

  StoredModels::Handle find(const Request& request) {
    StoredModels::Handle model = models_.find(request.captures[0]);
    const std::string version = std::to_string(models_.status(model).upload.version);
    if (request.captures.size() > 1 && request.captures[1] != version) {
      throw HttpError(404,
                      fmt::format("the model '{}' is at version {}", request.captures[0], version));
    }
    return model;
  }

  Response infer(Request& request) {
    const StoredModels::Handle model = find(request);
    const StoredModels::Status status = models_.status(model);
    Inference inference = parse(request, status.interface);
    const Buffers results = models_.infer(model, std::move(inference.inputs), request);
    return inference_response(status.upload, inference, results);
  }

  Inference parse(Request& request, const Interface& interface) {
    const std::string whole = request.body();
    const std::string_view body = whole;
    const size_t length = json_length(request.header(json_length_header), body.size());
    parsers_.acquire();
    const std::shared_ptr<void> turn(nullptr, [this](void*) { parsers_.release(); });
    return parse_inference(body.substr(0, length), body.substr(length), interface);
  }

  Response metadata(const StoredModels::Handle& model) {
    const auto [upload, interface, is_loaded] = models_.status(model);
    json all = {{"name", upload.name},
                {"versions", json::array({std::to_string(upload.version)})},
                {"platform", "snell"}};
    const json saved = interface.saved();
    for (const char* side : {"inputs", "outputs"}) {
      for (json& tensor : all[side] = saved[side]) tensor.erase("batch_axis");
    }
    return json_response(all);
  }

  /// A `max_batch_size` of 0 says that `dims` is the whole shape.
  Response configuration(const StoredModels::Handle& model) {
    const auto [upload, interface, is_loaded] = models_.status(model);
    const auto list = [](const std::vector<Interface::Tensor>& tensors) {
      json entries = json::array();
      for (const Interface::Tensor& x : tensors)
        entries.push_back(
            {{"name", x.name}, {"data_type", "TYPE_" + x.datatype}, {"dims", x.shape}});
      return entries;
    };
    return json_response({{"name", upload.name},
                          {"platform", "snell"},
                          {"max_batch_size", 0},
                          {"input", list(interface.inputs)},
                          {"output", list(interface.outputs)}});
  }

  Response index(Request& request) {
    request.body();
    json list = json::array();
    for (const StoredModels::Handle& model : models_.all()) {
      const auto [upload, interface, is_loaded] = models_.status(model);
      list.push_back({{"name", upload.name},
                      {"version", std::to_string(upload.version)},
                      {"state", "READY"},
                      {"loaded", is_loaded},
                      {"plan", upload.plan == Upload::Plan::Searched ? "searched" : "first"},
                      {"search_seconds", upload.search_seconds},
                      {"batch", interface.batch},
                      {"bytes", upload.bytes}});
    }
    return json_response(list);
  }

  Response usage(const std::string& key) {
    json models = json::object();
    for (const auto& [model, requests, seconds] : models_.catalog().usage(key))
      models[model] = {{"requests", requests}, {"seconds", seconds}};
    return json_response({{"key", Catalog::fingerprint(key)}, {"models", models}});
  }

  HttpServer& server_;
  StoredModels models_;
  /// JSON takes many times its size while it is parsed.
  std::counting_semaphore<> parsers_{4};
};

}  // namespace

std::shared_ptr<void> serve_store(HttpServer& server, const StoreOptions& options) {
  StoreOptions resolved = options;
  resolved.device = Device(options.device, options.threads).name();
  return std::make_shared<StoreRoutes>(server, resolved);
}

}  // namespace snell::serve
