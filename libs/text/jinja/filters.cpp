// Jinja's filters, with transformers' own `tojson`.
#include <charconv>
#include <cmath>
#include <optional>
#include <set>

#include "formats/json.hpp"
#include "jinja/builtins.hpp"
#include "jinja/json.hpp"
#include "jinja/operators.hpp"
#include "jinja/printing.hpp"
#include "unicode.hpp"

namespace snell::jinja {
namespace {

using Args = const Arguments&;
using In = const Value&;

/// `reader` may keep the filter's subject and arguments alive, and nothing that is deeper.
Value generator(In value, Args args, Reader reader) {
  List captured = args.positional;
  for (const auto& named : args.named) captured.push_back(named.second);
  captured.push_back(value);
  return {Generator(std::move(reader)), std::ranges::max(captured, {}, &Value::depth)};
}

/// As text. Markup stays markup.
Value text_of(In value) { return value.is<std::string>() ? value : str(value); }

/// An indent is given as text or as a number of spaces.
std::string indent_from(In width) {
  if (width.is_markup()) fail("an indent that is 'safe' is not supported");
  return (width.is<std::string>() ? width : apply_operator("*", " ", width.integer())).string();
}

template <typename Number>
std::optional<Number> parse_number(In value, auto... base) {
  const Value stripped = call_method(value, "strip", {});
  std::string_view digits = stripped.string();
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number number;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number, base...);
  return error == std::errc() && end == digits.end() ? std::optional(number) : std::nullopt;
}

// Text

Value tojson(In value, Args args) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      args.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{
      .item_separator = ", ", .key_separator = ": ", .ensure_ascii = ensure_ascii.truth()};
  if (indent.is_given()) {
    style.indent = indent_from(indent);
    style.item_separator = ',';
  }
  if (separators.is_given()) {
    style.item_separator = get_item(separators, 0).string();
    style.key_separator = get_item(separators, 1).string();
  }
  return to_json(value, style, sort_keys.truth());
}

Value indent(In value, Args args) {
  const auto [width, first, blank] = args.bind("width", "first", "blank");
  const std::string margin = indent_from(width.or_else(4));
  const List lines = call_method(value.string() + "\n", "splitlines", {}).list();
  std::string result;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) result += '\n';
    if (i == 0 ? first.truth() : blank.truth() || lines[i].truth()) result += margin;
    result += lines[i].string();
    check_size(result.size());
  }
  return value.with_text(result);
}

Value replace(In value, Args args) {
  const auto [old, replacement, count] = args.bind("old", "new", "count");
  return call_method(str(value), "replace",
                     {{str(old), str(replacement), count.is_given() ? count : -1}});
}

/// Unlike Python's method, this does not start a word after an apostrophe or a digit.
Value title(In value, Args) {
  std::string result;
  bool in_word = false;
  for (const char32_t character : text::to_utf32(str(value))) {
    const std::string one = text::to_utf8({&character, 1});
    result += in_word ? text::to_lower(one) : text::to_upper(one);
    in_word = !text::is_space(character) && one.find_first_of("-({[<") == one.npos;
  }
  return result;
}

Value format(In value, Args args) {
  Dict named;
  for (const auto& [name, argument] : args.named) named.set(name, argument);
  const Value values = args.named.empty() ? Value(args.positional, ListKind::Tuple) : named;
  return format_percent(text_of(value), values);
}

Value truncate(In value, Args args) {
  const auto [length, killwords, end, leeway] = args.bind("length", "killwords", "end", "leeway");
  const Value limit = length.or_else(255);
  const Value ellipsis = end.or_else("...");
  if (less(limit, length_of(ellipsis))) fail("the end is longer than the length to truncate to");
  if (!less(apply_operator("+", limit, leeway.or_else(5)), length_of(value))) return value;
  Value kept = get_slice(value, {}, apply_operator("-", limit, length_of(ellipsis)), {});
  if (!killwords.truth()) kept = get_item(call_method(kept, "rsplit", {{" ", 1}}), 0);
  return apply_operator("+", kept, ellipsis);
}

Value wordcount(In value, Args) {
  size_t count = 0;
  bool in_word = false;
  for (const char32_t character : text::to_utf32(str(value))) {
    count += !in_word && text::is_word(character);
    in_word = text::is_word(character);
  }
  return count;
}

// Numbers

Value to_float(In value, Args args) {
  const auto [fallback] = args.bind("default");
  if (value.defined().is_number()) return value.number();
  if (value.is<LongInteger>()) return to_float(value.long_integer().digits, args);
  const auto number = value.is<std::string>() ? parse_number<double>(value) : std::nullopt;
  return number ? *number : fallback.or_else(0.0);
}

Value to_int(In value, Args args) {
  const auto [fallback, base] = args.bind("default", "base");
  if (value.is_integer()) return value.integer();
  if (value.is<LongInteger>()) return value;
  if (value.is<std::string>()) {
    const int radix = std::clamp<int64_t>(base.or_else(10).integer(), 2, 36);
    if (const auto number = parse_number<int64_t>(value, radix)) return *number;
  }
  const double number = to_float(value, {{std::nan("")}}).number();
  if (!std::isfinite(number)) return fallback.or_else(0);
  if (std::abs(number) >= 0x1p63) fail("an integer does not fit in 64 bits");
  return static_cast<int64_t>(number);
}

