// Writes a nest out under a schedule. There is one method for each tile operation (map, load, fold,
// store) and none for any kind of kernel. Register digits are unrolled: a value is emitted once for
// each point of them.
#pragma once

#include "codegen/code.hpp"
#include "schedule/schedule.hpp"

namespace snell {

class Emitter {
 public:
  Emitter(const Nest& nest, const Schedule& schedule, const Target& target);

  /// The body of a function of `job`, `thread`, `shared`, the parameters p0... and the symbols
  /// n0...
  std::string body() const { return code_.text(); }
  const Expr& jobs() const { return jobs_; }
  int threads() const { return target_.lanes_are_threads ? layout_.warps * target_.lanes : 1; }
  int64_t shared_bytes() const { return shared_bytes_; }

 private:
  /// By axis: which of a thread's registers along it.
  using Point = std::vector<int>;

  struct Axis {
    Expr start;  ///< The position of this thread's first register in the current tile.
    Expr lane, warp;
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

  /// Adjacent elements that one instruction moves.
  struct Run {
    int axis = -1, width = 1;
    Expr offset;  ///< Of the first.
  };

  // emitter.cpp: positions and maps.
  void place_threads();
  void run_jobs();
  Value value(const Term& term, const Point& point);
  Value compute(const Term& term, const Point& point);
  void for_each_point(Axes axes, Point point, const std::function<void(const Point&)>& visit) const;
  static Hash key(Hash name, Axes axes, const Point& point);
  bool is_simd(Axes axes) const;
  Expr group_start(int axis, const Point& point) const;
  Expr position(int axis, const Point& point) const;
  /// With `inside`, SIMD lanes past the extent repeat the last element too.
  Expr resolve(const Expr& e, const Point& point, bool inside = true);
  /// These three give nothing for a condition that always holds.
  std::optional<Value> in_range(int axis, const Point& point);
  std::optional<Value> less(const Expr& at, const Expr& extent);
  /// Whether this is the first of the threads that have the same such digits, if there are several.
  std::optional<Value> leads(Axes lanes, Axes warps);

  // memory.cpp
  Run find_run(const Term& access, const Point& point);
  Value lanes_in_range(int axis, const Point& point);
  Value load(const Term& access, const Point& point, Scope* now = nullptr);
  void store(const Term& access, const Point& point, Scope* scope);
  Value stored_value(const Term& access, const Point& point, Scope* scope);

  // folds.cpp
  void fold(const Term& closed, const Point& point);
  Expr loop_bound(const Term& bound, const Expr& extent, bool is_begin, const Point& point);
  void step(const Nest::Fold& fold, const Point& point);
  void repair(const Nest::Fold& fold, size_t member, const Point& point);
  void merge(const Nest::Fold& fold, const Point& point);
  void combine(const std::vector<Partial*>& partials);
  void exchange(const std::vector<Partial*>& partials);
  Partial& state(const Nest::Fold& fold, size_t member, const Point& point);

  const Nest& nest_;
  const Schedule& schedule_;
  const Target& target_;
  Layout layout_;
  Code code_;
  std::vector<Axis> axes_;
  Expr jobs_ = 1;
  Expr simd_lane_;
  int64_t shared_bytes_ = 0;
  std::unordered_map<Hash, Value> values_;     ///< By term and point.
  std::unordered_map<Hash, Value> stateful_;   ///< The same, until a fold's state moves on.
  std::unordered_map<Hash, Partial> running_;  ///< By member, axis and point.
  std::unordered_map<Hash, Value> previous_;   ///< Likewise.
};

}  // namespace snell
