// The second half of the cost model: from what a program uses to its time. A kernel is bound by
// memory, by a part of its units, or by how long one warp takes when too few run at once.
#include "search/estimate.hpp"

#include "search/accesses.hpp"

#include <algorithm>
#include <cmath>

namespace snell {
namespace {

double smooth_max(double a, double b, double c) {
  return std::cbrt(a * a * a + b * b * b + c * c * c);
}

struct Clock {
  const Usage& usage;
  const Weights& weight;
  const Target& target;
  bool threaded = target.lanes_are_threads;
  bool streams = usage.stream_slots > 0, has_rings = usage.has_rings > 0;
  bool threads_copy = usage.threads_copy > 0, has_products = usage.has_products > 0;
  bool has_producers = streams || has_rings;
  /// Whether its warps wait for their products at every step, to work on what is in registers.
  bool is_chained = has_rings && usage.product_waits > 1 && usage.direct_loads == 0;
  /// Whether its threads have a fixed share of a unit, and most of their operands brought to them.
  bool is_fed = has_producers || usage.is_hosted > 0;

  /// How many times as many instructions it takes for lack of registers.
  double spills() const {
    const double used = usage.registers / usage.register_limit;
    // On a CPU, a spill costs at most a load and a store for each operation.
    if (!threaded) return std::clamp(1 + 4 * weight.spills * (used - 1), 1.0, 1.3 + 0.4 * used);
    // The count is closest where a matrix instruction's sums or a ring's operands make up most of
    // it.
    const bool is_close = has_rings ? !threads_copy : has_products;
    const double onset = is_close ? 0.95 : is_fed && !has_rings ? 0.9 : 0.8;
    // Few such candidates are ever timed, so no fit would say how bad it is to be far over.
    const double excess = std::max(used - 1, 0.0);
    return std::max(1.0, 1 + weight.spills * (used - onset) / (1 - onset)) +
           (usage.is_in_stream() ? 0 : 12 * excess * excess);
  }

  /// The cycles that a unit takes for each instruction of a warp.
  double issue_cycles() const {
    // A core unpacks, converts and takes dot products on different units.
    if (!threaded) return weight.issuing / target.issue_rate / (1 + usage.has_dots);
    // A GPU widens bytes one at a time, on a slower unit.
    constexpr double widening = 1 / 0.72;
    return (usage.widens_bytes > 0 ? widening
            : is_chained           ? weight.issuing_in_chains
            : is_fed               ? weight.issuing_when_fed
                                   : weight.issuing) /
           target.issue_rate;
  }

  double resident_jobs() const {
    if (!threaded || has_producers) return 1;
    // Beside matrix instructions, a compiler takes more registers than it needs, to load ahead.
    const double taken =
        std::min(std::max(usage.registers, has_products ? 160.0 : 0), usage.register_limit);
    const double by_registers = target.unit_registers / (taken * usage.warps * target.lanes);
    return std::max(
        1.0, std::floor(std::min({target.resident_warps / usage.warps, by_registers, 32.0})));
  }

  /// The cycles that a job takes if it only waits for its rings. A slot is away for as long as a
  /// copy takes to start and to arrive.
  double refilling() const {
    const double gathering = weight.gathered_rows * usage.gathered_rows +
                             weight.gathered_runs * usage.gathered_runs +
                             weight.empty_rows * usage.empty_rows;
    if (usage.ring_fills <= 1) return gathering;
    const double arriving =
        usage.copied_bytes / (weight.arriving * target.cache_rate) + gathering / 2;
    const double away = usage.ring_fills * weight.refilling * target.memory_latency + arriving;
    return std::max(gathering, away / std::max(usage.ring_slots - weight.held_slots, 0.3));
  }

  double cycles_for(double bytes) const { return bytes / target.bandwidth / target.cycle_seconds; }

  double memory_cycles(double waves) const {
    // What a job reads twice is still in the cache only if the jobs that run together fit in it.
    const double evicted =
        std::min(1.0, usage.again_bytes / std::max(waves, 1.0) / (target.cache_bytes / 2));
    double bytes = usage.memory_bytes + evicted * usage.again_bytes;
    if (threaded)
      bytes += weight.read_runs * usage.read_runs + weight.written_runs * usage.written_runs;
    if (streams) {
      // Its ring fills before it starts. Large slots cannot keep just the right amount on its way,
      // and small ones take many copies.
      const double slot = usage.stream_slot_bytes;
      bytes += slot * usage.stream_tiles;
      if (usage.starts_late == 0)
        bytes -= std::min(bytes, slot * usage.stream_slots * usage.jobs) / 3;
      bytes *= 1 + 0.06 * std::abs(std::log2(3 * slot / target.streams.flight_bytes));
    }
    if (has_rings && usage.ring_slots > 0) {
      // The slot that is being read is not on its way. With too much on its way, memory slows down.
      const double flying = bytes / (usage.jobs * usage.ring_fills) * (usage.ring_slots - 1);
      bytes *= 1 + weight.few_slots / usage.ring_slots +
               weight.many_slots * std::log2(std::max(flying / target.streams.flight_bytes, 1.0));
    }
    bytes -= std::min(bytes, usage.early_bytes * std::min<double>(usage.jobs, target.units)) / 3;
    // It takes all of a CPU's cores to keep memory busy, and most of a GPU's producers.
    const double needed = !threaded ? 1 : streams ? 0.9 : has_rings ? 0.75 : 0;
    return weight.memory * cycles_for(bytes) * std::max(1.0, needed * target.units / usage.jobs);
  }

