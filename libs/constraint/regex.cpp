#include "regex.hpp"

#include <ranges>

#include "nfa.hpp"
#include "scanner.hpp"

namespace snell::constraint {
namespace {

struct Regex {
  enum Kind : uint8_t { Character, Sequence, Choice, Repeat, Start, End, Ahead, NotAhead };

  Kind kind;
  std::vector<Regex> parts;
  CharSet set;
  Repetition repetition;
};

class RegexParser {
 public:
  RegexParser(std::string_view pattern, Budget& budget) : in_(pattern), budget_(budget) {}

  Regex parse() {
    Regex all = choice(0);
    if (!in_.at_end()) in_.fail("')' closes no group");
    return all;
  }

 private:
  Regex choice(int depth) {
    if (depth > Scanner::deepest_nesting) in_.fail("groups nest deeper than the limit of 100");
    Regex options{Regex::Choice};
    do {
      Regex& sequence = options.parts.emplace_back(Regex{Regex::Sequence});
      while (!in_.at_end() && !in_.sees_one_of("|)")) sequence.parts.push_back(repeated(depth));
    } while (in_.take("|"));
    return options;
  }

  Regex repeated(int depth) {
    budget_.spend(8);
    if (in_.repetition()) in_.fail("there is nothing to repeat");
    Regex part = atom(depth);
    const std::optional<Repetition> repetition = in_.repetition();
    if (!repetition) return part;
    if (in_.sees_one_of("+")) in_.fail("a possessive repetition is not supported");
    in_.take("?");  // A lazy repetition matches the same texts.
    Regex repeat{.kind = Regex::Repeat, .repetition = *repetition};
    repeat.parts.push_back(std::move(part));
    return repeat;
  }

  Regex atom(int depth) {
    if (in_.take("^") || in_.take("\\A")) return {Regex::Start};
    if (in_.take("$") || in_.take("\\Z") || in_.take("\\z")) return {Regex::End};
    if (in_.take("(")) return group(depth);
    if (in_.take("\\b") || in_.take("\\B")) in_.fail("a word boundary is not supported");
    if (in_.take("[")) return {.kind = Regex::Character, .set = bracket()};
    if (!in_.take(".")) return {.kind = Regex::Character, .set = member()};
    return {.kind = Regex::Character,
            .set = complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
  }

  Regex group(int depth) {
    Regex group{in_.take("?=") ? Regex::Ahead : in_.take("?!") ? Regex::NotAhead : Regex::Sequence};
    if (in_.take("?<=") || in_.take("?<!")) in_.fail("a lookbehind is not supported");
    if (in_.take("?<") || in_.take("?P<")) {
      while (!in_.take(">")) in_.character();
    } else if (!in_.take("?:") && in_.sees_one_of("?")) {
      in_.fail("a flag or a group of this kind is not supported");
    }
    group.parts.push_back(choice(depth + 1));
    in_.expect(")");
    return group;
  }

  CharSet bracket() {
    const bool is_negated = in_.take("^");
    const auto is_single = [](const CharSet& set) {
      return set.size() == 1 && set[0].first == set[0].last;
    };
    std::vector<Range> ranges;
    while (!in_.take("]")) {
      if (in_.at_end()) in_.expect("]");
      if (in_.take("[:")) in_.fail("a POSIX class is not supported");
      CharSet set = member();
      if (is_single(set) && !in_.rest().starts_with("-]") && in_.take("-")) {
        const CharSet last = member();
        if (!is_single(last) || last[0].last < set[0].first) in_.fail("this is not a range");
        set[0].last = last[0].last;
      }
      ranges.insert(ranges.end(), set.begin(), set.end());
    }
    return is_negated ? complement(united(ranges)) : united(ranges);
  }

  /// A character, or a class such as \d.
  CharSet member() {
    const bool is_escaped = in_.take("\\");
    if (!is_escaped || !in_.sees_one_of("dDwWsSpP")) {
      const char32_t character = is_escaped ? in_.escaped() : in_.character();
      return {{character, character}};
    }
    const char32_t letter = in_.character();
    const CharSet set = named_class(letter | 0x20);
    budget_.spend(set.size());
    return letter < 'a' ? complement(set) : set;
  }

  CharSet named_class(char32_t letter) {
    if (letter == 'd') return {{'0', '9'}};
    if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (letter == 's') {
      CharSet spaces = category("Z");
      spaces.insert(spaces.end(), {{'\t', '\r'}, {0xFEFF, 0xFEFF}});
      return united(spaces);
    }
    in_.expect("{");
    std::string name;
    while (!in_.take("}")) text::append_character(name, in_.character());
    CharSet set = category(name);
    if (set.empty()) in_.fail("\\p takes only a general category, such as L or Lu");
    return set;
  }

  Scanner in_;
  Budget& budget_;
};

class RegexCompiler {
 public:
  explicit RegexCompiler(Budget& budget) : budget_(budget) {}

