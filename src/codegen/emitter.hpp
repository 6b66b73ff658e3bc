// Spells a tile program out for one thread. Register digits are unrolled: each operation is written
// once for each point of them, and so is each value of its terms.
#pragma once

#include "codegen/code.hpp"
#include "tile/program.hpp"

namespace snell {

class Emitter {
 public:
  /// Producers run only the copies into rings, and the loops around them.
  enum class Role : uint8_t { Consumer, Producer, EarlyProducer };

  /// A persistent program runs on `units` of the target's.
  Emitter(const TileProgram& program, const Target& target, int units, Role role = Role::Consumer);

  /// Statements in terms of `job`, `thread`, `warp`, `shared` and its address `base`, the rings
  /// c0..., the parameters p0... and the symbols n0...
  const Code& code() const { return code_; }
  /// The source of the matrix instructions that they call, by name.
  const std::map<std::string, std::string>& functions() const { return functions_; }
  const Expr& jobs() const { return jobs_; }
  int threads() const { return target_.lanes_are_threads ? layout_.warps * target_.lanes : 1; }

 private:
  /// By axis: which of a thread's registers along it.
  using Point = std::vector<int>;
  using Buffer = Layout::Buffer;

  struct Axis {
    Expr start;  ///< Of this thread's first register, within a tile.
    Expr tile_start;
    Expr lane, warp;
    bool interior = false;  ///< The current tile is known to be whole and unmasked.
    /// This many adjacent registers, or the SIMD lanes, are inside the extent or past it together,
    /// but for the lanes of the last such group.
    int group = 1;
  };

  /// Adjacent elements that one instruction moves.
  struct Run {
    int axis = -1, width = 1;
    Expr offset;  ///< Of the first.
  };

  // loops.cpp: the walk over the program, and the loops over the free axes.
  void emit(const TileOps& ops, Scope* scope);
  void emit(const TileOp& op, Scope* scope);
  void emit_loop(const TileOp& loop, Scope* parent, const Expr& count, const Expr& most,
                 const std::function<void(const Expr& counter)>& enter);
  void emit_tiles(const TileOp& loop, Scope* scope);
  void emit_rounds(const TileOp& loop, Scope* scope);
  void locate_tile(const Expr& number);
  void regroup();
  void leave_early(const TileOps& ops, Scope* scope);

  // emitter.cpp: positions and maps.
  void set_digits(int axis, const Digits& digits, const Expr& lane, const Expr& warp);
  Value value(const Term& term, const Point& point);
  Value compute(const Term& term, const Point& point);
  std::optional<Value> compute_quickly(const Term& term, const Point& point);
  Point origin() const { return Point(axes_.size()); }
  void for_each_point(Axes axes, Point point, const std::function<void(const Point&)>& visit) const;
  static Hash key(Hash name, Axes axes, const Point& point);
  bool is_simd(Axes axes) const;
  /// Where in the tile this register's element is, or its first SIMD lane's.
  Expr in_tile(int axis, const Point& point) const;
  Expr group_start(int axis, const Point& point) const;
  Expr position(int axis, const Point& point);
  /// With `inside`, SIMD lanes past the extent repeat the last element too.
  Expr resolve(const Expr& e, const Point& point, bool inside = true);
  /// These four give nothing for a condition that always holds.
  std::optional<Value> in_range(int axis, const Point& point);
  std::optional<Value> less(const Expr& at, const Expr& extent);
  std::optional<Value> both(const std::optional<Value>& a, const std::optional<Value>& b);
  /// Whether this is the first of the threads that have the same such digits, if there are several.
  std::optional<Value> leads(Axes lanes, Axes warps);

  // bounds.cpp
  using Positions = std::function<Expr(int axis)>;
  Expr clamp(const Value& index, const Expr& extent);
  Expr uniform(const Expr& e, const Positions& at);
  Value uniform(const Term& term, const Positions& at);
  Expr at_tile_start(const Expr& e) {
    return uniform(e, [&](int axis) { return axes_[axis].tile_start; });
  }
  /// The least or greatest value of a bound over the current tiles, within [0, extent].
  Expr extreme(const Term& bound, bool greatest, const Expr& extent);

  // memory.cpp: loads and stores.
  Run find_run(const Term& access, const Point& point);
  Value lanes_in_range(int axis, const Point& point);
  void fetch_ahead(const Term& access, const Value& address, int64_t offset);
  Value load(const Term& access, const Point& point, Scope* now = nullptr);
  Value load_element(DType type, const Value& address, int element, int width, Phase phase,
                     bool once = false);
  std::string store_elements(const Value& address, const Values& values) const;
  bool is_uniform_in(const Run& run, const Term& condition, Point point);
  void store(const Term& access, const Point& point, Scope* scope);
  void store_in_batches(const Term& access, const std::vector<Point>& points, Scope* scope,
                        const std::function<void(const Point&)>& prepare);
  void store_all(const Term& access, Scope* scope);
  Value stored_value(const Term& access, const Point& point, Scope* scope);

  // folds.cpp: a fold's states, and its loop.
  /// Each register of a fold's state, with the variable that takes it round a loop.
  using Carried = std::vector<std::pair<Value*, Value>>;
  static Hash state_key(const Nest::Fold& fold, size_t member, const Point& point);
  Value& state(const Nest::Fold& fold, size_t member, const Point& point);
  void for_each_state(const Nest::Fold& fold, size_t member,
                      const std::function<void(Value& state, const Point&)>& visit);
  Carried start(const Nest::Fold& fold, Scope* scope, bool loops);
  void carry(const Carried& carried, Scope* scope);
  void emit_steps(const TileOp& loop, Scope* parent);
  void emit_parts(const TileOp& loop, Scope* parent, Values range, size_t levels);
  void emit_range(const TileOp& loop, Scope* parent, const Values& range, const Carried& carried);
  void merge_part(const Nest::Fold& fold, const Carried& earlier, Scope* scope);
  void repair(const Nest::Fold& fold, size_t member);
  void accumulate(const TileOp& op);

