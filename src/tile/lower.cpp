// From a nest and a schedule to the tile IR. Each store asks for the folds and the staged operands
// that it needs, and each of those goes in the outermost loop that has all of its axes.
#include "tile/program.hpp"

namespace snell {
namespace {

using enum TileOp::Kind;
using Mover = Layout::Mover;

constexpr Areas area_of_buffer(int number) { return Areas{1} << number; }
/// Of the tables along an axis. Those that share an area only cost each other a barrier.
Areas area_of(int axis) { return Areas{1} << (32 + axis % 32); }

std::vector<int64_t> levels_of(const Nest& nest, const Nest::Fold& fold, const Digits& digits,
                               const Target& target) {
  using enum Nest::Addends;
  /// Past this many elements for one thread, the outermost level just gets longer.
  constexpr int64_t most_elements = 1 << 26;
  // A matrix instruction keeps its own sums, in one chain.
  if (fold.addends == None || fold.has_products) return {};
  // A mean is subtracted from its data, which magnifies its error, so it gets the shortest chains.
  // Products get those of the vendors' libraries: on a GPU, each level doubles their registers.
  int64_t chain = nest.instruction           ? 8192
                  : fold.addends == Plain    ? 32
                  : fold.addends == Weighted ? 256
                  : target.lanes_are_threads ? 4096
                                             : 512;
  const int64_t steps =
      std::min(nest.axes[fold.axis].extent.max() / digits.tile(), most_elements / digits.points());
  std::vector<int64_t> levels;
  for (int64_t part = std::max<int64_t>(chain / digits.points(), 1); steps > 2 * part;
       part *= chain) {
    levels.push_back(part);
    chain *= 2;
  }
  return levels;
}

class Lowering {
 public:
  Lowering(const TileProgram& program, const Target& target)
      : nest_(program.nest),
        schedule_(program.schedule),
        layout_(program.layout),
        target_(target),
        rings_(program.rings()),
        is_asynchronous_(nest_.instruction && nest_.instruction->is_asynchronous) {}

  double state_registers = 0;

  TileOps run() {
    if (nest_.condition) root_.add({Leave});
    if (layout_.streams()) {
      add_stream();
    } else if (schedule_.persistent) {
      in_loop(root_, {Persistent}, nest_.free_axes(), [&](Block& body) { add_tiles(body, 0); });
    } else {
      add_tiles(root_, 0);
    }
    release(root_, root_.held, 0);
    return std::move(root_.loop.body);
  }

 private:
  /// A loop that is being filled. It joins its parent when it is whole, so whatever is hoisted
  /// out of it comes before it.
  struct Block {
    TileOp loop;
    int depth = 0;
    TileOps last;    ///< The copies for the next step.
    Areas held = 0;  ///< The rings of which it has taken a slot.
    Areas used = 0;  ///< Those that a Contract in it has read.

    void add(TileOp op) {
      loop.reads |= op.reads;
      loop.writes |= op.writes;
      loop.body.reserve(8);
      loop.body.push_back(std::move(op));
    }
  };

  void in_loop(Block& parent, TileOp loop, Axes axes, const std::function<void(Block&)>& fill) {
    Block body{std::move(loop), parent.depth + 1};
    for_each_axis(axes, [&](int axis) { blocks_[axis] = &body; });
    fill(body);
    release(body, body.held, 0);
    for_each_axis(axes, [&](int axis) { blocks_[axis] = nullptr; });
    parent.add(std::move(body.loop));
  }

  Block& block_of(Axes axes) {
    Block* block = &root_;
    for_each_axis(axes, [&](int axis) {
      if (blocks_[axis] && blocks_[axis]->depth > block->depth) block = blocks_[axis];
    });
    return *block;
  }

  /// The loops over the free axes, from this place in their order on, and the stores in them.
  void add_tiles(Block& block, size_t place) {
    if (place == nest_.job_order.size()) return add_stores(block);
    const int axis = nest_.job_order[place];
    const Nest::Axis& own = nest_.axes[axis];
    const bool has_tiles = own.extent.min() < 1 || own.extent.max() > schedule_[axis].tile();
    if (own.ordered || schedule_.hosted ? !has_tiles : schedule_[axis].serial == 1)
      return add_tiles(block, place + 1);
    in_loop(block, {.kind = Tiles, .axis = axis}, only(axis),
            [&](Block& body) { add_tiles(body, place + 1); });
  }

