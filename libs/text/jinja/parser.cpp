// The grammar of statements.
#include <utility>

#include "jinja/expression_parser.hpp"
#include "jinja/template.hpp"

namespace snell::jinja {
namespace {

class Parser : ExpressionParser {
 public:
  Parser(std::span<const Token> tokens, std::deque<Node>& nodes)
      : ExpressionParser(tokens, nodes) {}

  /// Reads up to a tag that starts with one of `ends`, and leaves that word to be read next.
  Body statements(const std::vector<std::string_view>& ends) {
    const Nesting nesting(*this);
    const int first_line = ends.empty() ? 1 : next_[-1].line;  // where the block opens
    Body body;
    while (next_->kind != Token::End) {
      if (next_->kind == Token::Text) {
        body.push_back(print(make(Literal{next_++->text})));
      } else if (accept("{{")) {
        body.push_back(print(expressions()));
        expect("}}");
      } else {
        expect("{%");
        if (std::ranges::any_of(ends, [&](std::string_view end) { return at(end); })) return body;
        body.push_back(statement());
        expect("%}");
      }
    }
    if (!ends.empty()) fail_at(first_line, fmt::format("'{}' is missing", ends.back()));
    return body;
  }

 private:
  NodeRef print(NodeRef value) { return make(Print{value}); }

  /// Closes the tag that is being read, and reads the statements after it.
  Body block(const std::vector<std::string_view>& ends) {
    accept(":");
    expect("%}");
    return statements(ends);
  }

  Body block_until(std::string_view end) {
    Body body = block({end});
    expect(end);
    return body;
  }

  /// A block that gives a value, which `break` therefore cannot leave.
  Body closed_block_until(std::string_view end) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Body body = block_until(end);
    in_loop_ = was_in_loop;
    return body;
  }

  NodeRef statement() {
    const int line = next_->line;
    const std::string tag = expect_name();
    if (tag == "if") return if_statement();
    if (tag == "for") return for_statement();
    if (tag == "set") return set_statement();
    if (tag == "with") return with_statement();
    if (tag == "call") return call_statement();
    if (tag == "filter") return print(filtered_block("endfilter", /*has_filter=*/true));
    if (tag == "generation") return print(make(Capture{closed_block_until("endgeneration")}));
    if (tag == "macro") {
      const NodeRef name = make(Variable{expect_name()});
      return make(Set{name, macro(parameters(), "endmacro")});
    }
    if (tag == "break" || tag == "continue") {
      if (!in_loop_) fail_at(line, fmt::format("'{}' is outside a loop", tag));
      return make(tag == "break" ? Jump::Break : Jump::Continue);
    }
    fail_at(line, fmt::format("the tag '{}' is out of place or not supported", tag));
  }

  NodeRef if_statement() {
    If node;
    do {
      const NodeRef condition = conditions();
      node.branches.emplace_back(condition, block({"elif", "else", "endif"}));
    } while (accept("elif"));
    if (accept("else")) node.branches.emplace_back(nullptr, block({"endif"}));
    expect("endif");
    return make(std::move(node));
  }

  NodeRef for_statement() {
    For loop{.target = targets()};
    expect("in");
    loop.items = conditions();
    loop.condition = accept("if") ? expression() : nullptr;
    if (at("recursive")) fail_at(next_->line, "'recursive' loops are not supported");

    const bool was_in_loop = std::exchange(in_loop_, true);
    loop.body = block({"else", "endfor"});
    in_loop_ = was_in_loop;
    if (accept("else")) loop.otherwise = block({"endfor"});
    expect("endfor");
    return make(std::move(loop));
  }

  NodeRef set_statement() {
    const NodeRef target = targets();
    return make(Set{target, accept("=") ? expressions() : filtered_block("endset", accept("|"))});
  }

  NodeRef with_statement() {
    With node;
    while (!at("%}")) {
      if (!node.bindings.empty()) expect(",");
      const NodeRef target = targets();
      expect("=");
      node.bindings.push_back({target, expression()});
    }
    node.body = block_until("endwith");
    return make(std::move(node));
  }

  /// The filters come first in the source, but wrap the block.
  NodeRef filtered_block(std::string_view end, bool has_filter) {
    std::vector<NodeRef> filters;
    for (; has_filter; has_filter = accept("|")) filters.push_back(filter(nullptr));
    NodeRef result = make(Capture{closed_block_until(end)});
    for (const NodeRef node : filters) {
      Filter applied = std::get<Filter>(node->form);
      applied.subject = result;
      result = make(std::move(applied));
    }
    return result;
  }

  /// The block becomes a macro, which is passed as `caller`.
  NodeRef call_statement() {
    Macro caller = at("(") ? parameters() : Macro();
    const Call* written = std::get_if<Call>(&expression()->form);
    if (!written) unexpected("a call");
    Call call = *written;
    call.arguments.named.emplace_back("caller", macro(std::move(caller), "endcall"));
    return print(make(std::move(call)));
  }

  Macro parameters() {
    Macro macro;
    expect("(");
    comma_list(")", [&] {
      const std::string name = expect_name();
      macro.parameters.emplace_back(name, accept("=") ? expression() : nullptr);
    });
    return macro;
  }

  /// A macro takes `caller` or spare arguments only if its body mentions them.
  NodeRef macro(Macro macro, std::string_view end) {
    const Token* first = next_;
    macro.body = closed_block_until(end);
    const auto mentions = [&](std::string_view name) {
      return std::any_of(first, next_, [&](const Token& token) {
        return token.kind == Token::Name && token.text == name;
      });
    };
    macro.takes_varargs = mentions("varargs");
    macro.takes_kwargs = mentions("kwargs");
    macro.takes_caller = mentions("caller");
    return make(std::move(macro));
  }

  bool in_loop_ = false;
};

}  // namespace

Template::Template(std::string_view source) {
  const std::vector<Token> tokens = tokenize(source);
  body_ = Parser(tokens, nodes_).statements({});
}

}  // namespace snell::jinja
