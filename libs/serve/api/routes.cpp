#include "serve/api/routes.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>

#include "serve/api/protocols.hpp"

namespace snell::serve {

extern const std::string_view chat_page;

namespace {

/// A model of any kind, under its name.
struct Entry {
  std::string name;
  std::string_view task;  ///< "generate", "embed" or "rerank".
  int64_t max_tokens;
  ServedModel* language = nullptr;
  const EmbeddingService* embedding = nullptr;
};

class Catalogue {
 public:
  explicit Catalogue(Models models) : models_(std::move(models)) {
    for (const auto& each : models_.language)
      entries_.push_back({each->name, "generate", each->model.context(), each.get()});
    for (const EmbeddingService& each : models_.embedding)
      entries_.push_back(
          {each.name(), each.reranks() ? "rerank" : "embed", each.max_tokens(), nullptr, &each});
  }

  const Models& models() const { return models_; }
  const std::vector<Entry>& entries() const { return entries_; }

  const Entry& named(const std::string& name) const {
    const auto found = std::ranges::find(entries_, name, &Entry::name);
    if (found != entries_.end()) return *found;
    std::vector<std::string> names;
    for (const Entry& entry : entries_) names.push_back(entry.name);
    throw HttpError(
        404,
        fmt::format("there is no model '{}': this server has '{}'", name, fmt::join(names, "', '")),
        "model", "model_not_found");
  }

  /// The model that the request names, or else the first that can do the task.
  const Entry& for_task(std::string_view task, Parameters& body, Request& request) const {
    const std::optional<std::string> name = body.text("model");
    const auto first = std::ranges::find(entries_, task, &Entry::task);
    const Entry& entry = name ? named(*name) : first != entries_.end() ? *first : entries_.front();
    request.logged.model = entry.name;
    if (entry.task == task) return entry;
    throw HttpError(400,
                    fmt::format("this route needs a model that can {}, and '{}' can only {}", task,
                                entry.name, entry.task),
                    "model");
  }

  OrderedJson describe(const Entry& entry) const {
    return {{"id", entry.name},
            {"object", "model"},
            {"created", started_},
            {"owned_by", "snell"},
            {"max_model_len", entry.max_tokens},
            {"task", entry.task}};
  }

 private:
  Models models_;
  std::vector<Entry> entries_;
  std::time_t started_ = std::time(nullptr);
};

using SharedCatalogue = std::shared_ptr<const Catalogue>;

void add_model_metrics(HttpServer& server, const SharedCatalogue& catalogue) {
  using enum Metrics::Kind;
  Metrics& metrics = server.metrics();
  metrics.declare("snell_prompt_tokens_total", Counter, "Tokens in prompts.");
  metrics.declare("snell_reused_prompt_tokens_total", Counter, "Those that the KV cache held.");
  metrics.declare("snell_completion_tokens_total", Counter, "Tokens in answers.");
  metrics.declare("snell_time_to_first_token_seconds", Histogram, "From a request's arrival.");
  const auto sum = [&](const char* name, Metrics::Kind kind, const char* help, auto field) {
    metrics.declare(name, kind, help, [catalogue, field] {
      int64_t total = 0;
      for (const auto& each : catalogue->models().language)
        total += each->generator.status().*field;
      return static_cast<double>(total);
    });
  };
  sum("snell_sequences_running", Gauge, "Sequences in the batch.", &BatchStatus::running);
  sum("snell_sequences_waiting", Gauge, "Sequences that wait for room.", &BatchStatus::waiting);
  sum("snell_kv_cache_used_tokens", Gauge, "Held by the batch.", &BatchStatus::used_tokens);
  sum("snell_kv_cache_tokens", Gauge, "The KV cache's size.", &BatchStatus::cache_tokens);
  sum("snell_preemptions_total", Counter, "Sequences that were put out of a full KV cache.",
      &BatchStatus::preemptions);
  sum("snell_drafted_tokens_total", Counter, "Guessed ahead, and checked by the model.",
      &BatchStatus::drafted_tokens);
  sum("snell_accepted_tokens_total", Counter, "Drafted tokens that were right.",
      &BatchStatus::accepted_tokens);
  for (const auto& each : catalogue->models().language)
    server.add_health_check(
        [catalogue, model = each.get()] { return model->generator.is_healthy(); });
}

void add_listing(HttpServer& server, const SharedCatalogue& catalogue) {
  const auto list = [catalogue](Request&) {
    OrderedJson::array_t all;
    for (const Entry& entry : catalogue->entries()) all.push_back(catalogue->describe(entry));
    return Response{.body = json_text({{"object", "list"}, {"data", all}})};
  };
  const auto describe = [catalogue](Request& request) {
    return Response{.body = json_text(catalogue->describe(catalogue->named(request.captures[0])))};
  };
  server.add({.method = "GET", .path = "/v1/models", .handler = list, .access = Access::Keyed});
  server.add(
      {.method = "GET", .path = "/v1/models/**", .handler = describe, .access = Access::Keyed});
}

void add_language_routes(HttpServer& server, const SharedCatalogue& catalogue) {
  int64_t context = 0;
  for (const auto& each : catalogue->models().language)
    context = std::max(context, each->model.context());
  const size_t max_body = (1 << 20) + 32 * context;
  const auto add = [&](const char* path, ModelRoute* route,
                       decltype(Route::describe) describe = {}) {
    const auto handler = [catalogue, route](Request& request) {
      const Body body(request);
      Parameters parameters = body.parameters();
      return route(*catalogue->for_task("generate", parameters, request).language, parameters,
                   request);
    };
    server.add({"POST", path, handler, max_body, Access::Queued, std::move(describe)});
  };
  add("/v1/completions", complete_text);
  add("/v1/chat/completions", complete_chat);
  add("/v1/responses", create_response);
  add("/v1/messages", create_message, anthropic_error);
  add("/v1/messages/count_tokens", count_message_tokens, anthropic_error);
  add("/tokenize", tokenize);
  add("/detokenize", detokenize);
}

void add_embedding_routes(HttpServer& server, const SharedCatalogue& catalogue) {
  const auto add = [&](const char* path, std::string_view task, auto route) {
    const auto handler = [=](Request& request) {
      const Body body(request);
      Parameters parameters = body.parameters();
      return std::invoke(route, catalogue->for_task(task, parameters, request).embedding,
                         parameters, request);
    };
    server.add({"POST", path, handler, EmbeddingService::max_body});
  };
  add("/v1/embeddings", "embed", &EmbeddingService::embed);
  add("/v1/rerank", "rerank", &EmbeddingService::rerank);
}

Response show_page(Request& /*request*/) {
  constexpr const char* policy =
      "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
      "connect-src 'self'; frame-ancestors 'none'";
  return {.content_type = "text/html; charset=utf-8",
          .body = std::string(chat_page),
          .headers = {{"Content-Security-Policy", policy}}};
}

}  // namespace

void add_model_routes(HttpServer& server, Models models) {
  const auto catalogue = std::make_shared<const Catalogue>(std::move(models));
  add_model_metrics(server, catalogue);
  add_listing(server, catalogue);
  add_language_routes(server, catalogue);
  add_embedding_routes(server, catalogue);
  server.add({.method = "GET", .path = "/", .handler = show_page, .access = Access::Open});
}

}  // namespace snell::serve