  /// A scanned axis has the innermost loop, if it has one.
  void add_scan(const Nest::Scan& scan, Block& block) {
    const Areas table = layout_.scan_tables.contains(&scan) ? area_of(scan.axis) : 0;
    const Areas reads = provide(scan.needs, block);
    block.add({.kind = Scan, .scan = &scan, .reads = reads, .writes = table});
    block.add(
        {.kind = Carry, .count = block.loop.axis == scan.axis, .scan = &scan, .reads = table});
  }

  void add_stores(Block& block) {
    for (const Nest::Scan& scan : nest_.scans) add_scan(scan, block);
    for (size_t i = 0; i < nest_.needs.size(); i++) {
      const Term& store = nest_.root->operands[i];
      Areas reads = provide(nest_.needs[i], block);
      for (int number = 0; number < std::ssize(layout_.buffers); number++) {
        const Layout::Buffer& buffer = layout_.buffers[number];
        if (buffer.is_ring() || !same(buffer.operand->term, store)) continue;
        block.add(
            {.kind = Copy, .buffer = number, .reads = reads, .writes = area_of_buffer(number)});
        reads = area_of_buffer(number);
      }
      block.add({.kind = Store, .store = store, .reads = reads});
    }
  }

  /// The warps do not meet between tiles. They meet once in a round, to finish all of its results.
  void add_stream() {
    in_loop(root_, {Rounds}, 0, [&](Block& round) {
      in_loop(round, {Round}, nest_.free_axes(), [&](Block& tile) {
        stage(0);
        for (const Nest::Needs& needs : nest_.needs) provide(needs, tile);
        release(tile, tile.held, 0);
        for (const TileOp& share : waiting_) tile.add(share);
      });
      round.add({Regroup});
      for (const TileOp& share : waiting_)
        round.add(
            {.kind = Collect, .fold = share.fold, .members = share.members, .reads = share.writes});
      for (const Term& store : nest_.root->operands) round.add({.kind = Store, .store = store});
    });
  }

  /// Returns the buffers that the term reads.
  Areas provide(const Nest::Needs& needs, Block& user) {
    for (const Term& closed : needs.folds) {
      const Nest::Fold& fold = nest_.folds.at(closed->hash);
      if (has(finished_, fold.axis)) continue;
      finished_ |= only(fold.axis);
      add_fold(fold, closed->stateful ? user : block_of(nest_.axes[fold.axis].around));
    }
    Areas reads = 0;
    for (const int operand : needs.operands) reads |= stage(layout_.buffer_numbers[operand]);
    return reads;
  }

  /// Adds the copies that fill a buffer, the first time that it is read. Returns its area.
  Areas stage(int number) {
    if (number < 0) return 0;
    const Areas area = area_of_buffer(number);
    if ((staged_ & area) != 0) return area;
    staged_ |= area;
    const Layout::Buffer& buffer = layout_.buffers[number];
    Block& block = block_of(buffer.operand->axes);
    const auto op = [&](TileOp::Kind kind, int ahead = 0) {
      return TileOp{
          .kind = kind, .buffer = number, .count = ahead, .writes = kind == Copy ? area : 0};
    };
    if (buffer.is_packed) {
      block_of(buffer.operand->axes & ~only(buffer.loop))
          .add({.kind = Tiles, .writes = area, .axis = buffer.loop, .body = {op(Copy)}});
    } else if (buffer.is_ring()) {
      block.add(op(Copy));
      block.add(op(Take));
      block.held |= area;
    } else if (!buffer.is_ahead) {
      block.add(op(Copy));
    } else {
      block.loop.before.push_back(op(Copy));
      block.loop.body.insert(block.loop.body.begin(), op(Fetch, 1));
      block.last.push_back(op(Copy, 1));
    }
    return area;
  }

  void release(Block& block, Areas rings, int keep) {
    block.held &= ~rings;
    for_each_buffer(
        rings, [&](int number) { block.add({.kind = Release, .buffer = number, .count = keep}); });
  }

