// Kernels as pipelines, and a batch as one command buffer.
#include "backends/vulkan/vulkan.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/vulkan/context.hpp"
#include "graph/base.hpp"
#include "runtime/binaries.hpp"
#include "runtime/system.hpp"
#include "snell/metal.hpp"

namespace snell {
namespace {

using vulkan::Context;

struct Pipeline : Function {
  std::shared_ptr<VkPipeline_T> handle;
};

class CommandBuffer : public Batch {
 public:
  CommandBuffer(Context& context, std::vector<Call> calls)
      : context_(context), calls_(std::move(calls)) {
    store_arguments();
    const VkQueryPoolCreateInfo info{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                     .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                     .queryCount = 2};
    VkQueryPool clock = nullptr;
    if (context.adapter.tick_mask != 0) {
      SNELL_VK_CALL(CreateQueryPool, context.device, &info, nullptr, &clock);
      clock_ = context.own(clock, SNELL_VK(DestroyQueryPool));
    }
    commands_ = context.record([&](VkCommandBuffer commands) {
      constexpr auto end = VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT;
      constexpr auto compute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
      if (clock) SNELL_VK(CmdResetQueryPool)(commands, clock, 0, 2);
      if (clock) SNELL_VK(CmdWriteTimestamp)(commands, end, clock, 0);
      uint64_t arguments = all_arguments_ ? address_of(all_arguments_) : 0;
      for (const Call& call : calls_) {
        if (&call != calls_.data()) vulkan::barrier(commands, compute, compute);
        dispatch(commands, call, arguments);
        arguments += 8 * call.arguments.size();
      }
      if (clock) SNELL_VK(CmdWriteTimestamp)(commands, end, clock, 1);
    });
  }

  ~CommandBuffer() override {
    VkFence done = done_.get();
    if (is_started_) SNELL_VK(WaitForFences)(context_.device, 1, &done, VK_TRUE, UINT64_MAX);
  }

  void start(std::span<const Upload> uploads) override {
    wait();
    uploads_ = context_.record_uploads(uploads);
    const VkCommandBuffer both[] = {uploads_.get(), commands_.get()};
    context_.start(both, done_.get());
    is_started_ = true;
  }

  void wait() override {
    if (std::exchange(is_started_, false)) context_.wait(done_.get());
  }

  double run(bool timed) override {
    const std::scoped_lock lock(context_.mutex);
    const Stopwatch watch;
    context_.run(commands_.get());
    if (!timed || !clock_) return watch.seconds();
    uint64_t ticks[2] = {};
    SNELL_VK_CALL(GetQueryPoolResults, context_.device, clock_.get(), 0, 2, sizeof(ticks),
                  &ticks[0], 8, VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
    return static_cast<double>((ticks[1] - ticks[0]) & context_.adapter.tick_mask) *
           context_.adapter.tick_seconds;
  }

 private:
  uint64_t address_of(const vulkan::Owner& memory) {
    return context_.resolve(reinterpret_cast<uintptr_t>(memory.get()));
  }

  /// Resolves the calls' arguments to device addresses. If any call has more arguments than fit in
  /// push constants, all of them are also copied to device memory.
  void store_arguments() {
    std::vector<uint64_t> words;
    bool overflows = false;
    for (Call& call : calls_) {
      for (uint64_t& word : call.arguments) words.push_back(word = context_.resolve(word));
      overflows |= std::ssize(call.arguments) > context_.adapter.hardware.pushed_arguments();
    }
    if (!overflows) return;
    all_arguments_ = context_.allocate(8 * words.size());
    context_.copy(all_arguments_.get(), words.data(), 8 * words.size());
  }

  void dispatch(VkCommandBuffer commands, const Call& call, uint64_t arguments) const {
    const VulkanHardware& hardware = context_.adapter.hardware;
    SNELL_VK(CmdBindPipeline)
    (commands, VK_PIPELINE_BIND_POINT_COMPUTE,
     static_cast<const Pipeline&>(*call.function).handle.get());
    std::vector<uint64_t> pushed = {0, arguments};
    pushed.insert(pushed.end(), call.arguments.begin(), call.arguments.end());
    pushed.resize(hardware.pushed_bytes / 8);
    const auto jobs = static_cast<uint64_t>(call.grid.jobs);
    for (uint64_t& first = pushed[0]; first < jobs; first += hardware.max_jobs) {
      SNELL_VK(CmdPushConstants)
      (commands, context_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, 8 * pushed.size(), pushed.data());
      SNELL_VK(CmdDispatch)(commands, std::min<uint64_t>(jobs - first, hardware.max_jobs), 1, 1);
    }
  }

  Context& context_;
  std::vector<Call> calls_;
  vulkan::Owner all_arguments_;
  std::shared_ptr<VkQueryPool_T> clock_;
  std::shared_ptr<VkCommandBuffer_T> uploads_, commands_;
  std::shared_ptr<VkFence_T> done_ = context_.make_fence();
  bool is_started_ = false;
};

class Vulkan : public Backend {
 public:
  Vulkan(int ordinal, VulkanOptions options)
      : ordinal_(ordinal), adapter_(ordinal), options_(std::move(options)) {
    if (options_.alter) options_.alter(adapter_.hardware);
    target_ = describe_vulkan(adapter_.hardware);
  }

