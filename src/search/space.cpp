#include "search/space.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>
#include <sstream>
#include <utility>

#include "search/estimate.hpp"

namespace snell {
namespace {

/// By stage: the number of its launch. The pieces of one stage share a launch. So do neighbours if
/// neither touches what the other writes, unless one of them is the last or has matrix
/// instructions.
std::vector<size_t> launch_numbers(const Form& form, const Space::Nests& nests) {
  std::vector<size_t> numbers;
  std::set<int> read, written;
  for (size_t stage = 0; stage < nests.size(); stage++) {
    const Nest& nest = nests[stage];
    const auto conflicts = [&](const Nest::Access& x) {
      return written.contains(x.term->id) ||
             (x.term->kind == Kind::Store && read.contains(x.term->id));
    };
    const bool shares =
        form.later_pieces.contains(stage) ||
        (stage > 0 && !nest.is_last_stage && !nest.instruction &&
         !nests[stage - 1].get().instruction && std::ranges::none_of(nest.accesses, conflicts));
    if (!shares) read = written = {};
    numbers.push_back(stage == 0 ? 0 : numbers.back() + (shares ? 0 : 1));
    for (const Nest::Access& x : nest.accesses)
      (x.term->kind == Kind::Store ? written : read).insert(x.term->id);
  }
  return numbers;
}

/// Equal for nests that have the same plain schedules, and the same estimates for them.
Hash name_of_nest(const Nest& nest) {
  Hash name = hash_of(nest.root->hash, nest.rows, reinterpret_cast<uintptr_t>(nest.instruction),
                      nest.is_last_stage, nest.unpacks);
  for (const Nest::Axis& axis : nest.axes) name = mix(name, axis.length);
  for (const Nest::Access& access : nest.accesses) {
    const Param& param = nest.params[access.term->id];
    name = hash_of(name, param.type, hash(param.shape), param.constant);
  }
  return name;
}

/// A stage with a condition almost always ends at once, so its schedule is not worth a search.
double usual_seconds(const Nest& nest, const Schedule& schedule, const Target& target) {
  return nest.condition ? target.launch_seconds / 4 : estimate(nest, schedule, target);
}

int addresses_of(const Step& step, const Draft& draft) {
  size_t count = draft.temporaries.size();
  for (const auto& kernel : step.kernels) count += kernel->params.size();
  return static_cast<int>(count);
}

/// Adds the part to the first of these launches that it can share, or to a new one.
void add_to_launch(Part part, std::vector<std::vector<Part>>& launches, const Target& target) {
  for (std::vector<Part>& launch : launches) {
    launch.push_back(part);
    if (can_share_launch(launch, target)) return;
    launch.pop_back();
  }
  launches.emplace_back().push_back(std::move(part));
}

}  // namespace

Routine Draft::load(Backend& backend, std::span<const std::string> binaries) const {
  Routine routine{.temporaries = temporaries};
  for (size_t i = 0; i < launches.size(); i++)
    routine.launches.push_back({backend.load(binaries[i]), launches[i], binaries[i]});
  return routine;
}

const Nest& Space::nest_of(const Form& form, size_t stage) {
  const int rows = stage < form.matrix_rows.size() ? form.matrix_rows[stage] : -1;
  Hash name = hash_of(form.stages[stage]->hash, rows, reinterpret_cast<uintptr_t>(form.instruction),
                      stage + 1 == form.stages.size(), form.first_temporary, form.bounded_length,
                      has_property(form, FormProperty::SplitOperands),
                      has_property(form, FormProperty::Unpacked));
  // Only a stream, which has no matrix instruction, needs to know of the other stages' tensors.
  std::vector<bool> matters(form.params.size(), !form.instruction);
  walk(form.stages[stage], [&](const Term& t) {
    if (t->kind == Kind::Load || t->kind == Kind::Store) matters[t->id] = true;
    return true;
  });
  for (size_t id = 0; id < matters.size(); id++) {
    const Param& param = form.params[id];
    if (matters[id]) name = hash_of(name, param.type, hash(param.shape), param.constant);
  }
  return nests_.try_emplace(name, form, stage).first->second;
}

std::vector<Space::Variant>& Space::variants(const Kernel& kernel) {
  if (const auto found = variants_.find(kernel.hash); found != variants_.end())
    return found->second;
  std::vector<Variant> list;
  for (Form& form : derive_forms(kernel, target_)) {
    Variant variant{std::move(form)};
    for (size_t stage = 0; stage < variant.form.stages.size(); stage++)
      variant.nests.emplace_back(nest_of(variant.form, stage));
    variant.launches = launch_numbers(variant.form, variant.nests);
    const auto can_run = [&](const Nest& nest) {
      return !lay_out(nest, least_schedule(nest, target_), target_).problem;
    };
    if (std::ranges::all_of(variant.nests, can_run)) list.push_back(std::move(variant));
  }
  for (const auto& library : list.empty() ? Libraries() : libraries_) {
    Variant variant{
        list[0].form,
        {},
        {},
        library->offer(list[0].form, permitted_instruction(kernel, target_) != nullptr)};
    if (!variant.offer) continue;
    variant.form.params.push_back({DType::U8, {variant.offer->workspace_bytes}});
    variant.form.rules.insert(library->name());
    list.push_back(std::move(variant));
  }
  return variants_[kernel.hash] = std::move(list);
}

Hash Space::key(const Step& step) {
  Hash key = step.hash;
  for (const std::string& rule : target_.rules_off) key = mix(key, hash_text(rule));
  for (const auto& kernel : step.kernels) {
    for (const Variant& variant : variants(*kernel))
      key = variant.offer ? mix(key, hash_text(variant.offer->text)) : key;
    const Instruction* permitted = permitted_instruction(*kernel, target_);
    if (permitted && permitted->operand == DType::F32) key = mix(key, 1);
    const bool narrows = std::ranges::any_of(
        variants(*kernel), [](const Variant& each) { return uses_dot_instructions(each.form); });
    if (narrows) key = mix(key, 1 + target_.dots.digits);
  }
  return key;
}

std::multimap<double, size_t> Space::forms_by_promise(const Kernel& kernel) {
  std::multimap<double, size_t> forms;
  for (const Variant& variant : variants(kernel)) {
    double least = target_.launch_seconds;
    for (const Nest& nest : variant.nests) least += least_seconds(nest, target_);
    if (!variant.offer) forms.emplace(least, forms.size());
  }
  return forms;
}

double Space::cost(const Kernel& kernel) {
  const auto [entry, is_new] = costs_.try_emplace(kernel.hash, INFINITY);
  if (!is_new) return entry->second;
  try {
    for (const auto& [least, form] : forms_by_promise(kernel)) {
      if (least > entry->second) break;
      for (const Choice& choice : best_of(kernel, form, false))
        entry->second = std::min(entry->second, seconds(kernel, choice));
    }
  } catch (const InternalError&) {
    throw;
  } catch (const Error&) {
    return INFINITY;  // It is past a limit, so the planner will not make it.
  }
  return entry->second;
}

double Space::launch_seconds(const Kernel& kernel, const Choice& choice) {
  const bool is_one = choice.stages.empty() || choice.stages[0].hosted;
  return target_.launch_seconds *
         static_cast<double>(is_one ? 1 : variants(kernel)[choice.form].launches.back() + 1);
}

double Space::seconds(const Kernel& kernel, const Choice& choice) {
  // Nothing is known of a library's speed, except that it is worth measuring.
  if (variants(kernel)[choice.form].offer) return cost(kernel);
  double total = launch_seconds(kernel, choice);
  const Nests& nests = variants(kernel)[choice.form].nests;
  for (size_t stage = 0; stage < nests.size(); stage++)
    total += usual_seconds(nests[stage], choice.stages[stage], target_);
  return total;
}

bool Space::streams(const Kernel& kernel, const Choice& choice) {
  return !choice.stages.empty() &&
         lay_out(variants(kernel)[choice.form].nests.back(), choice.stages.back(), target_)
             .streams();
}

std::optional<Schedule> Space::plain_schedule(const Nest& nest, bool thorough) {
  if (nest.condition && !thorough) return least_schedule(nest, target_);
  const auto [entry, is_new] = plain_schedules_.try_emplace(mix(name_of_nest(nest), thorough));
  if (is_new) entry->second = best_schedule(nest, target_, thorough && !nest.condition);
  return entry->second;
}

std::vector<Choice> Space::best_of(const Kernel& kernel, size_t form, bool thorough) {
  Variant& variant = variants(kernel)[form];
  std::vector<Choice>& choices = variant.best[thorough];
  if (!choices.empty()) return choices;
  // A stream hosts the earlier stages unless they do not fit.
  for (const Launching launching : {Launching::Plain, Launching::Hosted, Launching::Streamed}) {
    Choice choice{form};
    for (const Nest& nest : variant.nests | std::views::reverse) {
      const auto best = launching == Launching::Plain
                            ? plain_schedule(nest, thorough)
                            : best_schedule(nest, target_, thorough, launching);
      if (!best) break;
      choice.stages.insert(choice.stages.begin(), *best);
    }
    if (choice.stages.size() == variant.nests.size()) choices.push_back(std::move(choice));
    if (choices.size() == 2 || variant.offer) break;
  }
  return choices;
}

std::string Space::notes() const {
  std::string text;
  for (const auto& [kernel, cost] : costs_) text += fmt::format("{} {}\n", kernel, cost);
  for (const auto& [kernel, choice] : firsts_) text += fmt::format("{} {}\n", kernel, choice);
  return text;
}

void Space::recall(const std::string& notes) {
  std::istringstream lines(notes);
  Hash kernel = 0;
  for (std::string note; std::getline(lines >> kernel >> std::ws, note);) {
    if (note.starts_with('f')) {
      firsts_[kernel] = note;
    } else {
      std::from_chars(note.data(), note.data() + note.size(), costs_[kernel]);
    }
  }
}

void Space::adopt(std::unique_ptr<Space> other) {
  recall(other->notes());
  variants_.merge(other->variants_);
  adopted_.push_back(std::move(other));
}

Choice Space::first(const std::shared_ptr<const Kernel>& kernel) {
  const Step alone{{kernel}};
  if (const auto known = parse(alone, firsts_[kernel->hash])) return known->front();
  // A thorough descent takes long, and seldom makes up for a factor of four.
  const auto is_close = [&](const Choice& quick) {
    return seconds(*kernel, quick) <= 4 * cost(*kernel);
  };
  const auto worthwhile = [&](size_t form) {
    return best_of(*kernel, form, std::ranges::any_of(best_of(*kernel, form, false), is_close));
  };
  Choice best;
  std::pair<double, size_t> least(INFINITY, SIZE_MAX);  // The earlier form wins a tie.
  for (const auto& [bound, form] : forms_by_promise(*kernel)) {
    if (bound > least.first) break;
    for (Choice& other : worthwhile(form)) {
      if (debug_level() >= 3) {
        fmt::print(stderr, "{} could be {} by {}: {:.2f} us\n", hex(kernel->hash),
                   print(alone, {other}), join(variants(*kernel)[form].form.rules, ", "),
                   1e6 * seconds(*kernel, other));
      }
      if (const std::pair rank(seconds(*kernel, other), form); rank < least)
        std::tie(least, best) = std::pair(rank, std::move(other));
    }
  }
  firsts_[kernel->hash] = print(alone, {best});
  return best;
}

Candidate Space::first(const Step& step) {
  Candidate candidate;
  for (const auto& kernel : step.kernels) candidate.push_back(first(kernel));
  return candidate;
}

std::vector<Candidate> Space::alternatives(const Step& step) {
  const Candidate start = first(step);
  std::vector<Candidate> list;
  std::vector<std::vector<Choice>> bests(start.size());  // by kernel
  for (size_t k = 0; k < start.size(); k++) {
    for (size_t form = 0; form < variants(*step.kernels[k]).size(); form++)
      std::ranges::move(best_of(*step.kernels[k], form), std::back_inserter(bests[k]));
    for (const Choice& best : bests[k]) {
      list.emplace_back(start)[k] = best;
      const Launching launching = !streams(*step.kernels[k], best) ? Launching::Plain
                                  : best.stages[0].hosted          ? Launching::Hosted
                                                                   : Launching::Streamed;
      const Nests& nests = variants(*step.kernels[k])[best.form].nests;
      for (size_t stage = 0; stage < nests.size(); stage++) {
        if (nests[stage].get().condition) continue;
        for (Schedule& schedule : starting_schedules(nests[stage], target_, true, launching))
          (list.emplace_back(start)[k] = best).stages[stage] = std::move(schedule);
      }
    }
  }
  // Kernels share a launch best when they are derived alike.
  const auto kind = [&](size_t k, const Choice& choice) {
    return std::tuple(choice.stages.size(), form(*step.kernels[k], choice).matrix_rows.empty(),
                      streams(*step.kernels[k], choice));
  };
  for (const Choice& leader : start.size() > 1 ? bests[0] : std::vector<Choice>()) {
    Candidate& alike = list.emplace_back(start);
    alike[0] = leader;
    for (size_t k = 1; k < start.size(); k++) {
      double least = INFINITY;
      for (const Choice& choice : bests[k]) {
        if (choice.stages.empty() || kind(k, choice) != kind(0, leader)) continue;
        if (const double time = seconds(*step.kernels[k], choice); time < least)
          std::tie(least, alike[k]) = std::pair(time, choice);
      }
    }
  }
  return list;
}

std::vector<Candidate> Space::neighbours(const Step& step, const Candidate& candidate) {
  const Nest* longest = nullptr;
  size_t k = 0, stage = 0;
  double most = 0;
  for (size_t i = 0; i < candidate.size(); i++) {
    const Nests& nests = variants(*step.kernels[i])[candidate[i].form].nests;
    for (size_t j = 0; j < nests.size(); j++) {
      const double time = usual_seconds(nests[j], candidate[i].stages[j], target_);
      if (time > most) std::tie(most, longest, k, stage) = std::tuple(time, &nests[j].get(), i, j);
    }
  }
  std::vector<Candidate> list;
  if (!longest) return list;
  for (Schedule& schedule : snell::neighbours(*longest, target_, candidate[k].stages[stage]))
    list.emplace_back(candidate)[k].stages[stage] = std::move(schedule);
  return list;
}

Candidate Space::mutate(const Step& step, Candidate candidate, int moves, Random& random) {
  // The longer a stage takes, the likelier it is to change.
  size_t k = 0;
  size_t stage = 0;
  double total = 0;
  for (size_t i = 0; i < candidate.size(); i++) {
    if (candidate[i].stages.empty()) candidate[i] = first(step.kernels[i]);
    const Nests& nests = variants(*step.kernels[i])[candidate[i].form].nests;
    for (size_t j = 0; j < nests.size(); j++) {
      if (nests[j].get().condition) continue;
      const double share = snell::estimate(nests[j], candidate[i].stages[j], target_) + 1e-9;
      total += share;
      if (static_cast<double>(draw(random, 1000)) * total < 1000 * share)
        std::tie(k, stage) = std::pair(i, j);
    }
  }
  const Nest& nest = variants(*step.kernels[k])[candidate[k].form].nests[stage];
  const Schedule changed = wander(nest, target_, candidate[k].stages[stage], moves, random);
  // Kernels that are alike are likely to want the same change.
  const bool together = draw(random, 2) == 0;
  for (size_t other = 0; other < candidate.size(); other++) {
    Choice& choice = candidate[other];
    if (other != k && (!together || choice.stages.size() <= stage)) continue;
    Schedule& old = choice.stages[stage];
    const bool is_alike = old.digits.size() == changed.digits.size() &&
                          old.operands.size() == changed.operands.size() &&
                          old.hosted == changed.hosted;
    const Nest& own = variants(*step.kernels[other])[choice.form].nests[stage];
    if (is_alike && !lay_out(own, changed, target_).problem) old = changed;
  }
  return candidate;
}

Candidate Space::random(const Step& step, Random& random) {
  Candidate candidate;
  for (const auto& kernel : step.kernels) {
    Choice& choice = candidate.emplace_back(Choice{draw(random, variants(*kernel).size())});
    for (const Nest& nest : variants(*kernel)[choice.form].nests) {
      const auto moves = static_cast<int>(draw(random, 4 * nest.axes.size() + 4));
      choice.stages.push_back(wander(nest, target_, least_schedule(nest, target_), moves, random));
    }
  }
  return candidate;
}

double Space::estimate(const Step& step, const Candidate& candidate) {
  // Its kernels' first stages share a launch, and so do their second ones.
  double working = 0, launching = 0;
  for (size_t k = 0; k < candidate.size(); k++) {
    const double own = launch_seconds(*step.kernels[k], candidate[k]);
    working += seconds(*step.kernels[k], candidate[k]) - own;
    launching = std::max(launching, own);
  }
  return working + launching;
}

std::vector<std::vector<Part>> Space::launches(const Step& step, const Candidate& candidate,
                                               Draft& draft) {
  std::vector<std::vector<std::vector<Part>>> stages;  // each one's launches
  std::vector<std::vector<Part>> streams;
  int next_slot = 0;
  for (size_t k = 0; k < candidate.size(); k++) {
    const Variant& variant = variants(*step.kernels[k])[candidate[k].form];
    const std::vector<Schedule>& schedules = candidate[k].stages;
    const bool hosts = !schedules.empty() && schedules[0].hosted;
    std::vector<int> arguments;
    for (size_t param = 0; param < step.kernels[k]->params.size(); param++)
      arguments.push_back(next_slot++);
    for (size_t param = arguments.size(); !hosts && param < variant.form.params.size(); param++) {
      arguments.push_back(static_cast<int>(step.slots.size() + draft.temporaries.size()));
      draft.temporaries.push_back(variant.form.params[param]);
    }
    if (variant.offer) {
      Source& call = draft.launches.emplace_back(Source{variant.offer->text, 1});
      call.sizes = variant.offer->sizes;
      call.sizes.insert(call.sizes.end(), arguments.begin(), arguments.end());
      draft.calls_library = true;
    }
    stages.resize(std::max(stages.size(), schedules.size()));
    std::vector<TileProgram> hosted;
    for (size_t stage = 0; stage < schedules.size(); stage++) {
      TileProgram program = lower(variant.nests[stage], schedules[stage], target_);
      if (hosts && stage + 1 < schedules.size()) {
        hosted.push_back(std::move(program));
        continue;
      }
      auto& launches = program.layout.streams() ? streams : stages[variant.launches[stage]];
      add_to_launch({std::move(program), arguments, std::exchange(hosted, {})}, launches, target_);
    }
  }
  draft.has_stream = !streams.empty();
  stages.push_back(std::move(streams));
  std::vector<std::vector<Part>> all;
  std::ranges::move(stages | std::views::join, std::back_inserter(all));
  return all;
}

Draft Space::draft(const Step& step, const Candidate& candidate) {
  Draft draft;
  for (const std::vector<Part>& parts : launches(step, candidate, draft))
    draft.launches.push_back(generate(parts, addresses_of(step, draft), target_));
  for (const Source& launch : draft.launches) draft.hash = mix(draft.hash, hash_text(launch.text));
  return draft;
}

std::vector<StageSource> Space::stages(const Step& step, Candidate candidate) {
  const Target narrow = within_chain(target_);
  for (size_t k = 0; k < candidate.size(); k++) {
    const Nests& nests = variants(*step.kernels[k])[candidate[k].form].nests;
    if (nests.empty()) return {};
    for (size_t stage = 0; stage < nests.size(); stage++) {
      Schedule& schedule = candidate[k].stages[stage];
      const TileProgram program = lower(nests[stage], schedule, target_);
      const Layout& layout = program.layout;
      if (layout.has_rings() || layout.bytes_before_stream() > target_.shared_bytes) return {};
      // Stages of one job each wait only at a barrier, which the warp that fills is not in.
      if (layout.looks_up_rows() && layout.tiles == 1) return {};
      if (layout.streams() || schedule.hosted) continue;
      if (layout.warps <= narrow.resident_warps &&
          count_usage(program, target_).registers <= narrow.registers)
        continue;
      const std::optional<Schedule> other = best_schedule(nests[stage], narrow, true);
      if (!other || lay_out(nests[stage], *other, narrow).problem) return {};
      schedule = *other;
    }
  }
  Draft draft;
  std::vector<StageSource> stages;
  for (const std::vector<Part>& parts : launches(step, candidate, draft)) {
    stages.push_back(generate_stage(parts, addresses_of(step, draft), target_));
  }
  return stages;
}

std::string Space::print(const Step& step, const Candidate& candidate) {
  std::vector<std::string> kernels;
  for (size_t k = 0; k < candidate.size(); k++) {
    std::vector<std::string> stages;
    const Variant& variant = variants(*step.kernels[k])[candidate[k].form];
    for (const Nest& nest : variant.nests)
      stages.push_back(to_string(nest, candidate[k].stages[stages.size()]));
    if (variant.offer) stages = {variant.offer->text.substr(0, variant.offer->text.find(' '))};
    kernels.push_back(fmt::format("f{} {}", candidate[k].form, join(stages, "; ")));
  }
  return join(kernels, " | ");
}

std::optional<Candidate> Space::parse(const Step& step, const std::string& text) {
  Candidate candidate;
  std::istringstream kernels(text);
  for (const auto& kernel : step.kernels) {
    std::string part;
    std::getline(kernels, part, '|');
    std::istringstream stages(part);
    char letter = 0;
    Choice& choice = candidate.emplace_back();
    if (!(stages >> letter >> choice.form) || choice.form >= variants(*kernel).size())
      return std::nullopt;
    for (const Nest& nest : variants(*kernel)[choice.form].nests) {
      std::getline(stages >> std::ws, part, ';');
      const auto schedule = parse_schedule(nest, part.substr(0, part.find_last_not_of(' ') + 1));
      if (!schedule || lay_out(nest, *schedule, target_).problem) return std::nullopt;
      choice.stages.push_back(*schedule);
      if (schedule->hosted != choice.stages[0].hosted) return std::nullopt;
    }
  }
  return print(step, candidate) == text ? std::optional(candidate) : std::nullopt;
}

}  // namespace snell
