#include "rotary.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "settings.hpp"

namespace snell::models {
namespace {

constexpr double turn = 2 * std::numbers::pi;

class RotaryReader {
 public:
  /// A setting is looked for in each of `objects`, and the base at last under the name `base`.
  RotaryReader(const Settings& file, std::vector<std::string> objects, const std::string& base,
               int64_t head_dim, int64_t max_positions)
      : file_(file),
        objects_(std::move(objects)),
        theta_(file.positive(file.first_of({key("rope_theta"), base}))),
        features_(read_features(head_dim)),
        max_positions_(static_cast<double>(max_positions)) {}

  Rotary read() const {
    const std::string type = file_.text(type_key(), "default");
    if (type == "default" || type == "dynamic") {
      return {.frequencies = slowed(1, [](int64_t) { return 0; }), .is_dynamic = type == "dynamic"};
    }
    if (type == "linear") return {slowed(positive("factor"), [](int64_t) { return 1; })};
    if (type == "proportional") return proportional();
    if (type == "llama3") return llama3();
    // Early Phi-3 checkpoints call LongRoPE "su" or "yarn".
    if (type == "longrope" || type == "su" || file_.has(key("long_factor"))) return longrope();
    if (type == "yarn") return yarn();
    throw file_.refusal(
        type_key(),
        "and only default, linear, dynamic, llama3, yarn, longrope and proportional are supported");
  }

 private:
  std::string key(const std::string& name) const {
    std::vector<std::string> names;
    for (const std::string& object : objects_) names.push_back(fmt::format("{}.{}", object, name));
    return file_.first_of(names);
  }

  double positive(const std::string& name, std::optional<double> fallback = {}) const {
    return file_.positive(key(name), fallback);
  }

  std::string type_key() const { return file_.first_of({key("rope_type"), key("type")}); }

  std::string share_key() const {
    return file_.first_of({key("partial_rotary_factor"), "partial_rotary_factor"});
  }

  double turning_share() const {
    const double share = file_.positive(share_key(), 1);
    if (share > 1) throw file_.refusal(share_key(), "but must be at most 1");
    return share;
  }

  int64_t read_features(int64_t head_dim) const {
    const double share = file_.text(type_key(), "") == "proportional" ? 1 : turning_share();
    if (share != 1 && !file_.has_default("partial_rotary_factor")) {
      throw file_.refusal(share_key(), "but this family turns whole heads");
    }
    // GGUF gives the count itself.
    const int64_t features = file_.size(
        "rotary_features", static_cast<int64_t>(static_cast<double>(head_dim) * share), head_dim);
    if (features == 0 || features % 2 != 0) {
      throw file_.error(fmt::format("{} features of a head_dim of {} turn, but that must be even",
                                    features, head_dim));
    }
    return features;
  }

  /// The context that the model had before it was extended.
  double original() const {
    const std::string name = "original_max_position_embeddings";
    return static_cast<double>(file_.size(file_.first_of({name, key(name)}), max_positions_));
  }

  double frequency(int64_t pair) const {
    return std::pow(theta_, -2.0 * static_cast<double>(pair) / static_cast<double>(features_));
  }

  /// Each pair goes `share(pair)` of the way to being `factor` times slower.
  template <class Share>
  std::vector<float> slowed(double factor, const Share& share) const {
    std::vector<float> result;
    for (int64_t pair = 0; pair < features_ / 2; pair++) {
      const double way = std::clamp<double>(share(pair), 0, 1);
      result.push_back(
          static_cast<float>(std::lerp(frequency(pair), frequency(pair) / factor, way)));
    }
    return result;
  }

  /// The whole head is in pairs, and the slowest of them stand still.
  Rotary proportional() const {
    std::vector<float> frequencies = slowed(positive("factor", 1), [](int64_t) { return 1; });
    const auto turning = static_cast<int64_t>(turning_share() * static_cast<double>(features_) / 2);
    std::fill(frequencies.begin() + turning, frequencies.end(), 0);
    return {frequencies};
  }

