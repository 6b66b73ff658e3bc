// Writes a nest out under a schedule. There is one method for each tile operation (map, load, fold,
// product, store) and none for any kind of kernel. Register digits are unrolled: a value is emitted
// once for each point of them.
#pragma once

#include <set>

#include "codegen/code.hpp"
#include "schedule/schedule.hpp"

namespace snell {

class Emitter {
 public:
  /// A streamed nest runs on `units` of the target's.
  Emitter(const Nest& nest, Schedule schedule, const Target& target, int units = 1);

  /// The body of a function of `job`, `thread`, `shared`, the parameters p0... and the symbols
  /// n0...
  std::string body() const { return nest_.rows < 0 ? code_.text() : body_with_channels(); }
  std::string body_with_stream(const std::string& earlier_stages) const;
  /// The matrix instructions that the body needs defined.
  std::string instructions() const;
  const Layout& layout() const { return layout_; }
  bool is_persistent() const { return nest_.rows >= 0 && schedule_[nest_.rows].slots > 1; }
  const Expr& jobs() const { return jobs_; }
  int threads() const { return target_.lanes_are_threads ? layout_.warps * target_.lanes : 1; }
  int64_t shared_bytes() const { return shared_bytes_; }

 private:
  /// By axis: which of a thread's registers along it.
  using Point = std::vector<int>;

  struct Axis {
    Expr start;  ///< Of this thread's first register, within a tile.
    Expr tile_start;
    Expr lane, warp;
    bool interior = false;  ///< The current tile is known to be whole and unmasked.
    Scope* loop = nullptr;
    /// This many adjacent registers, or the SIMD lanes, are inside the extent or past it together,
    /// but for the lanes of the last such group.
    int group = 1;
  };

  /// One register of a fold's state.
  struct Partial {
    Value value;
    Op op;
    Axes over, spread;
  };

  /// The registers of a product.
  struct Sums {
    std::string name;
    bool overwritten;
  };

  /// Adjacent elements that one instruction moves.
  struct Run {
    int axis = -1, width = 1;
    Expr offset;  ///< Of the first.
  };

  /// An operand that the current loop reads from shared memory.
  struct Staged {
    const Layout::Buffer* buffer;
    Expr slot;
  };

  // emitter.cpp: positions and maps.
  void place_threads();
  std::vector<Expr> locate_job(const Shape& counts);
  void run_jobs();
  Value value(const Term& term, const Point& point);
  Value compute(const Term& term, const Point& point);
  std::optional<Value> compute_quickly(const Term& term, const Point& point);
  void for_each_point(Axes axes, Point point, const std::function<void(const Point&)>& visit) const;
  static Hash key(Hash name, Axes axes, const Point& point);
  bool is_simd(Axes axes) const;
  /// How far along the axis this register's element is from the thread's first.
  int register_offset(int axis, const Point& point) const;
  Expr group_start(int axis, const Point& point) const;
  Expr position(int axis, const Point& point) const;
  /// With `inside`, SIMD lanes past the extent repeat the last element too.
  Expr resolve(const Expr& e, const Point& point, bool inside = true);
  /// These three give nothing for a condition that always holds.
  std::optional<Value> in_range(int axis, const Point& point);
  std::optional<Value> less(const Expr& at, const Expr& extent);
  /// Whether this is the first of the threads that have the same such digits, if there are several.
  std::optional<Value> leads(Axes lanes, Axes warps);

  // bounds.cpp
  using Positions = std::function<Expr(int axis)>;
  Expr clamp(const Value& index, const Expr& extent);
  Expr uniform(const Expr& e, const Positions& at);
  Value uniform(const Term& term, const Positions& at);
  /// The least or greatest value of a bound over the current tiles, within [0, extent].
  Expr extreme(const Term& bound, bool greatest, const Expr& extent);

  // memory.cpp
  Run find_run(const Term& access, const Point& point);
  Value lanes_in_range(int axis, const Point& point);
  void fetch_ahead(const Term& access, const Value& address, int64_t offset);
  Value load(const Term& access, const Point& point, Scope* now = nullptr);
  void store(const Term& access, const Point& point, Scope* scope);
  void store_all(const Term& access, Scope* scope);
  Value scan(const Term& access, const Value& element, Scope* scope);
  Value stored_value(const Term& access, const Point& point, Scope* scope);

