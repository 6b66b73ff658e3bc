#include "search/usage.hpp"

#include <algorithm>
#include <cmath>

#include "search/accesses.hpp"

namespace snell {
namespace {

constexpr double operation_latency = 4;  // cycles
constexpr double barrier_latency = 40;
constexpr double tile_latency = 130;  // Of taking a tile from a stream.
constexpr double nearest_cache_bytes = 32 << 10;

class Counter {
 public:
  Usage usage;

  Counter(const TileProgram& program, const Target& target)
      : nest_(program.nest),
        schedule_(program.schedule),
        layout_(program.layout),
        target_(target),
        threaded_(target.lanes_are_threads),
        is_in_stream_(layout_.streams() || schedule_.hosted) {
    trips_.fill(1);
    fills_.resize(layout_.buffers.size());
    usage.registers = threaded_ ? program.state_registers : 0;
    for (const int axis : nest_.job_order) usage.jobs *= tiles(axis);
    add(program.ops, 1, 0);
    for (const auto& [work, cost] : nest_.work) {
      if (is_finishing(work.span)) continue;
      const double count = cost * layout_.operations(nest_, schedule_, work) *
                           trips(work.span, work.operand) * share(work.span);
      usage.instructions += count;
      if ((work.span.tile & ~nest_.free_axes()) == 0) usage.epilogue += count;
    }
    for (const Nest::Span& span : nest_.slow_functions) {
      // Inside another product's fold they are approximated.
      const bool is_quick = nest_.rounds_operands &&
                            nest_.axes[std::max(last_axis(span.tile), 0)].role == Nest::Role::Depth;
      usage.slow_functions += is_quick ? 0 : schedule_.points(span.tile) * trips(span.spread);
    }
    for (const Nest::Access& access : nest_.accesses) add_access(access);
    add_reused_registers();
    // Where the registers are set or mostly taken, the compiler puts off the loads that do not fit.
    const double room = layout_.has_rings() || is_in_stream_
                            ? (layout_.threads_copy() ? INFINITY : 16)
                        : nest_.instruction ? 32
                                            : INFINITY;
    usage.registers += std::min(most_in_flight_, room);
    describe_layout();
  }

 private:
  void describe_layout() {
    const auto flag = [](bool holds) { return holds ? 1.0 : 0.0; };
    usage.jobs_on_unit = schedule_.jobs_on_unit();
    usage.warps = layout_.warps;
    usage.register_limit = std::min(layout_.registers, target_.registers);
    usage.statements = layout_.statements;
    if (layout_.streams()) {
      usage.stream_slot_bytes = static_cast<double>(layout_.buffers[0].slot_bytes);
      usage.stream_slots = layout_.buffers[0].slots;
      const Axes others = nest_.free_axes() & ~layout_.buffers[0].operand->axes;
      usage.stream_batch = schedule_.product(others, &Digits::tile);
      usage.stream_tiles = static_cast<double>(layout_.tiles);
    }
    usage.starts_late = flag(layout_.looks_up_rows());
    usage.has_rings = flag(layout_.has_rings());
    usage.threads_copy = flag(layout_.threads_copy());
    usage.is_hosted = flag(schedule_.hosted);
    usage.has_products = flag(nest_.instruction != nullptr);
    usage.has_dots = flag(nest_.has_dots);
    const auto has_bytes = [](const Layout::RowCopy& copy) { return copy.rows.element_bytes == 1; };
    usage.widens_bytes =
        flag(!nest_.has_dots && std::ranges::any_of(layout_.row_copies, has_bytes));
    for (const Layout::Buffer& buffer : layout_.buffers)
      usage.early_bytes +=
          buffer.is_early ? static_cast<double>(buffer.slots * buffer.slot_bytes) : 0;
    const auto is_lone = [](const Layout::Buffer& x) { return x.slots == 1 && !x.is_result(); };
    usage.runs_ahead = flag(schedule_.persistent && std::ranges::none_of(layout_.buffers, is_lone));
    const auto is_passed = [](const Layout::Buffer& x) { return x.is_result() && !x.is_ring(); };
    usage.passes_result = flag(std::ranges::any_of(layout_.buffers, is_passed));
    usage.is_uneven = flag(schedule_.persistent && !nest_.masks.empty());
    if (schedule_.lags) {
      usage.lagging_cycles = nest_.instruction->warps * usage.product_cycles * layout_.lag /
                             tiles(layout_.lagging_fold);
    }
    usage.runs_seldom = flag(nest_.condition != nullptr);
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
      // A core looks too little ahead to overlap a long unrolled fold with the next one.
      if (!threaded_ && op.kind == Start && (loops & ~nest_.free_axes()) == 0 && !nest_.has_dots)
        usage.chain +=
            times * operation_latency * std::max(schedule_[op.fold->axis].points() - 12, 0);
      if (op.kind == Copy) add_copy(op.buffer, times);
      if (op.kind == Carry) add_scan(*op.scan, times);
      if (op.kind == Barrier && !layout_.streams())
        usage.stalls += times * barrier_latency / target_.memory_latency;
      for (const size_t k : op.members) {
        for (const Nest::Product& product : op.fold->members[k].products) {
          if (op.kind == Contract) add_product(*op.fold, k, product, times);
        }
        if (op.kind == Merge || op.kind == Share) add_merge(*op.fold, k, times);
        if (op.kind == Fold && is_ragged(op.fold->axis) && !op.fold->has_products &&
            !has(peeled_, op.fold->axis))
          usage.instructions +=
              times * schedule_.points(op.fold->members[k].span.tile | only(op.fold->axis));
      }
    }
  }

