// A context-free grammar over bytes, as a graph of nodes. Every kind of constraint becomes one.
//
// Repetitions keep their counts, so a large bound costs nothing. No rule may begin with itself.
#pragma once

#include <bitset>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "budget.hpp"

namespace snell::constraint {

using ByteSet = std::bitset<256>;

/// No answer is this long, so a larger count is taken for this one.
inline constexpr int32_t unbounded = 1 << 30;

struct Node;

/// A state of an automaton whose steps each read a character.
struct AutomatonState {
  struct Step {
    const Node* character;
    int32_t target;
  };
  std::vector<Step> steps;
  int32_t distance = unbounded;  ///< The fewest steps to a state that accepts.
  int32_t plain_run = 0;         ///< Any run of this many `plain_characters` can be read from here.
};

struct Node {
  enum Kind : uint8_t {
    Byte,      ///< One of `bytes`.
    Text,      ///< `text`.
    Literal,   ///< `text`, in which special tokens may stand.
    Sequence,  ///< All the parts.
    Choice,    ///< One of the parts.
    Repeat,    ///< The part, from `least` to `most` times.
    Rule,      ///< The part. It is read once for all the nodes that reach it at the same byte.
    Automaton  ///< At most `most` steps through `states`, from the first.
  };

  Kind kind;
  std::vector<const Node*> parts;
  std::string text;  ///< Of a rule, its name.
  ByteSet bytes;
  int32_t least = 0;
  int32_t most = unbounded;
  std::vector<AutomatonState> states;
  int32_t greatest_distance = 0;  ///< Of the states that can reach one that accepts.
  int32_t index = 0;              ///< In its grammar.
  bool has_texts = true;          ///< False if it can never be read to its end.
  bool takes_any_plain = false;   ///< Whether each of `plain_characters` is one of its texts.
};

class Grammar {
 public:
  Grammar() = default;
  Grammar(const Grammar&) = delete;

  const Node* root = nullptr;
  Budget budget = Budget::for_compiling();

  Node* add(Node node);
  const Node* byte(const ByteSet& bytes) { return add({.kind = Node::Byte, .bytes = bytes}); }
  const Node* text(std::string text) { return add({.kind = Node::Text, .text = std::move(text)}); }
  const Node* sequence(std::vector<const Node*> parts);
  const Node* choice(std::vector<const Node*> options);
  const Node* repeat(const Node* part, int64_t least, std::optional<int64_t> most);
  const Node* optional(const Node* part) { return choice({part, sequence({})}); }
  const Node* nothing() { return choice({}); }

  /// A rule that reads another grammar, which this one then keeps alive.
  const Node* borrow(std::shared_ptr<const Grammar> other);

  // These two are for a grammar that borrows nothing.
  /// Sets each node's `has_texts`, which keeps a model out of dead ends, and `takes_any_plain`.
  void analyse();
  /// A rule that can begin with itself, if there is one.
  const Node* left_recursive_rule() const;

 private:
  /// The least set of nodes in which each has at least `needed(node)` of its parts.
  std::vector<bool> least_set(size_t (*needed)(const Node&)) const;

  std::deque<Node> nodes_;
  std::vector<std::shared_ptr<const Grammar>> borrowed_;
  int depth_ = 0;  ///< Of borrowing, which the destructor recurses through.
};

}  // namespace snell::constraint
