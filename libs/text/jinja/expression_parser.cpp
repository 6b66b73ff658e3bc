#include "jinja/expression_parser.hpp"

#include <charconv>

namespace snell::jinja {
namespace {

constexpr int max_nesting = 200;

bool is_target(NodeRef node) {
  if (const auto* list = std::get_if<ListOf>(&node->form)) {
    return std::ranges::all_of(list->items, is_target);
  }
  if (const auto* attribute = std::get_if<Attribute>(&node->form)) node = attribute->object;
  return std::holds_alternative<Variable>(node->form);
}

template <typename Number>
Value read_number(const Token& token) {
  const std::string_view digits = token.text;
  Number number;
  if (std::from_chars(digits.begin(), digits.end(), number).ec != std::errc()) {
    fail_at(token.line, fmt::format("the number {} is out of range", digits));
  }
  return number;
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : parser_(parser) {
  if (++parser.depth_ > max_nesting) fail_at(parser.next_->line, "the source is nested too deeply");
}

bool ExpressionParser::at(std::string_view word, int ahead) const {
  if (next_->kind == Token::End) return false;
  const Token& token = next_[ahead];
  return (token.kind == Token::Name || token.kind == Token::Symbol) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  ++next_;
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(fmt::format("'{}'", word));
}

std::string ExpressionParser::expect_name() {
  if (next_->kind != Token::Name) unexpected("a name");
  return next_++->text;
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  const std::string found = next_->kind == Token::End ? "the end" : "'" + next_->text + "'";
  fail_at(next_->line, fmt::format("expected {}, but found {}", wanted, found));
}

void ExpressionParser::comma_list(std::string_view close, const std::function<void()>& element) {
  while (!accept(close)) {
    element();
    if (!accept(",")) return expect(close);
  }
}

NodeRef ExpressionParser::tuple_of(Rule element) {
  const NodeRef first = (this->*element)();
  if (!at(",")) return first;
  ListOf tuple{{first}, ListKind::Tuple};
  while (accept(",") && !at(")") && !at("}}") && !at("%}")) {
    tuple.items.push_back((this->*element)());
  }
  return make(tuple);
}

NodeRef ExpressionParser::targets() {
  const NodeRef target = tuple_of(&ExpressionParser::postfix);
  if (!is_target(target)) {
    fail_at(target->line, "only a name or a namespace's attribute can be set");
  }
  return target;
}

NodeRef ExpressionParser::expression() {
  const Nesting nesting(*this);
  NodeRef result = disjunction();
  while (accept("if")) {
    const NodeRef condition = disjunction();
    result = make(Conditional{condition, result, accept("else") ? expression() : nullptr});
  }
  return result;
}

NodeRef ExpressionParser::chain(std::initializer_list<std::string_view> ops, Rule operand) {
  NodeRef left = (this->*operand)();
  while (std::ranges::any_of(ops, [&](std::string_view op) { return at(op); })) {
    left = make(Binary{next_++->text, left, (this->*operand)()});
  }
  return left;
}

NodeRef ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(*this);
  return make(Unary{"not", negation()});
}

/// a < b < c means a < b and b < c.
NodeRef ExpressionParser::comparison() {
  NodeRef left = sum();
  NodeRef result = nullptr;
  while (at("==") || at("!=") || at("<") || at("<=") || at(">") || at(">=") || at("in") ||
         (at("not") && at("in", 1))) {
    std::string op = accept("not") ? "not " : "";
    op += next_++->text;
    const NodeRef right = sum();
    const NodeRef link = make(Binary{op, left, right});
    result = result ? make(Binary{"and", result, link}) : link;
    left = right;
  }
  return result ? result : left;
}

NodeRef ExpressionParser::filtered() {
  NodeRef result = unary();
  while (at("|") || at("is")) result = next_++->text == "|" ? filter(result) : test(result);
  return result;
}

NodeRef ExpressionParser::filter(NodeRef subject) {
  return make(Filter{subject, expect_name(), arguments()});
}

NodeRef ExpressionParser::test(NodeRef subject) {
  const bool negated = accept("not");
  Test test{{subject, expect_name()}};

  // One argument can do without parentheses: n is divisibleby 3.
  const bool at_operand = next_->kind != Token::Symbol || at("[") || at("{");
  if (at_operand && !at("else") && !at("or") && !at("and")) {
    test.arguments.positional.push_back(postfix());
  } else {
    test.arguments = arguments();
  }
  const NodeRef result = make(test);
  return negated ? make(Unary{"not", result}) : result;
}

NodeRef ExpressionParser::unary() {
  if (!at("-") && !at("+")) return postfix();
  const Nesting nesting(*this);
  return make(Unary{next_++->text, unary()});
}

NodeRef ExpressionParser::postfix() {
  NodeRef result = primary();
  while (true) {
    if (accept(".")) {
      const bool is_index = next_->kind == Token::Integer;
      result = is_index ? make(Item{result, number()}) : make(Attribute{result, expect_name()});
    } else if (accept("[")) {
      result = subscript(result);
      expect("]");
    } else if (at("(")) {
      result = make(Call{result, arguments()});
    } else {
      return result;
    }
  }
}

NodeRef ExpressionParser::subscript(NodeRef object) {
  const auto bound = [&] { return at(":") || at("]") ? nullptr : expression(); };
  const NodeRef start = at(":") ? nullptr : expression();
  if (!accept(":")) return make(Item{object, start});
  const NodeRef stop = bound();
  return make(Slice{object, start, stop, accept(":") ? bound() : nullptr});
}

ArgumentList ExpressionParser::arguments() {
  ArgumentList list;
  if (!accept("(")) return list;
  comma_list(")", [&] {
    if (accept("*")) {
      list.spread_positional = expression();
    } else if (accept("**")) {
      list.spread_named = expression();
    } else if (at("=", 1)) {
      const std::string name = expect_name();
      expect("=");
      list.named.emplace_back(name, expression());
    } else {
      list.positional.push_back(expression());
    }
  });
  return list;
}

NodeRef ExpressionParser::number() {
  const Token& token = *next_++;
  const bool is_integer = token.kind == Token::Integer;
  return make(Literal{is_integer ? read_number<int64_t>(token) : read_number<double>(token)});
}

NodeRef ExpressionParser::primary() {
  if (accept("true") || accept("True")) return make(Literal{true});
  if (accept("false") || accept("False")) return make(Literal{false});
  if (accept("none") || accept("None")) return make(Literal{None{}});
  if (next_->kind == Token::Name) return make(Variable{expect_name()});
  if (next_->kind == Token::Integer || next_->kind == Token::Float) return number();
  if (next_->kind == Token::String) {
    std::string joined;
    while (next_->kind == Token::String) joined += next_++->text;
    return make(Literal{joined});
  }
  if (accept("(")) {
    const NodeRef inside = at(")") ? make(ListOf{{}, ListKind::Tuple}) : expressions();
    expect(")");
    return inside;
  }
  if (accept("[")) {
    ListOf list{{}, ListKind::Plain};
    comma_list("]", [&] { list.items.push_back(expression()); });
    return make(list);
  }
  if (accept("{")) {
    DictOf dict;
    comma_list("}", [&] {
      const NodeRef key = expression();
      expect(":");
      dict.entries.emplace_back(key, expression());
    });
    return make(dict);
  }
  unexpected("an expression");
}

}  // namespace snell::jinja