  /// Slows the pairs that turn seldom in the original context, and keeps those that turn often.
  Rotary llama3() const {
    const double low = positive("low_freq_factor");
    const double high = positive("high_freq_factor");
    return {slowed(positive("factor"), [&](int64_t pair) {
      const double turns = original() * frequency(pair) / turn;
      return turns <= low ? 1 : turns >= high ? 0 : (high - turns) / (high - low);
    })};
  }

  /// The same, with a ramp that is linear in the pair's number, and with sharper attention.
  Rotary yarn() const {
    const auto features = static_cast<double>(features_);
    const auto pair_that_turns = [&](const char* name, double usual) {
      const double turns = file_.number(key(name), 0) == 0 ? usual : positive(name);
      return features / 2 * std::log(original() / (turns * turn)) / std::log(theta_);
    };
    double first = pair_that_turns("beta_fast", 32);
    double last = pair_that_turns("beta_slow", 1);
    if (file_.flag(key("truncate"), true)) {
      first = std::floor(first);
      last = std::ceil(last);
    }
    first = std::max(first, 0.0);
    last = std::min(last, features - 1);
    const double span = first == last ? 0.001 : last - first;

    const double factor = positive("factor", max_positions_ / original());
    const auto gain = [&](double rate) { return 1 + 0.1 * rate * std::log(std::max(factor, 1.0)); };
    const double above = file_.number(key("mscale"), 0);
    const double below = file_.number(key("mscale_all_dim"), 0);
    const double usual = above != 0 && below != 0 ? gain(above) / gain(below) : gain(1);
    const auto ramp = [&](int64_t pair) { return (static_cast<double>(pair) - first) / span; };
    return {
        .frequencies = slowed(factor, ramp),
        .amplitude = positive("attention_factor", usual),
        .extended_context = static_cast<int64_t>(std::min<double>(factor * original(), INT32_MAX))};
  }

  std::vector<float> divided_by(const std::string& name) const {
    const std::vector<double> divisors = file_.numbers(key(name));
    if (std::ssize(divisors) != features_ / 2) {
      throw file_.error(fmt::format("{} has {} numbers, but {} pairs of features turn", key(name),
                                    divisors.size(), features_ / 2));
    }
    std::vector<float> result;
    for (const double divisor : divisors) {
      if (!(divisor > 0)) throw file_.refusal(key(name), "but each must be above 0");
      result.push_back(static_cast<float>(frequency(std::ssize(result)) / divisor));
    }
    return result;
  }

  Rotary longrope() const {
    const double factor = positive("factor", max_positions_ / original());
    const double usual = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(original()));
    return {.frequencies = divided_by("short_factor"),
            .long_frequencies = divided_by("long_factor"),
            .longest_short_context = static_cast<int64_t>(original()),
            .amplitude = positive("attention_factor", usual)};
  }

  const Settings& file_;
  std::vector<std::string> objects_;
  double theta_;
  int64_t features_;
  double max_positions_;
};

}  // namespace

std::vector<Rotary> read_rotaries(const Settings& file, int64_t head_dim, int64_t sliding_head_dim,
                                  int64_t max_positions) {
  const auto read = [&](std::vector<std::string> objects, const std::string& base, int64_t size) {
    return RotaryReader(file, std::move(objects), base, size, max_positions).read();
  };
  const std::string full = "rope_parameters.full_attention";
  const std::string sliding = "rope_parameters.sliding_attention";
  const bool has_older_spelling = file.has_object("rope_scaling");
  const bool has_two = file.has_default("rope_local_base_freq");
  if (file.has_object("rope_parameters") &&
      has_two != (file.has_object(full) || file.has_object(sliding))) {
    throw file.error(fmt::format("rope_parameters must {}be given by layer type in this family",
                                 has_two ? "" : "not "));
  }
  if (!has_two)
    return {
        read({has_older_spelling ? "rope_scaling" : "rope_parameters"}, "rope_theta", head_dim)};
  return {read({"rope_scaling", full}, "rope_theta", head_dim),
          read({sliding}, "rope_local_base_freq", sliding_head_dim)};
}

}  // namespace snell::models
