// The e-graph. Each fold in a term becomes a class: a tensor over axes 0, 1, ... whose members are
// equal ways to compute it. A member is a fold or a scalar expression, and uses other classes only
// through Read, which rules look through on demand. It holds algebra alone: no loops, no tiles.
#pragma once

#include <set>

#include "algebra/term.hpp"

namespace snell {

/// The members of the class that a Read names, at its index.
using Look = std::function<std::vector<Term>(const Term& read)>;

struct Rule {
  std::string_view name;
  /// Terms that are equal to `member`.
  std::vector<Term> (*apply)(const Term& member, const Look& look);
  bool needs_f64 = false;  ///< Whether it may widen what it rewrites.
};

/// A term, and the names of the rules that led to it.
struct Derived {
  Term term;
  std::set<std::string_view> rules;
};

class EGraph {
 public:
  /// The term with each fold replaced by a Read of its class.
  Term add(const Term& term);
  /// Applies the rules until nothing is new or a limit is met. Returns which of the two it was.
  std::string_view saturate(std::span<const Rule> rules);
  /// Up to `count` terms without Reads that are equal to `term`, those with the least work first.
  std::vector<Derived> extract(const Term& term, size_t count);

 private:
  struct Class {
    std::vector<Expr> axes;
    std::vector<Derived> members;
    int parent;  ///< Itself, unless it was merged into another.
  };

  int find(int id) const;
  Term cut(const Term& term, bool keep_root);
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
