#include "backends/vulkan/context.hpp"

#include <cstring>
#include <utility>

#include "graph/base.hpp"
#include "runtime/system.hpp"

namespace snell::vulkan {
namespace {

/// Where stand-in addresses (see `allocate`) start. Each device has 2^56 of them, and reuses none.
constexpr uint64_t first_stand_in = uint64_t{1} << 62;
constexpr size_t staging_bytes = 16 << 20;
constexpr double spinning_seconds = 0.01;

}  // namespace

void barrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after) {
  const VkMemoryBarrier memory{
      .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
      .srcAccessMask = before == VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT ? VK_ACCESS_SHADER_WRITE_BIT
                                                                      : VK_ACCESS_MEMORY_WRITE_BIT,
      .dstAccessMask = after == VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
                           ? VkFlags{VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT}
                           : VkFlags{VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT}};
  SNELL_VK(CmdPipelineBarrier)(commands, before, after, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

Context::Context(const Adapter& adapter, int ordinal)
    : adapter(adapter),
      device(adapter.open()),
      ordinal_(ordinal),
      next_stand_in_(first_stand_in + (static_cast<uint64_t>(ordinal) << 56)) {
  SNELL_VK(GetDeviceQueue)(device, adapter.queue_family, 0, &queue_);
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .queueFamilyIndex = adapter.queue_family};
  SNELL_VK_CALL(CreateCommandPool, device, &pool, nullptr, &pool_);
  done_ = make_fence();
  const VkPushConstantRange pushed{VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                   static_cast<uint32_t>(adapter.hardware.pushed_bytes)};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &pushed};
  SNELL_VK_CALL(CreatePipelineLayout, device, &info, nullptr, &layout);
  staging_ = make_block(staging_bytes, true);
}

Block Context::make_block(size_t bytes, bool for_host) {
  Block block{.bytes = (bytes / 64 + 1) * 64};
  const VkBufferCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .size = block.bytes,
      .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
               VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  SNELL_VK_CALL(CreateBuffer, device, &info, nullptr, &block.buffer);
  block.buffer_owner = own(block.buffer, SNELL_VK(DestroyBuffer));
  VkMemoryRequirements needs;
  SNELL_VK(GetBufferMemoryRequirements)(device, block.buffer, &needs);
  constexpr VkFlags visible =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  int type = adapter.memory_type(needs.memoryTypeBits,
                                 for_host ? visible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT
                                          : VkFlags{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT});
  if (type < 0) type = adapter.memory_type(needs.memoryTypeBits, visible);
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo request{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                     static_cast<uint32_t>(type)};
  VkDeviceMemory memory = nullptr;
  SNELL_VK_CALL(AllocateMemory, device, &request, nullptr, &memory);
  block.memory_owner = own(memory, SNELL_VK(FreeMemory));
  SNELL_VK_CALL(BindBufferMemory, device, block.buffer, memory, 0);
  const VkBufferDeviceAddressInfo which{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr,
                                        block.buffer};
  block.address = SNELL_VK(GetBufferDeviceAddress)(device, &which);
  if (for_host) {
    SNELL_VK_CALL(MapMemory, device, memory, 0, VK_WHOLE_SIZE, 0,
                  reinterpret_cast<void**>(&block.mapped));
  }
  return block;
}

size_t Context::free_bytes() {
  const std::scoped_lock lock(mutex);
  return adapter.free_bytes(taken_);
}

Owner Context::allocate(size_t bytes) {
  const std::scoped_lock lock(mutex);
  const auto refusal = [&](const std::string& more) {
    return OutOfMemory(
        fmt::format("out of memory on vulkan:{}: {} bytes are needed and {} are free{}", ordinal_,
                    bytes, free_bytes(), more));
  };
  // Some drivers would silently fall back to host memory, which is slow.
  if (bytes > free_bytes()) throw refusal("");
  if (const uint64_t most = adapter.hardware.max_buffer_bytes - 64; bytes > most)
    throw refusal(fmt::format(", but one buffer holds at most {}", most));
  Block block;
  try {
    block = make_block(bytes, false);
  } catch (const OutOfMemory&) {
    throw refusal(fmt::format(", beside {} other buffers", blocks_.size()));
  }
  run(record([&](VkCommandBuffer commands) {
        SNELL_VK(CmdFillBuffer)(commands, block.buffer, 0, VK_WHOLE_SIZE, 0);
      }).get());
  const uint64_t span = (block.bytes / 4096 + 1) * 4096;
  return keep(std::exchange(next_stand_in_, next_stand_in_ + span), std::move(block));
}

Owner Context::allocate_on_host(size_t bytes) {
  const std::scoped_lock lock(mutex);
  try {
    const Block block = make_block(bytes, true);
    return keep(reinterpret_cast<uintptr_t>(block.mapped), block);
  } catch (const OutOfMemory&) {
    return nullptr;
  }
}

