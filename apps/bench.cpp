// `snell bench`: the speed of the loop that `snell run` uses, beside the memory's; or of a batch.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "cluster.hpp"
#include "json.hpp"
#include "model.hpp"
#include "snell/distributed.hpp"

namespace snell::cli {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Shortens the prompt, and then the answer, until both fit.
BenchArguments fit_to_context(BenchArguments sizes, int64_t context) {
  if (sizes.prompt_tokens + sizes.decode_tokens <= context) return sizes;
  if (context < 2) throw UsageError("a benchmark needs a context of at least 2 tokens");
  sizes.prompt_tokens =
      std::min(sizes.prompt_tokens, std::max(context - sizes.decode_tokens, context / 2));
  sizes.decode_tokens = std::min(sizes.decode_tokens, context - sizes.prompt_tokens);
  note(fmt::format("snell: the context holds {} tokens, so {} are prefilled and {} decoded",
                   context, sizes.prompt_tokens, sizes.decode_tokens));
  return sizes;
}

void print_subject(const ModelArguments& arguments, const Device& device) {
  print_result(fmt::format("model    {}{}\n", arguments.name,
                           arguments.options.random_weights ? " (random weights)" : ""));
  print_result(fmt::format("device   {} ({})\n", device.name(), device.description()));
}

/// Tokens per second, in each run.
struct Samples {
  std::vector<double> prefill;
  std::vector<double> decode;
};

Samples measure(LanguageModel& model, const SamplingOptions& sampling,
                const BenchArguments& sizes) {
  constexpr int64_t warm_up_tokens = 8;
  std::mt19937 random(0);
  // One more than is prefilled: the first decode step takes the last.
  std::vector<int32_t> prompt(sizes.prompt_tokens + 1);
  for (int32_t& id : prompt) id = static_cast<int32_t>(random() % model.vocabulary_size());

  StatusLine status;
  Samples samples;
  for (int round = 0; round <= sizes.repeats; round++) {
    const bool warming = round == 0;
    status.label(warming ? "warming up" : fmt::format("measuring {} of {}", round, sizes.repeats));
    // With the same first token, the last round's KV cache would be reused.
    prompt[0] = static_cast<int32_t>(round % model.vocabulary_size());
    const int64_t tokens = std::min(sizes.decode_tokens, warming ? warm_up_tokens : INT64_MAX);
    const Generation result = model.generate(
        prompt, {.max_tokens = tokens, .sampling = sampling, .seed = round, .ignore_eos = true});
    if (warming) continue;
    samples.prefill.push_back(result.prefill_tokens / result.prefill_seconds);
    samples.decode.push_back(result.ids.size() / result.decode_seconds);
  }
  return samples;
}

/// The seconds of each step in which the whole batch decodes and nothing is prefilled.
std::vector<double> time_steps(BatchedModel& model, const SamplingOptions& sampling,
                               const BenchArguments& sizes, std::mt19937& random) {
  const auto batch = static_cast<size_t>(*sizes.batch);
  std::vector<uint64_t> sequences;
  while (sequences.size() < batch) {
    std::vector<int32_t> prompt(sizes.prompt_tokens + 1);
    for (int32_t& id : prompt) id = static_cast<int32_t>(random() % model.vocabulary_size());
    sequences.push_back(model.add(
        prompt, {.max_tokens = model.context(), .sampling = sampling, .ignore_eos = true}));
  }
  const auto step = [&] {
    const std::vector<NextToken> tokens = model.step();
    for (const NextToken& token : tokens) {
      if (token.failure) throw Error(*token.failure);
    }
    return tokens.size();
  };
  while (!model.is_idle() && step() < batch) continue;
  std::vector<double> seconds;
  while (std::ssize(seconds) < sizes.decode_tokens) {
    const Clock::time_point start = Clock::now();
    if (step() < batch) break;
    seconds.push_back(seconds_since(start));
  }
  for (const uint64_t sequence : sequences) model.cancel(sequence);
  if (!seconds.empty()) return seconds;
  throw Error(
      fmt::format("{} sequences never ran together in a context of {} tokens and a KV cache of {}",
                  batch, model.context(), model.status().cache_tokens));
}

/// The figures, and then what was measured and where.
void print_json(Json::Members figures, const ModelArguments& arguments, const BenchArguments& sizes,
                const Device& device) {
  figures.insert(figures.end(), {{"prefill_tokens", sizes.prompt_tokens},
                                 {"decode_tokens", sizes.decode_tokens},
                                 {"random_weights", arguments.options.random_weights},
                                 {"device", device.name()},
                                 {"hardware", device.description()}});
  Json::object(figures).print();
}

void bench_batch(const ModelArguments& arguments, const BenchArguments& wanted, bool json) {
  require_one_rank(arguments, "a timing of a batch");
  BatchedModel model = load_batched_model(arguments, {.max_batch = wanted.batch});
  const BenchArguments sizes = fit_to_context(wanted, model.context());
  const Clock::time_point start = Clock::now();
  compile_model(model, arguments, sizes.prompt_tokens + sizes.decode_tokens / 2);
  const double compile_seconds = seconds_since(start);

  StatusLine status;
  std::mt19937 random(0);
  std::vector<double> samples;
  for (int round = 1; round <= sizes.repeats; round++) {
    status.label(fmt::format("measuring {} of {}", round, sizes.repeats));
    const std::vector<double> steps = time_steps(model, arguments.sampling, sizes, random);
    samples.push_back(std::reduce(steps.begin(), steps.end()) / static_cast<double>(steps.size()));
  }
  status.clear();
  const double step = median(samples);
  const double speed = static_cast<double>(*sizes.batch) / step;
  const Device device = model.device();
  if (json) {
    return print_json({{"batch", sizes.batch},
                       {"step_seconds", step},
                       {"step_samples", samples},
                       {"decode_tokens_per_second", speed},
                       {"compile_seconds", compile_seconds}},
                      arguments, sizes, device);
  }
  print_subject(arguments, device);
  print_result(fmt::format("decode   {} a step for {} sequences: {:.1f} tokens/s\n",
                           format_seconds(step), *sizes.batch, speed));
}

}  // namespace

