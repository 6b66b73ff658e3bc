// A logical device: its memory, and the one queue that everything runs in. It is never closed.
#pragma once

#include <map>
#include <mutex>

#include "backends/vulkan/driver.hpp"
#include "runtime/backend.hpp"

namespace snell::vulkan {

using Owner = std::shared_ptr<void>;

/// A buffer with memory of its own.
struct Block {
  VkBuffer buffer = nullptr;
  size_t bytes = 0;
  uint64_t address = 0;    ///< Its device address, for kernels.
  char* mapped = nullptr;  ///< If the host can reach it.
  Owner memory_owner, buffer_owner;
};

class Context {
 public:
  Context(const Adapter& adapter, int ordinal);

  /// A device address may coincide with a host address. So this returns a stand-in address, which
  /// cannot be mistaken for a host address or for a symbol's value.
  Owner allocate(size_t bytes);
  Owner allocate_on_host(size_t bytes);
  /// The device address for a result of `allocate` or `allocate_on_host`. Any other argument word
  /// is returned unchanged.
  uint64_t resolve(uint64_t word);
  void copy(void* to, const void* from, size_t bytes);
  size_t free_bytes();
  Block make_block(size_t bytes, bool for_host);

  /// A command buffer, whose commands follow all earlier ones.
  std::shared_ptr<VkCommandBuffer_T> record(const std::function<void(VkCommandBuffer)>& write);
  std::shared_ptr<VkCommandBuffer_T> record_uploads(std::span<const Upload> uploads);
  /// Returns when it is done.
  void run(VkCommandBuffer commands);
  std::shared_ptr<VkFence_T> make_fence();
  /// An asynchronous run: `start`, then `wait`.
  void start(std::span<const VkCommandBuffer> commands, VkFence done);
  void wait(VkFence done);

  template <class Handle, class Destroy>
  std::shared_ptr<Handle> own(Handle* handle, Destroy destroy) {
    return {handle, [this, destroy](Handle* owned) { destroy(device, owned, nullptr); }};
  }

  const Adapter& adapter;
  VkDevice device;
  VkPipelineLayout layout = nullptr;  ///< Shared by all kernels.
  std::recursive_mutex mutex;         ///< Guards the queue, the command pool and the blocks.

 private:
  struct Place {
    const Block* block;  ///< Null for ordinary host memory.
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
  std::map<uint64_t, Block> blocks_;  ///< By stand-in address, or by host address if it is mapped.
  uint64_t next_stand_in_;
  size_t taken_ = 0;
};

/// Makes what earlier commands wrote in the `before` stages visible to later commands in the
/// `after` stages.
void barrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after);

}  // namespace snell::vulkan