  Dfa compile(std::string_view pattern, bool is_whole) {
    const Regex regex = RegexParser(pattern, budget_).parse();
    return nfa_.deterministic(is_whole ? before(Nfa::end, regex)
                                       : nfa_.skip_to(before(Nfa::any_rest, regex)));
  }

 private:
  /// The state that reads `regex` and goes on to `next`.
  int32_t before(int32_t next, const Regex& regex) {
    budget_.spend(1);
    switch (regex.kind) {
      case Regex::Character:
        return nfa_.character(regex.set, next);
      case Regex::Sequence:
        for (const Regex& part : regex.parts | std::views::reverse) next = before(next, part);
        return next;
      case Regex::Choice: {
        std::vector<int32_t> options;
        for (const Regex& part : regex.parts) options.push_back(before(next, part));
        return options.size() == 1 ? options[0] : nfa_.branch(std::move(options));
      }
      case Regex::Repeat:
        return repeat(next, regex.parts[0], regex.repetition);
      case Regex::Start:
        return nfa_.branch({next}, Nfa::Guard::AtStart);
      case Regex::End:
        return nfa_.branch({next}, Nfa::Guard::AtEnd);
      default:
        return lookahead(next, regex);
    }
  }

  int32_t repeat(int32_t next, const Regex& part, Repetition repetition) {
    int32_t start = next;
    if (repetition.most) {
      for (int64_t i = repetition.least; i < *repetition.most; i++) {
        start = nfa_.branch({before(start, part), next});
      }
    } else {
      start = nfa_.branch({next});
      open_loops_++;
      nfa_.add_option(start, before(start, part));
      open_loops_--;
    }
    for (int64_t i = 0; i < repetition.least; i++) start = before(start, part);
    return start;
  }

  /// Intersects all that follows with the condition, so all that follows must have been built.
  int32_t lookahead(int32_t next, const Regex& regex) {
    if (open_loops_ > 0) throw Error("a lookahead inside *, + or {n,} is not supported");
    const int32_t condition = before(Nfa::any_rest, regex.parts[0]);
    std::vector<int32_t> options;
    for (const bool at_start : {true, false}) {
      const Dfa rest = nfa_.deterministic(next, at_start);
      const Dfa wanted = nfa_.deterministic(condition, at_start);
      const int32_t start =
          nfa_.embed(regex.kind == Regex::Ahead ? intersection(rest, wanted, budget_)
                                                : difference(rest, wanted, budget_));
      options.push_back(
          nfa_.branch({start}, at_start ? Nfa::Guard::AtStart : Nfa::Guard::PastStart));
    }
    return nfa_.branch(std::move(options));
  }

  Budget& budget_;
  Nfa nfa_{budget_};
  int open_loops_ = 0;
};

}  // namespace

Dfa whole_matches(std::string_view pattern, Budget& budget) {
  return RegexCompiler(budget).compile(pattern, /*is_whole=*/true);
}

Dfa partial_matches(std::string_view pattern, Budget& budget) {
  return RegexCompiler(budget).compile(pattern, /*is_whole=*/false);
}

}  // namespace snell::constraint