void bench(const ModelArguments& arguments, const BenchArguments& wanted, bool json) {
  if (wanted.batch) return bench_batch(arguments, wanted, json);
  Clock::time_point start = Clock::now();
  LanguageModel model = load_model(arguments);
  const double load_seconds = seconds_since(start);
  const BenchArguments sizes = fit_to_context(wanted, model.context());
  const double mean_cached = sizes.prompt_tokens + (sizes.decode_tokens + 1) / 2.0;

  start = Clock::now();
  const ModelReport report = compile_model(model, arguments, static_cast<int64_t>(mean_cached));
  const double compile_seconds = seconds_since(start);
  hint_if_untuned(report, arguments);

  const Samples samples = measure(model, arguments.sampling, sizes);
  const double prefill = median(samples.prefill);
  const double decode = median(samples.decode);
  const Device device = model.device();
  const double bytes = model.bytes_per_token(mean_cached);
  const double bandwidth = device.bandwidth() * distributed::World().size();
  const double fraction = bytes * decode / bandwidth;
  if (json) {
    return print_json({{"prefill_tokens_per_second", prefill},
                       {"decode_tokens_per_second", decode},
                       {"prefill_samples", samples.prefill},
                       {"decode_samples", samples.decode},
                       {"bytes_per_token", bytes},
                       {"bandwidth_fraction", fraction},
                       {"bandwidth_bytes_per_second", bandwidth},
                       {"compile_seconds", compile_seconds},
                       {"load_seconds", load_seconds}},
                      arguments, sizes, device);
  }
  print_subject(arguments, device);
  print_result(fmt::format("start    {} to load, {} to compile\n", format_seconds(load_seconds),
                           format_seconds(compile_seconds)));
  print_result(
      fmt::format("prefill  {:.1f} tokens/s over {} tokens\n", prefill, sizes.prompt_tokens));
  print_result(fmt::format("decode   {:.1f} tokens/s over {} tokens, {:.1f}% of the limit\n",
                           decode, sizes.decode_tokens, 100 * fraction));
  print_result(fmt::format("limit    {:.1f} tokens/s: {:.1f} MB a token at {:.1f} GB/s\n",
                           bandwidth / bytes, bytes / 1e6, bandwidth / 1e9));
}

}  // namespace snell::cli
