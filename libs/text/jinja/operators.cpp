#include "jinja/operators.hpp"

#include <cmath>

#include "jinja/builtins.hpp"
#include "jinja/printing.hpp"
#include "unicode.hpp"

namespace snell::jinja {
namespace {

template <typename T>
bool both(const Value& left, const Value& right) {
  return left.is<T>() && right.is<T>();
}

[[noreturn]] void refuse(std::string_view op, const Value& left, const Value& right) {
  fail("cannot apply '{}' to {} and {}", op, left.defined().type_name(),
       right.defined().type_name());
}

Value real_arithmetic(std::string_view op, double left, double right) {
  if (op == "+") return left + right;
  if (op == "-") return left - right;
  if (op == "*") return left * right;
  if (op == "**") return std::pow(left, right);
  if (right == 0) fail("division by zero");
  if (op == "/") return left / right;
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == "%" ? remainder : std::round((left - remainder) / right);
}

/// Python's integers have no limit, so a result past 64 bits is an error and not a wrong number.
int64_t narrow(__int128 number) {
  if (number < INT64_MIN || number > INT64_MAX) fail("an integer does not fit in 64 bits");
  return static_cast<int64_t>(number);
}

int64_t power(__int128 base, int64_t exponent) {
  if (exponent == 0) return 1;
  const __int128 half = power(base, exponent / 2);
  return narrow(narrow(half * half) * (exponent % 2 ? base : 1));
}

Value integer_arithmetic(std::string_view op, __int128 left, __int128 right) {
  if (op == "+") return narrow(left + right);
  if (op == "-") return narrow(left - right);
  if (op == "*") return narrow(left * right);
  if (op == "**" && right >= 0) return power(left, right);
  if (op == "**" || op == "/" || right == 0) return real_arithmetic(op, left, right);
  const __int128 remainder = (left % right + right) % right;  // has the divisor's sign
  return narrow(op == "%" ? remainder : (left - remainder) / right);
}

template <typename Sequence>
Sequence repeated(const Sequence& sequence, int64_t times) {
  if (times <= 0 || sequence.empty()) return {};
  const Sequence half = repeated(sequence, times / 2);
  Sequence result = half;
  result.insert(result.end(), half.begin(), half.end());
  if (times % 2 == 1) result.insert(result.end(), sequence.begin(), sequence.end());
  return result;
}

Value repeat(const Value& value, int64_t times) {
  check_size(value.weight(), std::max<int64_t>(times, 0));
  if (value.is<std::string>()) return value.with_text(repeated(value.string(), times));
  return {repeated(value.list(), times), value.list_kind()};
}

Value arithmetic(std::string_view op, const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) {
    return integer_arithmetic(op, left.integer(), right.integer());
  }
  if (left.is_number() && right.is_number()) {
    return real_arithmetic(op, left.number(), right.number());
  }
  if (op == "+" && both<std::string>(left, right)) {
    if (left.is_markup() || right.is_markup()) return Value::markup(html(left) + html(right));
    return left.string() + right.string();
  }
  if (op == "+" && both<List>(left, right) && left.list_kind() == right.list_kind()) {
    List items = left.list();
    items.insert(items.end(), right.list().begin(), right.list().end());
    return {std::move(items), left.list_kind()};
  }
  if (op == "*" && right.is_integer()) return repeat(left, right.integer());
  if (op == "*" && left.is_integer()) return repeat(right, left.integer());
  if (op == "%" && left.is<std::string>()) return format_percent(left, right);
  refuse(op, left, right);
}

bool equal_dicts(const Dict& left, const Dict& right) {
  const auto is_in_right = [&](const Dict::Entry& entry) {
    const Value* other = right.find(entry.first);
    return other && equal(entry.second, *other);
  };
  return left.entries().size() == right.entries().size() &&
         std::ranges::all_of(left.entries(), is_in_right);
}

/// Undefined if there is none.
Value find_item(const Value& object, const Value& key) {
  if (object.is<Dict>() || object.is<Namespace>()) {
    const Value* found = (object.is<Dict>() ? object.dict() : object.attributes()).find(key);
    return found ? *found : Value();
  }
  if (object.is<Loop>() && key.is<std::string>()) return object.loop().attribute(key.string());
  if (!key.is_integer() || !(object.is<List>() || object.is<std::string>())) return {};
  const int64_t length = length_of(object);
  const int64_t index = key.integer() < 0 ? key.integer() + length : key.integer();
  if (index < 0 || index >= length) return {};
  if (object.is<List>()) return object.list()[index];
  size_t position = 0;
  for (int64_t i = 0; i < index; ++i) text::next_character(object.string(), position);
  const char32_t character = text::next_character(object.string(), position);
  return object.with_text(text::to_utf8({&character, 1}));
}

template <typename Sequence>
Sequence sliced(const Sequence& sequence, const Value& start, const Value& stop, int64_t step) {
  const int64_t length = std::ssize(sequence);
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = lowest + length;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (!bound.is_given()) return fallback;
    const int64_t index = bound.integer();
    return std::clamp(index < 0 ? index + length : index, lowest, highest);
  };
  const int64_t first = resolve(start, step > 0 ? lowest : highest);
  const int64_t end = resolve(stop, step > 0 ? highest : lowest);
  step = std::clamp(step, -length - 1, length + 1);  // so that the index cannot overflow

