// The values of a template, which behave as Python's do.
//
// A value is cheap to copy, and immutable unless it is a namespace or a generator. Its size and
// depth are checked when it is made, so whatever walks one (printing, comparing, destroying) ends
// soon and within the stack.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <snell/error.hpp>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace snell::jinja {

/// Throws Error. The parser and the evaluator add the line.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

/// Fails if a value or the output would take `count` times `bytes` and that is too much, or if
/// time is up.
void check_size(size_t bytes, size_t count = 1);

/// Bounds the time of this thread's rendering while it lives. One call of a filter can take as long
/// as a nest of loops, so whatever repeats work calls `check_time`, or makes values, which does.
class TimeLimit {
 public:
  explicit TimeLimit(std::chrono::seconds limit);
  TimeLimit(const TimeLimit&) = delete;
  TimeLimit& operator=(const TimeLimit&) = delete;
  ~TimeLimit();
};
void check_time();
/// Counts bytes that a generator may hold until the rendering ends. Fails if they are too many.
void check_held(size_t bytes);

class Value;
class Dict;
struct Arguments;

/// Prints as nothing, is false and is empty. Any other use is an error that gives the name.
struct Undefined {
  std::string name;
};
struct None {};
/// An integer from JSON that does not fit 64 bits. It prints exactly, and arithmetic on it fails.
struct LongInteger {
  std::string digits;
};
using List = std::vector<Value>;
using Function = std::function<Value(const Arguments&)>;

/// Its attributes can change. The rendering owns it, so it can hold itself without leaking.
struct Namespace {
  Dict* attributes;
};

/// Each call gives the next item, or nothing once there are no more.
using Reader = std::function<std::optional<Value>()>;

/// What `select`, `map` and the like give. It computes an item when that is read, and all copies of
/// the value share one position. It is true even when empty, and has no length.
class Generator {
 public:
  explicit Generator(Reader reader) : reader_(std::move(reader)) {}
  std::optional<Value> next() const;

 private:
  Reader reader_;
  mutable bool is_running_ = false;
};

/// The variable `loop`. An attribute is computed when it is asked for, since some read ahead.
struct Loop {
  std::function<Value(const std::string&)> attribute;
};

enum class ListKind : uint8_t { Plain, Tuple };

class Value {
 public:
  Value() = default;
  Value(Undefined undefined);
  Value(None none) : data_(none) {}
  Value(bool flag) : data_(flag) {}
  template <std::integral Integer>
  Value(Integer number) : data_(static_cast<int64_t>(number)) {}
  Value(LongInteger number);
  Value(double number) : data_(number) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  /// Text that counts as HTML already. Other text that `+` joins to it is escaped.
  static Value markup(std::string text);
  /// `text`, which is markup if this value is.
  Value with_text(std::string text) const;
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, ListKind kind = ListKind::Plain);
  Value(Dict entries);
  Value(Namespace space) : data_(space) {}
  /// `captured` is the value that `function` keeps alive, if any.
  Value(Function function, const Value& captured);
  Value(Generator generator, const Value& captured);
  Value(Loop loop) : data_(std::make_shared<const Loop>(std::move(loop))) {}

  template <typename T>
  bool is() const {
    return std::holds_alternative<Stored<T>>(data_);
  }
  bool is_defined() const { return !is<Undefined>(); }
  bool is_given() const { return is_defined() && !is<None>(); }
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }

  // Each fails if the value is of another type.
  int64_t integer() const;
  double number() const;
  const LongInteger& long_integer() const;
  const std::string& string() const;
  const List& list() const;
  const Dict& dict() const;
  const Function& function() const;
  const Generator& generator() const;
  const Loop& loop() const;
  Dict& attributes() const;
  const Value& defined() const;

  Value or_else(const Value& fallback) const { return is_defined() ? *this : fallback; }
  ListKind list_kind() const { return list_kind_; }
  bool is_markup() const { return is_markup_; }
  bool truth() const;
  std::string_view type_name() const;

  /// Roughly the bytes it would take with nothing shared.
  size_t weight() const { return weight_; }
  int depth() const { return depth_; }
  /// Roughly the bytes that no other value shares: for a new value, what making it cost.
  size_t own_bytes() const;

 private:
  template <typename T>
  using Stored = std::conditional_t<std::is_arithmetic_v<T> || std::is_same_v<T, None> ||
                                        std::is_same_v<T, Namespace>,
                                    T, std::shared_ptr<const T>>;

  template <typename T>
  const Stored<T>& expect(std::string_view wanted) const;
  void add_part(const Value& part);

  std::variant<Stored<Undefined>, None, bool, int64_t, double, Stored<std::string>, Stored<List>,
               Stored<Dict>, Stored<Function>, Namespace, Stored<LongInteger>, Stored<Generator>,
               Stored<Loop>>
      data_;
  uint32_t weight_ = 0;
  uint16_t depth_ = 0;
  ListKind list_kind_ = ListKind::Plain;
  bool is_markup_ = false;
};

/// Equal keys, such as 1, 1.0 and true, give the same text. Fails for what cannot be a key.
std::string identity_of(const Value& key);

/// Keeps the order in which keys were first set.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  void set(const Value& key, Value value);
  const Value* find(const Value& key) const;
  const std::vector<Entry>& entries() const { return entries_; }
  size_t own_bytes() const;

 private:
  std::vector<Entry> entries_;
  std::map<std::string, size_t> positions_;
};

struct Arguments {
  List positional;
  std::vector<std::pair<std::string, Value>> named;

  /// The arguments for these parameters, by position or by name; undefined where left out.
  template <typename... Names>
  std::array<Value, sizeof...(Names)> bind(Names... names) const {
    std::array<Value, sizeof...(Names)> values;
    std::ranges::move(bind_all({names...}), values.begin());
    return values;
  }
  List bind_all(const std::vector<std::string_view>& names) const;

  /// The same without the first `count` positional arguments.
  Arguments after(size_t count) const;
};

}  // namespace snell::jinja
