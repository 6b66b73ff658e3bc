// Loading a model, and the loop that turns its tokens into a stream of text.
#include "snell/language_model.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "engine.hpp"
#include "snell/gguf.hpp"
#include "snell/tokenizer.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;
using namespace models;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// What a model is read from: a folder, or a GGUF file.
class Origin {
 public:
  explicit Origin(fs::path path) : path_(std::move(path)) {
    if (!fs::is_directory(path_)) gguf_.emplace(path_);
  }

  bool is_folder() const { return !gguf_; }
  Config config() const { return gguf_ ? read_config(*gguf_) : read_config(path_); }
  Checkpoint checkpoint() const { return gguf_ ? gguf_->tensors() : Checkpoint(path_); }

  std::optional<Tokenizer> tokenizer() const {
    if (gguf_ && gguf_->contains("tokenizer.ggml.tokens")) return Tokenizer(*gguf_);
    const fs::path file = path_ / "tokenizer.json";
    return fs::exists(file) ? std::optional(Tokenizer(file)) : std::nullopt;
  }

  std::optional<ChatTemplate> chat_template() const {
    return gguf_ ? ChatTemplate::load(*gguf_) : ChatTemplate::load(path_);
  }

  Error error(std::string_view cause) const {
    return Error(fmt::format("{}: {}", path_.string(), cause));
  }

 private:
  fs::path path_;
  std::optional<Gguf> gguf_;
};

int64_t choose_context(std::optional<int64_t> wanted, const Config& config, DType dtype,
                       double weight_bytes, const Device& device) {
  constexpr int64_t longest_default = 8192;
  constexpr int64_t shortest_default = 256;
  constexpr double usable_share = 0.9;  // the rest is for intermediates and kernels
  const auto free = static_cast<double>(device.free_bytes());
  const auto needed = [&](int64_t context) {
    return weight_bytes + context * cache_bytes_per_token(config, dtype);
  };
  int64_t context = wanted.value_or(std::min(config.max_positions, longest_default));
  if (context < 1 || context > INT32_MAX) {
    throw Error(fmt::format("the context is {}, but must be from 1 to {}", context, INT32_MAX));
  }
  // Halving keeps the size, and with it the tuned kernels, the same from one run to the next.
  while (!wanted && context / 2 >= shortest_default && needed(context) > usable_share * free) {
    context /= 2;
  }
  if (needed(context) > free) {
    throw OutOfMemory(fmt::format(
        "out of memory on {}: {:.0f} bytes are needed ({:.0f} for the weights, the rest for a "
        "context of {} tokens), and {:.0f} are free",
        device.name(), needed(context), weight_bytes, context, free));
  }
  return context;
}

uint64_t fresh_seed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

}  // namespace

struct LanguageModel::Parts {
  Origin origin;
  std::optional<Tokenizer> tokenizer;
  DType dtype;
  Engine engine;

  const Tokenizer& required_tokenizer() const {
    if (!tokenizer)
      throw origin.error(origin.is_folder() ? "has no tokenizer.json" : "has no tokenizer");
    return *tokenizer;
  }
};

LanguageModel::LanguageModel(std::string_view model, const ModelOptions& options) {
  const Device device = options.device ? *options.device : Device();
  // The configuration comes first, so that a model that is refused is not downloaded.
  Origin origin(fetch_model(model, ModelFiles::Config, options.on_download));
  if (!options.random_weights && origin.is_folder()) {
    origin.config();
    origin = Origin(fetch_model(model, ModelFiles::All, options.on_download));
  }
  const Config config = origin.config();
  std::optional<Checkpoint> checkpoint;
  if (!options.random_weights) checkpoint = origin.checkpoint();
  std::optional<Tokenizer> tokenizer = origin.tokenizer();

  const WeightSource source(config, checkpoint);
  if (options.quantize != Quantization::None && checkpoint && !source.dtype()) {
    throw origin.error(fmt::format("is quantised already, so it cannot be quantised to {}",
                                   name_of(options.quantize)));
  }
  const DType dtype = options.dtype.value_or(source.dtype().value_or(config.dtype));
  if (dtype != DType::F32 && dtype != DType::F16 && dtype != DType::BF16) {
    throw Error(fmt::format("a model runs in f32, f16 or bf16, not in {}", name_of(dtype)));
  }
  const WeightFormat format{dtype, options.quantize};
  const double weight_bytes = source.bytes_needed(format, device);
  const int64_t context = choose_context(options.context, config, dtype, weight_bytes, device);
  const int activation_bits = options.int8_activations ? 8 : dtype == DType::F32 ? 0 : 16;
  Engine engine(
      config, source.load(format, device), dtype, context,
      {.device = device, .libraries = options.libraries, .activation_bits = activation_bits});
  parts_ = std::make_unique<Parts>(Parts{origin, std::move(tokenizer), dtype, std::move(engine)});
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

bool LanguageModel::has_chat_template() const { return parts_->origin.chat_template().has_value(); }

void LanguageModel::check_prompt(std::span<const int32_t> prompt) const {
  if (prompt.empty()) throw Error("the prompt has no tokens");
  if (std::ssize(prompt) > context()) {
    throw Error(fmt::format("the prompt has {} tokens, but the context holds only {}",
                            prompt.size(), context()));
  }
  const int64_t vocabulary = vocabulary_size();
  for (const int32_t id : prompt) {
    if (id < 0 || id >= vocabulary) {
      throw Error(fmt::format("the prompt has the token {}, but the model's vocabulary has only {}",
                              id, vocabulary));
    }
  }
}

Generation LanguageModel::generate(std::span<const int32_t> prompt, const GenerateOptions& options,
                                   const std::function<bool(std::string_view)>& on_text) {
  Engine& engine = parts_->engine;
  check_prompt(prompt);
  const int64_t max_tokens = options.max_tokens.value_or(engine.context());
  if (max_tokens < 0) throw Error(fmt::format("max_tokens is {}, which is negative", max_tokens));
  const Sampling sampling = resolve_sampling(options.sampling, engine.config());
  std::optional<TextStream> stream;
  if (parts_->tokenizer || !options.stop.empty()) {
    stream.emplace(parts_->required_tokenizer(), options.stop, prompt);
  }
  engine.set_sampling(sampling, options.seed ? *options.seed : fresh_seed());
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
  bool stopped = false;
  bool wanted = true;
  while (wanted && !stopped && std::ssize(result.ids) < max_tokens && !engine.is_full()) {
    const int32_t id = engine.decode();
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
  engine.set_sampling(resolve_sampling(sampling, engine.config()), /*seed=*/0);
  if (search.budget.count() > 0) return engine.search(search);
  engine.compile();
  return engine.report(search.position);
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
