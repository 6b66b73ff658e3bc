// A model's weights, put on the device once and shared by all of its programs.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "adapter.hpp"
#include "config.hpp"
#include "matrix_maker.hpp"
#include "snell/formats.hpp"

namespace snell::models {

/// One part of one layer. A part that is in no layer counts as the first one's.
struct Module {
  Part part;
  int64_t layer = 0;
  /// Of its weight: [features], [out, in], or [experts or heads, out, in].
  std::vector<int64_t> shape;

  std::string name(const Storage& storage, int64_t expert = 0) const;
};

/// Takes the names in `stacked_experts`, if the checkpoint has such tensors.
void fit_expert_names(const Checkpoint& checkpoint, Config& config);

/// All that a model is made of. The decoder learns from this list alone which parts there are.
std::vector<Module> modules_of(const Config& config);

/// Whether a checkpoint may hold this tensor though the model never reads it: it is of a spare
/// layer, or makes keys or values for a layer that reads another's.
bool is_spare(const std::string& tensor, const Config& config);

/// How weights are held.
struct WeightFormat {
  DType dtype = DType::F32;
  Quantization quantization = Quantization::None;
  bool for_cpu = true;
};

/// An adapter's two thin matrices, in f32. `b` includes the scale.
struct Lora {
  Buffer a;
  Buffer b;
};

struct Parameters {
  std::optional<Weight> matrix;  ///< The experts' rows lie one after another.
  std::optional<Buffer> gain;    ///< Of a norm, or any other vector.
  std::optional<Buffer> bias;
  std::optional<Lora> lora;
};

/// By layer and part.
using Weights = std::map<std::pair<int64_t, Part>, Parameters>;

/// The tensors that a model needs, found and checked but not yet loaded.
class WeightSource {
 public:
  /// With no checkpoint the weights are random.
  WeightSource(const Config& config, const std::optional<Checkpoint>& checkpoint,
               const std::optional<Adapter>& adapter = {});

  /// The settings, with what the tensors overrule: whether the output matrix is the embedding, and
  /// the size of a vocabulary that an adapter has extended.
  const Config& config() const { return config_; }
  /// The checkpoint's tensors that the model has no use for.
  const std::vector<std::string>& unread() const { return unread_; }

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
    std::optional<StoredLora> lora;
  };
  using Names = std::set<std::string>;

  void fit_config_to(const Adapter& adapter);
  /// These three add the names of the tensors that they take to `used`.
  void find(const Checkpoint& checkpoint, Entry& entry, bool is_tied, Names& used) const;
  void find_weight_of(const Checkpoint& checkpoint, const std::string& name, Entry& entry,
                      Names& used) const;
  void adapt(const Adapter& adapter, Entry& entry, Names& used) const;
  Quantization wanted(const Module& module, const WeightFormat& format) const;

  Config config_;
  std::vector<Entry> entries_;
  std::vector<std::string> unread_;
};

/// A tensor of floats that is small enough to be converted on the host. `name` is for errors.
std::vector<double> read_vector(const StoredTensor& tensor, std::string_view name);

/// What one decode step reads of the weights.
double bytes_read_per_token(const Weights& weights, const Config& config);

}  // namespace snell::models
