// The e-graph. Each fold in a term becomes a class: a tensor over axes 0, 1, ... whose members are
// equal ways to compute it. A member is a fold or a scalar expression, and uses other classes only
// through Read, which rules look through on demand. It holds algebra alone: no loops, no tiles.
#pragma once

#include <set>

#include "algebra/term.hpp"

namespace snell {

/// Given a Read, returns the members of the class that it reads, at the Read's index.
using MembersOf = std::function<std::vector<Term>(const Term& read)>;

/// Returns terms that are equal to `member`, or none.
using FoldRewrite = std::vector<Term> (*)(const Term& member, const MembersOf& members_of);

struct FoldRule {
  std::string_view name;
  FoldRewrite apply;
};

/// A term, and the names of the rules that led to it.
struct Derived {
  Term term;
  std::set<std::string_view> rules;
};

class EGraph {
 public:
  /// The term with each fold replaced by a Read of its class.
  Term add(const Term& term) { return folds_to_reads(term, false); }
  /// Applies the rules until nothing is new or a limit is met. Returns why it stopped.
  std::string_view saturate(std::span<const FoldRule> rules);
  /// Up to `count` terms without Reads that are equal to `term`, those with the least work first.
  std::vector<Derived> extract(const Term& term, size_t count);

 private:
  struct Class {
    std::vector<Expr> axes;
    std::vector<Derived> members;
    int parent;  ///< Itself, unless it was merged into another.
  };

  int find(int id) const;
  /// Replaces each fold by a Read of its class, except the term itself if `keep_root` is set.
  Term folds_to_reads(const Term& term, bool keep_root);
  /// Returns whether the e-graph changed.
  bool insert(int id, Derived member);
  void restore_congruence();
  std::vector<Derived> expand(const Derived& member, size_t count);
  const std::vector<Derived>& best(int id, size_t count);

  std::vector<Class> classes_;
  std::unordered_map<Hash, int> owners_;  ///< Each member's class.
  std::map<int, std::vector<Derived>> extracted_;
  bool merged_ = false;
};

}  // namespace snell
