// Open MPI, called by name. Its handles are the addresses of objects that it exports.
#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <thread>

#include "channel.hpp"
#include "snell/error.hpp"

namespace snell::distributed {
namespace {

class Mpi {
 public:
  Mpi() {
    const char* chosen = std::getenv("SNELL_MPI");
    // Its plug-ins look for its symbols among the global ones.
    library_ = dlopen(chosen ? chosen : "libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
    if (!library_) {
      throw Error(
          fmt::format("mpirun started several ranks, but Open MPI cannot be opened ({}): "
                      "install libopenmpi3, or set SNELL_MPI to its library",
                      dlerror()));
    }
    for (const char* name : {"ompi_mpi_comm_world", "ompi_mpi_byte"}) find(name);
    constexpr int serialized_threads = 2;
    int started = 0, provided = 0;
    call("MPI_Initialized", &started);
    if (!started) call("MPI_Init_thread", nullptr, nullptr, serialized_threads, &provided);
    owned = !started;
  }

  void* find(const char* name) {
    void*& address = known_[name];
    if (!address) address = dlsym(library_, name);
    if (!address) throw Error(fmt::format("the MPI library has no {}: Snell needs Open MPI", name));
    return address;
  }

  template <class... Args>
  void call(const char* name, Args... args) {
    if (const int status = reinterpret_cast<int (*)(Args...)>(find(name))(args...); status != 0)
      throw Error(fmt::format("{} failed with error {}", name, status));
  }

  bool owned = false;  ///< Whether it is ours to finalise.

 private:
  void* library_ = nullptr;
  std::map<std::string_view, void*> known_;
};

class MpiChannel : public Channel {
 public:
  /// With no MPI, it joins this rank to itself.
  MpiChannel(Mpi* mpi, int group, int rank) : mpi_(mpi) {
    if (!mpi) return;
    mpi->call("MPI_Comm_split", mpi->find("ompi_mpi_comm_world"), group, rank, &communicator_);
    mpi->call("MPI_Comm_rank", communicator_, &member);
    mpi->call("MPI_Comm_size", communicator_, &members);
  }

  void call(Collective kind, int peer, void* data, size_t bytes, void*) override {
    auto* const start = static_cast<char*>(data);
    if (!mpi_) {
      if (kind == Collective::Exchange) std::memcpy(start + bytes / 2, start, bytes / 2);
    } else if (kind == Collective::Gather) {
      const int slot = slot_of(bytes);
      mpi_->call("MPI_Allgather", in_place(), 0, byte(), data, slot, byte(), communicator_);
    } else if (kind == Collective::Exchange) {
      const int slot = slot_of(bytes / 2);
      mpi_->call("MPI_Alltoall", data, slot, byte(), start + bytes / 2, slot, byte(),
                 communicator_);
    } else {
      constexpr size_t most = size_t{1} << 30;  // MPI counts in ints.
      for (size_t done = 0; done < bytes; done += most)
        call_on_piece(kind, peer, start + done, static_cast<int>(std::min(bytes - done, most)));
    }
  }

 private:
  static void* in_place() { return reinterpret_cast<void*>(1); }
  void* byte() const { return mpi_->find("ompi_mpi_byte"); }

  int slot_of(size_t bytes) const {
    if (bytes / members <= INT_MAX) return static_cast<int>(bytes / members);
    throw Error(fmt::format("a collective has {} bytes for each rank, and MPI takes at most {}",
                            bytes / members, INT_MAX));
  }

  void call_on_piece(Collective kind, int peer, void* data, int bytes) const {
    using enum Collective;
    constexpr int tag = 0;
    if (kind == Broadcast) return mpi_->call("MPI_Bcast", data, bytes, byte(), peer, communicator_);
    if (kind == Send) return mpi_->call("MPI_Send", data, bytes, byte(), peer, tag, communicator_);
    if (kind == Receive)
      return mpi_->call("MPI_Recv", data, bytes, byte(), peer, tag, communicator_, nullptr);
    mpi_->call("MPI_Allreduce", in_place(), data, bytes / (kind == SumF32 ? 4 : 8),
               mpi_->find(kind == SumF32 ? "ompi_mpi_float" : "ompi_mpi_double"),
               mpi_->find("ompi_mpi_op_sum"), communicator_);
  }

  Mpi* mpi_;
  void* communicator_ = nullptr;
};

int64_t number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? std::strtoll(text, nullptr, 10) : 0;
}

/// MPI belongs to the process: it starts once, and ends when the process does.
class Ranks {
 public:
  static Ranks& get() {
    static Ranks& ranks = *new Ranks;
    return ranks;
  }

  Channel& channel(const std::vector<int>& groups, const std::optional<Device>& gpu = {}) {
    std::unique_ptr<Channel>& found = channels_[{groups, gpu ? gpu->name() : ""}];
    if (found) return *found;
    found = gpu ? open_nccl(*gpu, channel(groups))
                : std::make_unique<MpiChannel>(mpi_.get(), groups[rank], rank);
    return *found;
  }

