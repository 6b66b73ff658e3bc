#include "jinja/value.hpp"

#include "jinja/printing.hpp"
#include "unicode.hpp"

namespace snell::jinja {
namespace {

constexpr size_t max_bytes = 64 << 20;
constexpr int max_value_depth = 200;
constexpr size_t generator_bytes = 512;  // roughly, with what its reader holds

using Clock = std::chrono::steady_clock;
thread_local Clock::time_point deadline = Clock::time_point::max();
thread_local size_t held_bytes = 0;
thread_local int running_generators = 0;

}  // namespace

std::string identity_of(const Value& key) {
  if (key.is<std::string>()) return std::string("'").append(key.string());
  const bool is_list = key.is<List>() && key.list_kind() == ListKind::Plain;
  if (is_list || key.is<Dict>()) fail("a {} cannot be a key", key.type_name());
  if (key.is_integer()) return std::to_string(key.integer());
  return key.is<double>() ? fmt::format("{}", key.number()) : repr(key);
}

TimeLimit::TimeLimit(std::chrono::seconds limit) {
  deadline = Clock::now() + limit;
  held_bytes = 0;
}
TimeLimit::~TimeLimit() { deadline = Clock::time_point::max(); }

void check_time() {
  thread_local unsigned calls = 0;  // reading the clock costs more than most steps
  if (++calls % 16 == 0 && Clock::now() > deadline) fail("the template runs for too long");
}

void check_size(size_t bytes, size_t count) {
  check_time();
  if (bytes > 0 && count > max_bytes / bytes) {
    fail("a value or the output is larger than {} MiB", max_bytes >> 20);
  }
}

void check_held(size_t bytes) { check_size(held_bytes += bytes); }

std::optional<Value> Generator::next() const {
  check_time();
  // Through namespaces, a generator can reach itself or a chain of any length.
  if (is_running_) fail("a generator reads itself");
  if (running_generators == max_value_depth) {
    fail("generators are nested more than {} deep", max_value_depth);
  }
  struct Run {
    explicit Run(bool& flag) : flag(flag = true) { ++running_generators; }
    ~Run() {
      flag = false;
      --running_generators;
    }
    bool& flag;
  } const run(is_running_);
  return reader_();
}

Value::Value(Undefined undefined) {
  // The name may be any key that a template computes, and serves only in a message.
  std::string start = undefined.name.substr(0, 100);
  data_ = std::make_shared<const Undefined>(Undefined{text::take_text(start, /*at_end=*/false)});
}

Value::Value(std::string text) : weight_(text.size()) {
  check_size(text.size());
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value Value::markup(std::string text) {
  Value value(std::move(text));
  value.is_markup_ = true;
  return value;
}

Value Value::with_text(std::string text) const {
  return is_markup_ ? markup(std::move(text)) : Value(std::move(text));
}

Value::Value(LongInteger number) : weight_(number.digits.size()) {
  data_ = std::make_shared<const LongInteger>(std::move(number));
}

Value::Value(List items, ListKind kind) : list_kind_(kind) {
  for (const Value& item : items) add_part(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict entries) {
  for (const auto& [key, value] : entries.entries()) {
    add_part(key);
    add_part(value);
  }
  data_ = std::make_shared<const Dict>(std::move(entries));
}

Value::Value(Function function, const Value& captured)
    : data_(std::make_shared<const Function>(std::move(function))), depth_(captured.depth_ + 1) {
  if (depth_ > max_value_depth) fail("a value is nested more than {} deep", max_value_depth);
}

Value::Value(Generator generator, const Value& captured)
    : data_(std::make_shared<const Generator>(std::move(generator))),
      weight_(generator_bytes),
      depth_(captured.depth_ + 1) {
  if (depth_ > max_value_depth) fail("a value is nested more than {} deep", max_value_depth);
}

void Value::add_part(const Value& part) {
  weight_ += sizeof(Value) + part.weight_;
  check_size(weight_);
  depth_ = std::max<int>(depth_, part.depth_ + 1);
  if (depth_ > max_value_depth) fail("a value is nested more than {} deep", max_value_depth);
}

size_t Value::own_bytes() const {
  constexpr size_t overhead = 64;  // of the shared block
  const auto is_only_owner = [](const auto* stored) { return stored && stored->use_count() == 1; };
  if (is_only_owner(std::get_if<Stored<std::string>>(&data_))) return overhead + string().size();
  if (is_only_owner(std::get_if<Stored<Dict>>(&data_))) return overhead + dict().own_bytes();
  if (is_only_owner(std::get_if<Stored<Generator>>(&data_))) return generator_bytes;
  if (!is_only_owner(std::get_if<Stored<List>>(&data_))) return 0;
  size_t bytes = overhead;
  for (const Value& item : list()) bytes += sizeof(Value) + item.own_bytes();
  return bytes;
}

const Value& Value::defined() const {
  if (is_defined()) return *this;
  const auto& undefined = std::get<Stored<Undefined>>(data_);
  if (undefined) fail("'{}' is undefined", undefined->name);
  fail("a value or an argument is missing");
}

template <typename T>
const Value::Stored<T>& Value::expect(std::string_view wanted) const {
  if (!defined().is<T>()) fail("expected {}, but got {}", wanted, type_name());
  return std::get<Stored<T>>(data_);
}

int64_t Value::integer() const {
  return is<bool>() ? std::get<bool>(data_) : expect<int64_t>("an integer");
}
double Value::number() const { return is_integer() ? integer() : expect<double>("a number"); }
const LongInteger& Value::long_integer() const { return *expect<LongInteger>("a long integer"); }
const std::string& Value::string() const { return *expect<std::string>("a string"); }
const List& Value::list() const { return *expect<List>("a list"); }
const Dict& Value::dict() const { return *expect<Dict>("a dict"); }
const Function& Value::function() const { return *expect<Function>("a function"); }
const Generator& Value::generator() const { return *expect<Generator>("a generator"); }
const Loop& Value::loop() const { return *expect<Loop>("a loop"); }
Dict& Value::attributes() const { return *expect<Namespace>("a namespace").attributes; }

bool Value::truth() const {
  if (is_number()) return number() != 0;
  if (is<std::string>()) return !string().empty();
  if (is<List>()) return !list().empty();
  if (is<Dict>()) return !dict().entries().empty();
  return is_given();
}

std::string_view Value::type_name() const {
  constexpr std::string_view names[] = {"undefined",
                                        "none",
                                        "bool",
                                        "int",
                                        "float",
                                        "str",
                                        "list",
                                        "dict",
                                        "function",
                                        "namespace",
                                        "integer past 64 bits",
                                        "generator",
                                        "loop"};
  return list_kind_ == ListKind::Tuple ? "tuple" : names[data_.index()];
}

void Dict::set(const Value& key, Value value) {
  check_time();
  const auto [position, is_new] = positions_.try_emplace(identity_of(key), entries_.size());
  if (is_new) entries_.emplace_back(key, Value());
  entries_[position->second].second = std::move(value);
}

const Value* Dict::find(const Value& key) const {
  const auto position = positions_.find(identity_of(key));
  return position == positions_.end() ? nullptr : &entries_[position->second].second;
}

size_t Dict::own_bytes() const {
  size_t bytes = 0;
  for (const auto& [key, value] : entries_) {
    bytes += 2 * sizeof(Entry) + key.weight() + value.own_bytes();  // positions_ copies each key
  }
  return bytes;
}

List Arguments::bind_all(const std::vector<std::string_view>& names) const {
  if (positional.size() > names.size()) {
    fail("expected at most {} arguments, but got {}", names.size(), positional.size());
  }
  List values = positional;
  values.resize(names.size());
  for (const auto& [name, value] : named) {
    check_time();
    const size_t position = std::ranges::find(names, name) - names.begin();
    if (position == names.size()) fail("unexpected argument '{}'", name);
    if (position < positional.size()) fail("the argument '{}' is given twice", name);
    values[position] = value;
  }
  return values;
}

Arguments Arguments::after(size_t count) const {
  return {List(positional.begin() + std::min(count, positional.size()), positional.end()), named};
}

}  // namespace snell::jinja
