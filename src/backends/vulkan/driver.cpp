#include "backends/vulkan/driver.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "graph/base.hpp"
#include "runtime/system.hpp"

namespace snell::vulkan {
namespace {

/// For the calls that give a count first, and then the items.
template <class T, class Function, class... Args>
std::vector<T> enumerate(Function function, Args... args) {
  uint32_t count = 0;
  function(args..., &count, nullptr);
  std::vector<T> items(count);
  function(args..., &count, items.data());
  items.resize(count);
  return items;
}

bool lists(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
  return std::ranges::any_of(extensions, [&](const auto& x) { return x.extensionName == name; });
}

/// The validation layer's pending message. The layer reports on the thread that made the call.
std::string& complaint() {
  thread_local std::string text;
  return text;
}

VkBool32 note_complaint(VkDebugUtilsMessageSeverityFlagBitsEXT, VkDebugUtilsMessageTypeFlagsEXT,
                        const VkDebugUtilsMessengerCallbackDataEXT* data, void*) {
  if (complaint().empty()) complaint() = data->pMessage;
  return VK_FALSE;
}

VkInstance create_instance() {
  const bool validates = environment("SNELL_VULKAN_VALIDATE") == "1";
  const char* layer = "VK_LAYER_KHRONOS_validation";
  // Without this extension, the loader hides MoltenVK.
  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  const bool portable = lists(
      enumerate<VkExtensionProperties>(SNELL_VK(EnumerateInstanceExtensionProperties), nullptr),
      portability);
  std::vector<const char*> extensions;
  if (portable) extensions.push_back(portability);
  if (validates) extensions.push_back(VK_EXT_DEBUG_UTILS_EXTENSION_NAME);
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pEngineName = "Snell",
                                      .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
      .flags = portable ? VkFlags{VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR} : 0,
      .pApplicationInfo = &application,
      .enabledLayerCount = validates,
      .ppEnabledLayerNames = &layer,
      .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
      .ppEnabledExtensionNames = extensions.data()};
  VkInstance instance = nullptr;
  const VkResult result = SNELL_VK(CreateInstance)(&info, nullptr, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) fail("the Vulkan loader finds no driver");
  if (result == VK_ERROR_LAYER_NOT_PRESENT)
    fail("SNELL_VULKAN_VALIDATE is set, and {} is not installed", layer);
  check(result, "vkCreateInstance");
  if (!validates) return instance;
  const VkDebugUtilsMessengerCreateInfoEXT listener{
      .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
      .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT |
                         VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT,
      .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
      .pfnUserCallback = note_complaint};
  const auto listen = reinterpret_cast<PFN_vkCreateDebugUtilsMessengerEXT>(
      SNELL_VK(GetInstanceProcAddr)(instance, "vkCreateDebugUtilsMessengerEXT"));
  VkDebugUtilsMessengerEXT messenger = nullptr;
  check(listen(instance, &listener, nullptr, &messenger), "vkCreateDebugUtilsMessengerEXT");
  return instance;
}

VkInstance instance() {
  static VkInstance only = create_instance();
  return only;
}

// VK_KHR_cooperative_matrix is newer than Debian 12's headers.
constexpr const char* matrix_extension = "VK_KHR_cooperative_matrix";
struct MatrixFeatures {
  uint32_t type = 1000506000;
  void* next = nullptr;
  VkBool32 matrices = VK_TRUE, robust = VK_FALSE;
};
struct MatrixShape {
  uint32_t type = 1000506001;
  void* next = nullptr;
  /// M, N and K; the types of A, B, C and the result; whether it saturates; its scope.
  std::array<uint32_t, 9> fields{};
};

bool has_matrices_of_halves(VkPhysicalDevice device) {
  constexpr uint32_t f16 = 0, f32 = 1, subgroup = 3;
  const auto list =
      reinterpret_cast<VkResult (*)(VkPhysicalDevice, uint32_t*, MatrixShape*)>(SNELL_VK(
          GetInstanceProcAddr)(instance(), "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  const std::array<uint32_t, 9> wanted = {16, 8, 16, f16, f16, f32, f32, VK_FALSE, subgroup};
  return std::ranges::count(enumerate<MatrixShape>(list, device), wanted, &MatrixShape::fields) > 0;
}

const std::vector<VkPhysicalDevice>& physical_devices() {
  static const std::vector<VkPhysicalDevice> devices = [] {
    auto all = enumerate<VkPhysicalDevice>(SNELL_VK(EnumeratePhysicalDevices), instance());
    std::ranges::stable_sort(all, {}, [](VkPhysicalDevice device) {
      VkPhysicalDeviceProperties properties;
      SNELL_VK(GetPhysicalDeviceProperties)(device, &properties);
      return std::pair(properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
                       properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU);
    });
    return all;
  }();
  if (devices.empty()) fail("no Vulkan driver finds a device");
  return devices;
}

/// The pNext chain of feature structures, used both to query features and to enable them.
struct Features {
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &v13};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
  VkPhysicalDeviceFeatures2 v10{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
};

/// One of the structures that extend a device's properties.
template <class T>
T properties_of(VkPhysicalDevice device, VkStructureType type) {
  T wanted{type};
  VkPhysicalDeviceProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &wanted};
  SNELL_VK(GetPhysicalDeviceProperties2)(device, &head);
  return wanted;
}

}  // namespace

void* find(const char* name) {
  static void* const library = open_library("libvulkan.so.1");
  if (!library) fail("there is no Vulkan loader (libvulkan.so.1)");
  void* function = find_symbol(library, name);
  if (!function) fail("the Vulkan loader is too old: it lacks {}", name);
  return function;
}

void check(VkResult result, std::string_view name) {
  if (!complaint().empty()) fail("Vulkan's validation failed: {}", std::exchange(complaint(), ""));
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY ||
      result == VK_ERROR_TOO_MANY_OBJECTS)
    throw OutOfMemory(fmt::format("Vulkan: {} ran out of memory", name));
  if (result == VK_ERROR_DEVICE_LOST)
    fail("Vulkan: the device was lost in {}: a kernel faulted, or ran past the system's limit",
         name);
  if (result < 0) fail("Vulkan: {} failed with VkResult {}", name, static_cast<int>(result));
}