  double cycles() const {
    const double warps = usage.warps, latency = target.memory_latency;
    const double slow = weight.slow_functions * usage.slow_functions;
    const double indexing = weight.divisions * usage.divisions + weight.addresses * usage.addresses;
    const double instructions = (usage.instructions + slow + indexing) * spills();
    const double products = usage.product_cycles * spills();
    const double turns = std::ceil(usage.jobs / target.units);
    const double waves = usage.jobs / (target.units * resident_jobs());
    const bool has_barriers = threaded && threads_copy;

    // How long each part of a unit is busy. At a barrier, all the warps wait for the scheduler that
    // has the most of them. Threads' own loads take the same path as the products' operands.
    const double issuers = has_barriers && warps > 4 ? std::ceil(warps / 4) * 4 : warps;
    const double issuing = turns * issuers * instructions * issue_cycles();
    const double operands = (warps * usage.product_bytes + usage.copied_bytes) / 128;
    const double reading =
        turns * (std::max(weight.products * warps * products, operands) +
                 (has_barriers ? operands / 8 : 0) + weight.requests * warps * usage.requests +
                 (has_rings ? weight.changing_slots * usage.ring_fills : 0));
    const double fetching =
        turns *
        (weight.fetching * usage.job_bytes + weight.refetching * usage.refetched_bytes +
         weight.fetching_rings * usage.copied_bytes) /
        target.cache_rate;
    // The jobs mostly store at the same time, so little overlaps what that wastes. Only the first
    // of it waits in the cache while a job with rings goes on.
    const double queued =
        has_rings ? std::min(usage.wasted_bytes, usage.jobs * weight.queued_bytes) : 0;
    const double memory = memory_cycles(waves);
    const double wasted =
        cycles_for(usage.wasted_bytes - queued) *
        (has_rings ? weight.partial_sectors_beside_rings : weight.partial_sectors);
    // How long one warp takes from start to end. It has a quarter of the matrix instructions' rate.
    double alone = usage.chain;
    const double stalls = is_fed ? weight.stalls_when_fed : weight.stalls;
    if (threaded) alone += stalls * usage.stalls * latency + 4 * products + instructions;

    if (!is_fed) {
      // Loads that are a step ahead overlap scalar arithmetic. Matrix instructions stand idle at
      // a barrier, unless another job is there.
      const double overlap = !has_barriers         ? 1
                             : !has_products       ? weight.staged_overlap
                             : resident_jobs() < 2 ? 1.3
                                                   : 1;
      const double busy = std::max(
          overlap * smooth_max(issuing, reading, fetching) + usage.unit_bytes / target.cache_rate,
          weight.starting_jobs * usage.jobs * target.job_seconds / target.cycle_seconds);
      const double waiting =
          weight.waiting * (waves + std::ceil(waves) + std::max(0.0, 1 - waves)) / 2 * alone;
      // While the last jobs run, nothing hides their waits. Long code is slow to compile and fetch.
      return (smooth_max(memory, busy, waiting) + (threaded ? weight.last_jobs * alone : 0)) *
                 (1 + weight.code_size * usage.statements) +
             wasted;
    }
    // Its few warps get in each other's way. A hosted stage's first loads overlap the launch.
    const double crowding = is_chained ? weight.crowding_in_chains : weight.crowding;
    alone += instructions * (crowding * issue_cycles() - 1) +
             weight.requests_when_fed * usage.requests +
             weight.slow_functions_alone * usage.slow_functions +
             weight.direct_loads * usage.direct_loads;
    // A stream has no registers for several results' other operands, and too few warps to wait for
    // them.
    alone *=
        1 + weight.stream_batches * std::log2(usage.stream_batch) * std::log2(usage.stream_batch);
    if (!has_producers) alone = std::max(alone - latency, alone / 4);
    // Producers load ahead, so all but the slowest part are mostly hidden.
    const double rounds = std::ceil(turns / usage.jobs_on_unit);
    std::array parts = {memory, issuing, reading, fetching, rounds * alone, rounds * refilling()};
    std::ranges::sort(parts, std::greater());
    // The matrix instructions stand idle during an epilogue. A persistent job's next tile is on its
    // way meanwhile, if its rings have room for that.
    const double epilogue =
        (weight.epilogue * usage.epilogue + weight.slow_epilogue * usage.slow_functions) *
        std::max(warps / 4, 2.0);
    // A group of warps that lags has products to do during another's epilogue.
    const double overlapped = weight.lagging * std::min(epilogue, usage.lagging_cycles);
    const double between =
        weight.storing * warps * usage.storing + epilogue - overlapped +
        (is_chained ? weight.passing_in_chains : weight.passing_result) * usage.passes_result *
            latency +
        (usage.runs_ahead > 0 ? weight.between_tiles : weight.between_jobs) * latency;
    const double unhidden = is_chained ? weight.unhidden_in_chains : weight.unhidden;
    // Moving data takes power, which products at full speed do not leave.
    const double power = has_rings ? weight.power * std::min(memory, parts[0] - memory) : 0;
    const double busy = parts[0] + power + unhidden * smooth_max(parts[1], parts[2], parts[3]) +
                        weight.draining * turns * usage.product_waits * warps / 8;
    const double idle = has_rings ? turns * between : 0;
    if (rounds == turns) return busy + idle + wasted;
    // Another job on the unit can fill those gaps, as far as the timings show that it does.
    return std::max(busy, (busy + idle) * rounds / turns) + weight.doubled_gaps * idle + wasted;
  }
};

}  // namespace

const Weights& weights_for(const Target& target, bool is_in_stream) {
#define WEIGHT(name, gpu, stream, cpu) stream,
  static constexpr Weights for_streams = {
#include "search/weights.def"
  };
#undef WEIGHT
#define WEIGHT(name, gpu, stream, cpu) gpu,
  static constexpr Weights for_gpus = {
#include "search/weights.def"
  };
#undef WEIGHT
#define WEIGHT(name, gpu, stream, cpu) cpu,
  static constexpr Weights for_cpus = {
#include "search/weights.def"
  };
#undef WEIGHT
  return is_in_stream ? for_streams : target.lanes_are_threads ? for_gpus : for_cpus;
}

double estimate(const Usage& usage, const Weights& weights, const Target& target) {
  const double seconds = Clock{usage, weights, target}.cycles() * target.cycle_seconds;
  // What it takes when it does run counts for little, so it gets few jobs, and code that is quick
  // to compile.
  if (usage.runs_seldom > 0)
    return usage.jobs * target.job_seconds + 1e-4 * seconds * (1 + usage.statements / 500);
  // Tiles of uneven length are better handed out as units come free.
  const double unevenness = 1 + 0.1 * usage.is_uneven;
  // A stream starts during the launch before it, which hides a part of its own.
  const double hidden =
      usage.stream_slots > 0 && usage.starts_late == 0 ? target.launch_seconds / 4 : 0;
  // A stream that follows starts early only if it finds registers free on every unit. A launch of
  // at most one job for each unit, which takes over half of that unit's registers, leaves it too
  // few.
  const bool delays_stream =
      target.streams.shared_bytes > 0 && usage.has_rings == 0 && !usage.is_in_stream() &&
      usage.jobs <= target.units &&
      2 * usage.warps * target.lanes * usage.registers > target.unit_registers;
  return std::max(seconds * unevenness - hidden, 0.0) + (delays_stream ? target.launch_seconds : 0);
}

double estimate(const Nest& nest, const Schedule& schedule, const Target& target) {
  const TileProgram program = lower(nest, schedule, target);
  if (program.layout.problem) return INFINITY;
  const Usage usage = count_usage(program, target);
  return estimate(usage, weights_for(target, usage.is_in_stream()), target);
}

double least_seconds(const Nest& nest, const Target& target) {
  if (nest.condition) return 0;
  const auto points = [&](Axes axes) {
    double count = 1;
    for_each_axis(axes, [&](int axis) { count *= static_cast<double>(nest.axes[axis].length); });
    return count;
  };
  double instructions = 0, products = 0, bytes = 0;
  for (const auto& [work, cost] : nest.work)
    instructions += work.operand < 0 ? cost * points(work.span.tile) /
                                           nest.repeats(work, Rings::longest_side) / target.lanes
                                     : 0;
  for (const auto& [columns, left, right] : nest.products)
    products +=
        points(nest.operands[left].axes | nest.operands[right].axes) / nest.instruction->rate;
  if (const double touched = touched_bytes(nest); touched > target.cache_bytes) bytes = touched;
  const double cycles =
      std::max(instructions / target.issue_rate / (nest.has_dots ? 2 : 1), products);
  return 0.75 * std::max(cycles / target.units * target.cycle_seconds, bytes / target.bandwidth);
}

}  // namespace snell