Value round(In value, Args args) {
  const auto [precision, method] = args.bind("precision", "method");
  const int digits = std::clamp<int64_t>(precision.or_else(0).integer(), -300, 300);
  const double scale = std::pow(10.0, digits);
  if (equal(method, "ceil")) return std::ceil(value.number() * scale) / scale;
  if (equal(method, "floor")) return std::floor(value.number() * scale) / scale;
  if (value.is_integer() && digits >= 0) return value.integer();
  // Printing rounds the exact value, where scaling first could tip it over.
  if (digits >= 0) return to_float(fmt::format("{:.{}f}", value.number(), digits), {});
  const double rounded = std::nearbyint(value.number() * scale) / scale;
  return value.is_integer() ? to_int(std::round(rounded), {}) : rounded;
}

// Sequences

/// Follows a path such as "function.name" or "0". Without a path, gives the item.
Value follow(Value item, In path) {
  check_time();
  if (!path.is_given()) return item;
  if (!path.is<std::string>()) return get_item(item, path);
  for (const Value& step : items_of(call_method(path, "split", {{"."}}))) {
    const auto index = parse_number<int64_t>(step);
    item = get_item(item, index ? *index : step);
  }
  return item;
}

/// What an item is sorted or told apart by.
Value key_of(In item, In attribute, In case_sensitive) {
  const Value key = follow(item, attribute);
  return key.is<std::string>() && !case_sensitive.truth() ? text::to_lower(key.string()) : key;
}

Value sort(In value, Args args) {
  const auto [reverse, case_sensitive, attribute] =
      args.bind("reverse", "case_sensitive", "attribute");
  std::vector<Dict::Entry> entries;
  size_t weight = 0;  // items can share a namespace, so their own weight is no bound
  for (const Value& item : items_of(value)) {
    entries.emplace_back(key_of(item, attribute, case_sensitive), item);
    check_size(weight += entries.back().first.weight());
  }
  const bool descending = reverse.truth();
  const auto before = [=](In a, In b) { return descending ? less(b, a) : less(a, b); };
  std::ranges::stable_sort(entries, before, &Dict::Entry::first);
  List sorted;
  for (const auto& entry : entries) sorted.push_back(entry.second);
  return sorted;
}

Value dictsort(In value, Args args) {
  const auto [case_sensitive, by, reverse] = args.bind("case_sensitive", "by", "reverse");
  return sort(Value(pairs_of(value.dict())),
              {{reverse, case_sensitive, equal(by, "value") ? 1 : 0}});
}

template <bool Largest>
Value extreme(In value, Args args) {
  const auto [case_sensitive, attribute] = args.bind("case_sensitive", "attribute");
  return get_item(sort(value, {{Largest, case_sensitive, attribute}}), 0);
}

Value unique(In value, Args args) {
  return generator(
      value, args, [args, next = reader_of(value), seen = std::set<std::string>()]() mutable {
        const auto [case_sensitive, attribute] = args.bind("case_sensitive", "attribute");
        std::optional<Value> item;
        while ((item = next())) {
          const auto [key, is_new] =
              seen.insert(identity_of(key_of(*item, attribute, case_sensitive)));
          if (!is_new) continue;
          check_held(2 * sizeof(Value) + key->size());
          break;
        }
        return item;
      });
}

Value join(In value, Args args) {
  const auto [separator, attribute] = args.bind("d", "attribute");
  List parts = items_of(value);
  size_t weight = 0;
  for (Value& part : parts) {
    part = str(follow(part, attribute));
    check_size(weight += part.weight());
  }
  return call_method(str(separator), "join", {{Value(parts)}});
}

Value sum(In value, Args args) {
  const auto [attribute, start] = args.bind("attribute", "start");
  Value total = start.or_else(0);
  for (const Value& item : items_of(value)) {
    total = apply_operator("+", total, follow(item, attribute));
  }
  return total;
}

Value map(In value, Args args) {
  const Reader next = reader_of(value.truth() ? value : Value());
  return generator(value, args, [=]() -> std::optional<Value> {
    const std::optional<Value> item = next();
    if (!item) return std::nullopt;
    if (!args.positional.empty())
      return apply_filter(args.positional[0].string(), *item, args.after(1));
    const auto [attribute, fallback] = args.bind("attribute", "default");
    const Value found = follow(*item, attribute.defined());
    return fallback.is_given() ? found.or_else(fallback) : found;
  });
}