  void add_loop(const TileOp& loop, double times, Axes loops) {
    using enum TileOp::Kind;
    double count = 1;
    if (loop.kind == Round) {
      count = trips_[nest_.job_order[0]] = std::ceil(usage.jobs / target_.units);
      usage.jobs = std::min<double>(usage.jobs, target_.units);
      loops = only(nest_.job_order[0]);
      for (const int axis : nest_.job_order) loops_[axis] = loops;
    } else if (loop.axis >= 0) {
      const int serial = schedule_[loop.axis].serial;
      count = trips_[loop.axis] =
          serial > 1 ? std::min<double>(serial, tiles(loop.axis)) : tiles(loop.axis);
      if (!nest_.axes[loop.axis].folded)
        usage.jobs = usage.jobs / tiles(loop.axis) * std::ceil(tiles(loop.axis) / count);
      loops_[loop.axis] = loops |= only(loop.axis);
    }
    if (loop.kind == Round) usage.stalls += count * tile_latency / target_.memory_latency;
    if (loop.peels) peeled_ |= only(loop.axis);
    // Nothing hides the first step's copies.
    if (!loop.before.empty()) usage.stalls += times;
    add(loop.body, times * count, loops);
    if (loop.kind != Steps) return;
    const double rounds = times * count;
    const Axes around = nest_.axes[loop.axis].around;
    usage.instructions += 3 * rounds + (threaded_ ? 0 : 20 * times);
    // A core divides for each element, unless the step is a multiple or a factor of the divisor.
    for (const int64_t divisor :
         threaded_ ? std::vector<int64_t>() : nest_.axes[loop.axis].divisors) {
      const int64_t step = schedule_[loop.axis].tile();
      usage.instructions += 3 * rounds *
                            (step % divisor == 0   ? 0
                             : divisor % step == 0 ? 1
                                                   : schedule_[loop.axis].points());
    }
    // Inside a block, a loop keeps the unpacking's shifts and masks from being constants.
    if (threaded_ && nest_.has_dots && (around & ~nest_.free_axes()) != 0)
      usage.instructions += 30 * rounds * schedule_.points(around);
    // A stream has too few warps to hide the loads and the branch of each round.
    if (is_in_stream_) usage.stalls += rounds * 1.4 * barrier_latency / target_.memory_latency;
    if (!loop.fold->has_products)
      usage.chain =
          std::max(usage.chain, rounds * schedule_[loop.axis].points() * operation_latency);
  }

