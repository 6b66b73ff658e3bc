#include "schema_scalars.hpp"

#include <fmt/core.h>

#include <charconv>

#include "json_numbers.hpp"
#include "regex.hpp"
#include "text/unicode.hpp"

namespace snell::constraint {
namespace {

/// Each takes the usual forms of its format, and nothing that the format forbids.
std::map<std::string, std::string> format_patterns() {
  const std::string leap_year =
      R"(([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00))";
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)" +
      leap_year + "-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string hours = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string label = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*";
  const std::string domain = "(" + label + R"(\.)+[A-Za-z]{2,})";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string url_part = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*)";
  const std::string hex = "[0-9A-Fa-f]";
  const auto groups = [&](int least, int most) {
    if (most == 0) return std::string();
    return fmt::format("({0}{{1,4}}(:{0}{{1,4}}){{{1},{2}}}){3}", hex, std::max(least - 1, 0),
                       most - 1, least == 0 ? "?" : "");
  };
  std::string ipv6 = groups(8, 8);
  for (int left = 0; left < 8; left++)
    ipv6 += "|" + groups(left, left) + "::" + groups(0, 7 - left);
  const auto uuid = [&](const std::string& version, const std::string& variant) {
    return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", hex, version,
                       variant);
  };
  return {{"date", date},
          {"time", time},
          {"date-time", date + "T" + time},
          {"duration",
           R"(P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + hours + ")?|" + hours + ")"},
          {"email", R"((?=[^@]{1,64}@.{1,63}$)[\w+'-]+(\.[\w+'-]+)*@)" + domain},
          {"hostname", "(?=.{1,63}$)" + label + R"((\.)" + label + ")*"},
          {"ipv4", octet + R"((\.)" + octet + "){3}"},
          {"ipv6", ipv6},
          {"uri", "[a-z][a-z0-9+.-]{0,15}://(" + domain + R"(|localhost)(:[1-9]\d{0,3})?([/?])" +
                      url_part + ")?(#" + url_part + ")?"},
          {"uuid", uuid(hex, hex)},
          {"uuid4", uuid("4", "[89ABab]")}};
}

std::string decimal_text(const Json& number) {
  if (!number.is_number_float()) return number.dump();
  const double value = number.get<double>();
  if (value == 0) return "0";
  char digits[400];  // The longest double has 309 digits before its point, or 324 after it.
  return {digits, std::to_chars(digits, std::end(digits), value, std::chars_format::fixed).ptr};
}

}  // namespace

const Dfa& SchemaScalars::pattern(const std::string& pattern, const Json& owner) {
  budget_.spend(1 + pattern.size() / 16);
  if (const auto known = patterns_.find(pattern); known != patterns_.end()) return known->second;
  try {
    Dfa matches = partial_matches(pattern, budget_);
    return patterns_[pattern] = std::move(matches);
  } catch (const Error& error) {
    document_.refuse(owner, error.what());
  }
}

Dfa SchemaScalars::contents(const Demands& schemas) {
  static const std::map<std::string, std::string> formats = format_patterns();
  Dfa all = any_text(document_.least(schemas, "minLength"), budget_);
  for (const Demand& each : document_.find(schemas, "pattern")) {
    all = intersection(all, pattern(document_.string(*each), *each), budget_);
  }
  for (const Demand& each : document_.find(schemas, "format")) {
    const auto format = formats.find(document_.string(*each));
    if (format == formats.end() || each.is_rival) continue;
    Dfa both = intersection(all, pattern("^(" + format->second + ")$", *each), budget_);
    // A format is only an annotation, so a pattern wins over it, as zod's for a time must.
    if (!both.is_empty()) all = std::move(both);
  }
  return all;
}

const Node* SchemaScalars::string(const Demands& schemas) {
  std::string key;
  for (const char* keyword : {"minLength", "maxLength", "pattern", "format"}) {
    for (const Demand& value : document_.find(schemas, keyword)) {
      key += fmt::format("{} {} {} ", keyword, value->dump(), value.is_rival);
    }
  }
  budget_.spend(key.size() / 8);
  const Node*& known = strings_[key];
  if (!known) known = quoted(contents(schemas), document_.most(schemas, "maxLength"));
  return known;
}

std::vector<SchemaScalars::Limit> SchemaScalars::limits_of(const Demands& schemas) {
  std::vector<Limit> limits;
  const auto add = [&](const Json& number, int side, bool with_bound) {
    if (!number.is_number()) document_.refuse(number, "it must be a number");
    if (side == 0 && number.get<double>() <= 0) document_.refuse(number, "it must be above 0");
    const Limit& limit = limits.emplace_back(Limit{side, with_bound, decimal_text(number)});
    budget_.spend(4 + limit.decimal.size() / 8);
    if (limits_.contains(limit)) return;
    try {
      limits_.emplace(limit, side == 0 ? multiples_of(limit.decimal, budget_)
                                       : numbers_beyond(limit.decimal, side, with_bound, budget_));
    } catch (const Error& error) {
      document_.refuse(number, error.what());
    }
  };
  for (const Demand& schema : schemas) {
    for (const int side : {1, -1}) {
      const Json* bound = document_.find(*schema, side == 1 ? "minimum" : "maximum");
      const Json* exclusive =
          document_.find(*schema, side == 1 ? "exclusiveMinimum" : "exclusiveMaximum");
      // In draft 4 and OpenAPI 3.0 it is a flag on the bound.
      const bool is_flag = exclusive && exclusive->is_boolean();
      if (bound) add(*bound, side, !(is_flag && exclusive->get<bool>()));
      if (exclusive && !is_flag) add(*exclusive, side, false);
    }
  }
  for (const Demand& factor : document_.find(schemas, "multipleOf")) add(*factor, 0, false);
  return limits;
}

const Node* SchemaScalars::number(const Demands& schemas, bool with_fractions) {
  const std::vector<Limit> limits = limits_of(schemas);
  const Node*& known = numbers_[{limits, with_fractions}];
  if (known) return known;
  if (limits.empty() && with_fractions) {
    const char* any = R"(-?(0|[1-9]\d{0,19})(\.\d{1,20})?([eE][+-]?\d{1,2})?)";
    return known = escaping_.automaton(whole_matches(any, budget_));
  }
  size_t whole_digits = 20;
  for (const auto& [side, with_bound, decimal] : limits) {
    const bool keeps_from_zero = side == (decimal.starts_with('-') ? -1 : 1);
    if (keeps_from_zero)
      whole_digits = std::max(whole_digits, std::min(decimal.find('.'), decimal.size()) + 1);
  }
  Dfa all = decimal_numbers(static_cast<int>(whole_digits), with_fractions, budget_);
  for (const Limit& limit : limits) all = intersection(all, limits_.at(limit), budget_);
  return known = escaping_.automaton(all);
}

bool SchemaScalars::allows(const Demands& schemas, const Json& value) {
  if (value.is_number()) {
    return std::ranges::all_of(limits_of(schemas), [&](const Limit& limit) {
      return limits_.at(limit).accepts(decimal_text(value));
    });
  }
  const std::string& content = document_.string(value);
  budget_.spend(content.size() / 8);
  const auto length = static_cast<int64_t>(text::count_characters(content));
  const auto matches = [&](const Demand& each) {
    budget_.spend(content.size() / 4);
    return pattern(document_.string(*each), *each).accepts(content);
  };
  return length >= document_.least(schemas, "minLength") &&
         length <= document_.most(schemas, "maxLength") &&
         std::ranges::all_of(document_.find(schemas, "pattern"), matches);
}

}  // namespace snell::constraint
