// Ranks as a grid, and how a tensor lies on it.
#pragma once

#include <bit>

#include "analysis.hpp"

namespace snell::distributed {

/// A set of the mesh's dimensions, as bits. Micro-batches are one more dimension, whose places
/// follow each other in time on one rank.
using Dimensions = unsigned;
inline constexpr int most_dimensions = 3;
inline constexpr Dimensions in_time = 1 << most_dimensions;

struct Mesh {
  std::vector<int> sizes;
  int stages = 1;
  int micro_batches = 1;

  /// The ranks in a group, which are those that differ only across these dimensions.
  int members(Dimensions across) const {
    int count = 1;
    for (size_t d = 0; d < sizes.size(); d++) count *= across >> d & 1 ? sizes[d] : 1;
    return count;
  }
  int parts(Dimensions across) const {
    return members(across) * (across & in_time ? micro_batches : 1);
  }
  int stage_size() const { return members(~0U); }
  /// A rank's place in its group.
  int member(int rank, Dimensions across) const {
    int place = 0;
    for (size_t d = 0; d < sizes.size(); rank /= sizes[d++]) {
      if (across >> d & 1) place += rank % sizes[d] * members(across & ((1U << d) - 1));
    }
    return place;
  }
  /// For each rank, a number that only its group has.
  std::vector<int> groups(Dimensions across) const {
    std::vector<int> numbers(static_cast<size_t>(stages) * stage_size());
    for (int rank = 0; rank < std::ssize(numbers); rank++)
      numbers[rank] = rank / stage_size() * stage_size() + member(rank, ~across);
    return numbers;
  }
};

/// An axis or a loop, in parts. Each has the same number of units until they run out.
struct Cut {
  Dimensions across = 0;  ///< None if it is no cut.
  int axis = 0;
  const Units* units = nullptr;

  bool operator==(const Cut&) const = default;
  explicit operator bool() const { return across != 0; }
};

/// Cuts that share no axis and no dimension. A tensor is repeated across the other dimensions.
struct Layout {
  std::array<Cut, most_dimensions + 1> cuts;  ///< Each at its first dimension.

  bool operator==(const Layout&) const = default;
  bool has(const Cut& cut) const { return cuts[std::countr_zero(cut.across)] == cut; }
  Layout with(const Cut& cut) const { return replaced(cut.across, cut); }
  Layout without(const Cut& cut) const { return replaced(cut.across, {}); }
  Cut on(int axis) const {
    for (const Cut& cut : cuts) {
      if (cut && cut.axis == axis) return cut;
    }
    return {};
  }
  Dimensions across() const {
    Dimensions all = 0;
    for (const Cut& cut : cuts) all |= cut.across;
    return all;
  }
  /// `axis_for` gives each cut its new axis, or -1 to drop it.
  Layout mapped(const auto& axis_for) const {
    Layout result;
    for (size_t i = 0; i < cuts.size(); i++) {
      if (const int axis = cuts[i] ? axis_for(cuts[i]) : -1; axis >= 0)
        result.cuts[i] = {cuts[i].across, axis, cuts[i].units};
    }
    return result;
  }

 private:
  Layout replaced(Dimensions across, const Cut& cut) const {
    Layout result = *this;
    result.cuts[std::countr_zero(across)] = cut;
    return result;
  }
};

/// The last step on the way from one layout to another: the layout before it, and the cuts that it
/// undoes and makes. With both it is an exchange, and with only the second it is local.
struct Move {
  Layout from;
  Cut undone, made;
};
inline Move last_move(const Layout& home, const Layout& wanted) {
  for (const Cut& cut : wanted.cuts) {
    if (!cut || home.has(cut)) continue;
    const Cut& old = home.cuts[std::countr_zero(cut.across)];
    if (old.across == cut.across && !(cut.across & in_time) && !wanted.on(old.axis))
      return {wanted.with(old), old, cut};
    return {wanted.without(cut), {}, cut};
  }
  for (const Cut& cut : home.cuts) {
    if (cut && !wanted.has(cut)) return {wanted.with(cut), cut, {}};
  }
  return {home};
}

/// The part of an axis that a rank has in one micro-batch.
struct Span {
  Dim first, length;
  Dim longest;  ///< Of all the parts. Each starts at a multiple of this, unless it is empty.
};
inline Span span_of(const Dim& extent, const Dim& units, int part, int parts) {
  const Dim unit = extent == units ? 1 : extent / units, each = (units + (parts - 1)) / parts;
  const Dim count = part == 0 ? each : max(min(each, units - each * part), 0);
  return {min(each * part, max(units - 1, 0)) * unit, count * unit, each * unit};
}

}  // namespace snell::distributed
