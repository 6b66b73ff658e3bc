// Walking, rewriting and printing terms.
#include <algorithm>
#include <unordered_set>

#include "algebra/term.hpp"

namespace snell {
namespace {

using Change = std::function<Term(const Term&)>;

void walk_once(const Term& term, const std::function<bool(const Term&)>& visit,
               std::unordered_set<Hash>& seen) {
  if (!seen.insert(term->hash).second || !visit(term)) return;
  for (const Term& child : term->loaded) walk_once(child, visit, seen);
  for (const Term& child : term->operands) walk_once(child, visit, seen);
}

TermNode rebuilt(const Term& term, const Change& change, const std::map<int, Expr>& axes) {
  TermNode node{term->kind, term->type, term->op, term->write, term->id, term->value, term->index};
  node.operands.reserve(term->operands.size());
  for (const Term& operand : term->operands) node.operands.push_back(change(operand));
  if (axes.empty() && term->loaded.empty()) return node;
  for (Expr& e : node.index) {
    e = substitute(e, [&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind == Atom::Kind::Loaded) return clamped(change(term_of(atom)), atom.a);
      const auto found = atom.kind == Atom::Kind::Axis ? axes.find(atom.id) : axes.end();
      return found == axes.end() ? std::nullopt : std::optional(found->second);
    });
  }
  return node;
}

Term rebuilt(Loop loop, const Change& change) {
  loop.begin = change(loop.begin);
  loop.end = change(loop.end);
  for (Term& member : loop.members) member = change(member);
  return close(loop);
}

/// Whether the term's free axes stay distinct axes of the same extents.
bool only_renames(const Term& term, const std::map<int, Expr>& axes) {
  std::vector<int> ids;
  for (const Expr& old : term->axes) {
    const auto found = axes.find(id_of(old));
    const Atom* axis = as_atom(found == axes.end() ? old : found->second);
    if (!axis || axis->kind != Atom::Kind::Axis || axis->a != extent_of(old) ||
        std::ranges::count(ids, axis->id) > 0)
      return false;
    ids.push_back(axis->id);
  }
  return true;
}

class Printer {
 public:
  explicit Printer(const Term& root) {
    walk(root, [&](const Term& term) {
      const bool refers = term->kind == Kind::Running || term->kind == Kind::Previous;
      if (!refers)
        for (const Term& child : term->operands) uses_[child->hash]++;
      return true;
    });
    show(root);
  }
  std::string lines;

 private:
  std::string show(const Expr& e) {
    return to_string(e, [&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Loaded) return "clamp(" + show(term_of(atom)) + ")";
      if (atom.kind == Atom::Kind::Symbol) return atom.name;
      return fmt::format("{}{}", atom.id < 0 ? 'k' : 'i', std::abs(atom.id));
    });
  }

  template <class T>
  std::string list(std::span<const T> items, std::string_view separator = ", ") {
    return join(items, separator, [&](const T& item) { return show(item); });
  }

  std::string spell(const Term& t) {
    const std::span<const Term> x = t->operands;
    switch (t->kind) {
      case Kind::Literal:
        return to_string(t->type, t->value);
      case Kind::Index:
        return "(" + show(t->index[0]) + ")";
      case Kind::Load:
        return fmt::format("p{}[{}]", t->id, list<Expr>(t->index));
      case Kind::Read:
        return fmt::format("class{}[{}]", t->id, list<Expr>(t->index));
      case Kind::Map:
        if (t->op == Op::Mul) return list(x, " * ");
        if (t->op == Op::Add) return "(" + list(x, " + ") + ")";
        return fmt::format("{}({})", t->op == Op::Cast ? name_of(t->type) : info(t->op).name,
                           list(x));
      case Kind::Fold: {
        const std::string range = list(x.first(2));
        return fmt::format("fold {} in [{}): {}", show(t->index[0]), range,
                           list(x.subspan(2), "; "));
      }
      case Kind::Member: {
        const std::string body =
            fmt::format("{} {}", t->op == Op::Add ? "sum" : info(t->op).name, show(x[0]));
        return x.size() == 1 ? body : body + " repaired as " + show(x[1]);
      }
      case Kind::Pick:
        return fmt::format("{}.{}", show(x[0]), t->id);
      case Kind::Running:
        return fmt::format("running({})", name(x[0]));
      case Kind::Previous:
        return fmt::format("previous({})", name(x[0]));
      case Kind::Store: {
        const std::string how = t->write == Write::Set ? "="
                                : t->op == Op::Add     ? "+="
                                                       : fmt::format("{}=", info(t->op).name);
        const std::string guard = is_number(x[1], 1) ? "" : " if " + show(x[1]);
        const std::string value = show(x[0]);
        lines +=
            fmt::format("p{}[{}] {} {}{}\n", t->id,
                        list(std::span(t->index).first(t->index.size() - 1)), how, value, guard);
        return "";
      }
      case Kind::Scan:
        return fmt::format("scan {} {} {}: {}", is_reversed(t) ? "down" : "up", show(t->index[0]),
                           info(t->op).name, show(x[0]));
      case Kind::Group:
        return list(x);
    }
    return "";
  }

