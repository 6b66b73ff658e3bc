#include "algebra/egraph.hpp"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace snell {
namespace {

constexpr int max_rounds = 8;
constexpr size_t max_members = 256;

/// The arithmetic in a term if each distinct part is computed once.
double work(const Term& root) {
  // A repair reads only accumulators, and runs once for many elements, so it counts for less.
  const std::function<bool(const Term&)> only_state = [&](const Term& t) {
    if (t->kind != Kind::Map) return t->kind == Kind::Literal || t->stateful;
    return t->stateful && std::all_of(t->operands.begin(), t->operands.end(), only_state);
  };
  double total = 0;
  walk(root, [&](const Term& t) {
    double cost = t->kind == Kind::Map      ? info(t->op).cost
                  : t->kind == Kind::Load   ? 4
                  : t->kind == Kind::Member ? 1
                                            : 0;
    if (t->kind == Kind::Map && only_state(t)) cost /= 16;
    if (cost > 0) total += cost * volume(t);
    return true;
  });
  return total;
}

void keep_best(std::vector<Derived>& terms, size_t count) {
  std::multimap<double, Derived> ranked;
  std::unordered_set<Hash> seen;
  for (Derived& derived : terms) {
    if (seen.insert(derived.term->hash).second) ranked.emplace(work(derived.term), derived);
  }
  terms.clear();
  for (auto& [cost, derived] : ranked) {
    if (terms.size() < count) terms.push_back(std::move(derived));
  }
}

}  // namespace

int EGraph::find(int id) const {
  return classes_[id].parent == id ? id : find(classes_[id].parent);
}

Term EGraph::folds_to_reads(const Term& term, bool keep_root) {
  return rewrite(term, [&](const Term& t, Rewriter& self) {
    if (t->kind == Kind::Read) {
      TermNode read = *self.descend(t);
      read.id = find(read.id);
      return make(std::move(read));
    }
    Term inner = self.descend(t);
    if (inner->kind != Kind::Pick || (keep_root && t == term)) return inner;
    const Term canonical = renumber(inner);
    const Hash key = mix(canonical->hash, hash(canonical->axes));
    const auto [owner, is_new] = owners_.try_emplace(key, classes_.size());
    if (is_new) classes_.push_back({canonical->axes, {{canonical, {}}}, owner->second});
    return make(
        {.kind = Kind::Read, .type = inner->type, .id = find(owner->second), .index = inner->axes});
  });
}

bool EGraph::insert(int id, Derived member) {
  member.term = folds_to_reads(member.term, true);
  id = find(id);
  const auto [owner, is_new] =
      owners_.try_emplace(mix(member.term->hash, hash(classes_[id].axes)), id);
  if (is_new) classes_[id].members.push_back(member);
  const int other = find(owner->second);
  if (other == id) return is_new;
  const auto [kept, gone] = std::minmax(id, other);
  for (Derived& moved : std::exchange(classes_[gone].members, {})) {
    moved.rules.insert(member.rules.begin(), member.rules.end());
    classes_[kept].members.push_back(std::move(moved));
  }
  classes_[gone].parent = kept;
  merged_ = true;
  return true;
}

void EGraph::restore_congruence() {
  while (std::exchange(merged_, false)) {
    for (int id = 0; id < std::ssize(classes_); id++) {
      for (const Derived& member : std::vector(classes_[id].members)) insert(id, member);
    }
  }
}

std::string_view EGraph::saturate(std::span<const FoldRule> rules) {
  const MembersOf members_of = [&](const Term& read) {
    std::vector<Term> members;
    for (const Derived& member : classes_[find(read->id)].members)
      members.push_back(instantiate(member.term, read->index));
    return members;
  };
  for (int round = 0; round < max_rounds; round++) {
    bool changed = false;
    for (int id = 0; id < std::ssize(classes_); id++) {
      for (const Derived& member : std::vector(classes_[id].members)) {
        if (owners_.size() > max_members) return "the limit on members";
        for (const FoldRule& rule : rules) {
          for (const Term& term : rule.apply(member.term, members_of)) {
            Derived derived{term, member.rules};
            derived.rules.insert(rule.name);
            changed |= insert(id, std::move(derived));
          }
        }
      }
    }
    restore_congruence();
    if (!changed) return "saturation";
  }
  return "the limit on rounds";
}

const std::vector<Derived>& EGraph::best(int id, size_t count) {
  // A class's entry is empty while it is being extracted, so members in a cycle yield nothing.
  const auto [entry, is_new] = extracted_.try_emplace(find(id));
  if (!is_new) return entry->second;
  std::vector<Derived> terms;
  for (const Derived& member : classes_[find(id)].members) {
    for (Derived& derived : expand(member, count)) terms.push_back(std::move(derived));
  }
  keep_best(terms, count);
  return entry->second = std::move(terms);
}

/// Terms for a member: one with the best term of every class that it reads, and then those in which
/// a single class has one of its other terms.
std::vector<Derived> EGraph::expand(const Derived& member, size_t count) {
  std::set<int> children;
  for (const Term& read : parts_of(member.term, Kind::Read)) children.insert(find(read->id));
  std::vector<std::pair<int, size_t>> variations = {{-1, 0}};
  for (const int child : children) {
    const size_t choices = best(child, count).size();
    if (choices == 0) return {};
    for (size_t rank = 1; rank < choices; rank++) variations.emplace_back(child, rank);
  }
  std::vector<Derived> terms;
  for (const auto& variation : variations) {
    Derived derived = member;
    derived.term = rewrite(member.term, [&](const Term& t, Rewriter& self) {
      Term inner = self.descend(t);
      if (t->kind != Kind::Read) return inner;
      const Derived& chosen =
          best(t->id, count)[find(t->id) == variation.first ? variation.second : 0];
      derived.rules.insert(chosen.rules.begin(), chosen.rules.end());
      return instantiate(chosen.term, inner->index);
    });
    terms.push_back(std::move(derived));
  }
  return terms;
}

std::vector<Derived> EGraph::extract(const Term& term, size_t count) {
  extracted_.clear();
  std::vector<Derived> terms = expand({term, {}}, count);
  keep_best(terms, count);
  return terms;
}

}  // namespace snell
