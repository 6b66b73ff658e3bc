// One graph on several devices. Every rank builds the same graph, gives its program the same
// inputs and gets the same outputs. See docs/distributed.md.
//
//   distributed::Shards shards;                    // mpirun -n 4 ./app
//   const Program program = shards.compile(graph);
#pragma once

#include "snell/program.hpp"

namespace snell::distributed {

/// The processes that mpirun started, or this one alone. Use it from one thread at a time.
class World {
 public:
  /// The first World in a process connects to the other ranks. Throws Error if mpirun started
  /// several and MPI is missing.
  World();
  int rank() const;
  int size() const;
  /// As Device, but "auto" and "cuda" give each rank of a host its own GPU, and by default the
  /// ranks of a host divide its cores.
  Device device(std::string_view name = "auto", int threads = 0) const;
  /// All-gather: every rank's `bytes`, by rank. Every rank must call it.
  std::vector<std::string> gather(const std::string& bytes) const;
};

struct Link {
  double latency = 0;    ///< Seconds.
  double bandwidth = 0;  ///< Bytes per second, each way.
};

/// Equal devices, numbered host by host.
struct Cluster {
  Device device;  ///< A device of their kind. It may be compile-only, such as "cuda:sm_90".
  int devices = 1;
  int per_host = 1;
  double memory = 0;  ///< The bytes that each device may use.
  Link near, far;     ///< Within a host, and between hosts.
};

/// How a graph is divided among ranks. They form `stages` pipeline stages, each a mesh of devices.
struct Split {
  /// Splits this axis, and every axis that the graph's primitives tie to it.
  struct Axis {
    Tensor tensor;
    int axis = 0;
    std::vector<int> across = {0};  ///< Dimensions of the mesh.
    bool in_micro_batches = false;
  };
  std::vector<int> mesh;  ///< Up to three sizes. Neighbours in the first are neighbouring ranks.
  /// If a tensor has two of these axes, and they share a dimension of the mesh, only the earlier is
  /// split.
  std::vector<Axis> axes;
  int stages = 1;
  int micro_batches = 1;
};

/// A graph, and how often it runs in proportion to others.
struct Job {
  Graph graph;
  double runs = 1;
  std::string name;  ///< For reports.
};

/// A split, and what it costs at the symbols' typical sizes.
struct Plan {
  /// The cost of one graph.
  struct Run {
    std::string name;
    double seconds = 0;       ///< Predicted.
    double link_seconds = 0;  ///< Of those, in collectives.
    int collectives = 0;
    std::optional<double> measured_seconds;
  };
  Split split;
  std::string description;
  std::vector<Run> runs;
  double bytes = 0;                 ///< On the fullest device: constants, state and intermediates.
  double constant_bytes = 0;        ///< The most bytes of constants on one device.
  double whole_constant_bytes = 0;  ///< The size of all constants, unsplit.

  std::string str() const;
};

/// One rank's share of the constants and state of some graphs. All of them are split in one way,
/// which is chosen once. Every rank must make the same calls, in the same order.
class Shards {
 public:
  /// `memory` is the bytes that each rank may use: by default, 90% of its share of what is free.
  explicit Shards(const Device& device = World().device(), std::optional<double> memory = {});
  /// For a cluster that is not present. It can choose a split, and cannot run one.
  explicit Shards(Cluster described);
  ~Shards();

  const Device& device() const;
  /// If the cluster is present, the first call measures its links.
  const Cluster& cluster();
  int devices() const;
  double memory() const;

  /// Gives `count` rows of a constant from row `first` on.
  using Loader = std::function<Buffer(int64_t first, int64_t count)>;
  /// A stand-in for a constant, which takes no memory. A rank loads only the rows that its shard
  /// touches, and keeps only the shard.
  Buffer defer(DType type, const std::vector<int64_t>& shape, Loader load);

  /// Searches for the fastest split that fits, or throws OutOfMemory with the bytes that are
  /// needed. With a budget in `options` it times the best few, on the examples or else on zeros.
  void choose(const Graph& graph, const CompileOptions& options = {});
  /// The same for several graphs, along the axes of the first one's buffers and inputs.
  void choose(const std::vector<Job>& jobs, const CompileOptions& options = {});
  void choose(const Graph& graph, const Split& split);
  /// The chosen plan, and then the runners-up. Empty until a split is chosen.
  const std::vector<Plan>& plans() const;
  /// Times a split, and neither chooses it nor changes any state.
  Plan measure(const Graph& graph, const Split& split, const CompileOptions& options = {});

  /// This rank's part of a graph, with its collectives as external calls. A graph is split along
  /// the buffers and inputs that it has in common with the one that the split was chosen for. State
  /// that stays whole, and is on the device, is used in place.
  Graph part(const Graph& graph);
  /// Chooses, if that has not been done, and compiles this rank's part.
  Program compile(const Graph& graph, CompileOptions options = {});

  /// Writes the state as it stands into the graphs' own buffers, on every rank.
  void collect();
  /// Fills this rank's shard of a state with zeros.
  void clear(const Buffer& state);

 private:
  struct Data;
  std::unique_ptr<Data> data_;
};

}  // namespace snell::distributed
