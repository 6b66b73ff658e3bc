// A kernel is bound by memory, by the throughput of its busiest unit, or by how long one job takes
// when too few run at once. The estimate is a smooth maximum of the three.
#include "search/estimate.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace snell {
namespace {

constexpr double operation_latency = 4;  // cycles
constexpr double barrier_latency = 40;
constexpr double nearest_cache_bytes = 32 << 10;

int last_axis(Axes axes) { return max_axes - 1 - std::countl_zero(axes); }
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
  Estimator(const Nest& nest, const Schedule& schedule, const Target& target, const Layout& layout)
      : nest_(nest),
        schedule_(schedule),
        target_(target),
        layout_(layout),
        threaded_(target.lanes_are_threads) {
    count_trips();
    for (const auto& [span, cost] : nest.work) {
      if (is_finishing(span)) continue;
      instructions_ +=
          cost * layout.operations(schedule, span.tile) * trips(span.spread) * share(span);
    }
    for (const Layout::Buffer& buffer : layout.buffers) add_buffer(buffer);
    for (const auto& [hash, fold] : nest.folds) add_fold(fold);
    for (const Nest::Access& access : nest.accesses) add_access(access);
    add_reused_registers();
    // Beside a ring the registers are set, and the compiler puts off the loads that do not fit.
    const bool has_ring = nest.rows >= 0 || nest.pace != Nest::Pace::Jobs;
    registers_ += has_ring ? std::min(most_in_flight_, 16.0) : most_in_flight_;
  }

  double seconds() const {
    if (nest_.rows >= 0) return seconds_with_channels();
    if (nest_.pace != Nest::Pace::Jobs) return seconds_in_stream();
    // Long code is slow to compile and to fetch.
    return seconds_by_threads() * (1 + layout_.statements / (threaded_ ? 20000 : 5000));
  }

 private:
  /// A job has its unit to itself. Its groups of warps take turns at the matrix instructions, and
  /// do their other work meanwhile.
  double seconds_with_channels() const {
    const double warps = layout_.warps;
    const double groups = warps / MatrixUnit::warps;
    const double available = layout_.consumer_registers;
    const double spills = std::max(
        1.0, 1 + 20 * (registers_ / std::min<double>(available, target_.registers) - 0.95));
    double copied = 0;
    double gathering = 0;
    for (size_t i = 0; i < layout_.rings.size(); i++) {
      const Layout::Ring& ring = layout_.rings[i];
      const double fills = trips(nest_.channels[i].axes);
      copied += fills * ring.slot_bytes();
      if (const Window& window = nest_.channels[i].window; window.gathered)
        gathering += fills * ring.panels * ring.rows * (window.condition ? 6 : 3);
    }
    // A slot is away for as long as a copy takes to start and to arrive.
    double refilling = gathering;
    const double arriving = copied / (1.5 * target_.cache_rate) + gathering / 2;
    for (size_t i = 0; i < layout_.rings.size(); i++) {
      const double fills = trips(nest_.channels[i].axes);
      if (fills > 1) {
        refilling = std::max(refilling, (fills * 2 * target_.memory_latency + arriving) /
                                            (layout_.rings[i].slots - 0.7));
      }
    }
    // Threads' own loads take the same path as the products' operands.
    const double multiplying =
        groups * std::max(product_cycles_, (product_bytes_ + copied / groups) / 128) +
        warps * requests_;
    const double alone = product_cycles_ + 1.5 * instructions_ +
                         2 * stalls_ * target_.memory_latency + MatrixUnit::warps * requests_;
    const double others = smooth_max(warps * instructions_ / 4, warps * requests_,
                                     (copied + job_bytes_) / (2 * target_.cache_rate));
    const double between_jobs =
        warps * storing_ + (schedule_[nest_.rows].slots > 1 ? 1 : 4) * target_.memory_latency;

    const double job = 0.85 * std::max({multiplying, alone, refilling, others}) +
                       0.15 * (multiplying + smooth_max(alone, others, refilling));
    // Jobs of uneven length are better handed out as units come free.
    const bool uneven = schedule_[nest_.rows].slots > 1 && !nest_.masks.empty();
    const double cycles =
        std::ceil(jobs_ / target_.units) * (job * spills + between_jobs) * (uneven ? 1.1 : 1);
    return smooth_max(memory_bytes_ / target_.bandwidth, cycles * target_.cycle_seconds);
  }

