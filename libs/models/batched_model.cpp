// Sizing a batch's KV cache, and checking what is asked of it.
#include "snell/batched_model.hpp"

#include <fmt/core.h>

#include <cmath>

#include "scheduler.hpp"
#include "snell/distributed.hpp"

namespace snell {
namespace {

using namespace models;

int64_t choose_batch(std::optional<int64_t> wanted, const Device& device) {
  const int64_t batch = wanted.value_or(device.is_cpu() ? 16 : 64);
  if (batch < 1 || batch > largest_batch) {
    throw Error(fmt::format("max_batch is {}, but must be from 1 to {}", batch, largest_batch));
  }
  return batch;
}

LoadedModel load_for_cache(std::string_view name, const ModelOptions& options,
                           std::optional<int64_t> cache_tokens) {
  const int64_t least = options.context.value_or(1);
  if (cache_tokens && *cache_tokens < least) {
    throw Error(
        fmt::format("a KV cache of {} tokens cannot hold a context of {}", *cache_tokens, least));
  }
  LoadedModel model = load(name, options);
  model.context = std::min(model.context, cache_tokens.value_or(model.context));
  return model;
}

/// What the ranks have left together beside the weights, which they have not loaded yet.
double free_bytes_of(const distributed::Shards& shards, const Weights& weights) {
  double free = shards.devices() * shards.memory();
  for (const auto& [part, own] : weights) free -= own.matrix ? own.matrix->bytes() : 0;
  return std::max(free, 0.0);
}

int64_t choose_pages(const BatchOptions& options, int64_t batch, const LoadedModel& model,
                     const distributed::Shards* shards) {
  constexpr int64_t most_tokens = 1 << 30;
  const std::optional<int64_t> wanted = options.cache_tokens;
  const Device& device = *model.options.device;
  const int64_t page = Engine::page_size_on(device);
  const int64_t context = (model.context + page - 1) / page * page;
  const double token_bytes = model.cache_bytes_per_token();
  const double for_states = state_bytes(model.config) * StatePool::slots_for(batch);
  const double in_all =
      shards ? free_bytes_of(*shards, model.weights) : static_cast<double>(device.free_bytes());
  if (for_states > in_all) {
    throw OutOfMemory(
        fmt::format("out of memory on {}: {:.0f} bytes are needed for the recurrent states of a "
                    "max_batch of {}, and {:.0f} are free",
                    device.name(), for_states, batch, in_all));
  }
  const double free = in_all - for_states;
  // What prompts leave behind fills the cache in the end, and a host's memory has other uses.
  const double usable = (device.is_cpu() ? 0.25 : 0.85) * options.memory_share * free;
  int64_t tokens = wanted.value_or(std::min(batch * context, most_tokens));
  while (!wanted && tokens > context && tokens * token_bytes > usable) {
    tokens = std::max(tokens / 2, context);
  }
  if (tokens > most_tokens || tokens * token_bytes > free) {
    throw OutOfMemory(fmt::format(
        "out of memory on {}: {:.0f} bytes are needed for a KV cache of {} tokens, and {:.0f} are "
        "free",
        device.name(), tokens * token_bytes, tokens, free));
  }
  return (tokens + page - 1) / page;
}

}  // namespace

struct BatchedModel::Parts {
  Parts(LoadedModel loaded, const BatchOptions& batch,
        const std::shared_ptr<distributed::Shards>& shards)
      : model(std::move(loaded)),
        max_batch(choose_batch(batch.max_batch, *model.options.device)),
        scheduler(model, {max_batch, choose_pages(batch, max_batch, model, shards.get()), shards}),
        is_follower(shards && distributed::World().rank() != 0) {}

  Scheduler& leading() {
    if (is_follower)
      throw Error("only rank 0 leads a BatchedModel that is split: the others call follow()");
    return scheduler;
  }

