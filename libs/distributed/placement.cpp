#include "placement.hpp"

#include <algorithm>
#include <climits>

namespace snell::distributed {
namespace {

class Placer {
 public:
  Placer(const Analysis& analysis, const Choice& choice)
      : analysis_(analysis),
        choice_(choice),
        order_(analysis.colours.size(), INT_MAX),
        places(analysis.nodes.size()) {
    for (int i = static_cast<int>(choice.colours.size()); i-- > 0;)
      order_[choice.colours[i].first] = i;
  }

  /// The loop of the earliest colour goes first, and so on while the mesh has room.
  Layout cut_loops(const Node& node) const {
    Layout layout;
    while (true) {
      Cut best;
      int earliest = INT_MAX;
      for (int l = 0; l < std::ssize(node.loops); l++) {
        const int colour = node.loops[l].colour;
        if (colour < 0 || order_[colour] == INT_MAX || order_[colour] > earliest) continue;
        const Cut cut{choice_.colours[order_[colour]].second, l, analysis_.colours[colour].units};
        if (cut.across & layout.across() || !can_cut(node, cut)) continue;
        if (order_[colour] == earliest && bytes_in_place(node, cut) <= bytes_in_place(node, best))
          continue;
        best = cut;
        earliest = order_[colour];
      }
      if (!best) return layout;
      layout = layout.with(best);
    }
  }

  void set_tick(const Node& node, Place& own) const {
    own.turns = own.loops.across() & in_time ? choice_.mesh.micro_batches : 1;
    for (const Read& read : node.reads) {
      if (analysis_.nodes[read.source].kind == Node::Kind::Input) continue;
      const Place& source = places[read.source];
      const Layout wanted = own.layout_for(read);
      const bool in_step = std::ranges::any_of(source.layout.cuts, [&](const Cut& cut) {
        return cut.across & in_time && wanted.has(cut);
      });
      own.tick = std::max(
          own.tick, (in_step ? source.tick : source.last_tick()) + (source.stage != own.stage));
    }
  }

 private:
  bool can_cut(const Node& node, const Cut& cut) const {
    if (node.is_buffer() && cut.across & in_time) return false;
    if (!node.loops[cut.axis].is_indexed) return true;
    // A masked index needs an element to point at.
    const std::optional<int64_t> units = cut.units->count.constant();
    const int parts = choice_.mesh.parts(cut.across);
    return units && (*units + parts - 1) / parts * (parts - 1) < *units;
  }

  /// Of the sources that lie as this cut wants them.
  double bytes_in_place(const Node& node, const Cut& cut) const {
    double bytes = 0;
    for (const Read& read : node.reads) {
      if (places[read.source].layout.has({cut.across, read.axes[cut.axis], cut.units}))
        bytes += analysis_.nodes[read.source].bytes;
    }
    return bytes;
  }

  const Analysis& analysis_;
  const Choice& choice_;
  std::vector<int> order_;  ///< By colour: its place in the choice.

 public:
  std::vector<Place> places;
};

}  // namespace

std::vector<Place> place(const Analysis& analysis, const Choice& choice,
                         const std::vector<int>& stages, const Homes& homes) {
  Placer placer(analysis, choice);
  for (const int id : analysis.heavy) {
    const Node& node = analysis.nodes[id];
    Place& own = placer.places[id];
    const bool updates_state = node.target >= 0 && analysis.nodes[node.target].is_buffer();
    const auto home = homes.find(id);
    own.loops = home != homes.end() ? home->second.layout
                : updates_state     ? placer.places[node.target].layout
                                    : placer.cut_loops(node);
    own.layout =
        own.loops.mapped([&](const Cut& cut) { return cut.axis < node.rank ? cut.axis : -1; });
    own.stage = stages[updates_state ? node.target : id];
    own.is_shared = node.kind == Node::Kind::Result && !own.layout.across() &&
                    ((node.is_decision && choice.mesh.stage_size() > 1) ||
                     (!updates_state && choice.mesh.stages > 1));
    placer.set_tick(node, own);
  }
  return std::move(placer.places);
}

}  // namespace snell::distributed