  /// Waits for all products. In a fold's loop, that frees the last step's slots, and those that
  /// this step is done with. Freeing the former sooner, with a wait of their own, slows attention.
  void settle(Block& block) {
    Areas earlier = 0, done = 0;
    for_each_buffer(block.loop.kind == Steps ? rings_ : 0, [&](int number) {
      const Layout::Buffer& buffer = layout_.buffers[number];
      if (buffer.loop != block.loop.axis || buffer.operand->strip) return;
      if (is_asynchronous_ && !has(staged_, number)) earlier |= area_of_buffer(number);
      if (buffer.operand->products == 1) done |= area_of_buffer(number) & block.held & block.used;
    });
    if (is_asynchronous_) block.add({Wait});
    release(block, earlier | done, 0);
  }

  void add_fold(const Nest::Fold& fold, Block& outer) {
    Areas kept = 0;
    if (has(layout_.looping_folds, fold.axis)) {
      in_loop(outer, {.kind = Steps, .fold = &fold, .axis = fold.axis}, only(fold.axis),
              [&](Block& body) {
                if (fold.axis == layout_.lagging_fold) body.add({Follow, &fold});
                add_step(fold, body);
                kept = end_step(fold, body);
              });
    } else {
      outer.add({Start, &fold});
      add_step(fold, outer);
    }
    const size_t levels =
        has(layout_.looping_folds, fold.axis) ? outer.loop.body.back().levels.size() : 0;
    for (size_t k = 0; k < fold.members.size(); k++) {
      const size_t words = size_of(fold.loop.members[k]->type) > 4 ? 2 : 1;
      state_registers +=
          schedule_.points(fold.members[k].span.tile) * static_cast<double>((1 + levels) * words);
    }
    if (fold.axis == layout_.lagging_fold) outer.add({Lead});
    if (fold.has_products) settle(outer);
    release(outer, kept, 0);
    add_merges(fold, outer);
  }

  /// Members that read no state take each element together, while it is in a register. So do
  /// neighbouring products, since neither can read the other's.
  void add_step(const Nest::Fold& fold, Block& block) {
    const std::vector<Term>& terms = fold.loop.members;
    for (size_t first = 0, end = 1; first < terms.size(); first = end++) {
      const auto follows_product = [&](size_t k) {
        return fold.members[k].multiplies() && fold.members[k - 1].multiplies();
      };
      while (end < terms.size() && (!terms[end]->stateful || follows_product(end))) end++;
      TileOp plain{Fold, &fold}, agree{Merge, &fold}, products{Contract, &fold};
      for (size_t k = first; k < end; k++) {
        TileOp& op = fold.members[k].multiplies() ? products : plain;
        op.members.push_back(k);
        if (&op == &products) continue;
        op.reads |= provide(fold.members[k].needs, block);
        add_repair(fold, k, op.reads, block);
        // A product adds up the lanes' elements itself, so they must all be made from one state.
        const auto reads_it = [&](const Nest::Member& other) {
          return std::ranges::count(other.reads, k) > 0;
        };
        if (fold.has_products && std::ranges::any_of(fold.members, reads_it))
          agree.members.push_back(k);
      }
      if (!plain.members.empty()) block.add(std::move(plain));
      if (!agree.members.empty()) block.add(std::move(agree));
      if (!products.members.empty()) add_contract(std::move(products), block);
    }
  }

  /// A member without a repair of its own still notes its state, for those of later members.
  static void add_repair(const Nest::Fold& fold, size_t member, Areas reads, Block& block) {
    const auto has_repair = [](const Term& term) { return term->operands.size() > 1; };
    if (std::ranges::any_of(fold.loop.members, has_repair))
      block.add({.kind = Repair, .fold = &fold, .members = {member}, .reads = reads});
  }

  void add_contract(TileOp op, Block& block) {
    const Nest::Fold& fold = *op.fold;
    bool waits = false;
    std::vector<int> sides;
    for (const size_t k : op.members) {
      op.reads |= provide(fold.members[k].needs, block);
      for (const auto [columns, left, right] : fold.members[k].products) {
        sides.insert(sides.end(), {left, right});
        // A running product owns its sums, and the registers of its left operand.
        // An unpacked one comes in batches, and the first does not need the last one's registers.
        const bool has_batches = nest_.operands[left].is_unpacked &&
                                 schedule_[fold.axis].tile() > Instruction::unpacked_depth;
        waits |=
            fold.loop.members[k]->operands.size() > 1 ||
            (!layout_.buffer_for(left) && !has_batches && has(layout_.looping_folds, fold.axis));
      }
    }
    if (waits) settle(block);
    for (const int operand : sides) op.reads |= stage(layout_.buffer_numbers[operand]);
    block.used |= op.reads;
    block.add(std::move(op));
  }