  /// A job has its unit to itself, and too few warps to hide their waits. Its ring fills before it
  /// starts, and memory then keeps pace only if it is emptied much faster.
  double seconds_in_stream() const {
    constexpr double tile_latency = 200;
    const double spills = std::max(1.0, 1 + 8 * (registers_ / StreamUnit::registers - 0.9));
    const double issuing = layout_.warps * instructions_ * spills / (0.75 * target_.issue_rate);
    const double cycles =
        smooth_max(issuing, layout_.warps * requests_) + stalls_ * target_.memory_latency + chain_;
    if (nest_.pace == Nest::Pace::Alone)
      return std::max(cycles - target_.memory_latency, cycles / 4) * target_.cycle_seconds;
    // The factor is fitted to timings of 4-bit products on an H200.
    const double computing = (widens_bytes() ? 1 : 0.6) *
                             (cycles + trips_[nest_.job_order[0]] * tile_latency) *
                             target_.cycle_seconds;
    const auto slot = static_cast<double>(layout_.slot_bytes);
    const double bytes = slot * static_cast<double>(layout_.tiles) + memory_bytes_;
    const double ahead = std::min(bytes, slot * static_cast<double>(layout_.slots) * jobs_) / 3;
    // Large slots cannot keep just the right amount on its way, and small ones take many copies.
    const double fit = 1 + 0.06 * std::abs(std::log2(3 * slot / target_.stream.flight_bytes));
    const double memory =
        (bytes - ahead) * fit / target_.bandwidth * std::max(1.0, 0.9 * target_.units / jobs_);
    return std::max(memory, computing) + 0.25 * computing;
  }

  /// One at a time, which takes a slower unit.
  bool widens_bytes() const {
    return !nest_.has_dots && std::ranges::any_of(nest_.streamed, [](const auto& entry) {
      return entry.second.element_bytes == 1;
    });
  }

