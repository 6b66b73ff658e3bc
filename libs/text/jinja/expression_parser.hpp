// The grammar of what stands inside a tag, by recursive descent with Jinja's precedence.
#pragma once

#include <deque>
#include <span>

#include "jinja/lexer.hpp"
#include "jinja/syntax.hpp"

namespace snell::jinja {

class ExpressionParser {
 protected:
  ExpressionParser(std::span<const Token> tokens, std::deque<Node>& nodes)
      : next_(tokens.data()), nodes_(nodes) {}

  /// Held by each rule that can reach itself, so that no source can overflow the stack.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    ~Nesting() { --parser_.depth_; }

   private:
    ExpressionParser& parser_;
  };

  // `word` is a keyword or a symbol.
  bool at(std::string_view word, int ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string expect_name();
  [[noreturn]] void unexpected(std::string_view wanted) const;

  /// A node on the line of the token that was read last.
  template <typename Form>
  NodeRef make(Form form) {
    return &nodes_.emplace_back(Node{next_[-1].line, std::move(form)});
  }

  /// What `element` reads, or a tuple if there are commas.
  using Rule = NodeRef (ExpressionParser::*)();
  NodeRef tuple_of(Rule element);
  NodeRef expressions() { return tuple_of(&ExpressionParser::expression); }
  NodeRef conditions() { return tuple_of(&ExpressionParser::disjunction); }  // stop before `if`
  NodeRef targets();

  NodeRef expression();
  NodeRef filter(NodeRef subject);
  ArgumentList arguments();  // none unless "(" is next

  /// Reads `element`s, with commas between them, up to and including `close`.
  void comma_list(std::string_view close, const std::function<void()>& element);

  const Token* next_;

 private:
  NodeRef chain(std::initializer_list<std::string_view> ops, Rule operand);
  NodeRef disjunction() { return chain({"or"}, &ExpressionParser::conjunction); }
  NodeRef conjunction() { return chain({"and"}, &ExpressionParser::negation); }
  NodeRef negation();
  NodeRef comparison();
  NodeRef sum() { return chain({"+", "-"}, &ExpressionParser::concatenation); }
  NodeRef concatenation() { return chain({"~"}, &ExpressionParser::product); }
  NodeRef product() { return chain({"*", "/", "//", "%"}, &ExpressionParser::power); }
  NodeRef power() { return chain({"**"}, &ExpressionParser::filtered); }
  NodeRef filtered();
  NodeRef unary();
  NodeRef postfix();
  NodeRef primary();
  NodeRef number();
  NodeRef subscript(NodeRef object);
  NodeRef test(NodeRef subject);

  std::deque<Node>& nodes_;
  int depth_ = 0;
};

}  // namespace snell::jinja
