// The ways to run a step on a target: a form for each of its kernels, and a schedule for each
// stage.
#pragma once

#include "algebra/rules.hpp"
#include "codegen/chain.hpp"
#include "runtime/executable.hpp"
#include "runtime/library.hpp"
#include "search/moves.hpp"

namespace snell {

struct Choice {
  size_t form = 0;
  std::vector<Schedule> stages;
};
/// By kernel.
using Candidate = std::vector<Choice>;

/// A candidate as source. The kernels go through their stages together.
struct Draft {
  std::vector<Source> launches;
  std::vector<Param> temporaries;
  Hash hash = 0;  ///< Of the text.
  bool calls_library = false, has_stream = false;

  Routine load(Backend& backend, std::span<const std::string> binaries) const;
};

/// Remembers what it has derived for each kernel.
class Space {
 public:
  using Nests = std::vector<std::reference_wrapper<const Nest>>;

  explicit Space(const Target& target, Libraries libraries = {})
      : target_(target), libraries_(std::move(libraries)) {}
  const Target& target() const { return target_; }
  const Libraries& libraries() const { return libraries_; }
  /// What a step's results are stored under. The libraries that offer something are part of it.
  Hash key(const Step& step);

  /// For planning: roughly the seconds of the best way, with its launches.
  double cost(const Kernel& kernel);
  bool knows_cost(const Kernel& kernel) const { return costs_.contains(kernel.hash); }
  void learn_cost(Hash kernel, double seconds) { costs_[kernel] = seconds; }
  /// The costs and first choices so far as text, and taking that up again in the same build.
  std::string notes() const;
  void recall(const std::string& notes);
  /// Takes over the forms and the notes of another for the same target and libraries.
  void adopt(std::unique_ptr<Space> other);

  /// The cost model's choice.
  Candidate first(const Step& step);
  bool knows_first(const Kernel& kernel) const { return firsts_.contains(kernel.hash); }
  /// The same with one kernel in another form, or with a schedule of another kind.
  std::vector<Candidate> alternatives(const Step& step);
  /// The same with one move in the schedule of the stage that takes longest.
  std::vector<Candidate> neighbours(const Step& step, const Candidate& candidate);
  Candidate mutate(const Step& step, Candidate candidate, int moves, Random& random);
  /// Any legal one.
  Candidate random(const Step& step, Random& random);

  double estimate(const Step& step, const Candidate& candidate);
  /// Several threads may call this at once.
  Draft draft(const Step& step, const Candidate& candidate);
  /// The same launches as stages of a chain. A schedule that does not fit into one is replaced.
  /// None if the candidate has rings or calls a library.
  std::vector<StageSource> stages(const Step& step, Candidate candidate);
  const Form& form(const Kernel& kernel, const Choice& choice) {
    return variants(kernel)[choice.form].form;
  }

  /// "f0 i0:w4 k1:l32 | f1 k0:l32; i0:r2": the kernels' forms, each with its stages' schedules.
  /// A library's form has its name instead.
  std::string print(const Step& step, const Candidate& candidate);
  /// Nothing if the text is not a legal candidate for the step.
  std::optional<Candidate> parse(const Step& step, const std::string& text);

 private:
  struct Variant {
    Form form;
    Nests nests;
    std::array<std::vector<Choice>, 2> best;  ///< Quick and thorough, once asked for.
    std::optional<Offer> offer;               ///< A library's, which has no nests.
    std::vector<size_t> launches;             ///< By stage: the number of its launch.
  };

  /// Each launch's parts. It adds all but their text to the draft.
  std::vector<std::vector<Part>> launches(const Step& step, const Candidate& candidate,
                                          Draft& draft);
  /// Many forms have stages in common, and share their nests.
  const Nest& nest_of(const Form& form, size_t stage);
  std::vector<Variant>& variants(const Kernel& kernel);
  /// The generated forms, with seconds that each cannot beat, the least first.
  std::multimap<double, size_t> forms_by_promise(const Kernel& kernel);
  /// The cost model's choice for a form, and then its choice as a stream, if it can be one.
  std::vector<Choice> best_of(const Kernel& kernel, size_t form, bool thorough = true);
  Choice first(const std::shared_ptr<const Kernel>& kernel);
  bool streams(const Kernel& kernel, const Choice& choice);
  /// The best schedule that is not a stream. Answers are kept, since forms have stages in common.
  std::optional<Schedule> plain_schedule(const Nest& nest, bool thorough);
  double launch_seconds(const Kernel& kernel, const Choice& choice);
  double seconds(const Kernel& kernel, const Choice& choice);

  const Target& target_;
  Libraries libraries_;
  std::unordered_map<Hash, Nest> nests_;
  std::unordered_map<Hash, std::vector<Variant>> variants_;
  std::unordered_map<Hash, std::optional<Schedule>> plain_schedules_;
  std::map<Hash, double> costs_;
  std::map<Hash, std::string> firsts_;           ///< By kernel.
  std::vector<std::unique_ptr<Space>> adopted_;  ///< They hold their forms' nests.
};

}  // namespace snell
