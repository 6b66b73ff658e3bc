// Python's methods of strings, lists and dicts. As in transformers' sandbox, those that change
// their object are absent.
#include <unordered_set>

#include "jinja/builtins.hpp"
#include "jinja/operators.hpp"
#include "jinja/printing.hpp"
#include "unicode.hpp"

namespace snell::jinja {
namespace {

using std::string_view;
using Args = const Arguments&;

/// Python counts the four ASCII separators as white space too.
bool is_space(char32_t character) {
  return text::is_space(character) || (character >= 0x1C && character <= 0x1F);
}

bool is_not_space(char32_t character) { return !is_space(character); }

template <bool Left, bool Right>
Value strip(string_view self, Args args) {
  const auto [chars] = args.bind("chars");
  std::function<bool(char32_t)> drop = is_space;
  if (chars.is_given()) {
    const std::u32string listed = text::to_utf32(chars.string());
    drop = [set = std::unordered_set(listed.begin(), listed.end())](char32_t character) {
      return set.contains(character);
    };
  }
  if (Left) self = text::strip_left(self, drop);
  if (Right) self = text::strip_right(self, drop);
  return self;
}

void add_part(List& parts, string_view part) {
  check_size(sizeof(Value), parts.size());
  parts.push_back(part);
}

/// A negative `limit` is no limit.
List split_at(string_view self, string_view separator, int64_t limit) {
  if (separator.empty()) fail("the separator is empty");
  List parts;
  for (size_t end; std::ssize(parts) != limit &&
                   (end = text::find_text(self, separator)) != std::string::npos;) {
    add_part(parts, self.substr(0, end));
    self.remove_prefix(end + separator.size());
  }
  parts.push_back(self);
  return parts;
}

List split_words(string_view self, int64_t limit) {
  List words;
  while (!(self = text::strip_left(self, is_space)).empty()) {
    const string_view rest = std::ssize(words) == limit ? "" : text::strip_left(self, is_not_space);
    add_part(words, self.substr(0, self.size() - rest.size()));
    self = rest;
  }
  return words;
}

Value split(string_view self, Args args) {
  const auto [separator, maxsplit] = args.bind("sep", "maxsplit");
  const int64_t limit = maxsplit.or_else(-1).integer();
  return separator.is_given() ? split_at(self, separator.string(), limit)
                              : split_words(self, limit);
}

Value reversed(const Value& value) { return get_slice(value, {}, {}, -1); }

Value rsplit(string_view self, Args args) {
  auto [separator, maxsplit] = args.bind("sep", "maxsplit");
  if (separator.is_given()) separator = reversed(separator);
  List parts = reversed(split(reversed(self).string(), {{separator, maxsplit}})).list();
  for (Value& part : parts) part = reversed(part);
  return parts;
}

Value splitlines(string_view self, Args args) {
  constexpr std::u32string_view breaks = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  const auto [keepends] = args.bind("keepends");
  List lines;
  size_t start = 0;
  for (size_t next = 0; next < self.size();) {
    const size_t end = next;
    if (breaks.find(text::next_character(self, next)) == std::string::npos) continue;
    if (self.substr(end).starts_with("\r\n")) ++next;
    add_part(lines, self.substr(start, (keepends.truth() ? next : end) - start));
    start = next;
  }
  if (start < self.size()) lines.push_back(self.substr(start));
  return lines;
}

std::string join(string_view separator, const List& parts) {
  std::string result;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) result += separator;
    result += parts[i].string();
    check_size(result.size());
  }
  return result;
}

Value replace(string_view self, Args args) {
  const auto [old, replacement, count] = args.bind("old", "new", "count");
  const string_view pattern = old.string();
  std::string result;
  size_t done = 0;
  size_t from = 0;
  for (int64_t made = 0; made != count.or_else(-1).integer(); ++made) {
    const size_t found = text::find_text(self, pattern, from);
    if (found == std::string::npos) break;
    result.append(self.substr(done, found - done)).append(replacement.string());
    check_size(result.size());
    from = done = found + pattern.size();
    if (!pattern.empty()) continue;
    if (from == self.size()) break;
    text::next_character(self, from);
  }
  return result.append(self.substr(done));
}