Adapter::Adapter(int ordinal) {
  if (const int count = count_vulkan_devices(); ordinal >= count)
    fail("there is no vulkan:{}: this machine has {} Vulkan device(s)", ordinal, count);
  handle = physical_devices()[ordinal];
  extensions_ = enumerate<VkExtensionProperties>(SNELL_VK(EnumerateDeviceExtensionProperties),
                                                 handle, nullptr);
  SNELL_VK(GetPhysicalDeviceMemoryProperties)(handle, &memory_);
  read_limits();
  choose_queue();
}

bool Adapter::has(std::string_view extension) const { return lists(extensions_, extension); }

void Adapter::read_limits() {
  VkPhysicalDeviceProperties own;
  SNELL_VK(GetPhysicalDeviceProperties)(handle, &own);
  const auto need = [&](bool holds, std::string_view what) {
    if (!holds) fail("{} lacks {}, which Snell needs", &own.deviceName[0], what);
  };
  const std::string_view name = &own.deviceName[0];
  if (name.find("llvmpipe") != name.npos && environment("SNELL_TEST_LAVAPIPE") != "1") {
    fail(
        "{} is Mesa's software driver, lavapipe, which cuts long loops short and so gives wrong "
        "results: install your GPU's Vulkan driver, or use the device cpu",
        name);
  }
  need(own.apiVersion >= VK_API_VERSION_1_3, "Vulkan 1.3");
  Features features;
  SNELL_VK(GetPhysicalDeviceFeatures2)(handle, &features.v10);
  const auto v11 = properties_of<VkPhysicalDeviceVulkan11Properties>(
      handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  const auto v12 = properties_of<VkPhysicalDeviceVulkan12Properties>(
      handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  const auto v13 = properties_of<VkPhysicalDeviceVulkan13Properties>(
      handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES);
  const VkPhysicalDeviceFeatures& core = features.v10.features;
  need(core.shaderInt64, "shaderInt64");
  need(features.v12.bufferDeviceAddress, "bufferDeviceAddress");
  need(features.v13.computeFullSubgroups, "computeFullSubgroups");
  need(v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT, "subgroup shuffles");
  const VkPhysicalDeviceLimits& limits = own.limits;
  hardware = {.name = &own.deviceName[0],
              .vendor = own.vendorID,
              .model = own.deviceID,
              .is_discrete = own.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
              .lanes = static_cast<int>(v11.subgroupSize),
              .max_threads = static_cast<int>(std::min(limits.maxComputeWorkGroupInvocations,
                                                       limits.maxComputeWorkGroupSize[0])),
              .shared_bytes = static_cast<int>(limits.maxComputeSharedMemorySize),
              .pushed_bytes = static_cast<int>(std::min(limits.maxPushConstantsSize, 256U)),
              .max_jobs = limits.maxComputeWorkGroupCount[0],
              .max_buffer_bytes = std::min(v11.maxMemoryAllocationSize, v13.maxBufferSize),
              .has_8_bits = features.v12.shaderInt8 && features.v12.storageBuffer8BitAccess,
              .has_16_bits = core.shaderInt16 && features.v11.storageBuffer16BitAccess,
              .has_f64 = core.shaderFloat64 != 0,
              .has_dots = v13.integerDotProduct4x8BitPackedSignedAccelerated != 0,
              .keeps_nans = v12.shaderSignedZeroInfNanPreserveFloat32 != 0};
  constexpr uint32_t nvidia = 0x10de;
  hardware.has_matrices = own.vendorID == nvidia && has(matrix_extension) && hardware.has_16_bits &&
                          features.v12.shaderFloat16 && features.v12.vulkanMemoryModel &&
                          has_matrices_of_halves(handle);
  tick_seconds = 1e-9 * limits.timestampPeriod;
  if (has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    const auto units = properties_of<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
        handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV);
    hardware.units = static_cast<int>(units.shaderSMCount);
    hardware.resident_threads = static_cast<int>(units.shaderWarpsPerSM) * hardware.lanes;
  } else if (has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) {
    const auto units = properties_of<VkPhysicalDeviceShaderCoreProperties2AMD>(
        handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD);
    hardware.units = static_cast<int>(units.activeComputeUnitCount);
  }
}

/// Prefers a compute-only queue family, which does not hold up the display.
void Adapter::choose_queue() {
  const auto families =
      enumerate<VkQueueFamilyProperties>(SNELL_VK(GetPhysicalDeviceQueueFamilyProperties), handle);
  const auto best = std::ranges::min_element(families, {}, [](const auto& family) {
    return std::pair(!(family.queueFlags & VK_QUEUE_COMPUTE_BIT),
                     family.queueFlags & VK_QUEUE_GRAPHICS_BIT);
  });
  queue_family = static_cast<uint32_t>(best - families.begin());
  if (best->timestampValidBits > 0) tick_mask = ~uint64_t{0} >> (64 - best->timestampValidBits);
}

VkDevice Adapter::open() const {
  Features features;
  VkPhysicalDeviceFeatures& core = features.v10.features;
  core.shaderInt64 = features.v12.bufferDeviceAddress = VK_TRUE;
  features.v13.computeFullSubgroups = VK_TRUE;
  features.v12.shaderInt8 = features.v12.storageBuffer8BitAccess = hardware.has_8_bits;
  core.shaderInt16 = features.v11.storageBuffer16BitAccess = hardware.has_16_bits;
  core.shaderFloat64 = hardware.has_f64;
  features.v13.shaderIntegerDotProduct = hardware.has_dots;
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  std::vector<const char*> extensions;
  const char* subset = "VK_KHR_portability_subset";  // Must be enabled if the device offers it.
  if (has(subset)) extensions.push_back(subset);
  MatrixFeatures matrices;
  if (hardware.has_matrices) {
    extensions.push_back(matrix_extension);
    features.v12.shaderFloat16 = features.v12.vulkanMemoryModel = VK_TRUE;
    features.v13.pNext = &matrices;
  }
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features.v10,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = nullptr;
  SNELL_VK_CALL(CreateDevice, handle, &info, nullptr, &device);
  return device;
}

int Adapter::memory_type(uint32_t allowed, VkMemoryPropertyFlags wanted) const {
  for (uint32_t i = 0; i < memory_.memoryTypeCount; i++) {
    if ((allowed >> i & 1) && (memory_.memoryTypes[i].propertyFlags & wanted) == wanted)
      return static_cast<int>(i);
  }
  return -1;
}

size_t Adapter::free_bytes(size_t taken) const {
  const uint32_t heap =
      memory_.memoryTypes[memory_type(~0U, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)].heapIndex;
  size_t size = memory_.memoryHeaps[heap].size;
  if (has(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME)) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                           &budget};
    SNELL_VK(GetPhysicalDeviceMemoryProperties2)(handle, &head);
    size = budget.heapBudget[heap];
    taken = budget.heapUsage[heap];
  }
  return size - std::min(size, taken);
}

}  // namespace snell::vulkan

int snell::count_vulkan_devices() { return static_cast<int>(vulkan::physical_devices().size()); }
