// Walks a template's tree.
#include <chrono>
#include <deque>
#include <utility>

#include "jinja/builtins.hpp"
#include "jinja/lexer.hpp"
#include "jinja/operators.hpp"
#include "jinja/printing.hpp"
#include "jinja/template.hpp"

namespace snell::jinja {
namespace {

constexpr int max_depth = 600;
constexpr size_t max_steps = 10'000'000;
constexpr size_t bytes_per_step = 128;  // making values is work too, so steps bound memory
constexpr size_t steps_per_scope = 20;
// Steps do not count every cost, such as searching one large value again and again.
constexpr std::chrono::seconds max_time{10};

/// Each round of a loop and each call of a macro has its own variables.
struct Scope {
  std::shared_ptr<Scope> parent;
  std::map<std::string, Value, std::less<>> variables;
};

/// Gives a variable another value until the end of the block.
template <typename T>
class Override {
 public:
  Override(T& variable, T value)
      : variable_(variable), saved_(std::exchange(variable, std::move(value))) {}
  ~Override() { variable_ = std::move(saved_); }

 private:
  T& variable_;
  T saved_;
};

/// Where a loop is among its items. As in Jinja, it reads an item no sooner than it has to: the
/// body may read the same generator, or change what the loop's condition depends on.
class LoopPosition {
 public:
  explicit LoopPosition(Reader next) : next_(std::move(next)) {}

  /// Moves to the next item and gives it, if there is one.
  std::optional<Value> advance() {
    if (!reads_ahead(1)) return std::nullopt;
    previous_ = std::exchange(current_, ahead_.front());
    ahead_.pop_front();
    ++index_;
    return current_;
  }

  Value attribute(const std::string& name) {
    if (name == "index") return index_ + 1;
    if (name == "index0") return index_;
    if (name == "first") return index_ == 0;
    if (name == "last") return !reads_ahead(1);
    if (name == "previtem") return previous_;
    if (name == "nextitem") return reads_ahead(1) ? ahead_.front() : Value();
    if (name == "length") return index_ + 1 + items_left();
    if (name == "revindex") return items_left() + 1;
    if (name == "revindex0") return items_left();
    if (name == "depth") return 1;
    if (name == "depth0") return 0;
    if (name != "cycle") return {};
    const auto cycle = [index = index_](const Arguments& arguments) {
      if (arguments.positional.empty()) fail("there is nothing to cycle through");
      return arguments.positional[index % arguments.positional.size()];
    };
    return {cycle, {}};
  }

 private:
  /// Whether this many items follow the current one.
  bool reads_ahead(size_t count) {
    for (std::optional<Value> item; ahead_.size() < count && (item = next_());)
      ahead_.push_back(*item);
    return ahead_.size() >= count;
  }

  size_t items_left() {
    reads_ahead(SIZE_MAX);
    return ahead_.size();
  }

  Reader next_;
  std::deque<Value> ahead_;
  Value previous_, current_;
  int64_t index_ = -1;
};

class Evaluator {
 public:
  std::string render(const Body& body, const Dict& variables) {
    define(global_functions(namespaces_));
    define(variables);
    try {
      run(body);
    } catch (const Error& error) {
      fail_at(line_, error.what());
    }
    return std::move(output_);
  }

 private:
  void define(const Dict& variables) {
    for (const auto& [name, value] : variables.entries()) scope_->variables[name.string()] = value;
  }

  Override<std::shared_ptr<Scope>> enter_scope(std::shared_ptr<Scope> parent) {
    spend(steps_per_scope);
    return {scope_, std::make_shared<Scope>(Scope{std::move(parent)})};
  }

  void spend(size_t steps) {
    steps_ += steps;
    if (steps_ > max_steps) fail("the template runs for too long");
    check_time();
  }

  Value charged(Value made) {
    spend(made.own_bytes() / bytes_per_step);
    return made;
  }

  /// A statement gives undefined. An error leaves `line_` at the innermost node.
  Value evaluate(NodeRef node) {
    if (!node) return {};
    const int outer_line = std::exchange(line_, node->line);
    const Override depth(depth_, depth_ + 1);
    if (depth_ > max_depth) fail("the template recurses too deeply");
    spend(1);
    Value result = std::visit([this](const auto& form) { return visit(form); }, node->form);
    line_ = outer_line;
    return result;
  }