  // merges.cpp: across lanes and warps.
  /// One register of each thread, and its place in shared memory.
  struct Share {
    Value part;
    Expr byte;
  };
  void merge_lanes(const Nest::Fold& fold, size_t member);
  Expr table_byte(const Nest::Fold& fold, size_t member, const Expr& column, const Point& point);
  void share(const TileOp& op, Scope* scope);
  void share_alike(std::vector<Share> shares, Op op, const Nest::Member& member, Scope* scope);
  void collect(const Nest::Fold& fold, size_t member, Scope* scope);

  // scans.cpp
  /// The reduction of some elements, in up to `Nest::Scan::words` values; empty for no elements.
  using Total = Values;
  /// Registers that hold adjacent elements: the prefix at each, and all that precedes them in a
  /// warp.
  struct ScannedRun {
    std::vector<std::pair<Point, Value>> prefixes;
    Total before;
  };
  struct ScannedRow {
    std::vector<ScannedRun> runs;
    Total total;
  };
  Total combine(const Nest::Scan& scan, const Total& a, const Total& b);
  Total completed(const Nest::Scan& scan, Total total);
  Total choose(const Nest::Scan& scan, const Value& condition, const Total& yes, const Total& no);
  Total scan_lanes(const Nest::Scan& scan, Total& total);
  Total scan_warps(const Nest::Scan& scan, const Point& row, Total& total, Scope* scope);
  Total scan_tiles(const Nest::Scan& scan, const Total& tile, Scope* scope);
  Value total_address(const Nest::Scan& scan, const Expr& warp, const Point& row, int word);
  ScannedRow scan_row(const Nest::Scan& scan, Point point);
  void scan_in_warps(const Nest::Scan& scan, Scope* scope);
  void finish_scan(const Nest::Scan& scan, bool carries, Scope* scope);

  // copies.cpp: into buffers and out of them.
  /// Null unless the threads read this term from a buffer.
  const Buffer* buffer_for(const Term& term) const;
  int number_of(const Buffer& buffer) const {
    return static_cast<int>(&buffer - layout_.buffers.data());
  }
  Value shared_address(DType type, const Expr& byte);
  int width_in(const Buffer& buffer) const;
  Value address_in(const Buffer& buffer, const Expr& slot_start, const Point& point);
  Value address_in(const Buffer& buffer, const Expr& slot_start, Expr byte);
  Expr slot_start(const Buffer& buffer);
  Value read_buffer(const Buffer& buffer, const Point& point);
  void copy_by_threads(const TileOp& op, Scope* scope);
  void write_run(const Buffer& buffer, const Expr& slot_start, const Point& point, Scope* scope);
  Values corner(const Buffer& buffer, const Expr& along, const Expr& across);
  void copy_by_producers(const Buffer& buffer, Scope* scope);
  void take(const Buffer& buffer, Scope* scope);
  void release(const Buffer& buffer, int keep, Scope* scope);
  Expr into_stream(const Term& load, const Point& point);
  void send(const Buffer& buffer, Scope* scope);
  void store_from(const Buffer& buffer, Scope* scope);

  // strips.cpp
  /// The number of this step among all that a whole row of the strip would serve.
  Expr step_in_row(const Buffer& buffer);
  /// Whether this is the first step that the current slot serves, or the last one.
  std::optional<Value> is_at_edge(const Buffer& buffer, bool last);
  Value read_strip(const Buffer& buffer, const Term& load, const Point& point);

  // gathers.cpp
  void gather(const Buffer& buffer, Scope* scope);

  // products.cpp: matrix instructions.
  std::string sum_at(const Nest::Member& member, const Point& point) const;
  void read_sums(const Nest::Fold& fold, size_t member, Scope* scope);
  Values pairs(const Term& term, int axis, int first, int count, const Term& word = nullptr);
  void load_ahead(const Nest::Operand& left);
  Value slot_address(const Buffer& buffer);
  std::string tile(const Buffer& buffer, int depth);
  std::string fragment(const Nest::Product& product, int depth, Scope* scope);
  void contract(const TileOp& op, Scope* scope);

  const TileProgram& program_;
  const Nest& nest_;
  const Layout& layout_;
  const Target& target_;
  int units_;
  Role role_;
  Code code_;
  Expr thread_, simd_lane_;
  Tiling tiling_;  ///< The schedule's, except in a Copy and after a Regroup.
  std::vector<Axis> axes_;
  bool is_copying_ = false;

  Shape counts_;  ///< Of the jobs' tiles along each free axis, in the jobs' order.
  Expr jobs_, job_;
  Expr round_start_, round_tiles_, tile_in_round_;
  std::optional<Value> owns_result_;  ///< After a Regroup.

  std::unordered_map<Hash, Value> values_;        ///< By term and point.
  std::unordered_map<Hash, Value> stateful_;      ///< The same, until a fold's state moves on.
  std::unordered_map<Hash, Value> running_;       ///< By member, axis and point.
  std::unordered_map<Hash, Value> previous_;      ///< Likewise.
  std::unordered_map<Hash, ScannedRow> scanned_;  ///< By scan and point, until its Carry.
  std::map<int, Value>
      slots_;  ///< By buffer: what its last Take gave, or the zero of its last Fetch or Copy.
  std::map<const Nest::Member*, std::string> sums_;  ///< The arrays of the products.
  std::map<std::string, std::string> functions_;
};

}  // namespace snell
