// What carries bytes within a group of ranks. MPI and NCCL are both opened at run time.
#pragma once

#include <chrono>

#include "snell/distributed.hpp"

namespace snell::distributed {

/// Each works in place.
enum class Collective : uint8_t {
  SumF32,
  SumF64,
  Gather,     ///< The data is a slot for each member, and each has filled its own.
  Exchange,   ///< A slot for what goes to each member, and then one for what comes from each.
  Broadcast,  ///< From the peer.
  Send,
  Receive,
};

class Channel {
 public:
  virtual ~Channel() = default;
  /// As an ExternalCall does. `peer` counts within the group.
  virtual void call(Collective kind, int peer, void* data, size_t bytes, void* stream) = 0;

  int member = 0, members = 1;
  std::optional<Link> link;  ///< Once it has been measured.
};

/// Divides the world into groups, and gives this rank's. `groups` names the group of each rank.
/// Every rank must call it. The channel lasts as long as the process.
Channel& open_channel(const Device& device, const std::vector<int>& groups);
/// `host` joins the same ranks.
std::unique_ptr<Channel> open_nccl(const Device& device, Channel& host);
/// How many GPUs the NVIDIA driver shows to this process. One must have been opened already.
int count_visible_gpus();

/// Waits until every rank has called it. Returns false if they have not within the limit.
bool meet_other_ranks(std::chrono::seconds limit);

/// For each rank, the first rank on its host.
const std::vector<int>& hosts_of_ranks();

}  // namespace snell::distributed
