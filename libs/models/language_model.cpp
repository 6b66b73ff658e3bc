// The loop that turns a model's tokens into a stream of text.
#include "snell/language_model.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "engine.hpp"
#include "loaded_model.hpp"
#include "snell/distributed.hpp"
#include "token_index.hpp"

namespace snell {
namespace {

using namespace models;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

struct LanguageModel::Parts {
  Origin origin;
  std::optional<Tokenizer> tokenizer;
  DType dtype;
  Engine engine;
  TokenIndex token_index;

  const Tokenizer& required_tokenizer() const {
    if (!tokenizer)
      throw origin.error(origin.is_folder()
                             ? "has no tokenizer.json; transformers' save_pretrained writes one"
                             : "has no tokenizer");
    return *tokenizer;
  }
};

LanguageModel::LanguageModel(std::string_view model, const ModelOptions& options) {
  auto [origin, tokenizer, config, weights, dtype, context, compiling] = load(model, options);
  Engine engine(std::move(config), std::move(weights), dtype, context, std::move(compiling),
                options.shards);
  parts_ =
      std::unique_ptr<Parts>(new Parts{origin, std::move(tokenizer), dtype, std::move(engine)});
}

LanguageModel::LanguageModel(LanguageModel&&) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&&) noexcept = default;
LanguageModel::~LanguageModel() = default;

std::vector<int32_t> LanguageModel::encode(std::string_view text) const {
  return parts_->required_tokenizer().encode(text);
}

std::vector<int32_t> LanguageModel::encode_chat(const std::vector<Message>& messages) const {
  const Tokenizer& tokenizer = parts_->required_tokenizer();
  const std::optional<ChatTemplate> layout = parts_->origin.chat_template();
  if (!layout) throw parts_->origin.error("has no chat template");
  return tokenizer.encode(layout->render(messages), /*add_special_tokens=*/false);
}

const std::optional<Tokenizer>& LanguageModel::tokenizer() const { return parts_->tokenizer; }

std::optional<ChatTemplate> LanguageModel::chat_template() const {
  return parts_->origin.chat_template();
}

void LanguageModel::check_prompt(std::span<const int32_t> prompt) const {
  models::check_prompt(prompt, context(), vocabulary_size());
}

Generation LanguageModel::generate(std::span<const int32_t> prompt, const GenerateOptions& options,
                                   const std::function<bool(std::string_view)>& on_text) {
  Engine& engine = parts_->engine;
  check_prompt(prompt);
  AnswerRules rules(engine.config(), std::ssize(prompt), {.max_tokens = options.max_tokens});
  const int64_t max_tokens = rules.max_tokens().value_or(engine.context());
  if (max_tokens < 0) throw Error(fmt::format("max_tokens is {}, which is negative", max_tokens));
  const Sampling sampling = resolve_sampling(options.sampling, engine.config());
  std::vector<std::string> stops;
  if (!options.ignore_eos) stops = engine.config().generation.stop_strings;
  stops.insert(stops.end(), options.stop.begin(), options.stop.end());
  std::optional<TextStream> stream;
  if (parts_->tokenizer || !stops.empty()) {
    stream.emplace(parts_->required_tokenizer(), stops, prompt);
  }
  std::optional<constraint::Matcher> matcher;
  if (options.constraint) {
    matcher.emplace(*options.constraint,
                    parts_->token_index.get(parts_->tokenizer, engine.config(), options.ignore_eos),
                    prompt.back());
  }
  uint64_t seed = options.seed ? *options.seed : fresh_seed();
  if (engine.shards()) seed = std::stoull(distributed::World().gather(std::to_string(seed))[0]);
  engine.set_sampling(sampling, rules, seed, matcher.has_value());
  // Compiled now, to keep that out of the timings.
  engine.compile();

  Generation result;
  const auto is_eos = [&](int32_t id) {
    const std::vector<int32_t>& ids = engine.config().generation.eos_ids;
    return !options.ignore_eos && std::find(ids.begin(), ids.end(), id) != ids.end();
  };
  const auto deliver = [&](const std::string& text) {
    result.text += text;
    return !on_text || on_text(text);
  };

  Clock::time_point start = Clock::now();
  result.prefill_tokens = engine.prefill(prompt);
  result.prefill_seconds = seconds_since(start);

  start = Clock::now();
  engine.start_answer(rules, prompt);
  bool stopped = false;
  bool wanted = true;
  while (wanted && !stopped && std::ssize(result.ids) < max_tokens && !engine.is_full()) {
    if (matcher) engine.set_mask(matcher->mask_after(result.ids));
    const int32_t id = engine.decode(rules, std::ssize(result.ids) + 1 < max_tokens);
    result.ids.push_back(id);
    wanted = deliver(stream && !is_eos(id) ? stream->push(id) : "");
    stopped = is_eos(id) || (stream && stream->stopped());
  }
  if (stream && wanted) {
    if (const std::string rest = stream->finish(); !rest.empty()) deliver(rest);
  }
  result.decode_seconds = seconds_since(start);
  if (!wanted) result.finish_reason = FinishReason::Cancelled;
  if (stopped) result.finish_reason = FinishReason::Stop;
  return result;
}

std::vector<float> LanguageModel::logits(std::span<const int32_t> ids) {
  check_prompt(ids);
  parts_->engine.compile(/*decoding=*/false);
  parts_->engine.prefill(ids);
  return parts_->engine.logits();
}

std::vector<float> LanguageModel::log_likelihoods(std::span<const int32_t> ids) {
  check_prompt(ids);
  return parts_->engine.log_likelihoods(ids);
}

ModelReport LanguageModel::compile(const SamplingOptions& sampling, const ModelSearch& search) {
  Engine& engine = parts_->engine;
  const AnswerRules rules(engine.config(), /*prompt_tokens=*/1, {});
  engine.set_sampling(resolve_sampling(sampling, engine.config()), rules, /*seed=*/0);
  if (search.budget.count() > 0) {
    ModelReport searched = engine.search(search);
    if (!search.measure) return searched;
  }
  engine.compile();
  return search.measure ? engine.measure(search.position) : engine.report(search.position);
}

void LanguageModel::choose_split() { parts_->engine.choose_split(); }

std::vector<ModelGraph> LanguageModel::graphs() const {
  if (parts_->engine.shards()) throw Error("a model that is split has no whole graphs to give");
  return parts_->engine.graphs();
}

Device LanguageModel::device() const { return parts_->engine.device(); }
int64_t LanguageModel::context() const { return parts_->engine.context(); }
int64_t LanguageModel::vocabulary_size() const { return parts_->engine.config().vocabulary; }

double LanguageModel::bytes_per_token(double cached) const {
  const Config& config = parts_->engine.config();
  return bytes_read_per_token(parts_->engine.weights(), config) +
         cache_bytes_read(config, parts_->dtype, cached);
}

}  // namespace snell
