// A parsed template.
//
// There are few kinds of statement, because a block can be an expression: {% set x %}…{% endset %}
// assigns a Capture, {% filter %} prints a filtered one, and {% macro %} assigns a Macro.
#pragma once

#include "jinja/value.hpp"

namespace snell::jinja {

struct Node;

/// Nodes belong to their Template. Null stands for a part that was left out.
using NodeRef = const Node*;
using Body = std::vector<NodeRef>;

struct ArgumentList {
  std::vector<NodeRef> positional;
  std::vector<std::pair<std::string, NodeRef>> named;
  NodeRef spread_positional = nullptr;  // *items
  NodeRef spread_named = nullptr;       // **entries
};

// Expressions

struct Literal {
  Value value;
};
struct Variable {
  std::string name;
};
struct ListOf {
  std::vector<NodeRef> items;
  ListKind kind;
};
struct DictOf {
  std::vector<std::pair<NodeRef, NodeRef>> entries;
};
struct Attribute {
  NodeRef object;
  std::string name;
};
struct Item {
  NodeRef object, key;
};
struct Slice {
  NodeRef object, start, stop, step;
};
struct Unary {
  std::string op;  // "not", "-" or "+"
  NodeRef operand;
};
struct Binary {
  std::string op;  // "and", "or" or one for apply_operator
  NodeRef left, right;
};
struct Conditional {
  NodeRef condition, then, otherwise;
};
struct Call {
  NodeRef function;
  ArgumentList arguments;
};
struct Filter {
  NodeRef subject;
  std::string name;
  ArgumentList arguments;
};
struct Test : Filter {};

/// What a body prints, as a string.
struct Capture {
  Body body;
};
struct Macro {
  std::vector<std::pair<std::string, NodeRef>> parameters;  // with their defaults
  Body body;
  bool takes_varargs = false;
  bool takes_kwargs = false;
  bool takes_caller = false;
};

// Statements. A target is a Variable, an Attribute of a namespace, or a ListOf targets.

struct Print {
  NodeRef value;
};
struct Set {
  NodeRef target, value;
};
struct If {
  std::vector<std::pair<NodeRef, Body>> branches;  // `else` has no condition
};
struct For {
  NodeRef target, items, condition;
  Body body, otherwise;
};
struct With {
  std::vector<Set> bindings;
  Body body;
};
enum class Jump { None, Break, Continue };

struct Node {
  int line;
  std::variant<Literal, Variable, ListOf, DictOf, Attribute, Item, Slice, Unary, Binary,
               Conditional, Call, Filter, Test, Capture, Macro, Print, Set, If, For, With, Jump>
      form;
};

}  // namespace snell::jinja
