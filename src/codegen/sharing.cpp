// Which parts may share a launch, and how many of the units each persistent one then has.
#include <algorithm>
#include <cmath>

#include "codegen/source.hpp"

namespace snell {
namespace {

/// A persistent part's tiles count as jobs.
double typical_jobs(const TileProgram& program) {
  double jobs = 1;
  for (const int id : program.nest.job_order) {
    const Nest::Axis& axis = program.nest.axes[id];
    const int64_t each = program.schedule[id].tile() * program.schedule[id].serial;
    const int64_t count = axis.ordered ? 1 : (axis.length + each - 1) / each;
    jobs *= static_cast<double>(count);
  }
  return jobs;
}

/// What the rings bring for one tile.
double bytes_of_tile(const TileProgram& program) {
  double bytes = 0;
  for (const Layout::Buffer& buffer : program.layout.buffers) {
    const int64_t steps = buffer.loop < 0 ? 1
                                          : program.nest.axes[buffer.loop].length /
                                                program.schedule[buffer.loop].tile();
    bytes += static_cast<double>(buffer.slot_bytes * std::max<int64_t>(steps, 1)) / buffer.period;
  }
  return bytes;
}

/// The part is held to the registers of the widest, since a launch has only one such limit.
bool fits_beside_rings(const TileProgram& program, const Layout& widest) {
  constexpr double other_registers = 96;
  const Layout& layout = program.layout;
  return layout.has_rings() && program.schedule.persistent && !program.schedule.doubled &&
         !layout.gathers() &&
         (layout.warps == widest.warps ||
          program.state_registers + other_registers <= widest.registers);
}

/// A launch's arguments may take 4 KB. A copy engine's map takes 128 bytes of them.
bool has_room_for_maps(const std::vector<Part>& parts) {
  constexpr ptrdiff_t most_maps = 24;
  ptrdiff_t maps = 0;
  for (const Part& part : parts)
    maps += std::ranges::count(part.program.layout.buffers, Layout::Mover::Engine,
                               &Layout::Buffer::mover);
  return maps <= most_maps;
}

}  // namespace

const Layout& widest_layout(const std::vector<Part>& parts) {
  const auto warps = [](const Part& part) { return part.program.layout.warps; };
  return std::ranges::max_element(parts, {}, warps)->program.layout;
}

bool can_share_launch(const std::vector<Part>& parts, const Target& target) {
  constexpr double most_waves = 2;
  if (!has_room_for_maps(parts)) return false;
  const Layout& widest = widest_layout(parts);
  return std::ranges::all_of(parts, [&](const Part& part) {
    const Layout& layout = part.program.layout;
    if (widest.has_rings())
      return fits_beside_rings(part.program, widest) && std::ssize(parts) <= target.units;
    if (layout.has_rings() || part.program.nest.instruction) return false;
    if (layout.warps < widest.warps && target.whole_barriers && layout.shared_bytes > 0)
      return false;
    // Idle warps take the room of other jobs.
    const double waves =
        typical_jobs(part.program) * widest.warps / (target.units * target.resident_warps);
    return 2 * layout.warps > widest.warps || waves <= most_waves;
  });
}

std::vector<int> share_units(const std::vector<Part>& parts, const Target& target) {
  const TileProgram& first = parts[0].program;
  if (first.layout.producer_warps == 0 || parts.size() == 1)
    return std::vector(parts.size(), target.units * first.schedule.jobs_on_unit());
  std::vector<int> units(parts.size(), 1);
  // A stream's tiles are so small that it need not count whole ones.
  const auto bytes_of_unit = [&](size_t i) {
    const TileProgram& program = parts[i].program;
    const double tiles = typical_jobs(program) / units[i];
    return (program.layout.streams() ? tiles : std::ceil(tiles)) * bytes_of_tile(program);
  };
  for (auto given = std::ssize(parts); given < target.units; given++) {
    size_t neediest = 0;
    for (size_t i = 0; i < parts.size(); i++)
      neediest = bytes_of_unit(i) > bytes_of_unit(neediest) ? i : neediest;
    units[neediest]++;
  }
  return units;
}

}  // namespace snell
