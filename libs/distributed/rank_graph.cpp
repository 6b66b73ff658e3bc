#include "rank_graph.hpp"

#include <algorithm>
#include <set>

#include "snell/ops.hpp"

namespace snell::distributed {
namespace {

/// A heavy node is computed in one micro-batch, or its value goes to another stage.
struct Event {
  int tick;
  bool computes;
  int node, turn, to_stage;
  auto operator<=>(const Event&) const = default;
};

std::set<Event> events_of(const Analysis& analysis, const std::vector<Place>& places) {
  std::set<Event> events;
  for (const int id : analysis.heavy) {
    const Place& own = places[id];
    for (int turn = 0; turn < own.turns; turn++) events.insert({own.tick + turn, true, id, turn});
    for (const Read& read : analysis.nodes[id].reads) {
      const Place& source = places[read.source];
      if (source.stage == own.stage || analysis.nodes[read.source].kind == Node::Kind::Input)
        continue;
      const int parts = source.layout.across() & in_time ? source.turns : 1;
      for (int turn = 0; turn < parts; turn++)
        events.insert({source.last_tick() - parts + turn + 2, false, read.source, turn, own.stage});
    }
  }
  return events;
}

/// The type in which parts of a fold are combined.
DType wide_type(DType type, bool sums) {
  if (is_float(type)) return type == DType::F64 ? type : DType::F32;
  return sums ? DType::I64 : type == DType::Bool ? DType::U8 : type;
}

/// Adding it changes no bit.
Tensor nothing_like(const Tensor& x) {
  return is_float(x.dtype()) ? full_like(x, -0.0) : zeros_like(x);
}

class RankGraph {
  using Kind = Node::Kind;

 public:
  RankGraph(const Analysis& analysis, const std::vector<Place>& places,
            const Collectives& collectives, const ShardSource& shard_of)
      : graph(with_symbols_of(analysis.graph)),
        nodes_(analysis.nodes),
        places_(places),
        ranks_(collectives),
        shard_of_(shard_of),
        values_(nodes_.size()) {
    for (int id = 0; id < std::ssize(nodes_); id++) {
      const Tensor& x = nodes_[id].tensor;
      if (nodes_[id].kind == Kind::Input)
        keep(id, {}, 0, graph.input(nodes_[id].origin.name, x.shape(), x.dtype()));
    }
    for (const Event& event : events_of(analysis, places)) {
      if (!event.computes) {
        transfer(event);
      } else if (nodes_[event.node].kind == Kind::Result) {
        finish(event.node);
      } else if (places_[event.node].stage == ranks_.stage()) {
        compute(event.node, event.turn);
      }
    }
  }

  Graph graph;

 private:
  struct Value {
    Layout layout;
    int turn;
    Tensor tensor;
  };

  Tensor keep(int id, const Layout& layout, int turn, const Tensor& x) {
    values_[id].push_back({layout, layout.across() & in_time ? turn : 0, x});
    return x;
  }

  /// This rank's part of a node, in any layout.
  Tensor get(int id, const Layout& layout, int turn) {
    for (const Value& value : values_[id]) {
      if (value.layout == layout && (value.turn == turn || !(layout.across() & in_time)))
        return value.tensor;
    }
    const Node& node = nodes_[id];
    if (node.is_light) return keep(id, layout, turn, make(node, layout, turn));
    const auto [from, undone, made] =
        last_move(node.kind == Kind::Input ? Layout() : places_[id].layout, layout);
    if (!undone && !made) throw InternalError("a value is used before its rank has it");
    if (!undone) return keep(id, layout, turn, ranks_.slice(get(id, from, turn), made, turn));
    const Dim& extent = node.loops[undone.axis].extent;
    if (made)
      return keep(id, layout, turn, ranks_.exchange(get(id, from, turn), undone, extent, made));
    std::vector<Tensor> parts;
    for (int each = 0; each < ranks_.mesh().parts(undone.across & in_time); each++)
      parts.push_back(get(id, from, undone.across & in_time ? each : turn));
    return keep(id, layout, turn, ranks_.gather(parts, undone, extent));
  }

  static Layout operand_layout(const Node& node, const Layout& loops, size_t i) {
    return loops.mapped([&](const Cut& cut) {
      const Loop& loop = node.loops[cut.axis];
      return divides(cut.units->count, loop.units) ? loop.axes[i] : -1;
    });
  }

  Span span(const Node& node, const Layout& loops, int loop, int turn) const {
    return ranks_.span(node.loops[loop].extent, loops.on(loop), turn);
  }