  std::string name(const Term& term) {
    if (!names_.contains(term->hash)) {
      const std::string text = spell(term);
      const std::string label = fmt::format("t{}", names_.size());
      names_[term->hash] = label;
      lines += fmt::format("{} = {}\n", label, text);
    }
    return names_[term->hash];
  }

  std::string show(const Term& term) {
    const bool shared = uses_[term->hash] > 1 && term->kind == Kind::Map;
    return shared || term->kind == Kind::Fold || term->kind == Kind::Scan ||
                   names_.contains(term->hash)
               ? name(term)
               : spell(term);
  }

  std::unordered_map<Hash, int> uses_;
  std::unordered_map<Hash, std::string> names_;
};

}  // namespace

void walk(const Term& term, const std::function<bool(const Term&)>& visit) {
  std::unordered_set<Hash> seen;
  walk_once(term, visit, seen);
}

std::vector<Term> parts_of(const Term& term, Kind kind) {
  std::vector<Term> parts;
  walk(term, [&](const Term& t) {
    if (t->kind == kind) parts.push_back(t);
    return true;
  });
  return parts;
}

bool any_part(const Term& term, const std::function<bool(const Term&)>& test) {
  bool found = false;
  walk(term, [&](const Term& t) { return !(found |= test(t)); });
  return found;
}

bool contains(const Term& term, const Term& part) {
  return any_part(term, [&](const Term& t) { return same(t, part); });
}

Term substitute(const Term& term, const std::map<int, Expr>& axes) {
  std::unordered_map<Hash, Term> done;
  const auto changes = [&](const Expr& axis) {
    const auto found = axes.find(id_of(axis));
    return found != axes.end() && found->second != axis;
  };
  // A new index that contains a fold makes the folds around it taller, which changes the ids of
  // their axes, perhaps to that of an enclosing fold. So those folds are opened on unused ids.
  int next_id = 1 << 20;
  bool deepens = false;
  for (const auto& [id, index] : axes) {
    for_each_atom(index, [&](const AtomPtr& atom) {
      deepens |= atom->kind == Atom::Kind::Loaded && term_of(*atom)->height > 0;
    });
  }
  std::optional<AxisRenamer> renamer;
  if (only_renames(term, axes)) renamer.emplace(axes);
  const Change change = [&](const Term& t) -> Term {
    if (std::none_of(t->axes.begin(), t->axes.end(), changes)) return t;
    if (const auto found = done.find(t->hash); found != done.end()) return found->second;
    if (t->kind == Kind::Fold)
      return done[t->hash] = rebuilt(open(t, deepens ? next_id++ : id_of(t->index[0])), change);
    if (!renamer || !t->loaded.empty()) return done[t->hash] = make(rebuilt(t, change, axes));
    TermNode node = rebuilt(t, change, {});
    for (Expr& e : node.index) e = (*renamer)(e);
    return done[t->hash] = make(std::move(node));
  };
  return change(term);
}

Term instantiate(const Term& term, std::span<const Expr> index) {
  std::map<int, Expr> axes;
  for (const Expr& e : index) axes.emplace(axes.size(), e);
  return substitute(term, axes);
}

Term renumber(const Term& term) {
  std::map<int, Expr> axes;
  for (const Expr& axis : term->axes)
    axes.emplace(id_of(axis), make_axis(static_cast<int>(axes.size()), extent_of(axis)));
  return substitute(term, axes);
}

Term Rewriter::operator()(const Term& term) {
  if (const auto found = done_.find(term->hash); found != done_.end()) return found->second;
  Term result = step_(term, *this);
  return done_[term->hash] = std::move(result);
}

Term Rewriter::descend(const Term& term, const std::map<int, Expr>& axes) {
  if (term->operands.empty() && term->loaded.empty() && axes.empty()) return term;
  const Change change = [this](const Term& child) { return (*this)(child); };
  if (term->kind != Kind::Fold) {
    TermNode node = rebuilt(term, change, axes);
    const bool is_same = node.index == term->index && node.operands == term->operands;
    return is_same ? term : make(std::move(node));
  }
  Term result = rebuilt(open(term, next_id_++), change);
  next_id_--;
  return result;
}

Term replace(const Term& term, const Term& from, const Term& to) {
  return Rewriter(group({term, to}), [&](const Term& t, Rewriter& self) {
    return same(t, from) ? to : t->height < from->height ? t : self.descend(t);
  })(term);
}

Term edit_accesses(const Term& root, const std::function<void(TermNode& access)>& edit) {
  return rewrite(root, [&](const Term& t, Rewriter& self) {
    Term inner = self.descend(t);
    if (t->kind != Kind::Load && t->kind != Kind::Store) return inner;
    TermNode node = *inner;
    edit(node);
    return make(std::move(node));
  });
}

std::string to_string(const Term& term) {
  const bool is_statement = term->kind == Kind::Group || term->kind == Kind::Store;
  return Printer(is_statement ? term : store(0, {}, term)).lines;
}

}  // namespace snell
