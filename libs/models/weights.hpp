// A model's weights, put on the device once and shared by all of its programs.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config.hpp"
#include "matrix_maker.hpp"
#include "snell/formats.hpp"

namespace snell::models {

/// One part of one layer. A part that is in no layer counts as the first one's.
struct Module {
  Part part;
  int64_t layer = 0;
  /// Of its weight: [features] for a norm, [out, in], or [experts, out, in].
  std::vector<int64_t> shape;

  std::string name(const Storage& storage, int64_t expert = 0) const;
};

/// All that a model is made of. The decoder learns from this list alone which parts there are.
std::vector<Module> modules_of(const Config& config);

/// How weights are held.
struct WeightFormat {
  DType dtype = DType::F32;
  Quantization quantization = Quantization::None;
  bool for_cpu = true;
};

struct Parameters {
  std::optional<Weight> matrix;  ///< The experts' rows lie one after another.
  std::optional<Buffer> gain;    ///< Of a norm.
  std::optional<Buffer> bias;
};

/// By layer and part.
using Weights = std::map<std::pair<int64_t, Part>, Parameters>;

/// Whether it holds both the embedding and the output matrix, whatever the settings say of them.
bool has_own_head(const Config& config, const Checkpoint& checkpoint);

/// The tensors that a model needs, found and checked but not yet loaded.
class WeightSource {
 public:
  /// With no checkpoint the weights are random.
  WeightSource(const Config& config, const std::optional<Checkpoint>& checkpoint);

  /// The type that the embedding is stored in. None if it is random or quantised, or f32 beside
  /// quantised matrices, which are faster with halves.
  std::optional<DType> dtype() const;
  /// The memory that the matrices will take, as MatrixMaker counts it.
  double bytes_needed(const WeightFormat& format, const Device& device,
                      distributed::Shards* shards) const;
  /// With `shards`, the matrices are deferred.
  Weights load(const WeightFormat& format, const Device& device,
               distributed::Shards* shards = nullptr) const;

 private:
  struct Entry {
    Module module;
    std::vector<StoredWeight> matrices;  // one, or one for each expert
    bool is_transposed = false;
    std::optional<StoredTensor> gain;
    std::optional<StoredTensor> bias;
  };

  void find(const Checkpoint& checkpoint, Entry& entry) const;
  Quantization wanted(const Module& module, const WeightFormat& format) const;

  Config config_;
  std::vector<Entry> entries_;
};

/// A tensor of floats that is small enough to be converted on the host. `name` is for errors.
std::vector<double> read_vector(const StoredTensor& tensor, std::string_view name);

/// What one decode step reads of the weights.
double bytes_read_per_token(const Weights& weights, const Config& config);

}  // namespace snell::models