Owner Context::keep(uint64_t word, Block block) {
  taken_ += block.bytes;
  blocks_[word] = std::move(block);
  return {reinterpret_cast<void*>(word), [this, word](void*) {
            const std::scoped_lock releasing(mutex);
            SNELL_VK(QueueWaitIdle)(queue_);  // A batch that has been started may use it.
            taken_ -= blocks_.extract(word).mapped().bytes;
          }};
}

Context::Place Context::locate(uint64_t word, size_t bytes) const {
  if (word >> 62 != 1) return {};
  auto found = blocks_.upper_bound(word);
  if (found == blocks_.begin() || (--found)->first + found->second.bytes < word + bytes)
    fail("vulkan:{} was given memory that is not its own", ordinal_);
  return {&found->second, word - found->first};
}

uint64_t Context::resolve(uint64_t word) {
  const std::scoped_lock lock(mutex);
  if (const auto whole = blocks_.find(word); whole != blocks_.end()) return whole->second.address;
  const auto [block, offset] = locate(word, 0);
  return block ? block->address + offset : word;
}

void Context::transfer(Place to, Place from, size_t bytes) {
  const VkBufferCopy region{from.offset, to.offset, bytes};
  run(record([&](VkCommandBuffer commands) {
        SNELL_VK(CmdCopyBuffer)(commands, from.block->buffer, to.block->buffer, 1, &region);
      }).get());
}

void Context::copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0 || to == from) return;
  const std::scoped_lock lock(mutex);
  const Place target = locate(reinterpret_cast<uintptr_t>(to), bytes);
  const Place source = locate(reinterpret_cast<uintptr_t>(from), bytes);
  if (target.block && source.block) return transfer(target, source, bytes);
  const Place staged{&staging_, 0};
  for (size_t done = 0; done < bytes; done += staging_bytes) {
    const size_t part = std::min(bytes - done, staging_bytes);
    if (source.block) transfer(staged, {source.block, source.offset + done}, part);
    if (!source.block) std::memcpy(staging_.mapped, static_cast<const char*>(from) + done, part);
    if (target.block) transfer({target.block, target.offset + done}, staged, part);
    if (!target.block) std::memcpy(static_cast<char*>(to) + done, staging_.mapped, part);
  }
}

std::shared_ptr<VkCommandBuffer_T> Context::record(
    const std::function<void(VkCommandBuffer)>& write) {
  const std::scoped_lock lock(mutex);
  const VkCommandBufferAllocateInfo request{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                            pool_, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  VkCommandBuffer commands = nullptr;
  SNELL_VK_CALL(AllocateCommandBuffers, device, &request, &commands);
  std::shared_ptr<VkCommandBuffer_T> owner(commands, [this](VkCommandBuffer owned) {
    const std::scoped_lock releasing(mutex);
    SNELL_VK(FreeCommandBuffers)(device, pool_, 1, &owned);
  });
  const VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  SNELL_VK_CALL(BeginCommandBuffer, commands, &begin);
  write(commands);
  constexpr VkFlags all = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  barrier(commands, all, all | VK_PIPELINE_STAGE_HOST_BIT);
  SNELL_VK_CALL(EndCommandBuffer, commands);
  return owner;
}

std::shared_ptr<VkCommandBuffer_T> Context::record_uploads(std::span<const Upload> uploads) {
  return record([&](VkCommandBuffer commands) {
    for (const auto& [to, from, bytes] : uploads) {
      const auto [target, offset] = locate(reinterpret_cast<uintptr_t>(to), bytes);
      const Block& source = blocks_.at(reinterpret_cast<uintptr_t>(from));
      const VkBufferCopy region{0, offset, bytes};
      SNELL_VK(CmdCopyBuffer)(commands, source.buffer, target->buffer, 1, &region);
    }
  });
}

std::shared_ptr<VkFence_T> Context::make_fence() {
  const VkFenceCreateInfo info{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  VkFence fence = nullptr;
  SNELL_VK_CALL(CreateFence, device, &info, nullptr, &fence);
  return own(fence, SNELL_VK(DestroyFence));
}

void Context::run(VkCommandBuffer commands) {
  const std::scoped_lock lock(mutex);
  start({&commands, 1}, done_.get());
  wait(done_.get());
}

void Context::start(std::span<const VkCommandBuffer> commands, VkFence done) {
  const std::scoped_lock lock(mutex);
  const VkSubmitInfo submit{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                            .commandBufferCount = static_cast<uint32_t>(commands.size()),
                            .pCommandBuffers = commands.data()};
  SNELL_VK_CALL(ResetFences, device, 1, &done);
  SNELL_VK_CALL(QueueSubmit, queue_, 1, &submit, done);
}

void Context::wait(VkFence done) {
  // Spin first: a sleeping thread wakes tens of microseconds late, and a discrete GPU does not need
  // the CPU core.
  const Stopwatch watch;
  while (adapter.hardware.is_discrete && watch.seconds() < spinning_seconds &&
         SNELL_VK(GetFenceStatus)(device, done) == VK_NOT_READY)
    continue;
  SNELL_VK_CALL(WaitForFences, device, 1, &done, VK_TRUE, UINT64_MAX);
}

}  // namespace snell::vulkan
