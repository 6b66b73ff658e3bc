// How much memory one load or store touches, and how well a warp's lanes share it.
#pragma once

#include <algorithm>
#include <cmath>

#include "schedule/schedule.hpp"

namespace snell {

/// How many blocks of `granule` bytes hold the elements that `extent(axis)` gives the count and the
/// spacing of.
template <class Extent>
double blocks(const Nest::Access& access, double run, double granule, const Extent& extent) {
  double count = 1, last_step = 0, last_elements = 1;
  for (const auto& [stride, axis] : access.strides) {
    const auto [elements, spacing] = extent(axis);
    const double step = stride * spacing * access.element_bytes;
    if (step <= std::max(run, granule)) {
      run += (elements - 1) * step;
    } else if (step == last_step && !has(access.looked_up, axis)) {
      // Two axes with one stride, such as a window's tap and its position, cover the same rows.
      count *= (last_elements + elements - 1) / last_elements;
      last_elements += elements - 1;
    } else {
      count *= elements;
      std::tie(last_step, last_elements) = std::pair(step, elements);
    }
  }
  return count * std::ceil(run / granule);
}

/// The cycles that shared memory takes to give `bytes` to each lane of a warp. It serves one row of
/// its banks in a cycle, to a group of lanes that would fill the row, or to twice as many if they
/// read in pairs. Different places in one bank take turns.
template <class FirstByte>
int shared_cycles(int bytes, int lanes, const FirstByte& first_byte) {
  constexpr int row_bytes = 128;
  const bool in_pairs = first_byte(0) == first_byte(1) || first_byte(0) == first_byte(2);
  const int group = std::min(lanes, row_bytes / bytes * (in_pairs ? 2 : 1));
  std::array<int, row_bytes> places{}, turns{};
  int count = 0;
  for (int lane = 0; lane < group; lane++) {
    const int place = first_byte(lane);
    if (std::ranges::count(std::span(places).first(count), place) > 0) continue;
    places[count++] = place;
    turns[place % row_bytes / bytes]++;
  }
  return lanes / group * std::ranges::max(turns);
}

/// How many times longer a GPU takes for a store than if each instruction wrote whole sectors of 32
/// bytes. On an H200 a part of a sector takes 1.8 times as long as a whole one.
template <class LaneStride>
double cost_of_sectors(const Nest::Access& store, const Tiling& digits, int width, int lanes,
                       const LaneStride& lane_stride) {
  constexpr int64_t sector = 32, samples = 2;
  constexpr double partial_cost = 1.8;
  const auto element = static_cast<int64_t>(store.element_bytes);
  double cost = 0, written = 0;
  bool has_partial = false;
  std::vector<int64_t> starts(lanes);
  for (int64_t sample = 1; sample <= samples; sample++) {
    std::ranges::fill(starts, store.offsets[last_axis(store.span.tile)][0]);
    for_each_axis(store.span.tile, [&](int axis) {
      const std::vector<int64_t>& offsets = store.offsets[axis];
      const Digits& own = digits[axis];
      const int stride = own.lanes > 1 ? lane_stride(axis) : lanes;
      const int64_t within = width > 1 && has(store.contiguous, axis) ? 0 : sample % own.vector;
      for (int digit = 0; digit < own.lanes; digit++) {
        const int64_t place = (sample * own.lanes + digit) * own.vector + within;
        const int64_t offset = offsets[place % std::ssize(offsets)] - offsets[0];
        for (int first = digit * stride; first < lanes; first += own.lanes * stride) {
          for (int lane = first; lane < std::min(first + stride, lanes); lane++)
            starts[lane] += offset;
        }
      }
    });
    std::ranges::sort(starts);
    const auto end = std::unique(starts.begin(), starts.end());
    for (auto from = starts.begin(), to = from; from != end; from = to) {
      while (to != end && *to * element / sector == *from * element / sector) ++to;
      const int64_t bytes = (to - from) * width * element;
      has_partial |= bytes < sector;
      cost += bytes < sector ? partial_cost * sector : static_cast<double>(bytes);
      written += static_cast<double>(bytes);
    }
  }
  return std::max(cost / written, has_partial ? partial_cost : 1);
}

/// The bytes that the access touches over the whole nest, in blocks of `granule` bytes.
double touched_bytes(const Nest& nest, const Nest::Access& access, double granule);
/// The same, if no two of its lookups find one place.
double covered_bytes(const Nest& nest, const Nest::Access& access, double granule);
/// The bytes that the nest reads and writes, each counted once.
double touched_bytes(const Nest& nest);

}  // namespace snell