  /// A copy into a buffer, and the threads' reads from there. `add_access` counts its loads.
  void add_copy(int number, double times) {
    const Layout::Buffer& buffer = layout_.buffers[number];
    const Nest::Operand& operand = *buffer.operand;
    fills_[number] = times;
    if (buffer.mover == Layout::Mover::Stream) return;
    if (operand.strip) return add_strip(buffer, times);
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
      usage.instructions += rounds * (2 + count);
      // The factor is fitted: a warp also waits for its turn at shared memory.
      usage.requests +=
          rounds * count *
          (threaded_ ? 1.3 * shared_cycles(width * bytes, target_.lanes, first_byte) : 0.5);
    };
    if (buffer.is_ring()) {
      const double filled = times * static_cast<double>(buffer.slot_bytes);
      usage.copied_bytes += filled;
      if (times > 1 &&
          (usage.ring_fills == 0 || times / buffer.slots > usage.ring_fills / usage.ring_slots))
        std::tie(usage.ring_fills, usage.ring_slots) = std::pair(times, buffer.slots);
      if (buffer.mover == Layout::Mover::Engine && !buffer.is_result()) {
        const int64_t past = schedule_[buffer.across].tile() - nest_.axes[buffer.across].length;
        usage.empty_rows +=
            times * static_cast<double>(buffer.panels() * std::max<int64_t>(past, 0));
      }
      if (const Window& window = operand.window.value(); window.gathered) {
        const auto is_own = [&](const Nest::Access& x) { return same(x.term, window.access); };
        const int run_bytes = std::ranges::find_if(nest_.accesses, is_own)->run * bytes;
        usage.gathered_rows += filled / Rings::panel_bytes;
        // The nearest cache serves about half of the runs of rows that overlap.
        usage.gathered_runs += std::max(filled / run_bytes - filled / Rings::panel_bytes, 0.0) *
                               (operand.rows_overlap ? 0.5 : 1);
      }
    } else {
      add(buffer.copy, times, [&](int axis) { return buffer.thread_strides[axis]; });
    }
    if (buffer.is_matrix()) return;
    add(schedule_, std::max(times, trips(operand.axes)),
        [&](int axis) { return layout_.strides[axis].lane; });
    if (buffer.loop < 0) return;
    // The compiler reads one element of the fold ahead, or a whole wide load of them.
    const int ahead = buffer.along == buffer.loop ? schedule_[buffer.loop].vector : 1;
    usage.registers += ahead * schedule_.points(operand.axes & ~only(buffer.loop)) * bytes / 4;
  }

  /// A strip's copies, and the threads' reads, which take up to 16 bytes of two rows each.
  void add_strip(const Layout::Buffer& buffer, double times) {
    constexpr double taking = 12, keeping = 4;  // Instructions.
    const Nest::Strip& strip = buffer.operand->strip.value();
    const double steps = tiles(buffer.along);
    const double fills = times / steps * std::ceil(steps / buffer.period);
    const double slot = static_cast<double>(buffer.slot_bytes), in_step = slot / buffer.period;
    usage.copied_bytes += fills * slot;
    usage.memory_bytes += std::min(volume(buffer.operand->term) / static_cast<double>(strip.span) *
                                       static_cast<double>(strip.length * size_of(buffer.type)),
                                   typical_bytes(nest_.params[buffer.operand->term->id]));
    if (buffer.swizzled && fills > 1 && usage.ring_fills == 0)
      std::tie(usage.ring_fills, usage.ring_slots) = std::pair(fills, buffer.slots);
    const double words = in_step / layout_.warps / target_.lanes / 4;
    const double reads = std::max<double>(words / 4, schedule_[buffer.across].points());
    usage.instructions += fills * taking + times * (reads + (buffer.period > 1 ? keeping : 0));
    usage.requests += times * std::max(words, reads);
    usage.registers += std::max(words, reads) + 3;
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
    const bool waits_in_memory = std::ranges::any_of(nest_.folds, [&](const auto& entry) {
      return has(nest_.axes[entry.second.axis].around, fold.axis) && tiles(entry.second.axis) >= 8;
    });
    for (const Nest::Member& member : fold.members) {
      const double count = schedule_.points(member.span.tile);
      (waits_in_memory ? usage.instructions : usage.registers) +=
          waits_in_memory ? count * times * tiles(fold.axis) : count;
    }
  }

  void add_merge(const Nest::Fold& fold, size_t k, double times) {
    const Nest::Member& member = fold.members[k];
    const double count = times * schedule_.points(member.span.tile);
    const bool waits = layout_.streams() && fold.can_wait;
    const int warps = waits ? 1 : schedule_.warps(member.over);
    const double shuffles = std::log2(schedule_.lanes(member.over)) + (waits ? 1 : 0);
    usage.instructions += count * (3 * shuffles + (warps > 1 ? 4 + 2 * warps : 0));
    if (threaded_) usage.requests += count * (shuffles + (warps > 1 ? warps : 0));
  }

