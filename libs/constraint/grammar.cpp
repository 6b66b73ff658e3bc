#include "grammar.hpp"

namespace snell::constraint {
namespace {

constexpr size_t never = SIZE_MAX;

size_t parts_for_any_text(const Node& node) {
  switch (node.kind) {
    case Node::Sequence:
      return node.parts.size();
    case Node::Choice:
    case Node::Rule:
      return 1;
    case Node::Repeat:
      return node.least > node.most ? never : node.least > 0 ? 1 : 0;
    case Node::Automaton: {
      const int32_t distance = node.states[0].distance;
      return distance < unbounded && distance <= node.most ? 0 : never;
    }
    default:
      return 0;
  }
}

size_t parts_for_empty_text(const Node& node) {
  switch (node.kind) {
    case Node::Byte:
      return never;
    case Node::Text:
    case Node::Literal:
      return node.text.empty() ? 0 : never;
    case Node::Automaton:
      return node.states[0].distance == 0 ? 0 : never;
    default:
      return parts_for_any_text(node);
  }
}

size_t parts_for_any_plain(const Node& node) {
  if (node.takes_any_plain) return 0;
  return node.kind == Node::Choice || node.kind == Node::Rule ? 1 : never;
}

}  // namespace

Node* Grammar::add(Node node) {
  budget.spend(12 + node.parts.size() + node.text.size() / 8);
  node.index = static_cast<int32_t>(nodes_.size());
  return &nodes_.emplace_back(std::move(node));
}

const Node* Grammar::sequence(std::vector<const Node*> parts) {
  return parts.size() == 1 ? parts[0] : add({Node::Sequence, std::move(parts)});
}

const Node* Grammar::choice(std::vector<const Node*> options) {
  return options.size() == 1 ? options[0] : add({Node::Choice, std::move(options)});
}

const Node* Grammar::repeat(const Node* part, int64_t least, std::optional<int64_t> most) {
  const auto bounded = [](int64_t count) {
    return static_cast<int32_t>(std::min<int64_t>(count, unbounded));
  };
  return add({.kind = Node::Repeat,
              .parts = {part},
              .least = bounded(least),
              .most = bounded(most.value_or(unbounded))});
}

const Node* Grammar::borrow(std::shared_ptr<const Grammar> other) {
  depth_ = std::max(depth_, other->depth_ + 1);
  if (depth_ > 1000) throw Error("constraints nest deeper than the limit of 1,000");
  return add({Node::Rule, {borrowed_.emplace_back(std::move(other))->root}});
}

std::vector<bool> Grammar::least_set(size_t (*needed)(const Node&)) const {
  std::vector<std::vector<int32_t>> users(nodes_.size());
  std::vector<size_t> missing;
  std::vector<int32_t> found;
  for (const Node& node : nodes_) {
    for (const Node* part : node.parts) users[part->index].push_back(node.index);
    if (missing.emplace_back(needed(node)) == 0) found.push_back(node.index);
  }
  std::vector<bool> members(nodes_.size());
  for (size_t i = 0; i < found.size(); i++) {
    members[found[i]] = true;
    for (const int32_t user : users[found[i]]) {
      if (missing[user] > 0 && --missing[user] == 0) found.push_back(user);
    }
  }
  return members;
}

void Grammar::analyse() {
  const std::vector<bool> has_texts = least_set(parts_for_any_text);
  const std::vector<bool> takes_any_plain = least_set(parts_for_any_plain);
  for (Node& node : nodes_) {
    node.has_texts = has_texts[node.index];
    node.takes_any_plain = takes_any_plain[node.index];
  }
}

const Node* Grammar::left_recursive_rule() const {
  const std::vector<bool> may_be_empty = least_set(parts_for_empty_text);
  enum Mark : uint8_t { Unseen, OnPath, Done };
  std::vector<Mark> marks(nodes_.size(), Unseen);
  // A depth-first search through the parts that can come first. Each entry has its next part.
  std::vector<std::pair<const Node*, size_t>> path = {{root, 0}};
  std::vector<const Node*> later;  // Parts that cannot come first start searches of their own.
  while (!path.empty() || !later.empty()) {
    if (path.empty()) {
      if (marks[later.back()->index] == Unseen) path.emplace_back(later.back(), 0);
      later.pop_back();
      continue;
    }
    const auto [node, next] = path.back();
    marks[node->index] = OnPath;
    const bool has_read =
        node->kind == Node::Sequence && next > 0 && !may_be_empty[node->parts[next - 1]->index];
    if (has_read || next == node->parts.size()) {
      later.insert(later.end(), node->parts.begin() + next, node->parts.end());
      marks[node->index] = Done;
      path.pop_back();
      continue;
    }
    path.back().second++;
    const Node* part = node->parts[next];
    if (marks[part->index] == Unseen) path.emplace_back(part, 0);
    if (marks[part->index] != OnPath) continue;
    while (path.back().first->kind != Node::Rule) path.pop_back();  // Every cycle has a rule.
    return path.back().first;
  }
  return nullptr;
}

}  // namespace snell::constraint