template <bool AtStart>
Value has_affix(string_view self, Args args) {
  const auto [affix, start, end] = args.bind("affix", "start", "end");
  const bool is_whole = !start.is_given() && !end.is_given();
  const Value part = is_whole ? Value() : get_slice(self, start, end, {});
  if (!is_whole) self = part.string();
  return std::ranges::any_of(affix.is<List>() ? affix.list() : List{affix}, [&](const Value& one) {
    return AtStart ? self.starts_with(one.string()) : self.ends_with(one.string());
  });
}

template <bool AtStart>
Value remove_affix(string_view self, Args args) {
  if (!has_affix<AtStart>(self, args).truth()) return self;
  const size_t size = args.bind("affix")[0].string().size();
  return self.substr(AtStart ? size : 0, self.size() - size);
}

/// The index in characters, or -1.
template <bool FromLeft>
Value find(string_view self, Args args) {
  const auto [needle, start, end] = args.bind("sub", "start", "end");
  const Value part = get_slice(self, start, end, {});
  const size_t skipped = start.is_given() ? length_of(get_slice(self, {}, start, {})) : 0;
  if (needle.string().empty()) return skipped + (FromLeft ? 0 : length_of(part));
  const Arguments once{{needle, 1}};
  const Value sides = FromLeft ? split(part.string(), once) : rsplit(part.string(), once);
  if (sides.list().size() == 1) return -1;
  return skipped + length_of(sides.list()[0]);
}

template <bool FromLeft>
Value index(string_view self, Args args) {
  const Value position = find<FromLeft>(self, args);
  if (position.integer() < 0) fail("the substring was not found");
  return position;
}

template <bool FromLeft>
Value partition(string_view self, Args args) {
  const auto [separator] = args.bind("sep");
  const Arguments once{{separator.string(), 1}};
  List parts = (FromLeft ? split(self, once) : rsplit(self, once)).list();
  if (parts.size() == 2) return {{parts[0], separator, parts[1]}, ListKind::Tuple};
  return {FromLeft ? List{self, "", ""} : List{"", "", self}, ListKind::Tuple};
}

Value capitalize(string_view self, Args) {
  size_t first = 0;
  if (!self.empty()) text::next_character(self, first);
  return text::to_upper(self.substr(0, first)) + text::to_lower(self.substr(first));
}

bool has_case(string_view self) { return text::to_lower(self) != text::to_upper(self); }

Value title(string_view self, Args) {
  std::string result;
  bool in_word = false;
  for (const Value& character : items_of(self)) {
    result += in_word ? text::to_lower(character.string()) : text::to_upper(character.string());
    in_word = has_case(character.string());
  }
  return result;
}

template <bool (*... Kinds)(char32_t)>
Value consists_of(string_view self, Args) {
  const auto fits = [](char32_t character) { return (Kinds(character) || ...); };
  return !self.empty() && text::strip_left(self, fits).empty();
}

enum class Align { Left, Center, Right };

template <Align Where>
Value justify(string_view self, Args args) {
  const auto [width, fill] = args.bind("width", "fillchar");
  if (length_of(fill.or_else(" ")) != 1) fail("the fill must be one character");
  const int64_t length = text::count_characters(self);
  const int64_t gap = std::max(width.integer(), length) - length;
  const int64_t centered = gap / 2 + (gap & width.integer() & 1);
  const int64_t before = Where == Align::Left ? 0 : Where == Align::Right ? gap : centered;
  const auto padding = [&](int64_t count) {
    return apply_operator("*", fill.or_else(" ").string(), count).string();
  };
  return padding(before).append(self) + padding(gap - before);
}