  /// The step's last products keep their slots and run on into the next step, if those are in rings
  /// that have room. Returns those rings.
  Areas end_step(const Nest::Fold& fold, Block& body) {
    for (TileOp& copy : body.last) body.add(std::move(copy));
    Areas kept = 0;
    bool runs_on = true, is_staged = false, uses_threads = false;
    for (const Nest::Member& member : fold.members) {
      std::vector<int> operands = member.multiplies() ? std::vector<int>() : member.needs.operands;
      uses_threads |= !member.multiplies();
      for (const auto [columns, left, right] : member.products) {
        uses_threads |= !layout_.buffer_for(left);
        operands.insert(operands.end(), {left, right});
      }
      for (const int operand : operands) {
        const Layout::Buffer* buffer = layout_.buffer_for(operand);
        if (!buffer || buffer->loop != fold.axis) continue;
        is_staged = true;
        if (!member.multiplies()) continue;
        kept |= area_of_buffer(layout_.buffer_numbers[operand]) & body.held;
        runs_on &= buffer->is_ring() && buffer->slots > 1;
      }
    }
    if (!runs_on || !is_asynchronous_) kept = 0;
    if (fold.has_products && is_asynchronous_) body.add({.kind = Wait, .count = kept != 0});
    release(body, kept, 1);

    // Beside matrix instructions or staged operands, masks would be much of the threads' work.
    const Nest::Axis& axis = nest_.axes[fold.axis];
    const Digits& digits = schedule_[fold.axis];
    const bool has_edges = known_divisor(axis.extent) % digits.tile() != 0 || fold.has_masks;
    body.loop.peels = uses_threads && has_edges && (axis.role >= Nest::Role::Columns || is_staged);
    body.loop.levels = levels_of(nest_, fold, digits, target_);
    return kept;
  }

  /// Members are merged together, until one needs the result of another.
  void add_merges(const Nest::Fold& fold, Block& block) {
    TileOp in_warp{Merge, &fold};
    TileOp across{.kind = Share, .fold = &fold, .writes = area_of(fold.axis)};
    const auto flush = [&] {
      if (!in_warp.members.empty()) block.add(in_warp);
      if (layout_.streams() && fold.can_wait) {
        waiting_.push_back(across);
      } else if (!across.members.empty()) {
        block.add(across);
        block.add(
            {.kind = Collect, .fold = &fold, .members = across.members, .reads = across.writes});
      }
      in_warp.members = across.members = {};
    };
    const bool is_spread = schedule_[fold.axis].lanes * schedule_[fold.axis].warps > 1;
    size_t merged = 0;
    for (size_t k = 0; k < fold.members.size(); k++) {
      const Nest::Member& member = fold.members[k];
      if (member.deferred) continue;
      if (!member.multiplies() && !member.reads.empty() && member.reads.back() >= merged) {
        flush();
        merged = k;
      }
      if (is_spread && !fold.has_products) add_repair(fold, k, 0, block);
      (layout_.tables.contains(&member) ? across : in_warp).members.push_back(k);
    }
    flush();
  }

  const Nest& nest_;
  const Schedule& schedule_;
  const Layout& layout_;
  const Target& target_;
  Areas rings_;
  bool is_asynchronous_;
  Block root_{{Tiles}};
  std::array<Block*, max_axes> blocks_{};  ///< By axis: its loop, while that is being filled.
  Axes finished_ = 0;                      ///< The folds that have been added.
  Areas staged_ = 0;
  TileOps waiting_;  ///< The Shares of a stream.
};

}  // namespace

Areas TileProgram::buffers_where(const std::function<bool(const Layout::Buffer&)>& holds) const {
  Areas areas = 0;
  for (int number = 0; number < std::ssize(layout.buffers); number++)
    areas |= holds(layout.buffers[number]) ? area_of_buffer(number) : 0;
  return areas;
}

TileProgram lower(const Nest& nest, const Schedule& schedule, const Target& target) {
  TileProgram program{nest, schedule, lay_out(nest, schedule, target)};
  if (program.layout.problem) return program;
  Lowering lowering(program, target);
  program.ops = lowering.run();
  program.state_registers = lowering.state_registers;
  if (target.lanes_are_threads) place_barriers(program);
  return program;
}

}  // namespace snell
