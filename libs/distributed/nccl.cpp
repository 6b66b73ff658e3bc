// NCCL, called by name. The constants are those of nccl.h.
#include <dlfcn.h>
#include <fmt/core.h>
#include <glob.h>

#include "channel.hpp"
#include "snell/error.hpp"

namespace snell::distributed {
namespace {

void* open_nccl_library() {
  if (const char* chosen = std::getenv("SNELL_NCCL")) {
    if (void* library = dlopen(chosen, RTLD_NOW)) return library;
    throw Error(fmt::format("cannot open the NCCL library that SNELL_NCCL names: {}", dlerror()));
  }
  void* library = dlopen("libnccl.so.2", RTLD_NOW);
  const auto variable = [](const char* name) {
    return std::string(std::getenv(name) ? std::getenv(name) : "");
  };
  for (const std::string& prefix : {variable("VIRTUAL_ENV"), variable("CONDA_PREFIX"),
                                    variable("HOME") + "/.local", std::string("/usr/local")}) {
    for (const char* folder : {"/lib", "/lib/python3*/*-packages/nvidia/nccl/lib"}) {
      glob_t found{};
      if (!library && glob((prefix + folder + "/libnccl.so.2").c_str(), 0, nullptr, &found) == 0)
        library = dlopen(found.gl_pathv[0], RTLD_NOW);
      globfree(&found);
    }
  }
  if (library) return library;
  throw Error(
      "several GPUs need NCCL (libnccl.so.2): install pip's nvidia-nccl-cu13 or "
      "nvidia-nccl-cu12, or set SNELL_NCCL");
}

template <class Result, class... Args>
Result call_by_name(void* library, const char* name, Args... args) {
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw Error(fmt::format("NCCL or the NVIDIA driver lacks {}", name));
  return reinterpret_cast<Result (*)(Args...)>(function)(args...);
}

class NcclChannel : public Channel {
 public:
  NcclChannel(const Device& device, Channel& host) {
    member = host.member;
    members = host.members;
    // A communicator is for the device whose context is current. Snell uses the primary one.
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    void* context = nullptr;
    const int ordinal = std::stoi(device.name().substr(std::string_view("cuda:").size()));
    if (call_by_name<int>(driver, "cuDevicePrimaryCtxRetain", &context, ordinal) != 0 ||
        call_by_name<int>(driver, "cuCtxSetCurrent", context) != 0)
      throw Error(fmt::format("cannot make a context on {}", device.name()));
    struct {
      char bytes[128];
    } id{};
    if (member == 0) nccl("ncclGetUniqueId", &id);
    host.call(Collective::Broadcast, 0, &id, sizeof id, nullptr);
    try {
      nccl("ncclCommInitRank", &communicator_, members, id, member);
    } catch (const Error& error) {
      throw Error(fmt::format("{}. Each rank needs a GPU of its own; this one has {}, and sees {}",
                              error.what(), device.name(), count_visible_gpus()));
    }
  }

  void call(Collective kind, int peer, void* data, size_t bytes, void* stream) override {
    constexpr int u8 = 1, f32 = 7, f64 = 8, sum = 0;
    auto* const start = static_cast<char*>(data);
    const size_t slot = bytes / members;
    switch (kind) {
      case Collective::SumF32:
        return nccl("ncclAllReduce", data, data, bytes / 4, f32, sum, communicator_, stream);
      case Collective::SumF64:
        return nccl("ncclAllReduce", data, data, bytes / 8, f64, sum, communicator_, stream);
      case Collective::Gather:
        return nccl("ncclAllGather", start + member * slot, data, slot, u8, communicator_, stream);
      case Collective::Broadcast:
        return nccl("ncclBroadcast", data, data, bytes, u8, peer, communicator_, stream);
      case Collective::Send:
        return nccl("ncclSend", data, bytes, u8, peer, communicator_, stream);
      case Collective::Receive:
        return nccl("ncclRecv", data, bytes, u8, peer, communicator_, stream);
      case Collective::Exchange:
        nccl("ncclGroupStart");
        for (int other = 0; other < members; other++) {
          call(Collective::Send, other, start + other * slot / 2, slot / 2, stream);
          call(Collective::Receive, other, start + (members + other) * slot / 2, slot / 2, stream);
        }
        nccl("ncclGroupEnd");
    }
  }

 private:
  template <class... Args>
  void nccl(const char* name, Args... args) const {
    if (const int status = call_by_name<int>(library_, name, args...); status != 0) {
      throw Error(fmt::format("{} failed: {}", name,
                              call_by_name<const char*>(library_, "ncclGetErrorString", status)));
    }
  }

  void* library_ = open_nccl_library();
  void* communicator_ = nullptr;
};

}  // namespace

int count_visible_gpus() {
  int count = 0;
  call_by_name<int>(dlopen("libcuda.so.1", RTLD_NOW), "cuDeviceGetCount", &count);
  if (count < 1) throw Error("the NVIDIA driver finds no GPU");
  return count;
}

std::unique_ptr<Channel> open_nccl(const Device& device, Channel& host) {
  return std::make_unique<NcclChannel>(device, host);
}

}  // namespace snell::distributed