  /// What a scan takes across lanes, warps and tiles. The nest's work counts the rest.
  void add_scan(const Nest::Scan& scan, double times) {
    const Digits& digits = schedule_[scan.axis];
    const double rows = schedule_.points(scan.rows), levels = std::log2(digits.lanes);
    const double runs = digits.lanes > 1 ? digits.registers : 1;
    const double warps = digits.warps > 1 ? digits.warps : 0;
    usage.instructions += times * operations_on_totals(scan, schedule_);
    usage.registers += threaded_ ? rows * (digits.points() + (runs + 2) * scan.words) : 2 * rows;
    if (threaded_) usage.requests += times * rows * (runs * levels + warps) * scan.words;
    // A core overlaps one tile with the next, except for the carried total.
    constexpr double shuffle_steps = 7, carry_steps = 9;
    const double in_tile = digits.points() / runs + shuffle_steps * levels + runs + warps;
    usage.chain += times * operation_latency * (carry_steps + (threaded_ ? in_tile : 0));
  }

  void from_memory(const Nest::Access& access, double bytes) {
    double& counted = read_[access.term->id];
    const double fresh = std::min(bytes, access.total_bytes - counted);
    counted += fresh;
    usage.memory_bytes += fresh;
    usage.again_bytes += bytes - fresh;
    double run = access.element_bytes;
    for (const auto& [stride, axis] : access.strides) {
      const double step = stride * access.element_bytes;
      const int64_t count = std::min(schedule_[axis].tile(), nest_.axes[axis].length);
      if (step <= run) run += static_cast<double>(count - 1) * step;
    }
    (access.term->kind == Kind::Store ? usage.written_runs : usage.read_runs) +=
        fresh / std::max(run, 32.0);
  }

  void add_product(const Nest::Fold& fold, size_t k, const Nest::Product& product, double times) {
    const Instruction& instruction = *nest_.instruction;
    const auto in_warp = [&](int axis) {
      return static_cast<double>(schedule_[axis].tile()) / schedule_[axis].warps;
    };
    const double rows = in_warp(nest_.rows), columns = in_warp(product.columns);
    const double bytes = in_warp(fold.axis) * static_cast<double>(size_of(instruction.operand));
    const bool in_registers = !layout_.buffer_for(product.left);
    // Fragments that are loaded to registers serve every product of that operand.
    const int shares = instruction.is_asynchronous ? 1 : nest_.operands[product.left].products;
    usage.product_cycles += times * rows * in_warp(fold.axis) *
                            std::max(columns, 8.0 * instruction.warps) / instruction.rate;
    usage.product_bytes +=
        times * bytes * (columns / instruction.warps + (in_registers ? 0 : rows / shares));
    usage.instructions += times * (20 + bytes / 8);
    if (fold.loop.members[k]->stateful)
      usage.instructions += times * schedule_.points(fold.members[k].span.tile);
    const Nest::Operand& left = nest_.operands[product.left];
    // Two batches of an unpacked operand are in registers at a time.
    const double held = left.is_unpacked
                            ? std::min(1.0, 2 * Instruction::unpacked_depth / in_warp(fold.axis) /
                                                static_cast<double>(fold.members.size()))
                            : 1;
    if (in_registers) usage.registers += held * bytes * rows / 128 / left.products;
    if (!instruction.is_asynchronous) {
      usage.instructions += times * bytes / 32 * (rows * columns / 128 + (rows + columns) / 16);
      usage.registers += layout_.has_rings() ? (rows + columns) / 4 : 14;  // For fragments.
      return;
    }
    // One that is made outside the loop is copied in each step.
    if (in_registers && trips(nest_.operands[product.left].axes) < times)
      usage.instructions += times * bytes / 8;
    // Inside another loop that multiplies, ptxas waits for each instruction of a loop's products.
    if (trips_[fold.axis] > 1 && std::ranges::any_of(nest_.folds, [&](const auto& entry) {
          return entry.second.has_products && has(nest_.axes[fold.axis].around, entry.second.axis);
        })) {
      usage.stalls += 2 * times * bytes / 32 * barrier_latency / target_.memory_latency;
    }
    // Unless it can run on into the next step, a product is waited for.
    if (in_registers || trips_[fold.axis] == 1) {
      const double waits = times / static_cast<double>(fold.members[k].products.size());
      usage.stalls += 2 * waits * barrier_latency / target_.memory_latency;
      usage.product_waits += waits;
    }
  }

