// Finding NVRTC, and compiling with it.
#include <algorithm>

#include "backends/cuda/cuda.hpp"
#include "graph/base.hpp"
#include "runtime/system.hpp"

namespace snell {
namespace {

constexpr int oldest_major = 12;

template <class... Args>
int call(void* library, const char* name, Args... args) {
  void* function = find_symbol(library, name);
  if (!function) fail("this NVRTC lacks {}", name);
  return reinterpret_cast<int (*)(Args...)>(function)(args...);
}

/// Contraction is off so that only the generator decides where a rounding is skipped.
std::vector<std::string> options(int capability) {
  return {fmt::format("--gpu-architecture=sm_{}{}", capability, capability == 90 ? "a" : ""),
          "--std=c++17", "--fmad=false", "-w"};
}

}  // namespace

std::vector<std::string> find_cuda_files(std::string_view name, int newest_major) {
  std::vector<std::string> folders = {environment("CUDA_HOME") + "/lib64", "/usr/local/cuda*/lib64",
                                      environment("CONDA_PREFIX") + "/lib", "/usr/lib/*-linux-gnu"};
  const std::string beside = own_executable().parent_path().parent_path();
  folders.push_back(beside + "/nvidia/cu*/lib");
  for (const std::string& prefix : {environment("VIRTUAL_ENV"), environment("CONDA_PREFIX"), beside,
                                    environment("HOME") + "/.local", std::string("/usr/local")}) {
    folders.push_back(prefix + "/lib/python3*/*-packages/nvidia/cu*/lib");
  }
  std::vector<std::string> paths;
  for (int major = newest_major; major >= oldest_major; major--) {
    for (const std::string& folder : folders)
      std::ranges::move(find_files(fmt::format("{}/{}.{}", folder, name, major)),
                        std::back_inserter(paths));
  }
  return paths;
}

Nvrtc::Nvrtc(int newest_major) {
  const std::string chosen = environment("SNELL_NVRTC");
  std::vector<std::string> paths;
  for (int major = newest_major; major >= oldest_major; major--)
    paths.push_back(fmt::format("libnvrtc.so.{}", major));
  std::ranges::move(find_cuda_files("libnvrtc.so", newest_major), std::back_inserter(paths));
  for (const std::string& path : chosen.empty() ? paths : std::vector{chosen}) {
    library_ = open_library(path);
    if (!library_) continue;
    call(library_, "nvrtcVersion", &major_, &minor_);
    if (major_ > newest_major)
      fail("{} is for CUDA {}, and the driver runs CUDA {} at most", path, major_, newest_major);
    // NVRTC opens this by name alone, which finds it outside the loader's path only if it is open.
    open_library(std::filesystem::path(path).replace_filename(
        fmt::format("libnvrtc-builtins.so.{}.{}", major_, minor_)));
    return;
  }
  if (!chosen.empty()) fail("cannot open '{}', the NVRTC library that SNELL_NVRTC names", chosen);
  fail(
      "there is no NVRTC (libnvrtc.so.{}) for this driver: install the CUDA toolkit or pip's "
      "nvidia-cuda-nvrtc, or set SNELL_NVRTC",
      newest_major);
}

std::string Nvrtc::description(int capability) const {
  return fmt::format("NVRTC {}.{} {}", major_, minor_, join(options(capability), " "));
}

std::string Nvrtc::compile(const std::string& source, int capability) const {
  void* program = nullptr;
  if (call(library_, "nvrtcCreateProgram", &program, source.c_str(), "kernel.cu", 0, nullptr,
           nullptr) != 0)
    fail("NVRTC could not start");
  const std::vector<std::string> words = options(capability);
  std::vector<const char*> pointers;
  for (const std::string& word : words) pointers.push_back(word.c_str());
  const bool built = call(library_, "nvrtcCompileProgram", program,
                          static_cast<int>(pointers.size()), pointers.data()) == 0;
  size_t size = 0;
  call(library_, built ? "nvrtcGetCUBINSize" : "nvrtcGetProgramLogSize", program, &size);
  std::string result(size, '\0');
  call(library_, built ? "nvrtcGetCUBIN" : "nvrtcGetProgramLog", program, result.data());
  call(library_, "nvrtcDestroyProgram", &program);
  if (!built) fail("NVRTC could not build a kernel:\n{}", result.substr(0, 4000));
  return result;
}

}  // namespace snell
