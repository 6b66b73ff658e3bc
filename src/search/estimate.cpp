// The second half of the cost model: from what a program uses to its time. A kernel is bound by
// memory, by a part of its units, or by how long one warp takes when too few run at once. The
// factors here are fitted by hand to timings of an H200 and of x86 CPUs.
#include "search/estimate.hpp"

#include <algorithm>
#include <cmath>

#include "search/usage.hpp"

namespace snell {
namespace {

double smooth_max(double a, double b, double c) {
  return std::cbrt(a * a * a + b * b * b + c * c * c);
}

struct Clock {
  const Nest& nest;
  const Schedule& schedule;
  const Layout& layout;
  const Target& target;
  Usage usage;
  bool threaded = target.lanes_are_threads;
  /// Whether its threads have a fixed share of a unit, and most of their operands brought to them.
  bool is_fed = layout.producer_warps > 0 || schedule.hosted;
  double registers = std::min(layout.registers, target.registers);

  /// How many times as many instructions it takes for lack of registers.
  double spills() const {
    const double used = usage.registers / registers;
    // On a CPU, a spill costs at most a load and a store for each operation.
    if (!threaded) return std::clamp(4 * used - 3, 1.0, 1.3 + 0.4 * used);
    // The count is closest where a matrix instruction's sums or a ring's operands make up most of
    // it.
    const bool is_close = layout.has_rings() ? !layout.threads_copy() : nest.instruction != nullptr;
    const double onset = is_close ? 0.95 : is_fed && !layout.has_rings() ? 0.9 : 0.8;
    return std::max(1.0, 1 + 0.8 * (used - onset) / (1 - onset));
  }

  double issue_rate() const {
    // A core unpacks, converts and takes dot products on different units.
    if (!threaded) return target.issue_rate * (nest.has_dots ? 2 : 1);
    // A GPU widens bytes one at a time, on a slower unit.
    const auto has_bytes = [](const Layout::RowCopy& copy) { return copy.rows.element_bytes == 1; };
    const bool widens_bytes = !nest.has_dots && std::ranges::any_of(layout.row_copies, has_bytes);
    return target.issue_rate * (widens_bytes ? 0.72 : is_fed ? 1.2 : 1);
  }

  double resident_jobs() const {
    if (!threaded || layout.producer_warps > 0) return 1;
    const double warps = layout.warps;
    // Beside matrix instructions, a compiler takes more registers than it needs, to load ahead.
    const double taken =
        std::min(std::max(usage.registers, nest.instruction ? 160.0 : 0), registers);
    const double by_registers = target.unit_registers / (taken * warps * target.lanes);
    return std::max(1.0, std::floor(std::min({target.resident_warps / warps, by_registers, 32.0})));
  }

  /// The cycles that a job takes if it only waits for its rings. A slot is away for as long as a
  /// copy takes to start and to arrive.
  double refilling() const {
    double cycles = usage.gathering;
    const double arriving = usage.copied_bytes / (1.5 * target.cache_rate) + usage.gathering / 2;
    for (size_t i = 0; i < layout.buffers.size() && layout.has_rings(); i++) {
      if (usage.fills[i] <= 1 || !layout.buffers[i].is_ring()) continue;
      const double away = usage.fills[i] * 2 * target.memory_latency + arriving;
      cycles = std::max(cycles, away / (layout.buffers[i].slots - 0.7));
    }
    return cycles;
  }

  double memory_cycles(double waves) const {
    // What a job reads twice is still in the cache only if the jobs that run together fit in it.
    const double evicted =
        std::min(1.0, usage.again_bytes / std::max(waves, 1.0) / (target.cache_bytes / 2));
    double bytes = usage.memory_bytes + evicted * usage.again_bytes;
    if (layout.streams()) {
      // Its ring fills before it starts. Large slots cannot keep just the right amount on its way,
      // and small ones take many copies.
      const auto slot = static_cast<double>(layout.buffers[0].slot_bytes);
      bytes += slot * static_cast<double>(layout.tiles);
      bytes -= std::min(bytes, slot * layout.buffers[0].slots * usage.jobs) / 3;
      bytes *= 1 + 0.06 * std::abs(std::log2(3 * slot / target.streams.flight_bytes));
    }
    // It takes all of a CPU's cores to keep memory busy, and most of a GPU's producers.
    const double needed = !threaded ? 1 : layout.streams() ? 0.9 : layout.has_rings() ? 0.75 : 0;
    return bytes / target.bandwidth / target.cycle_seconds *
           std::max(1.0, needed * target.units / usage.jobs);
  }