template <bool Keep, bool ByAttribute>
Value select(In value, Args args) {
  if (ByAttribute && args.positional.empty()) fail("the attribute's name is missing");
  const Value path = ByAttribute ? args.positional[0] : Value();
  const auto passes = [path, test = args.after(ByAttribute ? 1 : 0)](In item) {
    const Value subject = follow(item, path);
    if (test.positional.empty()) return subject.truth();
    return apply_test(test.positional[0].string(), subject, test.after(1));
  };
  return generator(value, args, [passes, next = reader_of(value.truth() ? value : Value())] {
    std::optional<Value> item = next();
    while (item && passes(*item) != Keep) item = next();
    return item;
  });
}

/// As in Jinja, a row is given only once the first item of the next has been read.
Value batch(In value, Args args) {
  const auto [linecount, fill_with] = args.bind("linecount", "fill_with");
  const int64_t size = linecount.integer();
  if (size < 1) fail("a batch must hold at least one item");
  return generator(value, args,
                   [=, fill = fill_with, next = reader_of(value),
                    ahead = std::optional<Value>()]() mutable -> std::optional<Value> {
                     List row;
                     size_t weight = 0;
                     if (!ahead) ahead = next();
                     for (; ahead && std::ssize(row) < size; ahead = next()) {
                       check_size(weight += sizeof(Value) + ahead->weight());
                       row.push_back(*ahead);
                     }
                     if (row.empty()) return std::nullopt;
                     // The generator's depth must cover the item that it keeps.
                     if (ahead && ahead->depth() > value.depth())
                       fail("the items are nested too deeply for 'batch'");
                     const int64_t missing = fill.is_given() ? size - std::ssize(row) : 0;
                     return apply_operator("+", row, apply_operator("*", List{fill}, missing));
                   });
}

Value items(In value, Args args) {
  return generator(value, args, [value, next = reader_of(value)]() -> std::optional<Value> {
    if (!value.is_defined()) return std::nullopt;
    const Dict& dict = value.dict();
    const std::optional<Value> key = next();
    return key ? std::optional(Value({*key, *dict.find(*key)}, ListKind::Tuple)) : std::nullopt;
  });
}

/// Python reverses a generator into a list, and a list or a dict into a generator.
Value reverse(In value, Args args) {
  if (value.is<std::string>()) return get_slice(value, {}, {}, -1);
  if (value.is<Generator>()) return get_slice(items_of(value), {}, {}, -1);
  return generator(value, args, [value, left = length_of(value)]() mutable -> std::optional<Value> {
    if (left == 0) return std::nullopt;
    return value.is<Dict>() ? value.dict().entries()[--left].first : value.list()[--left];
  });
}

Value first(In value, Args) { return reader_of(value)().value_or(Undefined{"the first item"}); }

Value last(In value, Args) {
  if (value.is<Generator>()) fail("a generator has no last item: pass it through 'list'");
  const bool is_indexable = value.is<List>() || value.is<std::string>();
  return get_item(is_indexable ? value : items_of(value), -1);
}

Value with_default(In value, Args args) {
  const auto [fallback, boolean] = args.bind("default_value", "boolean");
  if (value.is_defined() && (value.truth() || !boolean.truth())) return value;
  return args.positional.empty() ? fallback.or_else("") : fallback;
}

Value length(In value, Args) { return length_of(value); }
Value escape(In value, Args) { return Value::markup(html(value)); }

const std::map<std::string_view, Value (*)(In, Args)> filters = {
    {"abs", [](In value, Args) { return apply_operator("*", value, value.number() < 0 ? -1 : 1); }},
    {"batch", batch},
    {"capitalize", [](In value, Args) { return call_method(text_of(value), "capitalize", {}); }},
    {"center",
     [](In value, Args args) {
       return call_method(text_of(value), "center", {{args.bind("width")[0].or_else(80)}});
     }},
    {"count", length},
    {"d", with_default},
    {"default", with_default},
    {"dictsort", dictsort},
    {"e", escape},
    {"escape", escape},
    {"first", first},
    {"float", to_float},
    {"format", format},
    {"indent", indent},
    {"int", to_int},
    {"items", items},
    {"join", join},
    {"last", last},
    {"length", length},
    {"list", [](In value, Args) { return Value(items_of(value)); }},
    {"lower", [](In value, Args) { return call_method(text_of(value), "lower", {}); }},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"replace", replace},
    {"reverse", reverse},
    {"round", round},
    {"safe", [](In value, Args) { return Value::markup(str(value)); }},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"string", [](In value, Args) { return text_of(value); }},
    {"sum", sum},
    {"title", title},
    {"tojson", tojson},
    {"trim", [](In value, Args args) { return call_method(text_of(value), "strip", args); }},
    {"truncate", truncate},
    {"unique", unique},
    {"upper", [](In value, Args) { return call_method(text_of(value), "upper", {}); }},
    {"wordcount", wordcount},
};

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (!has_filter(name)) fail("the filter '{}' is not supported", name);
  // `map` can name itself in each of its arguments, and would recurse once for each.
  if (name == "map" && arguments.positional.size() > 16) fail("'map' has too many arguments");
  return filters.at(name)(subject, arguments);
}

bool has_filter(std::string_view name) { return filters.contains(name); }

}  // namespace snell::jinja