  void run(const Body& body) {
    for (size_t i = 0; i < body.size() && jump_ == Jump::None; ++i) evaluate(body[i]);
  }

  Value capture(const Body& body) {
    const Override output(output_, std::string());
    run(body);
    return charged(std::move(output_));
  }

  Arguments evaluate(const ArgumentList& list) {
    Arguments arguments;
    for (NodeRef node : list.positional) arguments.positional.push_back(evaluate(node));
    if (list.spread_positional) {
      const Value spread = charged(items_of(evaluate(list.spread_positional)));
      std::ranges::copy(spread.list(), std::back_inserter(arguments.positional));
    }
    for (const auto& [name, node] : list.named) arguments.named.emplace_back(name, evaluate(node));
    if (list.spread_named) {
      const Value spread = evaluate(list.spread_named);
      spend(spread.dict().own_bytes() / bytes_per_step);
      for (const auto& [name, value] : spread.dict().entries()) {
        arguments.named.emplace_back(name.string(), value);
      }
    }
    return arguments;
  }

  void assign(NodeRef target, const Value& value) {
    line_ = target->line;
    if (const auto* variable = std::get_if<Variable>(&target->form)) {
      scope_->variables[variable->name] = value;
    } else if (const auto* attribute = std::get_if<Attribute>(&target->form)) {
      evaluate(attribute->object).attributes().set(attribute->name, value);
    } else {
      const auto& targets = std::get<ListOf>(target->form).items;
      const List items = items_of(value);
      if (items.size() != targets.size()) {
        fail("cannot unpack {} values into {} names", items.size(), targets.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(targets[i], items[i]);
    }
  }

  // Expressions

  Value visit(const Literal& node) { return node.value; }

  Value visit(const Variable& node) {
    for (const Scope* scope = scope_.get(); scope; scope = scope->parent.get()) {
      const auto found = scope->variables.find(node.name);
      if (found != scope->variables.end()) return found->second;
    }
    return Undefined{node.name};
  }

  Value visit(const ListOf& node) {
    List items;
    for (NodeRef item : node.items) items.push_back(evaluate(item));
    return {std::move(items), node.kind};
  }

  Value visit(const DictOf& node) {
    Dict dict;
    for (const auto& [key, value] : node.entries) {
      const Value name = evaluate(key);
      spend(name.weight() / bytes_per_step);
      dict.set(name, evaluate(value));
    }
    return dict;
  }

  Value visit(const Attribute& node) { return get_attribute(evaluate(node.object), node.name); }

  Value visit(const Item& node) {
    const Value object = evaluate(node.object);
    return get_item(object, evaluate(node.key));
  }

  Value visit(const Slice& node) {
    return charged(get_slice(evaluate(node.object), evaluate(node.start), evaluate(node.stop),
                             evaluate(node.step)));
  }

  Value visit(const Unary& node) {
    const Value operand = evaluate(node.operand);
    if (node.op == "not") return !operand.truth();
    if (!operand.defined().is_number()) {
      fail("cannot apply '{}' to {}", node.op, operand.type_name());
    }
    return apply_operator("*", operand, node.op == "-" ? -1 : 1);
  }

  Value visit(const Binary& node) {
    const Value left = evaluate(node.left);
    if (node.op == "and") return left.truth() ? evaluate(node.right) : left;
    if (node.op == "or") return left.truth() ? left : evaluate(node.right);
    return charged(apply_operator(node.op, left, evaluate(node.right)));
  }

  Value visit(const Conditional& node) {
    return evaluate(evaluate(node.condition).truth() ? node.then : node.otherwise);
  }

  Value visit(const Call& node) {
    const Value function = evaluate(node.function);
    return charged(function.function()(evaluate(node.arguments)));
  }

  Value visit(const Filter& node) {
    const Value subject = evaluate(node.subject);
    return charged(apply_filter(node.name, subject, evaluate(node.arguments)));
  }

  Value visit(const Test& node) {
    const Value subject = evaluate(node.subject);
    return apply_test(node.name, subject, evaluate(node.arguments));
  }

  Value visit(const Capture& node) {
    const auto scope = enter_scope(scope_);
    return capture(node.body);
  }

  /// The scope will hold the macro, so the macro must not hold the scope.
  Value visit(const Macro& node) {
    const auto body = [this, &node, home = std::weak_ptr(scope_)](const Arguments& arguments) {
      if (home.expired()) fail("a macro is called outside the block that defines it");
      const auto scope = enter_scope(home.lock());
      bind_parameters(node, arguments);
      return capture(node.body);
    };
    return {body, {}};
  }

  void bind_parameters(const Macro& macro, Arguments arguments) {
    std::vector<std::string_view> names;
    for (const auto& parameter : macro.parameters) names.push_back(parameter.first);
    if (macro.takes_caller) names.push_back("caller");
    const auto is_spare = [&](const auto& named) {
      check_time();
      return !std::ranges::count(names, named.first);
    };

    if (macro.takes_varargs) {
      const size_t kept = std::min(arguments.positional.size(), macro.parameters.size());
      scope_->variables["varargs"] = Value(arguments.after(kept).positional, ListKind::Tuple);
      arguments.positional.resize(kept);
    }
    if (macro.takes_kwargs) {
      Dict spare;
      for (const auto& named : arguments.named) {
        if (is_spare(named)) spare.set(named.first, named.second);
      }
      scope_->variables["kwargs"] = spare;
      std::erase_if(arguments.named, is_spare);
    }

    const List values = arguments.bind_all(names);
    if (macro.takes_caller) scope_->variables["caller"] = values.back();
    for (size_t i = 0; i < macro.parameters.size(); ++i) {
      const auto& [name, fallback] = macro.parameters[i];
      const bool is_passed = i < arguments.positional.size() || values[i].is_defined();
      const Value value = is_passed ? values[i] : fallback ? evaluate(fallback) : Undefined{name};
      scope_->variables[name] = value;
    }
  }

  // Statements

  Value visit(const Print& node) {
    const std::string text = str(evaluate(node.value));
    spend(text.size() / bytes_per_step);
    check_size(output_.size() + text.size());
    output_ += text;
    return {};
  }

  Value visit(const Set& node) {
    assign(node.target, evaluate(node.value));
    return {};
  }

  Value visit(const If& node) {
    for (const auto& [condition, body] : node.branches) {
      if (condition && !evaluate(condition).truth()) continue;
      run(body);
      break;
    }
    return {};
  }

  /// Those that pass the loop's condition.
  Reader loop_items(const For& node) {
    return [this, &node, home = scope_, next = reader_of(evaluate(node.items))] {
      line_ = node.items->line;
      std::optional<Value> item;
      while ((item = next())) {
        spend(1 + item->own_bytes() / bytes_per_step);
        if (!node.condition) break;
        const auto scope = enter_scope(home);
        assign(node.target, *item);
        if (evaluate(node.condition).truth()) break;
      }
      return item;
    };
  }

  Value visit(const For& node) {
    const auto position = std::make_shared<LoopPosition>(loop_items(node));
    // A namespace may keep the variable, which must not keep the items and the scope alive.
    const Value loop = Loop{[weak = std::weak_ptr(position)](const std::string& name) {
      if (weak.expired()) fail("'loop' is used after its loop has ended");
      return weak.lock()->attribute(name);
    }};
    // Jinja runs `else` unless some round reached the end of the body.
    bool completed_one = false;
    while (const std::optional<Value> item = position->advance()) {
      const auto scope = enter_scope(scope_);
      assign(node.target, *item);
      scope_->variables["loop"] = loop;
      run(node.body);
      completed_one |= jump_ == Jump::None;
      if (std::exchange(jump_, Jump::None) == Jump::Break) break;
    }
    if (!completed_one) {
      const auto scope = enter_scope(scope_);
      run(node.otherwise);
    }
    return {};
  }

  Value visit(const With& node) {
    List values;
    for (const Set& binding : node.bindings) values.push_back(evaluate(binding.value));
    const auto scope = enter_scope(scope_);
    for (size_t i = 0; i < values.size(); ++i) assign(node.bindings[i].target, values[i]);
    run(node.body);
    return {};
  }

  Value visit(Jump jump) {
    jump_ = jump;
    return {};
  }

  std::deque<Dict> namespaces_;
  std::shared_ptr<Scope> scope_ = std::make_shared<Scope>();
  std::string output_;
  Jump jump_ = Jump::None;  // a `break` or `continue` on its way to its loop
  int line_ = 1;
  int depth_ = 0;
  size_t steps_ = 0;
  const TimeLimit time_limit_{max_time};
};

}  // namespace

std::string Template::render(const Dict& variables) const {
  return Evaluator().render(body_, variables);
}

}  // namespace snell::jinja