  std::vector<std::string> gather(const std::string& bytes) {
    Channel& all = channel(std::vector<int>(size));
    std::vector<size_t> sizes(size, bytes.size());
    all.call(Collective::Gather, 0, sizes.data(), size * sizeof(size_t), nullptr);
    const size_t slot = std::ranges::max(sizes);
    std::string slots(size * slot, '\0');
    bytes.copy(&slots[rank * slot], bytes.size());
    all.call(Collective::Gather, 0, slots.data(), slots.size(), nullptr);
    std::vector<std::string> result;
    for (int i = 0; i < size; i++) result.push_back(slots.substr(i * slot, sizes[i]));
    return result;
  }

  bool meet(std::chrono::seconds limit) {
    if (!mpi_) return true;
    // A barrier cannot be cancelled. One that was given up on serves for the next meeting.
    if (!meeting_) mpi_->call("MPI_Ibarrier", meetings_, &meeting_);
    const auto end = std::chrono::steady_clock::now() + limit;
    for (int done = 0; std::chrono::steady_clock::now() < end;) {
      mpi_->call("MPI_Test", &meeting_, &done, nullptr);
      if (done) {
        meeting_ = nullptr;
        return true;
      }
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return false;
  }

  int rank = 0, size = 1;
  std::vector<int> hosts;

 private:
  Ranks() {
    if (number_in("OMPI_COMM_WORLD_SIZE") > 1) {
      mpi_ = std::make_unique<Mpi>();
      mpi_->call("MPI_Comm_rank", mpi_->find("ompi_mpi_comm_world"), &rank);
      mpi_->call("MPI_Comm_size", mpi_->find("ompi_mpi_comm_world"), &size);
      mpi_->call("MPI_Comm_dup", mpi_->find("ompi_mpi_comm_world"), &meetings_);
      if (mpi_->owned) on_exit(leave, this);
    } else if (number_in("PMI_SIZE") > 1) {
      throw Error(
          "these ranks were not started by Open MPI's mpirun, the only one that Snell knows");
    }
    char name[256] = {};
    gethostname(name, sizeof name - 1);
    const std::vector<std::string> names = gather(name);
    for (const std::string& host : names)
      hosts.push_back(static_cast<int>(std::ranges::find(names, host) - names.begin()));
  }

  /// Finalising waits for the others, who may be waiting for a rank that has failed. Without it,
  /// mpirun ends them.
  static void leave(int status, void* self) {
    const Ranks& ranks = *static_cast<Ranks*>(self);
    if (getpid() != ranks.process_) return;
    if (status == 0) return ranks.mpi_->call("MPI_Finalize");
    fmt::print(stderr, "snell: rank {} of {} ended with status {}\n", ranks.rank, ranks.size,
               status);
  }

  std::unique_ptr<Mpi> mpi_;
  void* meetings_ = nullptr;  ///< A communicator of their own, since not every rank may come.
  void* meeting_ = nullptr;   ///< The request of a barrier that has not completed.
  pid_t process_ = getpid();
  std::map<std::pair<std::vector<int>, std::string>, std::unique_ptr<Channel>> channels_;
};

}  // namespace

World::World() { Ranks::get(); }
int World::rank() const { return Ranks::get().rank; }
int World::size() const { return Ranks::get().size; }
std::vector<std::string> World::gather(const std::string& bytes) const {
  return Ranks::get().gather(bytes);
}

Device World::device(std::string_view name, int threads) const {
  const std::vector<int>& hosts = hosts_of_ranks();
  const auto here = std::ranges::count(hosts, hosts[rank()]);
  if (size() == 1) return {name, threads};
  if (threads == 0) {
    cpu_set_t allowed{};
    sched_getaffinity(0, sizeof allowed, &allowed);
    // If mpirun has bound the rank to no more than its share, the default stands.
    const auto share = std::max<int64_t>(std::thread::hardware_concurrency() / here, 1);
    if (share < CPU_COUNT(&allowed)) threads = static_cast<int>(share);
  }
  if (name != "auto" && name != "cuda") return {name, threads};
  if (!Device(name, threads).name().starts_with("cuda:")) return {"cpu", threads};
  // A scheduler may show each rank only its own GPU, or only some of the host's.
  const auto place = std::count(hosts.begin(), hosts.begin() + rank(), hosts[rank()]);
  return {fmt::format("cuda:{}", place % count_visible_gpus())};
}

const std::vector<int>& hosts_of_ranks() { return Ranks::get().hosts; }

bool meet_other_ranks(std::chrono::seconds limit) { return Ranks::get().meet(limit); }

Channel& open_channel(const Device& device, const std::vector<int>& groups) {
  if (device.name().starts_with("cuda:")) return Ranks::get().channel(groups, device);
  if (device.name().starts_with("cpu")) return Ranks::get().channel(groups);
  throw Error(fmt::format("{} has no collectives: use cpu or cuda", device.name()));
}

}  // namespace snell::distributed
