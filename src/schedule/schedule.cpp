#include "schedule/schedule.hpp"

#include <charconv>
#include <numeric>

namespace snell {
namespace {

constexpr int max_digit = 4096;
/// Past this, compiling takes seconds and the code leaves the instruction cache.
constexpr double max_statements = 8000;

std::string name_of(const Nest& nest, size_t axis) {
  return fmt::format("{}{}", nest.axes[axis].folded ? 'k' : 'i', axis);
}

const char* check_digits(const Nest::Axis& axis, const Digits& digits, const Target& target) {
  for (const auto place : Digits::places) {
    if (digits.*place < 1 || digits.*place > max_digit) return "a digit is out of range";
  }
  if (axis.ordered && digits != Digits()) return "an ordered axis is split";
  if (axis.folded && digits.serial > 1) return "a fold's loop takes what the other digits leave";
  if (target.lanes % digits.lanes != 0) return "the lanes do not divide a warp";
  if (target.lanes_are_threads) return nullptr;
  const bool fits = digits.vector == 1 && (digits.lanes == 1 || digits.lanes == target.lanes);
  return fits ? nullptr : "a SIMD register holds adjacent elements of one axis";
}

double shared_bytes(const Nest& nest, const Schedule& schedule) {
  double bytes = 0;
  for (const auto& [hash, fold] : nest.folds) {
    for (size_t k = 0; k < fold.members.size(); k++) {
      const Nest::Member& member = fold.members[k];
      if (member.deferred || places(schedule, member.over, &Digits::warps) == 1) continue;
      const double threads = places(schedule, member.span.spread, &Digits::warps) *
                             places(schedule, member.span.spread & ~member.over, &Digits::lanes);
      bytes += points(schedule, member.span.tile) *
               (threads * static_cast<double>(size_of(fold.loop.members[k]->type)) + 16);
    }
  }
  return bytes;
}

}  // namespace

Layout lay_out(const Nest& nest, const Schedule& schedule, const Target& target) {
  Layout layout{.strides = std::vector<Layout::Strides>(schedule.size())};
  const auto refuse = [&](const char* problem) {
    layout.problem = problem;
    return std::move(layout);
  };
  Axes placed = 0;
  for (const int axis : nest.lane_order) {
    const Digits& digits = schedule[axis];
    if (const char* problem = check_digits(nest.axes[axis], digits, target)) return refuse(problem);
    if (digits.lanes == 1 && digits.warps == 1) continue;
    auto& [lane, warp] = layout.strides[axis];
    for_each_axis(placed & nest.axes[axis].meets, [&](int other) {
      if (digits.lanes > 1)
        lane = std::max(lane, layout.strides[other].lane * schedule[other].lanes);
      if (digits.warps > 1)
        warp = std::lcm(warp, layout.strides[other].warp * schedule[other].warps);
    });
    placed |= only(axis);
    layout.warps = std::lcm(layout.warps, warp * digits.warps);
    if (lane * digits.lanes > target.lanes) return refuse("it needs more lanes than a warp has");
    if (layout.warps > target.max_warps) return refuse("it needs more warps than a job may have");
  }
  double unrolled = 0;
  for (const auto& [span, cost] : nest.work) {
    const double count = points(schedule, span.tile);
    layout.statements += count * (cost + 1);
    unrolled += (count - 1) * (cost + 1);
  }
  if (unrolled > max_statements) return refuse("it unrolls to too much code");
  // The rest is kept for agreeing on the loops' bounds.
  constexpr double reserved = 8192;
  layout.shared_bytes = layout.warps > 1 ? shared_bytes(nest, schedule) : 0;
  if (layout.shared_bytes > std::max(target.shared_bytes - reserved, 0.0))
    return refuse("it needs too much shared memory");
  return layout;
}

std::string to_string(const Nest& nest, const Schedule& schedule) {
  std::vector<std::string> words;
  for (size_t axis = 0; axis < schedule.size(); axis++) {
    std::string digits;
    for (size_t i = 0; i < Digits::places.size(); i++) {
      const int size = schedule[axis].*Digits::places[i];
      if (size > 1) digits += fmt::format("{}{}", Digits::letters[i], size);
    }
    if (!digits.empty()) words.push_back(name_of(nest, axis) + ":" + digits);
  }
  return words.empty() ? "-" : join(words, " ");
}

std::optional<Schedule> parse_schedule(const Nest& nest, std::string_view text) {
  Schedule schedule(nest.axes.size());
  std::string_view rest = text;
  const auto take = [&](const std::string& prefix) {
    const bool found = rest.starts_with(prefix);
    if (found) rest.remove_prefix(prefix.size());
    return found;
  };
  for (size_t axis = 0; axis < schedule.size(); axis++) {
    if (!take(name_of(nest, axis) + ":")) continue;
    for (size_t i = 0; i < Digits::places.size(); i++) {
      if (take({Digits::letters[i]}))
        rest.remove_prefix(
            std::from_chars(rest.begin(), rest.end(), schedule[axis].*Digits::places[i]).ptr -
            rest.begin());
    }
    take(" ");
  }
  return to_string(nest, schedule) == text ? std::optional(schedule) : std::nullopt;
}

}  // namespace snell
