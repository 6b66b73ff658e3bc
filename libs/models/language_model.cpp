// One sequence at a time on the scheduler, and its tokens as a stream of text.
#include "snell/language_model.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "own_loop_graphs.hpp"
#include "scheduler.hpp"

namespace snell {
namespace {

using namespace models;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Ends a sequence however its caller is left.
struct Cancelling {
  Scheduler& scheduler;
  uint64_t sequence;
  ~Cancelling() { scheduler.cancel(sequence); }
};

}  // namespace

struct LanguageModel::Parts {
  LoadedModel model;
  std::shared_ptr<distributed::Shards> shards;
  /// Each has a KV cache, and few callers use both. So each is made on first use.
  std::optional<Scheduler> made_scheduler;
  std::optional<ContextMemory> memory_of_graphs;

  Scheduler& scheduler() {
    if (made_scheduler) return *made_scheduler;
    const int64_t page = Engine::page_size_on(model.options.device.value());
    const int64_t pages = (model.context + page - 1) / page;
    return made_scheduler.emplace(
        model, EngineSetup{.pages = pages, .shards = shards, .is_private = true});
  }

  const Tokenizer& required_tokenizer() const {
    if (!model.tokenizer)
      throw model.origin.error(
          model.origin.is_folder()
              ? "has no tokenizer.json; transformers' save_pretrained writes one"
              : "has no tokenizer");
    return *model.tokenizer;
  }
};

LanguageModel::LanguageModel(std::string_view model, const ModelOptions& options)
    : parts_(new Parts{load(model, options), options.shards}) {}

LanguageModel::LanguageModel(LanguageModel&&) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&&) noexcept = default;
LanguageModel::~LanguageModel() = default;

std::vector<int32_t> LanguageModel::encode(std::string_view text) const {
  return parts_->required_tokenizer().encode(text);
}

std::vector<int32_t> LanguageModel::encode_chat(const std::vector<Message>& messages) const {
  const Tokenizer& tokenizer = parts_->required_tokenizer();
  const std::optional<ChatTemplate> layout = parts_->model.origin.chat_template();
  if (!layout) throw parts_->model.origin.error("has no chat template");
  return tokenizer.encode(layout->render(messages), /*add_special_tokens=*/false);
}

const std::optional<Tokenizer>& LanguageModel::tokenizer() const { return parts_->model.tokenizer; }

std::optional<ChatTemplate> LanguageModel::chat_template() const {
  return parts_->model.origin.chat_template();
}

void LanguageModel::check_prompt(std::span<const int32_t> prompt) const {
  models::check_prompt(prompt, context(), vocabulary_size());
}

Generation LanguageModel::generate(std::span<const int32_t> prompt, const GenerateOptions& options,
                                   const std::function<bool(std::string_view)>& on_text) {
  check_prompt(prompt);
  if (options.max_tokens.value_or(0) < 0)
    throw Error(fmt::format("max_tokens is {}, which is negative", *options.max_tokens));
  const Config& config = parts_->model.config;
  resolve_sampling(options.sampling, config);
  std::vector<std::string> stops;
  if (!options.ignore_eos) stops = config.generation.stop_strings;
  stops.insert(stops.end(), options.stop.begin(), options.stop.end());
  std::optional<TextStream> stream;
  if (tokenizer() || !stops.empty()) stream.emplace(parts_->required_tokenizer(), stops, prompt);
  const SequenceOptions wanted{.max_tokens = options.max_tokens,
                               .sampling = options.sampling,
                               .seed = options.seed,
                               .ignore_eos = options.ignore_eos,
                               .constraint = options.constraint};
  // Compiled now, to keep that out of the timings.
  Scheduler& scheduler = parts_->scheduler();
  scheduler.prepare(wanted);
  scheduler.compile(wanted);

  Generation result;
  bool is_wanted = true, has_stopped = false;
  const auto deliver = [&](const std::string& text) {
    result.text += text;
    is_wanted = !on_text || on_text(text);
  };
  const auto take = [&](const NextToken& token) {
    if (token.failure) throw Error(*token.failure);
    result.prefill_tokens = std::ssize(prompt) - 1 - token.reused_tokens;
    if (!token.has_token) return;
    result.ids.push_back(token.id);
    deliver(stream && !token.is_eos ? stream->push(token.id) : "");
    has_stopped = token.is_eos || (stream && stream->stopped());
  };

  const Clock::time_point start = Clock::now();
  const BatchStatus before = scheduler.status();
  const double earlier_prefills = scheduler.prefill_seconds();
  const Cancelling own{scheduler, scheduler.add({prompt.begin(), prompt.end()}, wanted)};
  while (is_wanted && !has_stopped && !scheduler.is_idle()) {
    for (const NextToken& token : scheduler.step()) {
      if (is_wanted && !has_stopped) take(token);
    }
  }
  if (!is_wanted) result.finish_reason = FinishReason::Cancelled;
  if (has_stopped) result.finish_reason = FinishReason::Stop;
  if (stream && is_wanted) {
    if (const std::string rest = stream->finish(); !rest.empty()) deliver(rest);
  }
  result.prefill_seconds = scheduler.prefill_seconds() - earlier_prefills;
  result.decode_seconds = seconds_since(start) - result.prefill_seconds;
  result.drafted_tokens = scheduler.status().drafted_tokens - before.drafted_tokens;
  result.accepted_tokens = scheduler.status().accepted_tokens - before.accepted_tokens;
  return result;
}

std::vector<float> LanguageModel::logits(std::span<const int32_t> ids) {
  check_prompt(ids);
  return parts_->scheduler().logits_after({ids.begin(), ids.end()});
}

std::vector<float> LanguageModel::log_likelihoods(std::span<const int32_t> ids) {
  check_prompt(ids);
  const SequenceOptions scoring{.max_tokens = 0, .ignore_eos = true, .prompt_logprobs = 0};
  Scheduler& scheduler = parts_->scheduler();
  scheduler.prepare(scoring);
  scheduler.add({ids.begin(), ids.end()}, scoring);
  std::vector<NextToken> end;
  while (end.empty()) end = scheduler.step();
  if (end[0].failure) throw Error(*end[0].failure);
  std::vector<float> scores;
  for (const TokenLogprob& score : end[0].prompt_logprobs) scores.push_back(score.logprob);
  return scores;
}

ModelReport LanguageModel::compile(const SamplingOptions& sampling, const ModelSearch& search) {
  resolve_sampling(sampling, parts_->model.config);
  return parts_->scheduler().compile(SequenceOptions{.sampling = sampling}, search);
}

void LanguageModel::choose_split() { parts_->scheduler().engine().choose_split(); }

std::vector<ModelGraph> LanguageModel::graphs() const {
  const LoadedModel& model = parts_->model;
  if (parts_->shards) throw Error("a model that is split has no whole graphs to give");
  if (model.cache_dtype != model.dtype) throw Error("a model's graphs have no KV cache in fp8");
  if (!parts_->memory_of_graphs)
    parts_->memory_of_graphs.emplace(model.config, model.dtype, model.context, device());
  return own_loop_graphs(model, *parts_->memory_of_graphs);
}

Device LanguageModel::device() const { return parts_->model.options.device.value(); }
int64_t LanguageModel::context() const { return parts_->model.context; }
int64_t LanguageModel::vocabulary_size() const { return parts_->model.config.vocabulary; }

double LanguageModel::bytes_per_token(double cached) const {
  const LoadedModel& model = parts_->model;
  return bytes_read_per_token(model.weights, model.config) +
         cache_bytes_read(model.config, model.cache_dtype, cached);
}

}  // namespace snell
