// A dimension is an integer expression over a graph's symbols, such as 64 or 2 * w + 3.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace snell {

/// The upper bound of a symbol that has none.
inline constexpr int64_t unbounded = std::numeric_limits<int64_t>::max();

/// Kept in a canonical form, so `w + w == 2 * w`. Division and remainder round down.
class Dim {
 public:
  Dim() = default;
  template <std::integral T>
  Dim(T value) : offset_(static_cast<int64_t>(value)) {}

  /// The value, if it involves no symbol.
  std::optional<int64_t> constant() const { return sum_ ? std::nullopt : std::optional(offset_); }
  /// Bounds on the value, both included.
  int64_t min() const;
  int64_t max() const;
  std::string str() const;
  /// The names of the symbols in it.
  std::vector<std::string> symbols() const;

 private:
  friend struct DimAccess;
  struct Sum;
  std::shared_ptr<const Sum> sum_;
  int64_t offset_ = 0;
};

Dim operator+(const Dim& a, const Dim& b);
Dim operator-(const Dim& a, const Dim& b);
Dim operator-(const Dim& a);
Dim operator*(const Dim& a, const Dim& b);
Dim operator/(const Dim& a, const Dim& b);
Dim operator%(const Dim& a, const Dim& b);
/// Whether the two are the same expression, and so equal for every value of the symbols.
bool operator==(const Dim& a, const Dim& b);
Dim min(const Dim& a, const Dim& b);
Dim max(const Dim& a, const Dim& b);

using Shape = std::vector<Dim>;

/// The number of elements.
Dim numel(const Shape& shape);
/// "[rows, 64]"
std::string to_string(const Shape& shape);

}  // namespace snell
