#include "sampler.hpp"

#include <algorithm>
#include <bit>
#include <future>
#include <ranges>

#include "snell/ops.hpp"

namespace snell::models {
namespace {

/// A row of the input "settings", which is i32 whatever these are.
struct RowSettings {
  float temperature, top_k, top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  float increment;  ///< Of the count of `token`: 0 or 1.
  int32_t table_row, token;
  uint64_t key;
  std::array<int32_t, most_drafts + 1> drafts;  ///< Filled up with -1.
};
constexpr int64_t settings_width = sizeof(RowSettings) / 4;

Tensor settings_input(const Tensor& logits) {
  return logits.graph().input("settings", {logits.size(0), settings_width}, DType::I32);
}

Tensor setting(const Tensor& settings, size_t offset, DType type = DType::F32) {
  return bitcast(select(settings, 1, offset / 4), type);
}

/// SplitMix64's output for this place in the seed's sequence.
uint64_t noise_key(uint64_t seed, int64_t position) {
  const auto scramble = [](uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  };
  return scramble(scramble(seed) + (position + 1) * 0x9e3779b97f4a7c15);
}

/// Strictly between 0 and 1. `rand` has one seed for all rows, and here each has its own key.
Tensor row_noise(const Tensor& settings, int64_t width) {
  Tensor x = arange(settings.graph(), width, DType::U32);
  // MurmurHash3's finaliser, once for each half of the key.
  for (const size_t half : {0, 4}) {
    x = x + unsqueeze(setting(settings, offsetof(RowSettings, key) + half, DType::U32), 1);
    x = (x ^ (x >> 16)) * 0x85ebca6b;
    x = (x ^ (x >> 13)) * 0xc2b2ae35;
    x = x ^ (x >> 16);
  }
  return (to(to(x >> 9, DType::I32), DType::F32) + 0.5) * 0x1p-23;
}

/// For each row of the outputs "best" and "which", the first `count(row)` tokens.
auto alternatives_in(const Buffers& scores, const auto& count) {
  const std::vector<float> best = scores.at("best").values<float>();
  const std::vector<int32_t> which = scores.at("which").values<int32_t>();
  const int64_t width = scores.at("best").shape()[1];
  std::vector<std::vector<std::pair<int32_t, float>>> rows(best.size() / width);
  for (size_t row = 0; row < rows.size(); row++) {
    for (int64_t i = 0; i < std::min<int64_t>(count(row), width); i++) {
      rows[row].emplace_back(which[row * width + i], best[row * width + i]);
    }
  }
  return rows;
}

}  // namespace

Sampler::Sampler(const Engine& engine, int64_t max_batch)
    : engine_(engine), max_batch_(max_batch) {}

const Program& Sampler::compiled(OnFirstUse& own, const std::function<Graph()>& make_graph) {
  const std::scoped_lock lock(own.mutex);
  if (!own.is_ready) own.program = snell::compile(make_graph(), engine_.model().options);
  own.is_ready = true;
  return own.program;
}

int Sampler::variant_for(const Filters& filters) {
  if (!filters.drop_tokens()) return filters.temperature ? Noisy : Greedy;
  return Filtering + (filters.top_k ? TopK : 0) + (filters.top_p ? TopP : 0);
}

bool Sampler::covers(int variant, int other) {
  return variant >= other &&
         (other < Filtering || ((other - Filtering) & ~(variant - Filtering)) == 0);
}

/// Schedules that fill the device with one row suit any number.
Tensor Sampler::logits_input(Graph& graph) const {
  return graph.input("logits", {graph.symbol("rows", 1, largest_batch, 1), vocabulary_});
}

const Program& Sampler::penalising() {
  return compiled(penalising_, [&] {
    for (Buffer* table : {&biases_, &counts_})
      *table = Buffer(DType::F32, {(max_batch_ + 1) * vocabulary_}, device_);
    penalised_ = Buffer(DType::F32, {engine_.sizes().back(), vocabulary_}, device_);
    Graph graph;
    const Tensor logits = logits_input(graph);
    const Tensor settings = settings_input(logits);
    const Tensor rows = setting(settings, offsetof(RowSettings, table_row), DType::I32);
    const Tensor tokens = setting(settings, offsetof(RowSettings, token), DType::I32);
    const Tensor before = graph.state("counts", counts_);
    Tensor counts = index_add(before, 0, rows * vocabulary_ + tokens,
                              setting(settings, offsetof(RowSettings, increment)));
    graph.update(before, counts);
    const auto own_rows = [&](const Tensor& table) {
      return embedding(rows, reshape(table, {-1, vocabulary_}));
    };
    counts = own_rows(counts);
    for (int64_t i = 0; i < most_drafts; i++) {
      const Tensor draft = setting(settings, offsetof(RowSettings, drafts) + 4 * i, DType::I32);
      counts =
          counts + to(unsqueeze(draft, 1) == arange(graph, vocabulary_, DType::I32), DType::F32);
    }
    const Penalties penalties{setting(settings, offsetof(RowSettings, repetition_penalty)),
                              setting(settings, offsetof(RowSettings, presence_penalty)),
                              setting(settings, offsetof(RowSettings, frequency_penalty))};
    const TokenHistory history{own_rows(graph.state("biases", biases_)), counts};
    graph.output("logits", penalised(logits, history, penalties));
    return graph;
  });
}

const Program& Sampler::masking() {
  return compiled(masking_, [&] {
    masked_ = Buffer(DType::F32, {engine_.sizes().back(), vocabulary_}, device_);
    Graph graph;
    const Tensor logits = logits_input(graph);
    const Tensor masks =
        graph.input("masks", {logits.size(0), mask_words(vocabulary_)}, DType::I32);
    graph.output("logits", masked(logits, masks));
    return graph;
  });
}

const Program& Sampler::choosing(int variant) {
  return compiled(choosing_.at(variant), [&] {
    const GenerationConfig& own = engine_.model().config.generation;
    Filters filters{.temperature = variant != Greedy};
    if (variant >= Filtering) {
      filters = {true,
                 covers(variant, Filtering + TopK),
                 covers(variant, Filtering + TopP),
                 true,
                 own.typical_p,
                 own.epsilon_cutoff,
                 own.eta_cutoff};
    }
    Graph graph;
    const Tensor logits = logits_input(graph);
    const Tensor settings = settings_input(logits);
    const SamplingTensors values{setting(settings, offsetof(RowSettings, temperature)),
                                 setting(settings, offsetof(RowSettings, top_k)),
                                 setting(settings, offsetof(RowSettings, top_p)),
                                 setting(settings, offsetof(RowSettings, min_p)),
                                 row_noise(settings, vocabulary_)};
    const Tensor ids = sample(logits, filters, values);
    graph.output("chosen", ids);
    graph.output("ids", select(checked(logits, unsqueeze(ids, 1)), 1, 0));
    return graph;
  });
}

const Program& Sampler::scoring() {
  return compiled(scoring_, [&] {
    Graph graph;
    const Tensor logits = logits_input(graph);
    const Tensor ids = graph.input("ids", {logits.size(0)}, DType::I32);
    const Tensor total = logsumexp(logits, 1, true);
    const auto [best, which] =
        topk(logits, std::min<int64_t>(SequenceOptions::max_alternatives, vocabulary_));
    graph.output("chosen", gather(logits, 1, unsqueeze(clamp(ids, 0, vocabulary_ - 1), 1)) - total);
    graph.output("best", best - total);
    graph.output("which", to(which, DType::I32));
    return graph;
  });
}

const Program& Sampler::ranking() {
  return compiled(ranking_, [&] {
    Graph graph;
    const Tensor logits = logits_input(graph);
    const Tensor own =
        gather(logits, 1, unsqueeze(graph.input("ids", {logits.size(0)}, DType::I32), 1));
    const Tensor total = logsumexp(logits, 1, true);
    const auto [best, which] = topk(logits, 1);
    graph.output("chosen", own - total);
    graph.output("rank", to(sum(to(logits > own, DType::I32), 1), DType::I32) + 1);
    graph.output("best", best - total);
    graph.output("which", to(which, DType::I32));
    return graph;
  });
}

void Sampler::compile() {
  const auto aside = [](const auto& task) { return std::async(std::launch::async, task); };
  std::future<void> threads[] = {aside([this] { choosing(AllFilters); }),
                                 aside([this] { scoring(); })};
  compile({.temperature = true}, /*has_tables=*/true);
  for (std::future<void>& thread : threads) thread.get();
}

void Sampler::compile(const Filters& filters, bool has_tables) {
  choosing(variant_for(filters));
  if (has_tables) penalising();
}

void Sampler::compile_masking() { masking(); }

void Sampler::compile_ranking(int alternatives) {
  ranking();
  if (alternatives > 1) scoring();
}

void Sampler::write_row(const Buffer& table, int32_t row, const std::vector<float>& values) {
  penalising();
  const float* start = static_cast<const float*>(table.data()) + row * vocabulary_;
  Buffer::wrap(DType::F32, {vocabulary_}, start, device_).write(values.data(), 4 * values.size());
}

Buffer Sampler::settings_of(std::span<const Draw> draws) const {
  // A filter that is off asks for more than there is, and so keeps everything.
  constexpr float unreachable = 1e30f;
  std::vector<RowSettings> rows;
  for (const Draw& draw : draws) {
    const auto& [filters, temperature, top_k, top_p, min_p, repetition_penalty] = draw.sampling;
    rows.push_back({filters.temperature ? temperature : 0, filters.top_k ? top_k : unreachable,
                    filters.top_p ? top_p : 2, min_p, repetition_penalty, draw.presence_penalty,
                    draw.frequency_penalty, draw.uncounted ? 1.0f : 0.0f, draw.table_row,
                    draw.uncounted.value_or(0), noise_key(draw.seed, draw.position)});
    rows.back().drafts.fill(-1);
    std::ranges::copy(draw.drafts, rows.back().drafts.begin());
  }
  const Buffer settings(DType::I32, {std::ssize(draws), settings_width});
  settings.write(rows.data(), settings.bytes());
  return settings;
}

std::function<std::vector<NextToken>()> Sampler::start(const Buffer& logits,
                                                       std::span<const Draw> draws,
                                                       const std::optional<Buffer>& masks) {
  const auto any = [&](const auto& wants) { return std::ranges::any_of(draws, wants); };
  const auto rows_of = [&](const Buffer& all) {
    return first_rows(all, std::ssize(draws), device_);
  };
  std::vector<std::function<Buffers()>> earlier;
  Buffers inputs = {{"logits", logits}, {"settings", settings_of(draws)}};
  if (any([](const Draw& draw) { return draw.table_row != 0; })) {
    const Program& program = penalising();
    earlier.push_back(program.start(inputs, {{"logits", rows_of(penalised_)}}));
    inputs["logits"] = rows_of(penalised_);
  }
  if (masks) {
    const Program& program = masking();
    earlier.push_back(program.start({{"logits", inputs["logits"]}, {"masks", *masks}},
                                    {{"logits", rows_of(masked_)}}));
    inputs["logits"] = rows_of(masked_);
  }
  const auto suits = [&](int variant) {
    return !any([&](const Draw& x) { return !covers(variant, variant_for(x.sampling.filters)); });
  };
  auto suitable = std::views::iota(0, AllFilters + 1) | std::views::filter(suits);
  const auto ready =
      std::ranges::find_if(suitable, [&](int x) { return choosing_[x].is_ready.load(); });
  const Buffer chosen = rows_of(engine_.chosen());
  const auto ids = choosing(ready != suitable.end() ? *ready : suitable.front())
                       .start(inputs, {{"chosen", chosen}});
  std::function<Buffers()> scored;
  if (any([](const Draw& draw) { return draw.logprobs.has_value(); }))
    scored = scoring().start({{"logits", logits}, {"ids", chosen}});
  std::vector<std::optional<int>> logprobs;
  for (const Draw& draw : draws) logprobs.push_back(draw.logprobs);

  return [=] {
    std::vector<NextToken> tokens;
    for (const std::function<Buffers()>& wait : earlier) wait();
    for (const int32_t id : ids().at("ids").values<int32_t>()) tokens.push_back({.id = id});
    if (!scored) return tokens;
    const Buffers scores = scored();
    const std::vector<float> own = scores.at("chosen").values<float>();
    auto alternatives =
        alternatives_in(scores, [&](size_t row) { return logprobs[row].value_or(0); });
    for (size_t row = 0; row < tokens.size(); row++) {
      if (logprobs[row]) tokens[row].logprob = own[row];
      tokens[row].alternatives = std::move(alternatives[row]);
    }
    return tokens;
  };
}

std::vector<TokenLogprob> Sampler::score(const Buffer& logits, std::span<const int32_t> ids,
                                         int alternatives) {
  const Buffers inputs = {{"logits", logits},
                          {"ids", Buffer::wrap(DType::I32, {std::ssize(ids)}, ids.data())}};
  const Buffers ranked = ranking().run(inputs);
  const std::vector<float> chosen = ranked.at("chosen").values<float>();
  const std::vector<int32_t> ranks = ranked.at("rank").values<int32_t>();
  auto others = alternatives_in(alternatives > 1 ? scoring().run(inputs) : ranked,
                                [&](size_t) { return alternatives; });
  std::vector<TokenLogprob> scores;
  for (size_t row = 0; row < ids.size(); row++)
    scores.push_back({chosen[row], ranks[row], std::move(others[row])});
  return scores;
}

}  // namespace snell::models
