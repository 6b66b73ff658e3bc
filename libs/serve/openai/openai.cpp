#include "serve/openai/openai.hpp"

#include <ctime>

#include "serve/openai/choice.hpp"

namespace snell::serve {
namespace {

using Clock = std::chrono::steady_clock;

struct Service {
  Service(BatchedModel model, const std::string& name, const SamplingOptions& defaults,
          HttpServer& server)
      : metrics(server.metrics()),
        generator(std::move(model), server),
        served{name, generator.model(), defaults} {}

  /// How soon an answer starts shows what the cache held, so keys do not share prompts.
  uint32_t tenant_of(const std::string& key) {
    const std::scoped_lock lock(mutex);
    return tenants.try_emplace(key, tenants.size()).first->second;
  }

  OrderedJson description() const {
    return {{"id", served.name},
            {"object", "model"},
            {"created", started},
            {"owned_by", "snell"},
            {"max_model_len", served.model.context()}};
  }

  Metrics& metrics;
  Generator generator;
  ServedModel served;
  std::time_t started = std::time(nullptr);
  std::mutex mutex;
  std::map<std::string, uint32_t> tenants;
};

/// One request, from its first token to its last.
class Completion {
 public:
  Completion(Service& service, Request& http, bool is_chat)
      : service_(service),
        http_(http),
        request_(read_completion_request(http.body(), is_chat, service.served)),
        counted_(request_.orders.size()) {
    for (Order& order : request_.orders) {
      order.options.tenant = service.tenant_of(http.key);
      choices_.emplace_back(request_, choices_.size(), service.served.model.tokenizer());
    }
    const char* object = !is_chat          ? "text_completion"
                         : request_.stream ? "chat.completion.chunk"
                                           : "chat.completion";
    head_ = {{"id", fresh_id(is_chat ? "chatcmpl-" : "cmpl-")},
             {"object", object},
             {"created", std::time(nullptr)},
             {"model", service.served.name}};
  }

  bool streams() const { return request_.stream; }

  std::string whole() {
    if (!generate([&] { return !http_.is_abandoned(); })) {
      throw HttpError(499, "the client has gone");
    }
    OrderedJson::array_t all;
    for (Choice& choice : choices_) all.push_back(choice.take());
    return envelope(std::move(all), usage());
  }

  /// As server-sent events.
  void stream(const Response::Write& write) try {
    const auto send_news = [&] {
      std::string events;
      for (Choice& choice : choices_) {
        if (choice.has_news())
          events += event(envelope(OrderedJson::array({choice.take()}), nullptr));
      }
      return write(events);
    };
    if (!generate(send_news)) return;
    write((request_.include_usage ? event(envelope(OrderedJson::array(), usage())) : "") +
          event("[DONE]"));
  } catch (const Error& error) {
    write(event(openai_error({500, error.what()})));
  }

 private:
  static std::string event(const std::string& data) { return "data: " + data + "\n\n"; }

  std::string envelope(OrderedJson choices, OrderedJson usage) const {
    OrderedJson whole = head_;
    whole["choices"] = std::move(choices);
    whole["usage"] = std::move(usage);
    return json_text(whole);
  }

  OrderedJson usage() const {
    return {{"prompt_tokens", prompt_tokens_},
            {"completion_tokens", completion_tokens_},
            {"total_tokens", prompt_tokens_ + completion_tokens_},
            {"prompt_tokens_details", {{"cached_tokens", reused_tokens_}}}};
  }

  /// False if `go_on`, which is called whenever there may be news, has ended it.
  bool generate(const std::function<bool()>& go_on) {
    Generator::Job job(service_.generator, request_.orders);
    for (size_t open = choices_.size(); open > 0;) {
      for (NextToken& token : job.take()) {
        const size_t index = token.sequence;
        if (choices_[index].is_finished()) continue;
        if (token.failure) throw HttpError(500, *token.failure);
        count(token);
        choices_[index].push(std::move(token));
        if (!choices_[index].is_finished()) continue;
        job.cancel(index);
        open--;
      }
      if (!go_on()) return false;
    }
    return true;
  }

  void count(const NextToken& token) {
    Metrics& metrics = service_.metrics;
    if (completion_tokens_++ == 0) {
      metrics.add("snell_time_to_first_token_seconds",
                  std::chrono::duration<double>(Clock::now() - arrival_).count());
    }
    metrics.add("snell_completion_tokens_total", 1);
    // A prompt counts once, however many choices it has.
    if (token.sequence % request_.n != 0 || counted_[token.sequence]) return;
    counted_[token.sequence] = true;
    const int64_t length = std::ssize(request_.orders[token.sequence].prompt);
    prompt_tokens_ += length;
    reused_tokens_ += token.reused_tokens;
    metrics.add("snell_prompt_tokens_total", static_cast<double>(length));
    metrics.add("snell_reused_prompt_tokens_total", static_cast<double>(token.reused_tokens));
  }

  Service& service_;
  Request& http_;
  Clock::time_point arrival_ = Clock::now();
  CompletionRequest request_;
  std::vector<bool> counted_;
  std::vector<Choice> choices_;
  OrderedJson head_;
  int64_t prompt_tokens_ = 0;
  int64_t reused_tokens_ = 0;
  int64_t completion_tokens_ = 0;
};

Response complete(Service& service, Request& request, bool is_chat) {
  const auto completion = std::make_shared<Completion>(service, request, is_chat);
  if (!completion->streams()) return {.body = completion->whole()};
  return {.content_type = "text/event-stream",
          .headers = {{"Cache-Control", "no-cache"}},
          .stream = [completion](const Response::Write& write) { completion->stream(write); }};
}

}  // namespace

void add_openai_routes(HttpServer& server, BatchedModel model, const std::string& name,
                       const SamplingOptions& defaults) {
  using enum Metrics::Kind;
  Metrics& metrics = server.metrics();
  metrics.declare("snell_prompt_tokens_total", Counter, "Tokens in prompts.");
  metrics.declare("snell_reused_prompt_tokens_total", Counter, "Those that the KV cache held.");
  metrics.declare("snell_completion_tokens_total", Counter, "Tokens in answers.");
  metrics.declare("snell_time_to_first_token_seconds", Histogram, "From a request's arrival.");

  const size_t max_body = (1 << 20) + 32 * model.context();
  const auto service = std::make_shared<Service>(std::move(model), name, defaults, server);
  const auto list = [service](Request&) {
    return Response{.body = json_text({{"object", "list"},
                                       {"data", OrderedJson::array({service->description()})}})};
  };
  const auto describe = [service](Request& request) {
    service->served.require_name(request.captures[0]);
    return Response{.body = json_text(service->description())};
  };
  server.add({.method = "GET", .path = "/v1/models", .handler = list, .access = Access::Keyed});
  server.add(
      {.method = "GET", .path = "/v1/models/**", .handler = describe, .access = Access::Keyed});
  for (const bool is_chat : {false, true}) {
    server.add({"POST", is_chat ? "/v1/chat/completions" : "/v1/completions",
                [=](Request& request) { return complete(*service, request, is_chat); }, max_body});
  }
}

}  // namespace snell::serve