  void add_access(const Nest::Access& access) {
    const Param& param = nest_.params[access.term->id];
    // The load may have a buffer of its own, inside an operand that has none.
    const auto own = nest_.scalar_operands.find(access.term->hash);
    const bool has_own = own != nest_.scalar_operands.end() && layout_.buffer_for(own->second);
    const int operand =
        has_own && !layout_.buffer_for(access.operand) ? own->second : access.operand;
    const Layout::Buffer* buffer = layout_.streams() ? nullptr : layout_.buffer_for(operand);
    if (buffer && buffer->is_ring()) {
      if (!buffer->operand->strip &&
          (access.total_bytes > target_.cache_bytes / 4 || param.constant))
        from_memory(access, touched_bytes(nest_, access, 32));
      return;
    }
    if (is_finishing(access.span)) return;
    if (!buffer && is_loaded_already(access)) return;
    const Tiling& digits = buffer ? buffer->copy : schedule_;
    const bool is_staged = buffer != nullptr && buffer->is_ahead && !layout_.has_rings();
    const double rounds = trips(access.span, operand);
    double width = 1;
    for_each_axis(threaded_ ? access.contiguous : 0, [&](int axis) {
      const auto aligned = static_cast<double>(std::gcd(digits[axis].vector, access.aligned));
      width = std::max(width, std::min(aligned, target_.access_bytes / access.element_bytes));
    });
    const double count = access.work.depth >= 0
                             ? layout_.operations(nest_, schedule_, access.work)
                             : digits.points(access.span.tile) / width / sharing(access);
    // An element that several results share stays in a register until its last use.
    if (sharing(access) > 1) usage.registers += digits.points(access.span.tile & nest_.free_axes());
    add_indexing(access, digits, rounds, count);
    if (!threaded_) usage.requests += rounds * count * conflict_cycles(access);
    const bool gathers = !threaded_ && !is_shuffled(access) &&
                         schedule_.lanes((access.span.tile & ~access.contiguous) |
                                         (nest_.has_dots ? 0 : access.broken)) > 1;
    if (is_shuffled(access)) usage.instructions += rounds * count * 4;
    // A scalar that a mask may replace is broadcast by an instruction of its own.
    if (!threaded_ && access.clamped != 0 && schedule_.lanes(access.span.tile) == 1)
      usage.instructions += rounds * count * 1.5;
    // Each lane's store waits for a line of its own, where loads would overlap.
    if (gathers && access.term->kind == Kind::Store && access.total_bytes > 8 * nearest_cache_bytes)
      usage.instructions += rounds * count * 4 * target_.lanes;
    // A scatter that combines also loads, and tests each lane's guard.
    if (gathers && access.term->write != Write::Set)
      usage.instructions += rounds * count * 6 * target_.lanes;
    usage.instructions += rounds * (1 + count * (gathers                       ? 3 * target_.lanes
                                                 : threaded_ || nest_.has_dots ? 1
                                                                               : 0.5));
    for_each_axis(access.span.tile, [&](int axis) {
      usage.instructions += is_ragged(axis) ? digits[axis].registers * trips(only(axis)) * 2 : 0;
    });
    // The threads of a copy span several warps. One warp's are along the most contiguous axes.
    int lanes_left = target_.lanes;
    const auto of_warp = [&](int axis) {
      const int lanes = std::min(digits[axis].lanes, lanes_left);
      lanes_left /= lanes;
      return std::pair<double, double>(lanes, digits[axis].vector);
    };
    const bool is_in_fold = (loops_of(access.span.spread) & ~nest_.free_axes()) != 0;
    if (layout_.has_rings() && is_in_fold) usage.direct_loads += rounds * count;
    const bool is_in_epilogue = access.term->kind == Kind::Store ||
                                (nest_.columns >= 0 && access.span.tile == nest_.free_axes());
    (is_in_epilogue && layout_.has_rings() ? usage.storing : usage.requests) +=
        rounds * count * (is_in_stream_ ? 0.8 : 1) *
        (threaded_ ? blocks(access, width * access.element_bytes, 128, of_warp)
                   : cycles_of_core(access));

    if ((layout_.streams() && has_own) || layout_.temporaries.contains(access.term->id)) return;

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
    (touched <= nearest_cache_bytes * (threaded_ ? 2 : 1) ? usage.unit_bytes : usage.job_bytes) +=
        for_job * again;
    if (threaded_ && !buffer && access.term->kind == Kind::Load) add_refetching(access, rounds);
    const bool cached = !param.constant && access.total_bytes < target_.cache_bytes / 4;
    if (!cached) from_memory(access, touched);
    // Lookups in a table that outgrows the cache pay again for a row that an earlier one had.
    if (param.constant && access.looked_up != 0 && access.total_bytes > target_.cache_bytes)
      usage.memory_bytes += std::max(covered_bytes(nest_, access, sector) - touched, 0.0);
    if (threaded_ && !access.offsets.empty() && touched > nearest_cache_bytes * 8) {
      const auto lane_stride = [&](int axis) {
        return buffer ? buffer->thread_strides[axis] : layout_.strides[axis].lane;
      };
      usage.wasted_bytes += touched * (cost_of_sectors(access, digits, static_cast<int>(width),
                                                       target_.lanes, lane_stride) -
                                       1);
    }

    // The loads of one loop are in flight together.
    if (!threaded_) return;
    const Axes loops = loops_of(access.span.spread);
    // A staged tile is loaded a step ahead, so the step's arithmetic hides part of the wait.
    const double hidden =
        is_staged ? (usage.instructions + 4 * usage.product_cycles) / target_.memory_latency : 0;
    if (!in_flight_.contains(loops))
      usage.stalls +=
          std::max(0.0, rounds * (cached ? 0.5 : 1) * (layout_.has_rings() ? 2 : 1) - hidden);
    double& words = in_flight_[loops];
    words += count * std::ceil(width * access.element_bytes / 4);
    most_in_flight_ = std::max(most_in_flight_, words);
  }