  Sequence result;
  for (int64_t i = first; step > 0 ? i < end : i > end; i += step) result.push_back(sequence[i]);
  return result;
}

}  // namespace

Value apply_operator(std::string_view op, const Value& left, const Value& right) {
  if (op == "~") return str(left) + str(right);
  if (op == "==") return equal(left, right);
  if (op == "!=") return !equal(left, right);
  if (op == "<") return less(left, right);
  if (op == ">") return less(right, left);
  if (op == "<=") return less(left, right) || equal(left, right);
  if (op == ">=") return less(right, left) || equal(left, right);
  if (op == "in") return contains(right, left);
  if (op == "not in") return !contains(right, left);
  return arithmetic(op, left, right);
}

bool equal(const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (both<LongInteger>(left, right))
    return left.long_integer().digits == right.long_integer().digits;
  if (both<std::string>(left, right)) return left.string() == right.string();
  if (both<List>(left, right)) {
    return left.list_kind() == right.list_kind() &&
           std::ranges::equal(left.list(), right.list(), equal);
  }
  if (both<Dict>(left, right)) return equal_dicts(left.dict(), right.dict());
  if (both<Namespace>(left, right)) return &left.attributes() == &right.attributes();
  if (both<Function>(left, right)) return &left.function() == &right.function();
  if (both<Generator>(left, right)) return &left.generator() == &right.generator();
  if (both<Loop>(left, right)) return &left.loop() == &right.loop();
  return both<None>(left, right) || both<Undefined>(left, right);
}

bool less(const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (both<std::string>(left, right)) return left.string() < right.string();
  if (!both<List>(left, right)) refuse("<", left, right);
  const auto [in_left, in_right] = std::ranges::mismatch(left.list(), right.list(), equal);
  if (in_right == right.list().end()) return false;
  return in_left == left.list().end() || less(*in_left, *in_right);
}

bool contains(const Value& container, const Value& item) {
  if (container.is<std::string>()) {
    return text::find_text(container.string(), item.string()) != std::string::npos;
  }
  if (container.is<Dict>()) return container.dict().find(item) != nullptr;
  for (const Reader next = reader_of(container); const std::optional<Value> other = next();) {
    if (equal(item, *other)) return true;
  }
  return false;
}

Reader reader_of(const Value& value) {
  return [value, at = size_t(0)]() mutable -> std::optional<Value> {
    if (value.is<Generator>()) return value.generator().next();
    if (value.is<List>()) {
      if (at < value.list().size()) return value.list()[at++];
    } else if (value.is<Dict>()) {
      if (at < value.dict().entries().size()) return value.dict().entries()[at++].first;
    } else if (value.is<std::string>()) {
      const size_t start = at;
      if (at == value.string().size()) return std::nullopt;
      text::next_character(value.string(), at);
      return value.string().substr(start, at - start);
    } else if (value.is_defined()) {
      fail("cannot iterate over {}", value.type_name());
    }
    return std::nullopt;
  };
}

List items_of(const Value& value) {
  if (value.is<List>()) return value.list();
  List items;
  size_t weight = 0;
  for (const Reader next = reader_of(value); std::optional<Value> item = next();) {
    check_size(weight += sizeof(Value) + item->weight());
    items.push_back(std::move(*item));
  }
  return items;
}

List pairs_of(const Dict& dict) {
  List pairs;
  for (const auto& [key, value] : dict.entries()) {
    pairs.emplace_back(List{key, value}, ListKind::Tuple);
  }
  return pairs;
}

size_t length_of(const Value& value) {
  if (value.is<std::string>()) return text::count_characters(value.string());
  if (value.is<List>()) return value.list().size();
  if (value.is<Dict>()) return value.dict().entries().size();
  if (value.is_defined()) fail("{} has no length", value.type_name());
  return 0;
}

Value get_attribute(const Value& object, const std::string& name) {
  const Value method = find_method(object, name);
  return method.is_defined() ? method : get_item(object, name);
}

Value get_item(const Value& object, const Value& key) {
  Value found = find_item(object.defined(), key);
  if (!found.is_defined() && key.is<std::string>()) found = find_method(object, key.string());
  return found.is_defined() ? found : Undefined{str(key)};
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.is_given() ? step.integer() : 1;
  if (stride == 0) fail("the step of a slice cannot be zero");
  if (object.is<std::string>()) {
    return object.with_text(
        text::to_utf8(sliced(text::to_utf32(object.string()), start, stop, stride)));
  }
  return {sliced(object.list(), start, stop, stride), object.list_kind()};
}

}  // namespace snell::jinja