  // folds.cpp
  void fold(const Term& closed, const Point& point);
  /// Each register of a fold's state, with the variable that takes it round a loop.
  using Carried = std::vector<std::pair<Partial*, Value>>;
  Carried start(const Nest::Fold& fold, const Point& point, Scope* scope, bool loops);
  void carry(const Carried& carried, Scope* scope);
  std::vector<int> fold_in_levels(const Nest::Fold& fold, const Point& point, Scope* parent,
                                  Values range, std::span<const int64_t> levels);
  void merge_part(const Nest::Fold& fold, const Point& point, const Carried& earlier, Scope* scope);
  std::vector<int> loop(const Nest::Fold& fold, const Point& point, Scope* parent,
                        const Values& range, const Carried& carried);
  void step(const Nest::Fold& fold, const Point& point, Scope* scope);
  void repair(const Nest::Fold& fold, size_t member, const Point& point);
  void merge(const Nest::Fold& fold, const Point& point);
  void combine(const std::vector<Partial*>& partials);
  void exchange(const std::vector<Partial*>& partials);
  /// Returns where in shared memory.
  int64_t reserve(DType type, int64_t count);
  static Hash state_key(const Nest::Fold& fold, size_t member, const Point& point);
  Partial& state(const Nest::Fold& fold, size_t member, const Point& point);

  // buffers.cpp
  bool is_staged(int axis) const { return nest_.axes[axis].can_stage && schedule_[axis].slots > 1; }
  Expr place_in(const Layout::Buffer& buffer, const Expr& slot, const Point& point) const;
  std::string word_at(const Layout::Buffer& buffer, const Expr& place);
  Value word_of(const Layout::Buffer& buffer, const Point& point);
  void fill_buffers(int fold_axis, const Expr& step, const Expr& slot, Scope* scope);
  Value read_buffer(const Layout::Buffer& buffer, const Expr& place);
  Values read_fragment(const Staged& staged, const Point& point);
  void multiply_staged(const Nest::Fold& fold, const Layout::Multiplication& product,
                       const Point& point);

  // products.cpp
  std::string body_with_channels() const;
  Values corner(const Window& window, const Expr& along, const Expr& across);
  Scope* scope_of(int channel);
  void settle(Scope* scope);
  void gather(int channel, Scope* scope);
  Value take(int channel);
  std::vector<int> end_step(Scope* scope, const Nest::Fold* fold);
  void declare_sums(const Nest::Fold& fold, size_t member, Scope* scope, bool loops);
  std::string sum_at(const Nest::Member& member, const Point& point) const;
  void read_sums(const Nest::Fold& fold, size_t member, const Point& point, Scope* scope);
  Values pairs(const Term& term, Point point, int axis, int first, int count);
  std::string fragment(const Nest::Product& product, const Point& point, int depth, int at,
                       Scope* scope);
  void multiply(const Nest::Fold& fold, std::span<const size_t> members, const Point& point,
                Scope* scope);
  void send(const Term& access, const Window& window, Scope* scope);

  // streams.cpp
  using Tables = std::vector<std::tuple<const Nest::Fold*, size_t, int64_t>>;
  void run_stream(int units);
  std::vector<Expr> tile_starts(const Expr& tile);
  void fill_slot(Scope* scope);
  Expr into_slot(const Nest::Rows& whole, const Point& point);
  Expr parked_row(const Nest::Member& member, const Expr& trip, const Positions& offset) const;
  /// One register of each thread, and its index in shared memory.
  struct Share {
    Value part;
    Expr at;
  };
  std::vector<Share> fold_lanes(std::vector<Share> shares, Op op, Axes over);
  void park(const Tables& tables, const Expr& trip, Scope* scope);
  void finish_round(const Tables& tables, const Expr& first_tile, const Expr& trips, Scope* scope);

  const Nest& nest_;
  Schedule schedule_;
  const Target& target_;
  Layout layout_;
  Code code_;
  std::vector<Axis> axes_;
  Expr jobs_ = 1;
  Expr simd_lane_;
  int64_t shared_bytes_ = 0;
  Expr slot_;                                  ///< Of the stream, in units of 16 bytes.
  std::optional<Value> owns_element_;          ///< Once a round of a stream is being finished.
  std::unordered_map<Hash, Value> values_;     ///< By term and point.
  std::unordered_map<Hash, Value> stateful_;   ///< The same, until a fold's state moves on.
  std::unordered_map<Hash, Partial> running_;  ///< By member, axis and point.
  std::unordered_map<Hash, Value> previous_;   ///< Likewise.
  std::map<Hash, Staged> staged_;              ///< By term.
  std::map<const Layout::Buffer*, int64_t> buffer_starts_;
  std::map<const Nest::Member*, Sums> sums_;
  std::map<std::string, Value> taken_;       ///< By the channel and its tile.
  std::map<Scope*, std::vector<int>> held_;  ///< The channels that each scope takes a slot of.
  std::set<std::pair<Scope*, int>> used_;    ///< Where a product has been issued on a channel.
  std::set<int> widths_;                     ///< Of the products.
};

}  // namespace snell
