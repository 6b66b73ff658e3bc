// `snell perplexity`, scored as llama.cpp's llama-perplexity scores, so that figures compare.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "json.hpp"
#include "model.hpp"

namespace snell::cli {
namespace {

/// The scored tokens' negative log-likelihoods.
struct Losses {
  int64_t count = 0;
  double sum = 0;
  double sum_of_squares = 0;

  void add(double loss) {
    ++count;
    sum += loss;
    sum_of_squares += loss * loss;
  }

  double perplexity() const { return std::exp(sum / count); }

  /// The standard error of the mean loss, carried through the exponential.
  double uncertainty() const {
    const double variance = sum_of_squares / count - std::pow(sum / count, 2);
    return perplexity() * std::sqrt(std::max(variance, 0.0) / (count - 1));
  }
};

std::vector<int32_t> encode_file(const LanguageModel& model, const std::string& file,
                                 std::string_view text) {
  if (text.ends_with('\n')) text.remove_suffix(1);
  try {
    return model.encode(text);
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", file, error.what()));
  }
}

}  // namespace

void perplexity(const ModelArguments& model_arguments, const PerplexityArguments& arguments,
                bool json) {
  const std::string text = read_text_file(arguments.file);
  LanguageModel model = load_model(model_arguments);
  // What a tokenizer puts around no text at all starts with its BOS, if it adds one.
  const std::vector<int32_t> around = model.encode("");
  const std::vector<int32_t> ids = encode_file(model, arguments.file, text);
  const int64_t context = model.context();
  const int64_t chunks = std::min(std::ssize(ids) / context, arguments.chunks);
  if (chunks == 0) {
    throw Error(fmt::format("{}: has {} tokens, too few for one chunk of {}; see --context",
                            arguments.file, ids.size(), context));
  }
  if (model_arguments.search_seconds > 0) {
    model.log_likelihoods(std::span(ids).first(2));  // A search takes scoring only if it is in use.
    compile_model(model, model_arguments);
  }

  StatusLine status;
  status.label("compiling");
  Losses losses;
  for (int64_t done = 0; done < chunks;) {
    std::vector<int32_t> chunk(ids.begin() + done * context, ids.begin() + (done + 1) * context);
    if (!around.empty() && around.front() == ids.front()) chunk.front() = ids.front();
    const std::vector<float> scores = model.log_likelihoods(chunk);
    for (const float score : std::span(scores).subspan(context / 2)) losses.add(-score);
    ++done;
    status.bar("scoring", static_cast<double>(done) / chunks,
               fmt::format("{:.4f} after {} of {} chunks", losses.perplexity(), done, chunks));
  }
  status.clear();

  if (json) {
    return Json::object({{"perplexity", losses.perplexity()},
                         {"uncertainty", losses.uncertainty()},
                         {"chunks", chunks},
                         {"context", context},
                         {"scored_tokens", losses.count},
                         {"device", model.device().name()}})
        .print();
  }
  print_result(fmt::format("perplexity {:.4f} ± {:.5f}, over {} tokens in {} chunk{} of {}\n",
                           losses.perplexity(), losses.uncertainty(), losses.count, chunks,
                           chunks == 1 ? "" : "s", context));
}

}  // namespace snell::cli
