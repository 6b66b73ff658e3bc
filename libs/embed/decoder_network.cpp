// A language model's decoder without its head, as in Qwen3-Embedding and e5-mistral.
#include <fmt/format.h>

#include "embed/network.hpp"
#include "models/decoder.hpp"
#include "models/settings.hpp"

namespace snell::embed {
namespace {

const models::Family& decoder_family(const models::Settings& file) {
  std::string types = encoder_types();
  for (const models::Family& family : models::families()) {
    if (family.model_type == file.text("model_type")) return family;
    types += ", " + family.model_type;
  }
  throw file.refusal("model_type", fmt::format("and only {} are supported", types));
}

}  // namespace

Network decoder_network(const std::filesystem::path& config_file, Wanted wanted) {
  models::Settings file = models::Settings::from_json(config_file);
  const models::Family& family = decoder_family(file);
  if (wanted == Wanted::Score)
    throw file.refusal("model_type", fmt::format("and only {} can rerank", encoder_types()));
  file.lift("text_config");
  // Whatever head the checkpoint was saved with, none is used.
  file.set("architectures", "architectures", models::Settings::Other::Null);
  models::Config config = models::read_config(file, family);
  config.tied_embeddings = true;
  config.storage.prefixes.emplace_back("model.", "");

  return {config.width, config.vocabulary, 0, config.max_positions,
          [=](const Batch& batch, const WeightPlan& plan) {
            const models::WeightSource source(config, plan.checkpoint);
            const models::ContextMemory memory(config, plan.format.dtype, batch.ids.size(1).max(),
                                               plan.device, /*places=*/1);
            // The padding needs no mask, since no token sees a later one.
            return models::last_states(source.config(), source.load(plan.format, plan.device),
                                       memory, batch.ids);
          }};
}

}  // namespace snell::embed