  double cycles() const {
    const double warps = layout.warps, latency = target.memory_latency;
    const double instructions = usage.instructions * spills();
    const double products = usage.product_cycles * spills();
    const double turns = std::ceil(usage.jobs / target.units);
    const double waves = usage.jobs / (target.units * resident_jobs());
    const bool has_barriers = threaded && layout.threads_copy();

    // How long each part of a unit is busy. At a barrier, all the warps wait for the scheduler that
    // has the most of them. Threads' own loads take the same path as the products' operands.
    const double issuers = has_barriers && warps > 4 ? std::ceil(warps / 4) * 4 : warps;
    const double issuing = turns * issuers * instructions / issue_rate();
    const double operands = (warps * usage.product_bytes + usage.copied_bytes) / 128;
    const double reading = turns * (std::max(warps * products, operands) +
                                    (has_barriers ? operands / 8 : 0) + warps * usage.requests);
    const double fetching = turns * (usage.job_bytes + usage.copied_bytes / 2) / target.cache_rate;
    const double memory = memory_cycles(waves);
    // How long one warp takes from start to end. It has a quarter of the matrix instructions' rate.
    double alone =
        usage.chain + (threaded ? usage.stalls * latency + 4 * products + instructions : 0);

    if (!is_fed) {
      // Loads that are a step ahead overlap scalar arithmetic. Matrix instructions stand idle at
      // a barrier, unless another job is there.
      const double overlap = !has_barriers         ? 1
                             : !nest.instruction   ? 0.68
                             : resident_jobs() < 2 ? 1.3
                                                   : 1;
      const double busy = std::max(
          overlap * smooth_max(issuing, reading, fetching) + usage.unit_bytes / target.cache_rate,
          usage.jobs * target.job_seconds / target.cycle_seconds);
      const double waiting = (waves + std::ceil(waves) + std::max(0.0, 1 - waves)) / 2 * alone;
      // While the last jobs run, nothing hides their waits. Long code is slow to compile and fetch.
      return (smooth_max(memory, busy, waiting) + (threaded ? alone : 0)) *
             (1 + layout.statements / (threaded ? 20000 : 5000));
    }
    // Its few warps get in each other's way. A hosted stage's first loads overlap the launch.
    alone += instructions * (5.7 / issue_rate() - 1) + 4 * usage.requests;
    if (layout.producer_warps == 0) alone = std::max(alone - latency, alone / 4);
    // Producers load ahead, so all but the slowest part are mostly hidden.
    std::array parts = {memory, issuing, reading, fetching, turns * alone, turns * refilling()};
    std::ranges::sort(parts, std::greater());
    // A persistent job's next tile is on its way already, if its rings have room for that.
    const bool runs_ahead =
        schedule.persistent && std::ranges::count(layout.buffers, 1, &Layout::Buffer::slots) == 0;
    const double between =
        layout.has_rings() ? warps * usage.storing + (runs_ahead ? 1 : 4) * latency : 0;
    return parts[0] + 0.22 * smooth_max(parts[1], parts[2], parts[3]) + turns * between;
  }
};

}  // namespace

double estimate(const Nest& nest, const Schedule& schedule, const Target& target) {
  const TileProgram program = lower(nest, schedule, target);
  if (program.layout.problem) return INFINITY;
  const Clock clock{nest, schedule, program.layout, target, count_usage(program, target)};
  // Tiles of uneven length are better handed out as units come free.
  const double unevenness = schedule.persistent && !nest.masks.empty() ? 1.1 : 1;
  // A stream starts during the launch before it, which hides a part of its own.
  const double hidden = program.layout.streams() ? target.launch_seconds / 4 : 0;
  // The jobs mostly store at the same time, so little overlaps what that wastes.
  const double wasted = clock.usage.wasted_bytes / target.bandwidth;
  return std::max(clock.cycles() * unevenness * target.cycle_seconds + wasted - hidden, 0.0);
}

}  // namespace snell
