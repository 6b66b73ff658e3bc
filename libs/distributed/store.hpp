// One rank's shards of constants and state, by the addresses of the whole buffers.
#pragma once

#include "collectives.hpp"
#include "placement.hpp"
#include "snell/state_copies.hpp"

namespace snell::distributed {

using Loaders = std::map<const void*, std::pair<Buffer, Shards::Loader>>;

/// Readable zeros that take no memory, however many they are.
Buffer stand_in(DType type, const std::vector<int64_t>& shape);

/// With Use::Runs, a shared_ptr must own it.
class Store : public StateCopies, public std::enable_shared_from_this<Store> {
 public:
  enum class Use : uint8_t {
    Runs,
    Trial,     ///< All state is copied, so that runs leave the graph's own alone.
    Estimate,  ///< Nothing is loaded.
  };
  Store(Device device, Collectives ranks, const Loaders& loaders, Use use)
      : device_(std::move(device)), ranks_(std::move(ranks)), loaders_(loaders), use_(use) {}

  /// Of those of the graph's buffers that an earlier graph had.
  Homes homes_in(Analysis& analysis) const;
  /// To the others. Nothing is loaded until a part needs it.
  void give_homes(const Analysis& analysis, const std::vector<Place>& places);
  Graph part(const Analysis& analysis, const std::vector<Place>& places);

  /// Of the shards that have been loaded.
  double bytes() const;

  /// Gives the shards of the state the values of the whole buffers, or the reverse.
  void reset_state() const;
  void collect_state();
  void clear(const Buffer& state) const;

  void write_back() override;
  void copy_again(const Buffer& original) override;

 private:
  struct Entry {
    Buffer whole;
    bool is_state = false;
    Layout layout;
    std::vector<std::shared_ptr<Units>> units;  ///< What the layout points to.
    int stage = 0;
    std::optional<Buffer> shard;
  };
  /// A view of the same memory may have another shape.
  using Key = std::tuple<const void*, DType, std::vector<int64_t>>;
  static Key key_of(const Buffer& buffer) {
    return {buffer.data(), buffer.dtype(), buffer.shape()};
  }

  Entry& entry_for(const Node& node, const Place& place);
  Buffer load(const Entry& entry) const;
  void reset(const Entry& entry) const;
  /// Whether some rank lacks a part of it.
  bool is_spread(const Entry& entry) const;
  void count_runs(Graph& part);
  int64_t runs() const { return runs_ ? runs_->values<int64_t>()[0] : 0; }

  Device device_;
  Collectives ranks_;
  const Loaders& loaders_;
  Use use_;
  std::deque<Entry> entries_;  ///< In an order that every rank shares.
  std::map<Key, Entry*> known_;
  /// The runs that have updated the state of a StateOriginals. Every rank has the same count.
  std::optional<Buffer> runs_;
  int64_t runs_when_collected_ = 0;
};

}  // namespace snell::distributed
