#include "search/chaining.hpp"

#include <thread>

#include "runtime/binaries.hpp"

namespace snell {
namespace {

constexpr const char *as_chain = "chain", *as_launches = "launches";

/// A chain for all the steps that can be stages, with no machine code yet. Nothing if no two stages
/// would follow each other.
std::optional<Chain> draft_chain(const Plan& plan, Space& space, const Selections& selections) {
  Chain chain{.words = Chain::header_words};
  std::vector<StageSource> kinds;
  std::set<Hash> tried;
  size_t in_a_row = 0, longest = 0;
  for (const Step& step : plan.steps) {
    if (step.at_load) continue;
    if (tried.insert(step.hash).second) {
      Chain::Link link{step.hash};
      size_t words = Chain::header_words;
      for (StageSource& stage : space.stages(step, selections.at(step.hash).candidate)) {
        const auto is_same = [&](const StageSource& x) {
          return x.source.text == stage.source.text;
        };
        const auto kind = std::ranges::find_if(kinds, is_same) - kinds.begin();
        link.stages.push_back({static_cast<int>(kind), stage.words, stage.source.jobs});
        words += Chain::header_words + stage.words;
        if (kind == std::ssize(kinds)) kinds.push_back(std::move(stage));
      }
      if (!link.stages.empty() && words <= Chain::most_words)
        chain.links.push_back(std::move(link));
    }
    const Chain::Link* link = chain.find(step.hash);
    in_a_row = link ? in_a_row + link->stages.size() : 0;
    longest = std::max(longest, in_a_row);
    for (size_t i = 0; link && i < link->stages.size(); i++)
      chain.words += Chain::header_words + link->stages[i].words;
  }
  if (longest < 2) return std::nullopt;
  chain.words = std::min(chain.words, Chain::most_words);
  chain.kernel.source = generate_chain(kinds, chain.words, space.target());
  return chain;
}

Hash choice_key(const Plan& plan) {
  Hash key = hash_text(as_chain);
  for (const Step& step : plan.steps) key = mix(key, step.hash);
  return key;
}

Hash hash_of_chain(const Chain& chain, const Target& target) {
  return mix(hash_text(target.prelude), hash_text(chain.kernel.source.text));
}

/// A stage with another schedule rounds otherwise, and later steps may magnify that.
bool is_near(const Buffer& actual, const Buffer& expected) {
  constexpr double tolerance = 0.02;
  const std::vector<double> got = actual.to_doubles(), wanted = expected.to_doubles();
  double squares = 0, errors = 0;
  for (size_t i = 0; i < got.size(); i++) {
    if (std::isfinite(wanted[i])) squares += wanted[i] * wanted[i];
    const bool is_same = got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]));
    if (!is_same) errors += (got[i] - wanted[i]) * (got[i] - wanted[i]);
  }
  return errors <= (is_float(actual.dtype()) ? tolerance * tolerance * squares : 0);
}

}  // namespace

bool may_gain_by_chain(const SearchState& state) {
  const auto is_plain = [&](const Step& step) {
    const Draft& draft = state.selections.at(step.hash).draft;
    return !draft.calls_library && std::ranges::all_of(draft.launches, [](const Source& launch) {
      return launch.maps.empty();
    });
  };
  const auto both = [&](const Step& a, const Step& b) { return is_plain(a) && is_plain(b); };
  const std::vector<Step>& steps = state.executable.plan().steps;
  // A rank that ran its program alone would wait for the others.
  const auto calls_out = [](const Step& step) { return !step.afterwards.empty(); };
  return state.space.target().streams.shared_bytes > 0 && !state.options.steering.chains &&
         std::ranges::none_of(steps, calls_out) &&
         std::ranges::adjacent_find(steps, both) != steps.end();
}

void try_chain(SearchState& state, DryRun& dry_run, CompilerPool& compilers) {
  Executable& executable = state.executable;
  std::optional<Chain> chain = draft_chain(executable.plan(), state.space, state.selections);
  if (!chain) return;
  const Draft draft{{chain->kernel.source}};
  compilers.submit(draft);
  const double alone = time_whole(state, dry_run).first;
  while (compilers.poll() && !compilers.binaries(draft)) {
    state.tick();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  Result result{as_launches, hash_of_chain(*chain, state.space.target()), alone};
  try {
    const Buffers expected = dry_run.run(executable);
    chain->kernel = draft.load(state.backend, compilers.binaries(draft).value()).launches[0];
    executable.set_chain(chain);
    for (const auto& [name, actual] : dry_run.run(executable)) {
      if (!is_near(actual, expected.at(name))) fail("its output '{}' differs", name);
    }
    state.replacing = true;
    const double together = time_whole(state, dry_run).second;
    if (debug_level() >= 1)
      fmt::print(stderr, "as a chain: {:.1f} us against {:.1f}\n", 1e6 * together, 1e6 * alone);
    if (together < alone) result = {as_chain, result.source, together};
  } catch (const Error& error) {
    if (debug_level() >= 1) fmt::print(stderr, "the chain is dropped: {}\n", error.what());
  }
  if (result.candidate == as_chain) {
    keep_binary(state.backend, chain->kernel.source.text, chain->kernel.binary);
  } else {
    executable.set_chain({});
  }
  state.results.save(choice_key(executable.plan()), {}, result);
}

void add_chosen_chain(Executable& executable, Space& space, const Selections& selections,
                      Results& results, Backend& backend, std::optional<bool> asked) {
  if (executable.chain() || asked == false || space.target().streams.shared_bytes == 0) return;
  std::set<Hash> timed;
  for (const auto& [result, is_imported] : results.winners(choice_key(executable.plan()))) {
    if (result.candidate == as_chain) timed.insert(result.source);
  }
  if (!asked && timed.empty()) return;
  std::optional<Chain> chain = draft_chain(executable.plan(), space, selections);
  // With other kernels or another compiler, it is not the chain that was timed and checked.
  if (!chain || (!asked && !timed.contains(hash_of_chain(*chain, space.target())))) return;
  try {
    chain->kernel.binary = get_binaries(backend, {chain->kernel.source.text})[0];
    chain->kernel.function = backend.load(chain->kernel.binary);
    executable.set_chain(std::move(chain));
  } catch (const Error& error) {
    if (asked) throw;
    warn(fmt::format("the steps run as launches, since their chain fails: {}", error.what()));
  }
}

}  // namespace snell