  LoadedModel model;
  int64_t max_batch;
  Scheduler scheduler;
  bool is_follower;
  bool is_compiled = false;
};

BatchedModel::BatchedModel(std::string_view model, const ModelOptions& options,
                           const BatchOptions& batch)
    : parts_(std::make_unique<Parts>(load_for_cache(model, options, batch.cache_tokens), batch,
                                     options.shards)) {}

BatchedModel::BatchedModel(BatchedModel&&) noexcept = default;
BatchedModel& BatchedModel::operator=(BatchedModel&&) noexcept = default;
BatchedModel::~BatchedModel() = default;

ModelReport BatchedModel::compile(const ModelSearch& search) {
  ModelReport report = parts_->leading().compile(std::nullopt, search);
  parts_->is_compiled = true;
  return report;
}

void BatchedModel::follow() {
  if (!parts_->is_follower)
    throw Error("follow() is for the ranks after 0 of a BatchedModel that is split");
  parts_->scheduler.engine().follow();
}

void BatchedModel::check(std::span<const int32_t> prompt, const SequenceOptions& options) const {
  check_prompt(prompt, context(), vocabulary_size());
  resolve_sampling(options.sampling, parts_->model.config);
  if (!stop_strings().empty() && !options.ignore_eos && !tokenizer()) {
    throw parts_->model.origin.error("has stop_strings, but no tokenizer to find them with");
  }
  if (options.max_tokens.value_or(0) < 0) {
    throw Error(fmt::format("max_tokens is {}, which is negative", *options.max_tokens));
  }
  const auto check_count = [](const char* name, int64_t count, int64_t most) {
    if (count >= 0 && count <= most) return;
    throw Error(fmt::format("{} is {}, but must be from 0 to {}", name, count, most));
  };
  check_count("min_tokens", options.min_tokens,
              std::min(options.max_tokens.value_or(context()), context()));
  check_count("logprobs", options.logprobs.value_or(0), SequenceOptions::max_alternatives);
  check_count("prompt_logprobs", options.prompt_logprobs.value_or(0),
              SequenceOptions::max_alternatives);
  const auto check_shift = [](const char* name, double value) {
    if (std::abs(value) <= 1e6) return;
    throw Error(fmt::format("{} is {}, but must be from -1e6 to 1e6", name, value));
  };
  check_shift("presence_penalty", options.presence_penalty.value_or(0));
  check_shift("frequency_penalty", options.frequency_penalty.value_or(0));
  const auto check_token = [&](const char* name, int32_t id) {
    if (id >= 0 && id < vocabulary_size()) return;
    throw Error(fmt::format("{} has the token {}, but the model's vocabulary has only {}", name, id,
                            vocabulary_size()));
  };
  for (const auto& [id, bias] : options.logit_bias) {
    check_shift("a logit_bias", bias);
    check_token("logit_bias", id);
  }
  for (const int32_t id : options.stop_token_ids) check_token("stop_token_ids", id);
  parts_->scheduler.prepare(options);
}

uint64_t BatchedModel::add(std::vector<int32_t> prompt, const SequenceOptions& options) {
  check(prompt, options);
  return parts_->leading().add(std::move(prompt), options);
}

void BatchedModel::cancel(uint64_t sequence) { parts_->scheduler.cancel(sequence); }

std::vector<NextToken> BatchedModel::step() {
  if (!parts_->is_compiled) compile();
  return parts_->leading().step();
}

bool BatchedModel::is_idle() const { return parts_->scheduler.is_idle(); }
BatchStatus BatchedModel::status() const { return parts_->scheduler.status(); }

const std::optional<Tokenizer>& BatchedModel::tokenizer() const { return parts_->model.tokenizer; }
std::optional<ChatTemplate> BatchedModel::chat_template() const {
  return parts_->model.origin.chat_template();
}
const std::vector<std::string>& BatchedModel::stop_strings() const {
  return parts_->model.config.generation.stop_strings;
}
Device BatchedModel::device() const { return *parts_->model.options.device; }
int64_t BatchedModel::context() const { return parts_->model.context; }
int64_t BatchedModel::vocabulary_size() const { return parts_->model.config.vocabulary; }

}  // namespace snell