  /// A loop may go along rows a part of a line at a time. If each warp has many such rows, the
  /// nearest cache cannot keep the lines of all the warps that run.
  void add_refetching(const Nest::Access& access, double rounds) {
    constexpr double line = 128, kept_lines = 8;
    if (access.strides.size() < 2 || is_in_stream_) return;
    const auto [stride, along] = access.strides[0];
    const double piece = static_cast<double>(schedule_[along].tile()) * access.element_bytes;
    if (stride != 1 || trips_[along] == 1 || piece >= line ||
        access.strides[1].first * access.element_bytes < line)
      return;
    const double lines = blocks(access, access.element_bytes, line, [&](int axis) {
      return std::pair(static_cast<double>(schedule_[axis].tile()) / schedule_[axis].warps, 1.0);
    });
    const double lost = std::clamp(lines / kept_lines - 1, 0.0, 1.0);
    usage.refetched_bytes +=
        lost * rounds * schedule_.warps(access.span.tile) * lines * (line - piece);
  }

  /// On a core, how many of a tile's points have each element of a window in common.
  double sharing(const Nest::Access& access) const {
    double times = 1;
    for (size_t i = 1; i < access.strides.size() && !threaded_; i++) {
      const auto [stride, place] = access.strides[i - 1];
      const auto [next, tap] = access.strides[i];
      if (stride != next || !nest_.axes[tap].folded || schedule_.lanes(only(place) | only(tap)) > 1)
        continue;
      const std::vector<int64_t>& divisors = nest_.axes[tap].divisors;
      const auto row =
          static_cast<int>(divisors.empty() ? nest_.axes[tap].length : divisors.back());
      const double places = schedule_[place].points(),
                   taps = std::gcd(schedule_[tap].points(), row);
      times *= places * taps / (places + taps - 1);
    }
    return times;
  }

  /// A core takes two loads in a cycle, unless they span two lines of its cache.
  double cycles_of_core(const Nest::Access& access) const {
    const bool is_vector = schedule_.lanes(access.span.tile) > 1;
    return is_vector && access.aligned < target_.lanes && !nest_.has_dots ? 1 : 0.5;
  }

  bool is_shuffled(const Nest::Access& access) const {
    return !threaded_ && schedule_.lanes(access.shuffled) > 1;
  }

