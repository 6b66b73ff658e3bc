#include "store.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "rank_graph.hpp"
#include "snell/error.hpp"
#include "snell/ops.hpp"

namespace snell::distributed {
namespace {

using Sizes = std::vector<int64_t>;

/// Some of each axis of a buffer.
struct Box {
  Sizes first, shape;
};

Box box_of(const Collectives& ranks, const Sizes& whole, const Layout& layout) {
  Box box;
  for (int axis = 0; axis < std::ssize(whole); axis++) {
    const Span span = ranks.span(whole[axis], layout.on(axis), 0);
    box.first.push_back(span.first.min());
    box.shape.push_back(span.length.min());
  }
  return box;
}

/// Calls `visit` with each run of a box that lies together in `whole`, and its offset in the box.
void for_each_run(const Buffer& whole, const Box& box,
                  const std::function<void(std::byte*, size_t offset, size_t bytes)>& visit) {
  const Sizes& sizes = whole.shape();
  size_t outer = sizes.size(), run = size_of(whole.dtype()), runs = 1;
  while (outer > 0 && box.shape[outer - 1] == sizes[outer - 1]) run *= sizes[--outer];
  const size_t unit = run;
  if (outer > 0) run *= box.shape[outer - 1];
  for (size_t axis = 0; axis + 1 < outer; axis++) runs *= box.shape[axis];
  for (size_t i = 0; run > 0 && i < runs; i++) {
    size_t place = 0, stride = unit, rest = i;
    for (size_t axis = outer; axis-- > 0; stride *= sizes[axis]) {
      const size_t count = axis + 1 == outer ? 1 : box.shape[axis];
      place += (box.first[axis] + rest % count) * stride;
      rest /= count;
    }
    visit(static_cast<std::byte*>(whole.data()) + place, i * run, run);
  }
}

/// A copy on the host. Zeros are not written, so the pages of an empty cache stay untouched.
Buffer cut_out(const Buffer& whole, const Box& box) {
  Buffer shard(whole.dtype(), box.shape);
  for_each_run(whole, box, [&](const std::byte* from, size_t offset, size_t bytes) {
    if (from[0] != std::byte{0} || std::memcmp(from, from + 1, bytes - 1) != 0)
      std::memcpy(static_cast<std::byte*>(shard.data()) + offset, from, bytes);
  });
  return shard;
}

size_t bytes_in_row(const Buffer& buffer) {
  return buffer.bytes() / std::max<int64_t>(buffer.shape()[0], 1);
}

}  // namespace

Buffer stand_in(DType type, const Sizes& shape) {
  const size_t bytes = std::max<size_t>(Buffer::wrap(type, shape, &type).bytes(), 1);
  void* zeros = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (zeros == MAP_FAILED)
    throw OutOfMemory(fmt::format("there are no addresses for {} bytes", bytes));
  return Buffer::wrap(type, shape, zeros,
                      std::shared_ptr<void>(zeros, [bytes](void* start) { munmap(start, bytes); }));
}

Homes Store::homes_in(Analysis& analysis) const {
  Homes homes;
  for (const int id : analysis.heavy) {
    const std::optional<Buffer>& data = analysis.nodes[id].origin.data;
    const auto found = data ? known_.find(key_of(*data)) : known_.end();
    if (found == known_.end()) continue;
    Home& home = homes[id] = {found->second->layout, found->second->stage};
    for (Cut& cut : home.layout.cuts) {
      if (cut) cut.units = analysis.units_for(cut.units->count);
    }
  }
  return homes;
}

Store::Entry& Store::entry_for(const Node& node, const Place& place) {
  const Buffer& whole = *node.origin.data;
  const bool is_state = node.kind == Node::Kind::State;
  if (const auto found = known_.find(key_of(whole)); found != known_.end()) {
    if (found->second->is_state == is_state) return *found->second;
    throw Error("a buffer that is split cannot be both a constant and a state");
  }
  for (const Entry& other : entries_) {
    if ((is_state || other.is_state) && whole.bytes() > 0 && other.whole.data() == whole.data())
      throw Error("a state that is split must have one shape and type in every graph");
  }
  Entry& entry = entries_.emplace_back(Entry{whole, is_state, place.layout, {}, place.stage});
  for (Cut& cut : entry.layout.cuts) {
    if (cut) cut.units = entry.units.emplace_back(std::make_shared<Units>(*cut.units)).get();
  }
  return *(known_[key_of(whole)] = &entry);
}

Buffer Store::load(const Entry& entry) const {
  const Buffer& whole = entry.whole;
  Box box = box_of(ranks_, whole.shape(), entry.layout);
  if (use_ == Use::Estimate) return stand_in(whole.dtype(), box.shape);
  if (std::ranges::count(box.shape, 0) > 0) return {whole.dtype(), box.shape, device_};
  const auto loader = loaders_.find(whole.data());
  if (loader == loaders_.end()) {
    const bool is_shared = !entry.is_state || use_ == Use::Runs;
    if (box.shape == whole.shape() && is_shared) return whole.to(device_);
    const Buffer host = whole.to_host();
    if (entry.is_state ||
        !std::equal(box.shape.begin() + 1, box.shape.end(), whole.shape().begin() + 1))
      return cut_out(host, box).to(device_);
    // Whole rows are used where they lie, which may be in a file.
    const auto* rows = static_cast<std::byte*>(host.data()) + box.first[0] * bytes_in_row(host);
    return Buffer::wrap(host.dtype(), box.shape, rows, std::make_shared<Buffer>(host)).to(device_);
  }

  // The graph may see the deferred rows in another shape.
  const auto& [deferred, load_rows] = loader->second;
  if (whole.shape().empty() || whole.bytes() != deferred.bytes())
    throw Error("a graph must use the whole of a deferred constant");
  const auto row = static_cast<int64_t>(bytes_in_row(deferred)),
             own = static_cast<int64_t>(bytes_in_row(whole));
  const int64_t first = box.first[0] * own / row;
  const int64_t count = ((box.first[0] + box.shape[0]) * own + row - 1) / row - first;
  const Buffer rows = load_rows(first, count).to_host();
  if (rows.dtype() != deferred.dtype() || static_cast<int64_t>(rows.bytes()) != count * row) {
    throw Error(fmt::format("a deferred constant's loader gave {} bytes of {} for {} bytes of {}",
                            rows.bytes(), name_of(rows.dtype()), count * row,
                            name_of(deferred.dtype())));
  }
  Sizes shape = whole.shape();
  shape[0] = box.shape[0];
  const auto* start =
      static_cast<std::byte*>(rows.data()) + (std::exchange(box.first[0], 0) * own - first * row);
  return cut_out(Buffer::wrap(whole.dtype(), shape, start), box).to(device_);
}

void Store::give_homes(const Analysis& analysis, const std::vector<Place>& places) {
  for (const int id : analysis.heavy) {
    if (analysis.nodes[id].is_buffer()) entry_for(analysis.nodes[id], places[id]);
  }
}

Graph Store::part(const Analysis& analysis, const std::vector<Place>& places) {
  give_homes(analysis, places);
  bool updates_owned_state = false;
  for (int id = 0; use_ == Use::Runs && id < std::ssize(analysis.nodes); id++) {
    const Node& node = analysis.nodes[id];
    if (node.kind == Node::Kind::State &&
        StateOriginals::attach(*node.origin.data, shared_from_this()))
      updates_owned_state |= std::ranges::count(analysis.nodes, id, &Node::target) > 0;
  }
  Graph own = rank_graph(analysis, places, ranks_, [&](const Node& node, const Place& place) {
    Entry& entry = entry_for(node, place);
    return entry.shard ? *entry.shard : entry.shard.emplace(load(entry));
  });
  if (updates_owned_state) count_runs(own);
  return own;
}

/// The graph counts its own runs, since nothing here is called when a program runs. Through the
/// counter, the program also keeps this store alive.
void Store::count_runs(Graph& part) {
  if (!runs_) runs_.emplace(DType::I64, Sizes{}, device_);
  const Tensor count = part.state(
      "snell.runs", Buffer::wrap(DType::I64, {}, runs_->data(), device_, shared_from_this()));
  part.update(count, count + 1);
}

double Store::bytes() const {
  double total = 0;
  for (const Entry& entry : entries_)
    total += entry.shard ? static_cast<double>(entry.shard->bytes()) : 0;
  return total;
}

void Store::reset(const Entry& entry) const {
  if (!entry.is_state || !entry.shard || entry.shard->data() == entry.whole.data()) return;
  const Buffer values =
      cut_out(entry.whole.to_host(), box_of(ranks_, entry.whole.shape(), entry.layout));
  entry.shard->write(values.data(), values.bytes());
}

void Store::reset_state() const {
  for (const Entry& entry : entries_) reset(entry);
}

void Store::clear(const Buffer& state) const {
  const auto found = known_.find(key_of(state));
  if (found == known_.end() || !found->second->is_state || !found->second->shard) return;
  const Buffer& shard = *found->second->shard;
  if (shard.bytes() > 0) shard.write(std::vector<std::byte>(shard.bytes()).data(), shard.bytes());
}

void Store::copy_again(const Buffer& original) {
  for (const Entry& entry : entries_) {
    if (entry.whole.data() == original.data()) reset(entry);
  }
}

bool Store::is_spread(const Entry& entry) const {
  return ranks_.mesh().stages > 1 || ranks_.mesh().members(entry.layout.across()) > 1;
}

void Store::write_back() {
  if (runs() == runs_when_collected_) return;
  if (std::ranges::none_of(entries_, [&](const Entry& x) { return x.is_state && is_spread(x); })) {
    for (const Entry& entry : entries_) {
      if (entry.is_state && entry.shard && entry.shard->data() != entry.whole.data())
        entry.whole.write(entry.shard->to_host().data(), entry.whole.bytes());
    }
    return;
  }
  // Rank 0 is the one that may have come alone, and the one that other work may keep from coming.
  const std::chrono::seconds limit(World().rank() == 0 ? 10 : 600);
  if (!meet_other_ranks(limit)) {
    throw Error(fmt::format(
        "the state is split across ranks, and rank {} waited {} seconds for the others' parts: "
        "call save() on every rank, or call Shards::collect() on every rank first",
        World().rank(), limit.count()));
  }
  collect_state();
}

void Store::collect_state() {
  const Mesh& mesh = ranks_.mesh();
  Channel& world = open_channel(Device("cpu"), std::vector<int>(World().size()));
  for (const Entry& entry : entries_) {
    if (!entry.is_state) continue;
    const Buffer whole = entry.whole.to_host();
    // The first of the ranks that have a shard gives it.
    for (int rank = entry.stage * mesh.stage_size(); rank < (entry.stage + 1) * mesh.stage_size();
         rank++) {
      if (mesh.member(rank, ~entry.layout.across()) != 0) continue;
      const Box box = box_of({mesh, rank, {}}, whole.shape(), entry.layout);
      const Buffer shard = rank == world.member
                               ? (entry.shard ? entry.shard->to_host() : cut_out(whole, box))
                               : Buffer(whole.dtype(), box.shape);
      world.call(Collective::Broadcast, rank, shard.data(), shard.bytes(), nullptr);
      for_each_run(whole, box, [&](std::byte* to, size_t offset, size_t bytes) {
        std::memmove(to, static_cast<std::byte*>(shard.data()) + offset, bytes);
      });
    }
    if (!entry.whole.on_host()) entry.whole.write(whole.data(), whole.bytes());
  }
  runs_when_collected_ = runs();
}

}  // namespace snell::distributed