  const VulkanHardware& hardware() const { return adapter_.hardware; }
  std::string name() const override { return fmt::format("vulkan:{}", ordinal_); }
  std::string description() const override { return adapter_.hardware.name; }
  const Target& target() const override { return target_; }
  /// Names the GPU's model, since a kernel is generated for that model's limits.
  std::string instruction_set() const override {
    const VulkanHardware& own = adapter_.hardware;
    return fmt::format("spirv-{:04x}-{:04x}-{}-{}", own.vendor, own.model, own.lanes,
                       own.pushed_bytes);
  }

  double bandwidth() override {
    if (const double rated = options_.rating ? options_.rating(description()) : 0; rated > 0)
      return rated;
    const size_t bytes = std::min(size_t{1} << 29, free_bytes() / 8);
    const vulkan::Owner from = allocate(bytes), to = allocate(bytes);
    double best = 0;
    for (int round = 0; round < 4; round++) {
      const Stopwatch watch;
      copy(to.get(), from.get(), bytes);
      best = std::max(best, 2 * static_cast<double>(bytes) / watch.seconds());
    }
    return best;
  }

  bool shares_host_memory() const override { return false; }
  size_t free_bytes() override { return context().free_bytes(); }
  std::shared_ptr<void> allocate(size_t bytes) override { return context().allocate(bytes); }
  vulkan::Owner allocate_on_host(size_t bytes) override {
    return context().allocate_on_host(bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override { context().copy(to, from, bytes); }

  std::string compiler() const override { return glsl_compiler(); }
  std::string compile(const std::string& source) const override {
    return compile_glsl(target_.prelude + source);
  }

  std::shared_ptr<const Function> load(const std::string& binary) override {
    // A compiled file needs no compiler. It was checked when it was made, on this model of GPU.
    if (binary.find(khr_matrices) != binary.npos && !find_program("glslc").empty())
      std::call_once(matrices_checked_, [&] { check_matrices(); });
    return make_pipeline(binary);
  }

  std::unique_ptr<Batch> record(std::vector<Call> calls) override {
    return std::make_unique<CommandBuffer>(context(), std::move(calls));
  }

 private:
  void check_matrices() {
    const std::string binary = get_binaries(*this, {matrix_layout_check()})[0];
    const vulkan::Owner flag = allocate(4);
    record({{make_pipeline(binary),
             {.jobs = 1, .threads = 32},
             {reinterpret_cast<uintptr_t>(flag.get())}}})
        ->run(false);
    uint32_t mismatches = 0;
    copy(&mismatches, flag.get(), 4);
    if (mismatches != 0) {
      fail(
          "the driver of {} lays cooperative matrices out in a way that Snell does not know: "
          "switch the rule 'matrix' off",
          description());
    }
  }

  std::shared_ptr<const Function> make_pipeline(const std::string& binary) {
    std::vector<uint32_t> words(binary.size() / 4);
    std::memcpy(words.data(), binary.data(), 4 * words.size());
    const VkShaderModuleCreateInfo code{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                        .codeSize = 4 * words.size(),
                                        .pCode = words.data()};
    VkShaderModule module = nullptr;
    SNELL_VK_CALL(CreateShaderModule, context().device, &code, nullptr, &module);
    const vulkan::Owner module_owner = context().own(module, SNELL_VK(DestroyShaderModule));
    const VkComputePipelineCreateInfo info{
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = module,
                  .pName = "main"},
        .layout = context().layout};
    VkPipeline handle = nullptr;
    SNELL_VK_CALL(CreateComputePipelines, context().device, nullptr, 1, &info, nullptr, &handle);
    auto pipeline = std::make_shared<Pipeline>();
    pipeline->handle = context().own(handle, SNELL_VK(DestroyPipeline));
    return pipeline;
  }

  Context& context() {
    const std::scoped_lock lock(opening_);
    if (!context_) context_ = std::make_unique<Context>(adapter_, ordinal_);
    return *context_;
  }

  int ordinal_;
  vulkan::Adapter adapter_;
  VulkanOptions options_;
  Target target_;
  std::once_flag matrices_checked_;
  std::mutex opening_;
  std::unique_ptr<Context> context_;
};

}  // namespace

std::string metal_source(const Device& device, const std::string& source) {
  const auto* backend = dynamic_cast<const Vulkan*>(device.backend().get());
  if (!backend)
    fail("only Vulkan's kernels translate to Metal, and not those of {}", device.name());
  VulkanHardware hardware = backend->hardware();
  hardware.has_dots = false;  // Metal has no such instruction.
  const std::string prelude = describe_vulkan(hardware).prelude;
  std::string text;
  // Each launch ends with the line of its entry point.
  for (size_t start = 0, end = 0; start < source.size(); start = end) {
    end = std::min(source.find('\n', source.find("\nENTRY", start) + 1), source.size() - 1) + 1;
    text += translate_to_metal(compile_glsl(prelude + source.substr(start, end - start)));
  }
  return text;
}

std::shared_ptr<Backend> open_vulkan(int ordinal, VulkanOptions options) {
  return std::make_shared<Vulkan>(ordinal, std::move(options));
}

}  // namespace snell