  /// Lines that are a multiple of a page apart share a set of a core's caches, and evict each
  /// other.
  double conflict_cycles(const Nest::Access& access) const {
    constexpr double page = 4096, in_nearest_set = 8, in_next_sets = 64;
    const auto shares_set = [&](double stride) {
      return stride > 0 && std::fmod(stride * access.element_bytes, page) == 0;
    };
    // If a gather's or a scatter's lanes are that far apart, every lane misses the cache.
    for (const auto& [stride, axis] : access.strides) {
      if (shares_set(stride) && schedule_[axis].lanes > 1 &&
          schedule_[axis].tile() > in_nearest_set)
        return 12.0 * target_.lanes;
    }
    // That matters only if a later tile needs the rest of the line.
    const bool is_store = access.term->kind == Kind::Store;
    const bool comes_back = is_store ? schedule_.points(access.contiguous) < target_.lanes
                                     : (access.span.tile & layout_.looping_folds) != 0;
    if (!comes_back || schedule_.lanes(access.span.tile) > 1) return 0;
    double lines = 1;
    for (const auto& [stride, axis] : access.strides) {
      if (shares_set(stride))
        lines *= schedule_[axis].points() * (nest_.axes[axis].folded ? trips_[axis] : 1);
    }
    return lines > (is_store ? in_nearest_set : in_next_sets) ? 8 : lines > in_nearest_set ? 2 : 0;
  }

  /// The arithmetic on indices for `count` loads or stores in each of so many rounds.
  void add_indexing(const Nest::Access& access, const Tiling& digits, double rounds, double count) {
    for (const auto& [hash, axes] : nest_.divisions) {
      if ((axes & ~access.divided) == 0 && divided_.insert(hash).second)
        usage.divisions += trips(axes) * digits.points(axes);
    }
    Axes uneven = access.clamped | (threaded_ ? access.divided : 0);
    if (threaded_) {
      for_each_axis(access.span.tile,
                    [&](int axis) { uneven |= is_ragged(axis) ? only(axis) : 0; });
      usage.addresses += rounds * std::min(digits.points(uneven), count);
    } else if (uneven != 0) {
      // A SIMD load first tests whether its lanes are adjacent.
      usage.addresses +=
          trips(uneven) * digits.points(uneven) +
          (digits.lanes(uneven) > 1 && !is_shuffled(access) ? 2 * rounds * count : 0);
    }
  }

  /// Whether another pass over the same row has put each element in the same thread's registers.
  bool is_loaded_already(const Nest::Access& access) {
    if (!threaded_ || is_in_stream_ || access.term->kind != Kind::Load ||
        !access.term->loaded.empty() || (access.span.spread & layout_.looping_folds) != 0 ||
        (access.divided | access.clamped) != 0)
      return false;
    Hash name = hash_of(access.term->id, offset_of(access.term->index[0]));
    for (const auto& [stride, axis] : access.strides) {
      const Digits& digits = schedule_[axis];
      const bool is_whole = digits.tile() >= nest_.axes[axis].length;
      name = hash_of(name, static_cast<int64_t>(stride), is_whole ? -nest_.axes[axis].length : axis,
                     digits.warps, digits.registers, digits.lanes, digits.vector);
    }
    return !loaded_.insert(name).second;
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
        usage.registers += schedule_.points(own.tile) *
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
      // Unless they are loaded outside a loop of their users. The fixed allowance covers a few.
      const bool is_hoisted = passes && loops_of(own.spread) != loops_of(users.spread);
      if (is_hoisted && threaded_ && !nest_.instruction)
        usage.registers += std::max(0.0, schedule_.points(own.tile) - 40.0);
      const double count = schedule_.points(passes ? own.tile & ~only(innermost) : own.tile);
      usage.registers += count;
      most = std::max(most, count);
    }
    usage.registers += (threaded_ ? 20 : nest_.has_dots ? 3 : 2) - most;
  }

  const Nest& nest_;
  const Schedule& schedule_;
  const Layout& layout_;
  const Target& target_;
  bool threaded_, is_in_stream_;
  std::array<double, max_axes> trips_;  ///< Of each axis's own loop in one job.
  std::array<Axes, max_axes> loops_{};  ///< Its loop and those around it.
  std::vector<double> fills_;           ///< By buffer.
  Axes peeled_ = 0;
  std::set<Hash> divided_, loaded_;
  std::map<Axes, double> in_flight_;  ///< By loop: the registers that its loads fill.
  double most_in_flight_ = 0;
  std::vector<double> read_ = std::vector<double>(nest_.params.size());  ///< From memory.
};

}  // namespace

Usage count_usage(const TileProgram& program, const Target& target) {
  return Counter(program, target).usage;
}

}  // namespace snell
