#include "json_numbers.hpp"

#include <string>

namespace snell::constraint {
namespace {

constexpr Range minus_sign = {'-', '-'};
constexpr Range decimal_point = {'.', '.'};

struct Decimal {
  explicit Decimal(std::string_view text) {
    const size_t point = std::min(text.find('.'), text.size());
    const size_t start = text.starts_with('-') ? 1 : 0;
    whole = text.substr(start, point - start);
    fraction = text.substr(std::min(point + 1, text.size()));
    fraction = fraction.substr(0, fraction.find_last_not_of('0') + 1);
    is_negative = start == 1 && (whole != "0" || !fraction.empty());
  }

  std::string_view whole;
  std::string_view fraction;  ///< Without zeros at its end.
  bool is_negative;
};

int order_of(int64_t a, int64_t b) { return a < b ? -1 : a > b ? 1 : 0; }

}  // namespace

Dfa decimal_numbers(int whole_digits, bool with_fractions, Budget& budget) {
  constexpr int most_significant = 15, most_leading_zeros = 20;
  enum Phase : uint8_t { Start, Whole, AfterPoint, Fraction };
  struct Key {
    Phase phase = Start;
    bool is_signed_zero = false;  // So far.
    int significant = 0;
    int leading_zeros = 0;  // Of the fraction.

    auto operator<=>(const Key&) const = default;
  };
  return explore(Key(), budget, [&](const Key& key, const auto& edge) {
    const auto [phase, is_signed_zero, significant, leading_zeros] = key;
    if (phase == Start) {
      if (!is_signed_zero) edge(minus_sign, {Start, true});
      edge({'0', '0'}, {Whole, is_signed_zero});
      edge({'1', '9'}, {Whole, false, 1});
    } else if (phase == Whole) {
      if (with_fractions) edge(decimal_point, {AfterPoint, is_signed_zero, significant});
      if (significant > 0 && significant < whole_digits)
        edge({'0', '9'}, {Whole, false, significant + 1});
    } else if (significant == 0) {
      if (leading_zeros < most_leading_zeros)
        edge({'0', '0'}, {Fraction, is_signed_zero, 0, leading_zeros + 1});
      edge({'1', '9'}, {Fraction, false, 1});
    } else if (significant < most_significant) {
      edge({'0', '9'}, {Fraction, false, significant + 1});
    }
    return (phase == Whole || phase == Fraction) && !is_signed_zero;
  });
}

Dfa numbers_beyond(std::string_view bound, int side, bool with_bound, Budget& budget) {
  const Decimal limit(bound);
  struct Key {
    bool is_negative = false;
    bool in_fraction = false;
    int64_t digits = 0;  // Of this part, as far as they matter.
    int order = 0;       // Of those digits against the limit's.

    auto operator<=>(const Key&) const = default;
  };
  return explore(Key(), budget, [&](const Key& key, const auto& edge) {
    const std::string_view part = key.in_fraction ? limit.fraction : limit.whole;
    const int64_t size = std::ssize(part);
    // Between whole parts, the length decides first.
    const int order =
        key.in_fraction || key.digits == size ? key.order : order_of(key.digits, size);
    if (key == Key()) edge(minus_sign, {.is_negative = true});
    if (!key.in_fraction) edge(decimal_point, {key.is_negative, true, 0, order});
    for (char32_t digit = '0'; digit <= '9'; digit++) {
      const int own = order_of(digit, key.digits < size ? part[key.digits] : '0');
      edge({digit, digit}, {key.is_negative, key.in_fraction, std::min(key.digits + 1, size + 1),
                            key.order != 0 ? key.order : own});
    }
    const bool stops_short = (key.in_fraction ? key.digits : 0) < std::ssize(limit.fraction);
    const int of_magnitudes = order == 0 && stops_short ? -1 : order;
    const int of_values =
        (key.is_negative ? -1 : 1) * (key.is_negative == limit.is_negative ? of_magnitudes : 1);
    return of_values == side || (of_values == 0 && with_bound);
  });
}

Dfa multiples_of(std::string_view factor, Budget& budget) {
  // Both numbers are scaled by a power of ten that makes the factor whole.
  const Decimal decimal(factor);
  std::string digits = std::string(decimal.whole).append(decimal.fraction);
  digits.erase(0, digits.find_first_not_of('0'));
  if (digits.size() > 9) throw Error("a factor of more than 9 digits cannot be enforced");
  const int64_t modulus = std::stoll(digits), scale = std::ssize(decimal.fraction);
  using Key = std::pair<int64_t, int64_t>;  // The remainder, and the fraction's digits or else -1.
  return explore(Key(0, -1), budget, [&](Key key, const auto& edge) {
    auto [remainder, places] = key;
    if (key == Key(0, -1)) edge(minus_sign, key);
    if (places < 0) edge(decimal_point, {remainder, 0});
    if (places == scale) edge({'0', '0'}, key);
    for (char32_t digit = '0'; digit <= '9' && places < scale; digit++) {
      edge({digit, digit},
           {(10 * remainder + digit - '0') % modulus, places < 0 ? -1 : places + 1});
    }
    for (int64_t i = std::max<int64_t>(places, 0); i < scale; i++)
      remainder = 10 * remainder % modulus;
    return remainder == 0;
  });
}

}  // namespace snell::constraint