const std::map<string_view, Value (*)(string_view, Args)> string_methods = {
    {"strip", strip<true, true>},
    {"lstrip", strip<true, false>},
    {"rstrip", strip<false, true>},
    {"split", split},
    {"rsplit", rsplit},
    {"splitlines", splitlines},
    {"partition", partition<true>},
    {"rpartition", partition<false>},
    {"replace", replace},
    {"startswith", has_affix<true>},
    {"endswith", has_affix<false>},
    {"removeprefix", remove_affix<true>},
    {"removesuffix", remove_affix<false>},
    {"find", find<true>},
    {"rfind", find<false>},
    {"index", index<true>},
    {"rindex", index<false>},
    {"capitalize", capitalize},
    {"title", title},
    {"ljust", justify<Align::Left>},
    {"center", justify<Align::Center>},
    {"rjust", justify<Align::Right>},
    {"isspace", consists_of<is_space>},
    {"isdigit", consists_of<text::is_digit>},
    {"isalpha", consists_of<text::is_letter>},
    {"isalnum", consists_of<text::is_letter, text::is_digit>},
    {"lower", [](string_view self, Args) -> Value { return text::to_lower(self); }},
    {"upper", [](string_view self, Args) -> Value { return text::to_upper(self); }},
    {"islower",
     [](string_view self, Args) -> Value {
       return has_case(self) && self == text::to_lower(self);
     }},
    {"isupper",
     [](string_view self, Args) -> Value {
       return has_case(self) && self == text::to_upper(self);
     }},
    {"join",
     [](string_view self, Args args) -> Value {
       return join(self, items_of(args.bind("items")[0]));
     }},
    {"count",
     [](string_view self, Args args) -> Value {
       const auto [needle] = args.bind("sub");
       if (needle.string().empty()) return text::count_characters(self) + 1;
       return split_at(self, needle.string(), -1).size() - 1;
     }},
};

const std::map<string_view, Value (*)(const List&, Args)> list_methods = {
    {"copy", [](const List& self, Args) -> Value { return self; }},
    {"count",
     [](const List& self, Args args) -> Value {
       return std::ranges::count_if(self, std::bind_front(equal, args.bind("item")[0]));
     }},
    {"index",
     [](const List& self, Args args) -> Value {
       const auto found = std::ranges::find_if(self, std::bind_front(equal, args.bind("item")[0]));
       if (found == self.end()) fail("the item is not in the list");
       return found - self.begin();
     }},
};

const std::map<string_view, Value (*)(const Dict&, Args)> dict_methods = {
    {"copy", [](const Dict& self, Args) -> Value { return self; }},
    {"items", [](const Dict& self, Args) -> Value { return pairs_of(self); }},
    {"keys", [](const Dict& self, Args) -> Value { return items_of(self); }},
    {"values",
     [](const Dict& self, Args) -> Value {
       List values;
       for (const auto& entry : self.entries()) values.push_back(entry.second);
       return values;
     }},
    {"get",
     [](const Dict& self, Args args) -> Value {
       const auto [key, fallback] = args.bind("key", "default");
       const Value* found = self.find(key);
       return found ? *found : fallback.or_else(None{});
     }},
};

Value bind_method(const auto& methods, string_view name, const Value& object, auto unwrap) {
  const auto entry = methods.find(name);
  if (entry == methods.end()) return {};
  const auto method = entry->second;
  return {[=](Args args) { return method((object.*unwrap)(), args); }, object};
}

/// A method of markup escapes the text that it puts in, and the text that it gives is markup.
Value call_on_markup(const Value& self, string_view name, Arguments args) {
  const bool inserts = name == "replace" || name == "ljust" || name == "center" || name == "rjust";
  if (inserts && !args.named.empty()) fail("'{}' takes no named arguments", name);
  if (inserts && args.positional.size() > 1) args.positional[1] = html(args.positional[1]);
  if (name == "join") {
    List parts = items_of(args.bind("items")[0]);
    for (Value& part : parts) part = html(part);
    args = {{Value(parts)}};
  }
  const Value result = string_methods.at(name)(self.string(), args);
  if (result.is<std::string>()) return Value::markup(result.string());
  if (!result.is<List>()) return result;
  List parts = result.list();
  for (Value& part : parts) part = Value::markup(part.string());
  return {std::move(parts), result.list_kind()};
}

}  // namespace

Value find_method(const Value& object, string_view name) {
  if (object.is<std::string>() && name == "format") {
    return {std::bind_front(format_braces, object), object};
  }
  if (object.is_markup() && string_methods.contains(name)) {
    return {std::bind_front(call_on_markup, object, std::string(name)), object};
  }
  if (object.is<std::string>()) return bind_method(string_methods, name, object, &Value::string);
  if (object.is<List>()) return bind_method(list_methods, name, object, &Value::list);
  if (object.is<Dict>()) return bind_method(dict_methods, name, object, &Value::dict);
  return {};
}

Value call_method(const Value& object, string_view name, const Arguments& arguments) {
  return find_method(object, name).function()(arguments);
}

}  // namespace snell::jinja
