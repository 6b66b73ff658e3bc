// Finding NVRTC, and compiling with it.
#include <algorithm>
#include <sstream>
#include <utility>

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

/// FMA contraction is off, so that only Snell's code generator decides where a rounding is skipped.
std::vector<std::string> options(int capability) {
  return {fmt::format("--gpu-architecture=sm_{}{}", capability, capability == 90 ? "a" : ""),
          "--std=c++17", "--fmad=false", "-w"};
}

/// An NVRTC that cannot list its architectures is assumed to support this one.
bool builds_for(void* library, int capability) {
  if (!find_symbol(library, "nvrtcGetSupportedArchs")) return true;
  int count = 0;
  call(library, "nvrtcGetNumSupportedArchs", &count);
  std::vector<int> capabilities(count);
  call(library, "nvrtcGetSupportedArchs", capabilities.data());
  return std::ranges::count(capabilities, capability) > 0;
}

/// Names without a folder come first: once a library has been opened by its path, the loader
/// returns that one for the bare name.
std::vector<std::string> nvrtc_paths(int newest_major) {
  std::vector<std::string> paths;
  for (int major = newest_major; major >= oldest_major; major--) {
    paths.push_back(fmt::format("libnvrtc.so.{}", major));
    std::istringstream folders(environment("LD_LIBRARY_PATH"));
    for (std::string folder; std::getline(folders, folder, ':');)
      paths.push_back(fmt::format("{}/libnvrtc.so.{}", folder, major));
  }
  std::ranges::move(find_cuda_files("libnvrtc.so", newest_major), std::back_inserter(paths));
  return paths;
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

Nvrtc::Nvrtc(int newest_major, int capability) {
  const std::string chosen = environment("SNELL_NVRTC");
  std::string best, obstacle;
  for (const std::string& path : chosen.empty() ? nvrtc_paths(newest_major) : std::vector{chosen}) {
    void* const library = open_library(path);
    if (!library) continue;
    int major = 0, minor = 0;
    if (find_symbol(library, "nvrtcVersion")) call(library, "nvrtcVersion", &major, &minor);
    void* unused = library;
    if (major == 0) {
      obstacle = fmt::format("{} is not NVRTC", path);
    } else if (major > newest_major) {
      obstacle = fmt::format("{} is for CUDA {}, and the driver runs CUDA {} at most", path, major,
                             newest_major);
    } else if (!builds_for(library, capability)) {
      obstacle = fmt::format("{} is NVRTC {}.{}, which cannot build for sm_{}", path, major, minor,
                             capability);
    } else if (std::pair(major, minor) > std::pair(major_, minor_)) {
      unused = std::exchange(library_, library);
      major_ = major;
      minor_ = minor;
      best = path;
    }
    if (unused) close_library(unused);
  }
  if (library_) {
    // NVRTC opens its builtins library by bare name. Outside the loader's search path, that works
    // only if the library is already open.
    open_library(std::filesystem::path(best).replace_filename(
        fmt::format("libnvrtc-builtins.so.{}.{}", major_, minor_)));
    return;
  }
  if (obstacle.empty() && !chosen.empty())
    fail("cannot open '{}', the NVRTC library that SNELL_NVRTC names", chosen);
  if (obstacle.empty())
    obstacle = fmt::format("there is no NVRTC (libnvrtc.so.{}) for this driver", newest_major);
  fail("{}: install the CUDA toolkit or pip's newest nvidia-cuda-nvrtc{}, or set SNELL_NVRTC",
       obstacle, newest_major == 12 ? "-cu12" : "");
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