  double seconds_by_threads() const {
    const double warps = layout_.warps;
    const double available =
        threaded_
            ? std::min<double>(target_.registers, target_.unit_registers / (warps * target_.lanes))
            : target_.registers;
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
        (stages ? 0.68 : 1) * smooth_max(issuing * instructions / issue_rate, warps * requests_,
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

  /// Its writes to shared memory and its reads from there. `add_access` counts its loads.
  void add_buffer(const Layout::Buffer& buffer) {
    const Nest::Operand& operand = *buffer.operand;
    const double rounds = trips(operand.users);
    const auto bytes = static_cast<int>(size_of(buffer.type));
    const int adjacent =
        *std::ranges::find_if(operand.order, [&](int axis) { return buffer.strides[axis] == 1; });
    const auto add = [&](double words, int together, const auto& place_of_lane) {
      const int width = std::min(together, target_.access_bytes / bytes);
      const auto first_byte = [&](int lane) {
        return place_of_lane(lane) / buffer.packing * bytes;
      };
      instructions_ += rounds * (2 + words / width);
      // The factor is fitted: a warp also waits for its turn at shared memory.
      requests_ +=
          1.3 * rounds * words / width * shared_cycles(width * bytes, target_.lanes, first_byte);
    };
    const auto add_by_digits = [&](const Schedule& digits, const auto& lane_stride) {
      add(points(digits, operand.axes) / buffer.packing, digits[adjacent].vector / buffer.packing,
          [&](int lane) {
            int place = 0;
            for (const int axis : operand.order)
              place += lane / lane_stride(axis) % digits[axis].lanes * digits[axis].vector *
                       buffer.strides[axis];
            return place;
          });
    };
    add_by_digits(buffer.copy, [&](int axis) { return buffer.thread_strides[axis]; });
    stalls_ += rounds * barrier_latency / target_.memory_latency;
    if (const FragmentLayout* fragments = buffer.fragments) {
      const double words = points(schedule_, operand.axes) * schedule_[buffer.own_axis].lanes /
                           (buffer.packing * target_.lanes);
      add(words, fragments->registers(), [&](int lane) {
        const Cell cell = fragments->cell(lane, 0);
        return cell.row * buffer.strides[buffer.own_axis] + cell.column;
      });
      registers_ += words * bytes / 8;
      return;
    }
    add_by_digits(schedule_, [&](int axis) { return layout_.strides[axis].lane; });
    // The compiler reads one element of the fold ahead, or a whole wide load of them.
    const int ahead = adjacent == buffer.fold_axis ? schedule_[adjacent].vector : 1;
    registers_ += ahead * points(schedule_, operand.axes & ~only(buffer.fold_axis)) * bytes / 4;
  }

  /// On a CPU, the shifts and masks of scalars beside dot instructions are constants once they are
  /// unrolled, and otherwise run on other units.
  double share(const Nest::Span& span) const {
    const bool is_scalar = places(schedule_, span.tile, &Digits::lanes) == 1;
    const bool on_fold = std::has_single_bit(span.tile) && nest_.axes[last_axis(span.tile)].folded;
    return !threaded_ && nest_.has_dots && is_scalar && on_fold ? 0.1 : 1;
  }

  /// What follows a stream's folds is spread over all its threads, and takes next to no time.
  bool is_finishing(const Nest::Span& span) const {
    return nest_.pace == Nest::Pace::Streamed && span.spread >> nest_.job_order.size() == 0;
  }

  bool encloses_a_fold(int axis) const {
    return std::ranges::any_of(
        nest_.axes, [&](const Nest::Axis& inner) { return (inner.around & only(axis)) != 0; });
  }

  void count_trips() {
    Axes serial = 0;
    const auto add = [&](int axis, Axes outer) {
      const Nest::Axis& own = nest_.axes[axis];
      const double tiles =
          std::ceil(static_cast<double>(own.length) / static_cast<double>(schedule_[axis].tile()));
      trips_[axis] = own.folded || own.ordered || nest_.pace == Nest::Pace::Alone
                         ? tiles
                         : std::min<double>(schedule_[axis].serial, tiles);
      jobs_ *= std::ceil(tiles / trips_[axis]);
      const bool loops =
          trips_[axis] > 1 || (own.folded && own.extent.max() > schedule_[axis].tile());
      loops_[axis] = loops ? only(axis) | outer : 0;
    };
    for (const int axis : nest_.job_order) {
      add(axis, serial);
      serial |= loops_[axis];
    }
    if (nest_.pace == Nest::Pace::Streamed) {
      const int first = nest_.job_order[0];
      trips_[first] = std::ceil(jobs_ / target_.units);
      jobs_ = std::min<double>(jobs_, target_.units);
      for (const int axis : nest_.job_order) loops_[axis] = only(first);
    }
    for (auto axis = static_cast<int>(nest_.job_order.size()); axis < std::ssize(nest_.axes);
         axis++)
      add(axis, loops_of(nest_.axes[axis].around));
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

  bool is_ragged(int axis) const {
    return known_divisor(nest_.axes[axis].extent) % schedule_[axis].tile() != 0;
  }

  void add_fold(const Nest::Fold& fold) {
    const int axis = id_of(fold.loop.axis);
    const double rounds = trips(only(axis));
    const double starts = trips(nest_.axes[axis].around);
    if (loops_[axis] != 0) {
      instructions_ += 3 * rounds + (threaded_ ? 0 : 20 * starts);
      // Inside a block, a loop keeps the unpacking's shifts and masks from being constants.
      if (threaded_ && nest_.has_dots && nest_.axes[axis].around >> nest_.job_order.size() != 0)
        instructions_ += 30 * rounds * points(schedule_, nest_.axes[axis].around);
      // A stream has too few warps to hide the loads and the branch of each round.
      if (nest_.pace != Nest::Pace::Jobs)
        stalls_ += rounds * 2 * barrier_latency / target_.memory_latency;
      if (!fold.has_products)
        chain_ = std::max(chain_, rounds * schedule_[axis].points() * operation_latency);
    }
    // A core keeps only the innermost loop's sums in registers.
    const bool waits_in_memory =
        !threaded_ && std::ranges::any_of(nest_.folds, [&](const auto& entry) {
          const int inner = id_of(entry.second.loop.axis);
          return (nest_.axes[inner].around & only(axis)) != 0 && trips_[inner] >= 8;
        });
    // A thread keeps a state for each level of the loop too.
    const size_t states = threaded_ ? 1 + levels_of(nest_, fold, schedule_, target_).size() : 1;
    bool exchanges = false;
    for (const Nest::Member& member : fold.members) {
      const double count = points(schedule_, member.span.tile);
      const size_t words =
          threaded_ && fold.loop.members[&member - fold.members.data()]->type == DType::F64 ? 2 : 1;
      registers_ += waits_in_memory ? 0 : count * static_cast<double>(states * words);
      instructions_ += waits_in_memory ? count * rounds : 0;
      if (member.product) {
        if (fold.loop.members[&member - fold.members.data()]->stateful)
          instructions_ += count * rounds;
        add_product(*member.product, axis);
        continue;
      }
      if (const auto* product = layout_.multiplication(axis))
        product_cycles_ +=
            rounds * count * schedule_[axis].points() * target_.lanes / product->instruction->rate;
      if (is_ragged(axis) && !fold.has_products && schedule_[axis].slots == 1)
        instructions_ += count * schedule_[axis].points() * rounds;
      if (member.deferred) continue;
      const int warps = fold.parked ? 1 : places(schedule_, member.over, &Digits::warps);
      const double shuffles =
          std::log2(places(schedule_, member.over, &Digits::lanes)) + (fold.parked ? 1 : 0);
      instructions_ += starts * count * (3 * shuffles + (warps > 1 ? 4 + 2 * warps : 0));
      if (threaded_) requests_ += starts * count * (shuffles + (warps > 1 ? warps : 0));
      exchanges |= warps > 1;
    }
    if (exchanges) stalls_ += starts * barrier_latency / target_.memory_latency;
  }

  void from_memory(const Nest::Access& access, double bytes) {
    double& counted = read_[access.param];
    const double fresh = std::min(bytes, access.total_bytes - counted);
    counted += fresh;
    memory_bytes_ += fresh;
    again_bytes_ += bytes - fresh;
  }

  void add_product(const Nest::Product& product, int depth) {
    const double rounds = trips(only(depth) | nest_.axes[depth].around);
    // As so many halves.
    const auto deep = static_cast<double>(schedule_[depth].tile() * size_of(nest_.operands)) / 2;
    const auto wide = static_cast<double>(schedule_[product.columns].tile());
    product_cycles_ += rounds * 64 * deep * std::max(wide, 32.0) / target_.matrix.rate;
    product_bytes_ += rounds * 2 * deep * (wide + (product.left ? 0 : 64));
    instructions_ += rounds * (20 + deep / 4);
    if (product.left) registers_ += deep / 4;
    // One that is made outside the loop is copied in each step.
    if (product.left && trips(nest_.span(product.left).tile) < rounds)
      instructions_ += rounds * deep / 4;
    // Inside another loop that multiplies, ptxas waits for each instruction of a loop's products.
    if (trips_[depth] > 1 && std::ranges::any_of(nest_.folds, [&](const auto& entry) {
          return entry.second.has_products &&
                 (nest_.axes[depth].around & only(id_of(entry.second.loop.axis))) != 0;
        })) {
      stalls_ +=
          rounds * 2 * deep / MatrixUnit::depth_bytes * barrier_latency / target_.memory_latency;
    }
    // Unless it can run on into the next step, a product is waited for.
    if (product.left || trips_[depth] == 1)
      stalls_ += rounds * barrier_latency / target_.memory_latency;
  }

  void add_access(const Nest::Access& access) {
    if (access.by_channel ||
        (access.stores && nest_.outlet && schedule_[nest_.columns].slots > 1)) {
      if (access.total_bytes > target_.cache_bytes / 4 || nest_.params[access.param].constant)
        from_memory(access, touched_bytes(nest_, access, 32));
      return;
    }
    if (is_finishing(access.span)) return;
    const Schedule& digits = layout_.digits_for(schedule_, access.span.tile);
    const bool is_staged = &digits != &schedule_;
    const double rounds = trips(access.span.spread);
    double width = 1;
    for_each_axis(threaded_ ? access.contiguous : 0, [&](int axis) {
      const auto aligned = static_cast<double>(
          std::gcd(digits[axis].vector, known_divisor(nest_.axes[axis].extent)));
      width = std::max(width, std::min(aligned, target_.access_bytes / access.element_bytes));
    });
    const double count = points(digits, access.span.tile) / width;
    const bool gathers =
        !threaded_ && places(schedule_, access.span.tile & ~access.contiguous, &Digits::lanes) > 1;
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
    (access.stores && nest_.rows >= 0 ? storing_ : requests_) +=
        rounds * count *
        (threaded_ ? blocks(access, width * access.element_bytes, 128, of_warp) : 0.5);

    if (nest_.locals.contains(access.param) || nest_.streamed.contains(access.term->hash)) return;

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
    const bool cached =
        !nest_.params[access.param].constant && access.total_bytes < target_.cache_bytes / 4;
    if (!cached) from_memory(access, touched);

    // The loads of one loop are in flight together.
    if (!threaded_) return;
    const Axes loops = loops_of(access.span.spread);
    // A staged tile is loaded a step ahead, so the step's arithmetic hides part of the wait.
    const double hidden =
        is_staged ? (instructions_ + 4 * product_cycles_) / target_.memory_latency : 0;
    if (!in_flight_.contains(loops)) stalls_ += std::max(0.0, rounds * (cached ? 0.5 : 1) - hidden);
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
    for (const auto& [own, users] : nest_.reused) {
      // All that a stream's tiles share stays for as long as they last.
      if (nest_.pace == Nest::Pace::Streamed && loops_of(own.spread) == 0 &&
          loops_of(users.spread) != 0) {
        registers_ += points(schedule_, own.tile) *
                      (nest_.has_dots && target_.dots.takes_shorts ? target_.dots.digits : 1);
        continue;
      }
      if (points(schedule_, users.tile) == points(schedule_, own.tile)) continue;
      // The innermost fold's elements pass one at a time.
      const int innermost = last_axis(own.tile);
      // A block's scales are not needed until its dot instructions are done.
      if (!threaded_ && nest_.has_dots && innermost >= 0 && encloses_a_fold(innermost)) continue;
      const bool passes =
          innermost >= 0 && nest_.axes[innermost].folded && last_axis(users.tile) == innermost;
      const double count = points(schedule_, passes ? own.tile & ~only(innermost) : own.tile);
      registers_ += count;
      most = std::max(most, count);
    }
    registers_ += (threaded_ ? 20 : 3) - most;
  }

  const Nest& nest_;
  const Schedule& schedule_;
  const Target& target_;
  const Layout& layout_;
  bool threaded_;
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

  double job_bytes_ = 0;   ///< From the shared cache, for each job.
  double unit_bytes_ = 0;  ///< The same, once for each unit.
  double memory_bytes_ = 0;
  double again_bytes_ = 0;  ///< That another access has read already.
  std::vector<double> read_ = std::vector<double>(nest_.params.size());  ///< From memory.
};

}  // namespace

double touched_bytes(const Nest& nest) {
  std::vector<double> by_param(nest.params.size());
  for (const Nest::Access& access : nest.accesses) {
    by_param[access.param] =
        std::min(by_param[access.param] + touched_bytes(nest, access, access.element_bytes),
                 access.total_bytes);
  }
  return std::accumulate(by_param.begin(), by_param.end(), 0.0);
}

double estimate(const Nest& nest, const Schedule& schedule, const Target& target) {
  const Layout layout = lay_out(nest, schedule, target);
  return layout.problem ? INFINITY : Estimator(nest, schedule, target, layout).seconds();
}

}  // namespace snell
