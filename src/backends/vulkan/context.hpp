// A logical device: its memory, and the one queue that everything runs in. It is never closed.
#pragma once

#include <map>
#include <mutex>

#include "backends/vulkan/driver.hpp"

namespace snell::vulkan {

using Owner = std::shared_ptr<void>;

/// A buffer with memory of its own.
struct Block {
  VkBuffer buffer = nullptr;
  size_t bytes = 0;
  uint64_t address = 0;    ///< For kernels.
  char* mapped = nullptr;  ///< If the host can reach it.
  Owner memory_owner, buffer_owner;
};

class Context {
 public:
  Context(const Adapter& adapter, int ordinal);

  /// A device's addresses may be those of the host's memory too. So this gives a stand-in, which is
  /// neither an address in the host nor a symbol's value.
  Owner allocate(size_t bytes);
  Owner allocate_on_host(size_t bytes);
  /// The device's address for either kind of memory, and any other word as it is.
  uint64_t resolve(uint64_t word);
  void copy(void* to, const void* from, size_t bytes);
  size_t free_bytes();
  Block make_block(size_t bytes, bool for_host);

  /// A command buffer, whose commands follow all earlier ones.
  std::shared_ptr<VkCommandBuffer_T> record(const std::function<void(VkCommandBuffer)>& write);
  /// Returns when it is done.
  void run(VkCommandBuffer commands);
  std::shared_ptr<VkFence_T> make_fence();
  /// A run in two parts.
  void start(VkCommandBuffer commands, VkFence done);
  void wait(VkFence done);

  template <class Handle, class Destroy>
  std::shared_ptr<Handle> own(Handle* handle, Destroy destroy) {
    return {handle, [this, destroy](Handle* owned) { destroy(device, owned, nullptr); }};
  }

  const Adapter& adapter;
  VkDevice device;
  VkPipelineLayout layout = nullptr;  ///< Of every kernel.
  std::recursive_mutex mutex;         ///< For the queue, the commands' pool and the blocks.

 private:
  struct Place {
    const Block* block;  ///< Null in the host's memory.
    size_t offset;
  };
  Place locate(uint64_t word, size_t bytes) const;
  Owner keep(uint64_t word, Block block);
  void transfer(Place to, Place from, size_t bytes);

  int ordinal_;
  VkQueue queue_ = nullptr;
  VkCommandPool pool_ = nullptr;
  std::shared_ptr<VkFence_T> done_;
  Block staging_;
  std::map<uint64_t, Block> blocks_;  ///< By stand-in, or by its address in the host.
  uint64_t next_stand_in_;
  size_t taken_ = 0;
};

/// What follows in these stages sees what came before in those.
void barrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after);

}  // namespace snell::vulkan
