// A kernel is bound by memory, by the throughput of its busiest unit, or by how long one job takes
// when too few run at once. The estimate is a smooth maximum of the three.
#include "search/estimate.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tile/program.hpp"

namespace snell {
bool use_old_formulas = getenv("OLDF");
double W(int i, double d) { static auto w = [] { std::array<double, 16> a; for (int k = 0; k < 16; k++) { auto* e = getenv(fmt::format("W{}", k).c_str()); a[k] = e ? atof(e) : -1; } return a; }(); return w[i] < 0 ? d : w[i]; }
namespace {

constexpr double operation_latency = 4;  // cycles
constexpr double barrier_latency = 40;
constexpr double nearest_cache_bytes = 32 << 10;

double smooth_max(double a, double b, double c = 0) {
  return std::cbrt(a * a * a + b * b * b + c * c * c);
}

/// How many blocks of `granule` bytes hold the elements that `extent(axis)` gives the count and the
/// spacing of.
template <class Extent>
double blocks(const Nest::Access& access, double run, double granule, const Extent& extent) {
  double count = 1;
  for (const auto& [stride, axis] : access.strides) {
    const auto [elements, spacing] = extent(axis);
    const double step = stride * spacing * access.element_bytes;
    if (step <= std::max(run, granule)) {
      run += (elements - 1) * step;
    } else {
      count *= elements;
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

double touched_bytes(const Nest& nest, const Nest::Access& access, double granule) {
  const auto whole = [&](int axis) {
    return std::pair(static_cast<double>(nest.axes[axis].length), 1.0);
  };
  return std::min(access.total_bytes,
                  granule * blocks(access, access.element_bytes, granule, whole));
}

class Estimator {
 public:
  Estimator(const TileProgram& program, const Target& target)
      : nest_(program.nest),
        schedule_(program.schedule),
        layout_(program.layout),
        target_(target),
        threaded_(target.lanes_are_threads),
        fills_(layout_.buffers.size()) {
    trips_.fill(1);
    if (threaded_) registers_ = program.state_registers;
    for (const int axis : nest_.job_order) jobs_ *= tiles(axis);
    add(program.ops, 1, 0);
    for (const auto& [work, cost] : nest_.work) {
      if (is_finishing(work.span)) continue;
      instructions_ += cost * layout_.operations(schedule_, work) * trips(work.span, work.operand) *
                       share(work.span);
    }
    for (const Nest::Access& access : nest_.accesses) add_access(access);
    add_reused_registers();
    // Beside a ring the registers are set, and the compiler puts off the loads that do not fit.
    const bool has_ring = layout_.producer_warps > 0 || schedule_.hosted;
    registers_ += has_ring ? std::min(most_in_flight_, 16.0) : most_in_flight_;
  }

  double seconds() const {
    if (use_old_formulas) return old_seconds();
    const double warps = layout_.warps, latency = target_.memory_latency;
    const double instructions = instructions_ * spills(), products = product_cycles_ * spills();

    // The cycles for which its jobs keep each part of a unit busy. Threads' own loads take the same
    // path as the products' operands.
    const double turns = std::ceil(jobs_ / target_.units);
    const double issuing = turns * issuing_warps() * instructions / issue_rate();
    const double reading = turns * (std::max(warps * products, (warps * product_bytes_ + copied_bytes_) / 128) + warps * requests_);
    const double fetching = turns * (job_bytes_ + copied_bytes_ / 2) / target_.cache_rate;

    // The cycles that one warp takes from start to end, and all the waves of jobs one after another.
    double alone = chain_;
    if (threaded_) alone += stalls_ * latency + 4 * products + instructions * (is_fed() ? W(1, 6.5) / issue_rate() : 1);
    const double waves = jobs_ / (target_.units * resident_jobs());
    const double memory = memory_seconds(waves) / target_.cycle_seconds;

    double cycles = 0;
    if (is_fed()) {
      // A hosted stage's first loads overlap the launch.
      if (layout_.producer_warps == 0) alone = std::max(alone - latency, alone / 4);
      // Producers load ahead, so all but the slowest part are mostly hidden.
      std::array parts = {memory, issuing, reading, fetching, turns * alone, turns * refilling()};
      std::ranges::sort(parts, std::greater());
      cycles = parts[0] + W(2, 0.15) * smooth_max(parts[1], parts[2], parts[3]);
      // A persistent job's next tile is on its way already, if its rings have room for that.
      const bool runs_ahead = schedule_.persistent && std::ranges::count(layout_.buffers, 1, &Layout::Buffer::slots) == 0;
      if (layout_.has_rings()) cycles += turns * (warps * storing_ + (runs_ahead ? 1 : 4) * latency);
    } else {
      const double busy = overlap() * smooth_max(issuing, reading, fetching) + unit_bytes_ / target_.cache_rate;
      const double starting = jobs_ * target_.job_seconds / target_.cycle_seconds;
      const double waiting = (waves + std::ceil(waves) + std::max(0.0, 1 - waves)) / 2 * alone;
      // While the last jobs run, nothing hides their waits. Long code is slow to compile and to fetch.
      cycles = (smooth_max(memory, std::max(busy, starting), waiting) + (threaded_ ? alone : 0)) *
               (1 + layout_.statements / (threaded_ ? 20000 : 5000));
    }
    // Jobs of uneven length are better handed out as units come free.
    return cycles * (schedule_.persistent && !nest_.masks.empty() ? 1.1 : 1) * target_.cycle_seconds;
  }

  /// Whether its threads have a fixed share of a unit, and most of their operands brought to them.
  bool is_fed() const { return layout_.producer_warps > 0 || schedule_.hosted; }

  /// How many times as many instructions it takes for lack of registers.
  double spills() const {
    const double used = registers_ / std::min(layout_.registers, target_.registers);
    // On a CPU, a spill costs at most a load and a store for each operation.
    if (!threaded_) return std::clamp(4 * used - 3, 1.0, std::max(1.3 + 0.4 * used, 1.0));
    // The more registers a thread is promised, the better the compiler uses the last of them.
    const double onset = layout_.has_rings() ? 0.95 : layout_.streams() || schedule_.hosted ? 0.9 : 0.8;
    return std::max(1.0, 1 + 0.8 * (used - onset) / (1 - onset));
  }

  bool threads_copy() const {
    return std::ranges::any_of(layout_.buffers, [](const Layout::Buffer& x) { return !x.is_ring(); });
  }

  /// With a barrier in every step, all the warps wait for the scheduler that has the most of them.
  double issuing_warps() const {
    return threads_copy() && layout_.warps > 4 ? std::ceil(layout_.warps / 4.0) * 4 : layout_.warps;
  }

  double issue_rate() const {
    // A core unpacks, converts and takes dot products on different units. A GPU widens bytes one at
    // a time, on a slower unit.
    const bool widens_bytes = !nest_.has_dots && std::ranges::any_of(layout_.row_copies, [](const auto& copy) {
      return copy.rows.element_bytes == 1;
    });
    return target_.issue_rate * (!threaded_ && nest_.has_dots ? 2 : widens_bytes ? 0.72 : is_fed() ? 1.2 : 1);
  }

  /// Loads that are a step ahead overlap the arithmetic. This is fitted to f32 products on an H200.
  double overlap() const { return threads_copy() && threaded_ && !nest_.instruction ? 0.68 : 1; }

  double resident_jobs() const {
    if (!threaded_ || layout_.producer_warps > 0) return 1;
    const double registers = std::min<double>({registers_, 1.0 * layout_.registers, 1.0 * target_.registers});
    const double by_registers = target_.unit_registers / (registers * layout_.warps * target_.lanes);
    return std::max(1.0, std::floor(std::min({1.0 * target_.resident_warps / layout_.warps, by_registers, 32.0})));
  }

  /// The cycles that a job takes if it only waits for its rings. A slot is away for as long as a
  /// copy takes to start and to arrive.
  double refilling() const {
    double cycles = gathering_;
    const double arriving = copied_bytes_ / (1.5 * target_.cache_rate) + gathering_ / 2;
    for (size_t i = 0; i < layout_.buffers.size() && layout_.has_rings(); i++) {
      if (fills_[i] > 1 && layout_.buffers[i].is_ring()) {
        cycles = std::max(cycles, (fills_[i] * 2 * target_.memory_latency + arriving) / (layout_.buffers[i].slots - 0.7));
      }
    }
    return cycles;
  }

  double memory_seconds(double waves) const {
    // What a job reads twice is still in the cache only if the jobs that run together fit in it.
    const double evicted = std::min(1.0, again_bytes_ / std::max(waves, 1.0) / (target_.cache_bytes / 2));
    double bytes = memory_bytes_ + evicted * again_bytes_;
    if (layout_.streams()) {
      // Its ring fills before it starts. Large slots cannot keep just the right amount on its way,
      // and small ones take many copies.
      const auto slot = static_cast<double>(layout_.buffers[0].slot_bytes);
      bytes += slot * static_cast<double>(layout_.tiles);
      bytes -= std::min(bytes, slot * layout_.buffers[0].slots * jobs_) / 3;
      bytes *= 1 + 0.06 * std::abs(std::log2(3 * slot / target_.streams.flight_bytes));
    }
    // It takes all of a CPU's cores to keep memory busy, and nearly all of a GPU's producers.
    const double needed = !threaded_ ? target_.units : layout_.producer_warps > 0 ? (layout_.streams() ? 0.9 : W(7, 0.75)) * target_.units : 0;
    return bytes / target_.bandwidth * std::max(1.0, needed / jobs_);
  }

  double old_seconds() const {
    if (layout_.has_rings()) return seconds_with_channels();
    if (layout_.streams() || schedule_.hosted) return seconds_in_stream();
    // Long code is slow to compile and to fetch.
    return seconds_by_threads() * (1 + layout_.statements / (threaded_ ? 20000 : 5000));
  }

 private:
  /// A job has its unit to itself. Its groups of warps take turns at the matrix instructions, and
  /// do their other work meanwhile.
  double seconds_with_channels() const {
    const double warps = layout_.warps;
    const double spills = std::max(
        1.0, 1 + 20 * (registers_ / std::min<double>(layout_.registers, target_.registers) - 0.95));
    const double copied = copied_bytes_, gathering = gathering_;
    // A slot is away for as long as a copy takes to start and to arrive.
    double refilling = gathering;
    const double arriving = copied / (1.5 * target_.cache_rate) + gathering / 2;
    for (size_t i = 0; i < layout_.buffers.size(); i++) {
      const double fills = fills_[i];
      if (fills > 1 && layout_.buffers[i].is_ring()) {
        refilling = std::max(refilling, (fills * 2 * target_.memory_latency + arriving) /
                                            (layout_.buffers[i].slots - 0.7));
      }
    }
    // Threads' own loads take the same path as the products' operands.
    const double multiplying =
        std::max(warps * product_cycles_, (warps * product_bytes_ + copied) / 128) +
        warps * requests_;
    const double alone = 4 * product_cycles_ + 1.5 * instructions_ +
                         2 * stalls_ * target_.memory_latency + 4 * requests_;
    const double others = smooth_max(warps * instructions_ / 4, warps * requests_,
                                     (copied + job_bytes_) / (2 * target_.cache_rate));
    const double between_jobs =
        warps * storing_ + (schedule_.persistent ? 1 : 4) * target_.memory_latency;

    const double job = 0.85 * std::max({multiplying, alone, refilling, others}) +
                       0.15 * (multiplying + smooth_max(alone, others, refilling));
    // Jobs of uneven length are better handed out as units come free.
    const bool uneven = schedule_.persistent && !nest_.masks.empty();
    const double cycles =
        std::ceil(jobs_ / target_.units) * (job * spills + between_jobs) * (uneven ? 1.1 : 1);
    return smooth_max(memory_bytes_ / target_.bandwidth, cycles * target_.cycle_seconds);
  }

  /// A job has its unit to itself, and too few warps to hide their waits. Its ring fills before it
  /// starts, and memory then keeps pace only if it is emptied much faster.
  double seconds_in_stream() const {
    constexpr double tile_latency = 200;
    const double spills = std::max(1.0, 1 + 8 * (registers_ / layout_.registers - 0.9));
    const double issuing = layout_.warps * instructions_ * spills / (0.75 * target_.issue_rate);
    const double cycles =
        smooth_max(issuing, layout_.warps * requests_) + stalls_ * target_.memory_latency + chain_;
    if (!layout_.streams())
      return std::max(cycles - target_.memory_latency, cycles / 4) * target_.cycle_seconds;
    // The factor is fitted to timings of 4-bit products on an H200.
    const double computing = (widens_bytes() ? 1 : 0.6) *
                             (cycles + trips_[nest_.job_order[0]] * tile_latency) *
                             target_.cycle_seconds;
    const auto slot = static_cast<double>(layout_.buffers[0].slot_bytes);
    const double bytes = slot * static_cast<double>(layout_.tiles) + memory_bytes_;
    const double ahead = std::min(bytes, slot * layout_.buffers[0].slots * jobs_) / 3;
    // Large slots cannot keep just the right amount on its way, and small ones take many copies.
    const double fit = 1 + 0.06 * std::abs(std::log2(3 * slot / target_.streams.flight_bytes));
    const double memory =
        (bytes - ahead) * fit / target_.bandwidth * std::max(1.0, 0.9 * target_.units / jobs_);
    return std::max(memory, computing) + 0.25 * computing;
  }

  /// One at a time, which takes a slower unit.
  bool widens_bytes() const {
    return !nest_.has_dots && std::ranges::any_of(layout_.row_copies, [](const auto& copy) {
      return copy.rows.element_bytes == 1;
    });
  }

  double seconds_by_threads() const {
    const double warps = layout_.warps;
    const double available = std::min(layout_.registers, target_.registers);
    // On a CPU, a spill costs at most a load and a store for each operation.
    const double spills = 1 + 4 * (registers_ / available - (threaded_ ? 0.8 : 1));
    const double instructions =
        instructions_ * std::max(1.0, threaded_ ? spills : std::min(spills, 1.6 + 0.1 * spills));
    // A core unpacks, converts and takes dot products on different units.
    const double issue_rate = target_.issue_rate * (!threaded_ && nest_.has_dots ? 2 : 1);
    // A staged fold has a barrier in every step, so all its warps wait for whichever of the SM's
    // four schedulers has the most of them. But its loads overlap its arithmetic: the factor for
    // that is fitted to products of f32 on an H200.
    const bool stages = !layout_.buffers.empty();
    const double issuing = stages && warps > 4 ? std::ceil(warps / 4) * 4 : warps;
    const double by_threads =
        (stages ? 0.68 : 1) * smooth_max(issuing * instructions / issue_rate,
                                         warps * (requests_ + product_bytes_ / 128),
                                         job_bytes_ / target_.cache_rate);
    const double per_job =
        product_cycles_ > 0 ? smooth_max(by_threads, issuing * product_cycles_) : by_threads;
    const double throughput =
        std::ceil(jobs_ / target_.units) * per_job + unit_bytes_ / target_.cache_rate;

    double resident = 1;
    double alone = chain_;
    if (threaded_) {
      const double by_registers =
          target_.unit_registers / (std::min(registers_, available) * warps * target_.lanes);
      resident =
          std::max(1.0, std::floor(std::min({target_.resident_warps / warps, by_registers, 32.0})));
      alone += stalls_ * target_.memory_latency + instructions;
    }
    const double waves = jobs_ / (target_.units * resident);
    const double latency =
        (waves + std::ceil(waves)) / 2 * alone + std::max(0.0, 1 - waves) / 2 * alone;
    // What a job reads twice is still in the cache only if the jobs that run together fit in it.
    const double evicted =
        std::min(1.0, again_bytes_ / std::max(waves, 1.0) / (target_.cache_bytes / 2));
    const double memory = (memory_bytes_ + evicted * again_bytes_) / target_.bandwidth /
                          (threaded_ ? 1 : std::min(1.0, jobs_ / target_.units));
    // While the last jobs run, nothing hides their waits.
    const double tail = threaded_ ? alone * target_.cycle_seconds : 0;
    const double busy = std::max(throughput * target_.cycle_seconds, jobs_ * target_.job_seconds);
    return smooth_max(memory, busy, latency * target_.cycle_seconds) + tail;
  }

  double tiles(int axis) const {
    return std::ceil(static_cast<double>(nest_.axes[axis].length) /
                     static_cast<double>(schedule_[axis].tile()));
  }

  /// Operations that a job runs so many times, within the loops over these axes.
  void add(const TileOps& ops, double times, Axes loops) {
    using enum TileOp::Kind;
    for (const TileOp& op : ops) {
      if (op.is_loop()) add_loop(op, times, loops);
      if (!threaded_ && (op.kind == Start || op.kind == Steps)) add_states_of_core(*op.fold, times);
      if (op.kind == Copy) add_copy(op.buffer, times);
      if (op.kind == Barrier && !layout_.streams())
        stalls_ += times * barrier_latency / target_.memory_latency;
      for (const size_t k : op.members) {
        if (op.kind == Contract) add_product(*op.fold, k, times);
        if (op.kind == Merge || op.kind == Share) add_merge(*op.fold, k, times);
        if (op.kind == Fold && is_ragged(op.fold->axis) && !op.fold->has_products &&
            !has(peeled_, op.fold->axis))
          instructions_ +=
              times * schedule_.points(op.fold->members[k].span.tile | only(op.fold->axis));
      }
    }
  }

  void add_loop(const TileOp& loop, double times, Axes loops) {
    using enum TileOp::Kind;
    double count = 1;
    if (loop.kind == Round) {
      count = trips_[nest_.job_order[0]] = std::ceil(jobs_ / target_.units);
      jobs_ = std::min<double>(jobs_, target_.units);
      loops = only(nest_.job_order[0]);
      for (const int axis : nest_.job_order) loops_[axis] = loops;
    } else if (loop.axis >= 0) {
      const int serial = schedule_[loop.axis].serial;
      count = trips_[loop.axis] =
          serial > 1 ? std::min<double>(serial, tiles(loop.axis)) : tiles(loop.axis);
      if (!nest_.axes[loop.axis].folded)
        jobs_ *= std::ceil(tiles(loop.axis) / count) / tiles(loop.axis);
      loops_[loop.axis] = loops |= only(loop.axis);
    }
    if (loop.kind == Round && !use_old_formulas) stalls_ += count * W(5, 130) / target_.memory_latency;
    if (loop.peels) peeled_ |= only(loop.axis);
    // Nothing hides the first step's copies.
    if (!loop.before.empty()) stalls_ += times;
    add(loop.body, times * count, loops);
    if (loop.kind != Steps) return;
    const double rounds = times * count;
    const Axes around = nest_.axes[loop.axis].around;
    instructions_ += 3 * rounds + (threaded_ ? 0 : 20 * times);
    // Inside a block, a loop keeps the unpacking's shifts and masks from being constants.
    if (threaded_ && nest_.has_dots && (around & ~nest_.free_axes()) != 0)
      instructions_ += 30 * rounds * schedule_.points(around);
    // A stream has too few warps to hide the loads and the branch of each round.
    if (layout_.streams() || schedule_.hosted)
      stalls_ += rounds * (use_old_formulas ? 2 : W(6, 1.4)) * barrier_latency / target_.memory_latency;
    if (!loop.fold->has_products)
      chain_ = std::max(chain_, rounds * schedule_[loop.axis].points() * operation_latency);
  }

  /// A copy into a buffer, and the threads' reads from there. `add_access` counts its loads.
  void add_copy(int number, double times) {
    const Layout::Buffer& buffer = layout_.buffers[number];
    const Nest::Operand& operand = *buffer.operand;
    fills_[number] = times;
    if (buffer.mover == Layout::Mover::Stream) return;
    const auto bytes = static_cast<int>(size_of(buffer.type));
    const auto add = [&](const Tiling& tiling, double rounds, const auto& lane_stride) {
      const int width =
          std::max(std::gcd(tiling[buffer.along].vector, target_.access_bytes / bytes), 1);
      const auto first_byte = [&](int lane) {
        const int byte = buffer.byte_of([&](int axis) {
          return lane / lane_stride(axis) % tiling[axis].lanes * tiling[axis].vector;
        });
        return buffer.swizzled ? byte ^ (byte >> 3 & 0x70) : byte;
      };
      const double count = tiling.points(operand.axes) / width;
      instructions_ += rounds * (2 + count);
      // The factor is fitted: a warp also waits for its turn at shared memory.
      requests_ +=
          rounds * count *
          (threaded_ ? 1.3 * shared_cycles(width * bytes, target_.lanes, first_byte) : 0.5);
    };
    if (buffer.is_ring()) {
      const double filled = times * static_cast<double>(buffer.slot_bytes);
      copied_bytes_ += filled;
      if (const Window& window = operand.window.value(); window.gathered)
        gathering_ += filled / Rings::panel_bytes * (window.condition ? 6 : 3);
    } else {
      add(buffer.copy, times, [&](int axis) { return buffer.thread_strides[axis]; });
    }
    if (buffer.is_matrix()) return;
    add(schedule_, std::max(times, trips(operand.axes)),
        [&](int axis) { return layout_.strides[axis].lane; });
    if (buffer.loop < 0) return;
    // The compiler reads one element of the fold ahead, or a whole wide load of them.
    const int ahead = buffer.along == buffer.loop ? schedule_[buffer.loop].vector : 1;
    registers_ += ahead * schedule_.points(operand.axes & ~only(buffer.loop)) * bytes / 4;
  }

  /// On a CPU, the shifts and masks of scalars beside dot instructions are constants once they are
  /// unrolled, and otherwise run on other units.
  double share(const Nest::Span& span) const {
    const bool is_scalar = schedule_.lanes(span.tile) == 1;
    const bool on_fold = std::has_single_bit(span.tile) && nest_.axes[last_axis(span.tile)].folded;
    return !threaded_ && nest_.has_dots && is_scalar && on_fold ? 0.1 : 1;
  }

  /// What follows a stream's folds is spread over all its threads, and takes next to no time.
  bool is_finishing(const Nest::Span& span) const {
    return layout_.streams() && (span.spread & ~nest_.free_axes()) == 0;
  }

  bool encloses_a_fold(int axis) const {
    return std::ranges::any_of(
        nest_.axes, [&](const Nest::Axis& inner) { return (inner.around & only(axis)) != 0; });
  }

  Axes loops_of(Axes axes) const {
    Axes loops = 0;
    for_each_axis(axes, [&](int axis) { loops |= loops_[axis]; });
    return loops;
  }

  /// How often a job computes a value that varies with these axes.
  double trips(Axes axes) const {
    double count = 1;
    for_each_axis(loops_of(axes), [&](int axis) { count *= trips_[axis]; });
    return count;
  }

  /// The same for a part of an operand, which a buffer may keep.
  double trips(const Nest::Span& span, int operand) const {
    const bool is_staged = layout_.buffer_for(operand) != nullptr && !layout_.streams();
    return std::min(trips(span.spread),
                    is_staged ? fills_[layout_.buffer_numbers[operand]] : INFINITY);
  }

  bool is_ragged(int axis) const {
    return known_divisor(nest_.axes[axis].extent) % schedule_[axis].tile() != 0;
  }

  /// A core keeps only the innermost loop's sums in registers.
  void add_states_of_core(const Nest::Fold& fold, double times) {
    const bool waits_in_memory =
        std::ranges::any_of(nest_.folds, [&](const auto& entry) {
          return has(nest_.axes[entry.second.axis].around, fold.axis) &&
                 tiles(entry.second.axis) >= 8;
        });
    for (const Nest::Member& member : fold.members) {
      const double count = schedule_.points(member.span.tile);
      (waits_in_memory ? instructions_ : registers_) += waits_in_memory ? count * times * tiles(fold.axis) : count;
    }
  }

  void add_merge(const Nest::Fold& fold, size_t k, double times) {
    const Nest::Member& member = fold.members[k];
    const double count = times * schedule_.points(member.span.tile);
    const bool waits = layout_.streams() && fold.can_wait;
    const int warps = waits ? 1 : schedule_.warps(member.over);
    const double shuffles = std::log2(schedule_.lanes(member.over)) + (waits ? 1 : 0);
    instructions_ += count * (3 * shuffles + (warps > 1 ? 4 + 2 * warps : 0));
    if (threaded_) requests_ += count * (shuffles + (warps > 1 ? warps : 0));
  }

  void from_memory(const Nest::Access& access, double bytes) {
    double& counted = read_[access.term->id];
    const double fresh = std::min(bytes, access.total_bytes - counted);
    counted += fresh;
    memory_bytes_ += fresh;
    again_bytes_ += bytes - fresh;
  }

  void add_product(const Nest::Fold& fold, size_t k, double times) {
    const Nest::Product& product = fold.members[k].product.value();
    const Instruction& instruction = *nest_.instruction;
    const auto in_warp = [&](int axis) {
      return static_cast<double>(schedule_[axis].tile()) / schedule_[axis].warps;
    };
    const double rows = in_warp(nest_.rows), columns = in_warp(product.columns);
    const double bytes = in_warp(fold.axis) * static_cast<double>(size_of(instruction.operand));
    const bool in_registers = !layout_.buffer_for(product.left);
    product_cycles_ += times * rows * in_warp(fold.axis) *
                       std::max(columns, 8.0 * instruction.warps) / instruction.rate;
    product_bytes_ += times * bytes * (columns / instruction.warps + (in_registers ? 0 : rows));
    instructions_ += times * (20 + bytes / 8);
    if (fold.loop.members[k]->stateful)
      instructions_ += times * schedule_.points(fold.members[k].span.tile);
    if (in_registers) registers_ += bytes * rows / 128;
    if (!instruction.is_asynchronous) {
      instructions_ += times * bytes / 32 * (rows * columns / 128 + (rows + columns) / 16);
      registers_ += (rows + columns) / 4;
      return;
    }
    // One that is made outside the loop is copied in each step.
    if (in_registers && trips(nest_.operands[product.left].axes) < times)
      instructions_ += times * bytes / 8;
    // Inside another loop that multiplies, ptxas waits for each instruction of a loop's products.
    if (trips_[fold.axis] > 1 && std::ranges::any_of(nest_.folds, [&](const auto& entry) {
          return entry.second.has_products && has(nest_.axes[fold.axis].around, entry.second.axis);
        })) {
      stalls_ += (use_old_formulas ? 1 : 2) * times * bytes / 32 * barrier_latency / target_.memory_latency;
    }
    // Unless it can run on into the next step, a product is waited for.
    if (in_registers || trips_[fold.axis] == 1)
      stalls_ += (use_old_formulas ? 1 : 2) * times * barrier_latency / target_.memory_latency;
  }

  void add_access(const Nest::Access& access) {
    const Param& param = nest_.params[access.term->id];
    const Layout::Buffer* buffer = layout_.streams() ? nullptr : layout_.buffer_for(access.operand);
    if (buffer && buffer->is_ring()) {
      if (access.total_bytes > target_.cache_bytes / 4 || param.constant)
        from_memory(access, touched_bytes(nest_, access, 32));
      return;
    }
    if (is_finishing(access.span)) return;
    const Tiling& digits = buffer ? buffer->copy : schedule_;
    const bool is_staged = buffer != nullptr && buffer->slots == 2 && !layout_.has_rings();
    const double rounds = trips(access.span, access.operand);
    double width = 1;
    for_each_axis(threaded_ ? access.contiguous : 0, [&](int axis) {
      const auto aligned = static_cast<double>(
          std::gcd(digits[axis].vector, known_divisor(nest_.axes[axis].extent)));
      width = std::max(width, std::min(aligned, target_.access_bytes / access.element_bytes));
    });
    const double count = digits.points(access.span.tile) / width;
    const bool gathers = !threaded_ && schedule_.lanes(access.span.tile & ~access.contiguous) > 1;
    instructions_ += rounds * (1 + count * (gathers                       ? 3 * target_.lanes
                                            : threaded_ || nest_.has_dots ? 1
                                                                          : 0.5));
    for_each_axis(access.span.tile, [&](int axis) {
      instructions_ += is_ragged(axis) ? digits[axis].registers * trips(only(axis)) * 2 : 0;
    });
    // The threads of a copy span several warps. One warp's are along the most contiguous axes.
    int lanes_left = target_.lanes;
    const auto of_warp = [&](int axis) {
      const int lanes = std::min(digits[axis].lanes, lanes_left);
      lanes_left /= lanes;
      return std::pair<double, double>(lanes, digits[axis].vector);
    };
    (access.term->kind == Kind::Store && layout_.has_rings() ? storing_ : requests_) +=
        rounds * count *
        (threaded_ ? blocks(access, width * access.element_bytes, 128, of_warp) : 0.5);

    const auto operand = nest_.scalar_operands.find(access.term->hash);
    const bool is_streamed = layout_.streams() && operand != nest_.scalar_operands.end() &&
                             layout_.buffer_for(operand->second) != nullptr;
    if (is_streamed || layout_.temporaries.contains(access.term->id)) return;

    const double sector = threaded_ ? 32 : 64;
    const auto of_job = [&](int axis) {
      return std::pair(std::min(static_cast<double>(nest_.axes[axis].length),
                                static_cast<double>(schedule_[axis].tile()) * trips_[axis]),
                       1.0);
    };
    const double touched = touched_bytes(nest_, access, sector);
    const double for_job = sector * blocks(access, access.element_bytes, sector, of_job);
    // What a job reads again in its own loops stays near only if it is small.
    const double again =
        for_job > nearest_cache_bytes ? rounds / trips_of_own(access.span.spread) : 1;
    (touched <= nearest_cache_bytes * (threaded_ ? 2 : 1) ? unit_bytes_ : job_bytes_) +=
        for_job * again;
    const bool cached = !param.constant && access.total_bytes < target_.cache_bytes / 4;
    if (!cached) from_memory(access, touched);

    // The loads of one loop are in flight together.
    if (!threaded_) return;
    const Axes loops = loops_of(access.span.spread);
    // A staged tile is loaded a step ahead, so the step's arithmetic hides part of the wait.
    const double hidden =
        is_staged ? (instructions_ + 4 * product_cycles_) / target_.memory_latency : 0;
    if (!in_flight_.contains(loops)) stalls_ += std::max(0.0, rounds * (cached ? 0.5 : 1) * (layout_.has_rings() && !use_old_formulas ? 2 : 1) - hidden);
    double& words = in_flight_[loops];
    words += count * std::ceil(width * access.element_bytes / 4);
    most_in_flight_ = std::max(most_in_flight_, words);
  }

  double trips_of_own(Axes axes) const {
    double count = 1;
    for_each_axis(axes, [&](int axis) { count *= trips_[axis]; });
    return count;
  }

  /// A value that serves several points waits in a register, but for the most numerous one.
  void add_reused_registers() {
    double most = 0;
    for (const auto& [own, users, operand] : nest_.reused) {
      if (layout_.buffer_for(operand) && !layout_.streams()) continue;
      // All that a stream's tiles share stays for as long as they last.
      if (layout_.streams() && loops_of(own.spread) == 0 && loops_of(users.spread) != 0) {
        registers_ += schedule_.points(own.tile) *
                      (nest_.has_dots && target_.dots.takes_shorts ? target_.dots.digits : 1);
        continue;
      }
      if (schedule_.points(users.tile) == schedule_.points(own.tile)) continue;
      // The innermost fold's elements pass one at a time.
      const int innermost = last_axis(own.tile);
      // A block's scales are not needed until its dot instructions are done.
      if (!threaded_ && nest_.has_dots && innermost >= 0 && encloses_a_fold(innermost)) continue;
      const bool passes =
          innermost >= 0 && nest_.axes[innermost].folded && last_axis(users.tile) == innermost;
      const double count = schedule_.points(passes ? own.tile & ~only(innermost) : own.tile);
      registers_ += count;
      most = std::max(most, count);
    }
    registers_ += (threaded_ ? 20 : 3) - most;
  }

  const Nest& nest_;
  const Schedule& schedule_;
  const Layout& layout_;
  const Target& target_;
  bool threaded_;
  std::vector<double> fills_;  ///< By buffer.
  Axes peeled_ = 0;
  std::array<double, max_axes> trips_;  ///< Of each axis's own loop in one job.
  std::array<Axes, max_axes> loops_{};  ///< Its loop and those around it.
  double jobs_ = 1;

  // For one warp of one job.
  double instructions_ = 15;
  double requests_ = 0;  ///< Cycles of the nearest cache.
  double stalls_ = 0;    ///< Waits for memory, one after another.
  double chain_ = 0;     ///< Cycles of operations that each need the one before.
  double registers_ = 0;
  double product_cycles_ = 0;
  double product_bytes_ = 0;          ///< That matrix instructions read from shared memory.
  double storing_ = 0;                ///< Cycles after the last product.
  std::map<Axes, double> in_flight_;  ///< By loop: the registers that its loads fill.
  double most_in_flight_ = 0;

  double copied_bytes_ = 0;  ///< Into rings, for each job.
  double gathering_ = 0;     ///< The cycles that the producers take for that.
  double job_bytes_ = 0;     ///< From the shared cache, for each job.
  double unit_bytes_ = 0;    ///< The same, once for each unit.
  double memory_bytes_ = 0;
  double again_bytes_ = 0;  ///< That another access has read already.
  std::vector<double> read_ = std::vector<double>(nest_.params.size());  ///< From memory.
};

}  // namespace

double touched_bytes(const Nest& nest) {
  std::vector<double> by_param(nest.params.size());
  for (const Nest::Access& access : nest.accesses) {
    by_param[access.term->id] =
        std::min(by_param[access.term->id] + touched_bytes(nest, access, access.element_bytes),
                 access.total_bytes);
  }
  return std::accumulate(by_param.begin(), by_param.end(), 0.0);
}

double estimate(const Nest& nest, const Schedule& schedule, const Target& target) {
  const TileProgram program = lower(nest, schedule, target);
  return program.layout.problem ? INFINITY : Estimator(program, target).seconds();
}

}  // namespace snell