  /// The node's own primitive, over this rank's part of its loops.
  Tensor make(const Node& node, const Layout& loops, int turn) {
    std::vector<Tensor> x;
    for (size_t i = 0; i < node.operands.size(); i++)
      x.push_back(get(node.operands[i], operand_layout(node, loops, i), turn));
    const Shape shape = ranks_.local_shape(node.tensor.shape(), loops, turn);
    if (node.kind == Kind::Gather || node.kind == Kind::Scatter)
      return make_indexed(node, loops, turn, x);
    if (numel(shape) == 0) return zeros(graph, shape, node.tensor.dtype());
    if (node.kind == Kind::Reduce && loops.on(node.rank) && node.origin.op == "reduce add")
      return sum(to(x[0], wide_type(x[0].dtype(), true)), node.origin.axis);
    if (node.kind != Kind::View && node.kind != Kind::Iota)
      return remake(graph, node.tensor, shape, x);

    std::vector<Dim> at = axes_of(shape);
    for (int axis = 0; axis < node.rank; axis++)
      at[axis] = at[axis] + span(node, loops, axis, turn).first;
    IndexMap map = index_map_of(node.tensor, at);
    for (const Cut& cut : (x.empty() ? Layout() : operand_layout(node, loops, 0)).cuts) {
      if (!cut) continue;
      const Dim whole = node.origin.operands[0].size(cut.axis);
      map.index[cut.axis] = map.index[cut.axis] - ranks_.span(whole, cut, turn).first;
    }
    if (!x.empty() && map.guards.empty()) return view_of(x[0], shape, map);
    return remake(graph, node.tensor, shape, x, map);
  }

  /// Where the indexed axis is cut, other ranks' indices count for nothing here.
  Tensor make_indexed(const Node& node, const Layout& loops, int turn, std::vector<Tensor> x) {
    const bool gathers = node.kind == Kind::Gather;
    const int indexed = gathers ? node.rank : node.origin.axis;
    Tensor mine;
    if (loops.on(indexed)) {
      const Span own = span(node, loops, indexed, turn);
      const Tensor index = to(x[1], DType::I64);
      mine = (index >= own.first) & (index < own.first + own.length);
      // One that is nobody's stays out of range, and is reported.
      const Tensor valid = (index >= 0) & (index < node.loops[indexed].extent);
      x[1] = where(mine, index - own.first, to(valid, DType::I64) - 1);
    }
    if (gathers) {
      const Tensor found = remake(graph, node.tensor, x[1].shape(), x);
      return mine.defined() ? where(mine, found, nothing_like(found)) : found;
    }
    if (mine.defined()) x[2] = where(mine, x[2], nothing_like(x[2]));
    if (!loops.on(node.rank)) return remake(graph, node.tensor, x[0].shape(), x);
    const DType wide = wide_type(x[0].dtype(), true);
    return scatter_add(nothing_like(to(x[0], wide)), node.origin.axis, x[1], to(x[2], wide));
  }

  void compute(int id, int turn) {
    const Node& node = nodes_[id];
    const Place& own = places_[id];
    if (node.kind == Kind::Input) return;
    if (node.is_buffer()) {
      const Buffer shard = shard_of_(node, own);
      keep(id, own.layout, 0,
           node.kind == Kind::State ? graph.state(node.origin.name, shard) : graph.constant(shard));
      return;
    }
    Tensor value = make(node, own.loops, turn);
    if (const Cut folded = own.loops.on(node.rank)) {
      const bool sums = node.origin.op != "reduce max";
      const DType wide = wide_type(node.tensor.dtype(), sums);
      value = to(value, wide);
      if (folded.across & in_time) {
        Tensor& total = totals_[id];
        value = total = turn == 0 ? value : sums ? total + value : maximum(total, value);
        if (turn + 1 < own.turns) return;
      }
      value = ranks_.combine(value, folded.across, sums);
      if (node.kind == Kind::Scatter)
        value = value + to(get(node.operands[0], own.layout, turn), wide);
      value = to(value, node.tensor.dtype());
    }
    keep(id, own.layout, turn, value);
  }

  void transfer(const Event& event) {
    const Place& source = places_[event.node];
    const Tensor& whole = nodes_[event.node].tensor;
    if (ranks_.stage() == source.stage)
      ranks_.send(get(event.node, source.layout, event.turn), event.to_stage);
    if (ranks_.stage() != event.to_stage) return;
    const Shape shape = ranks_.local_shape(whole.shape(), source.layout, event.turn);
    keep(event.node, source.layout, event.turn,
         ranks_.receive(zeros(graph, shape, whole.dtype()), source.stage));
  }

  void finish(int id) {
    const Node& node = nodes_[id];
    const Place& own = places_[id];
    const bool here = own.stage == ranks_.stage();
    Tensor value = here ? get(node.operands[0], own.layout, 0)
                        : zeros(graph, node.tensor.shape(), node.tensor.dtype());
    if (own.is_shared) {
      Tensor& shared = shared_[{node.operands[0], own.stage}];
      value = shared = shared.defined() ? shared : ranks_.broadcast(value, own.stage);
    }
    if (node.origin.op == "check") return graph.require(value, node.origin.name);
    if (node.target < 0) return graph.output(node.origin.name, value);
    if (here || !nodes_[node.target].is_buffer())
      graph.update(get(node.target, own.layout, 0), value);
  }

  const std::vector<Node>& nodes_;
  const std::vector<Place>& places_;
  const Collectives& ranks_;
  const ShardSource& shard_of_;
  std::vector<std::vector<Value>> values_;
  std::map<int, Tensor> totals_;  ///< Of folds over micro-batches, so far.
  std::map<std::pair<int, int>, Tensor> shared_;
};

}  // namespace

Graph rank_graph(const Analysis& analysis, const std::vector<Place>& places,
                 const Collectives& collectives, const ShardSource& shard_of) {
  return RankGraph(analysis, places, collectives, shard_of).graph;
}

}  // namespace snell::distributed
