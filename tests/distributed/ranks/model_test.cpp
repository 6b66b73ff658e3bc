// A language model that is split among the ranks.
#include <cmath>

#include "snell/language_model.hpp"
#include "support.hpp"
#include "tiny_model.hpp"

namespace snell::distributed {
namespace {

TEST(SplitModel, ANanInOnePromptDoesNotSpoilTheNext) {
  if (World().size() != 2) GTEST_SKIP() << "the memory is chosen for two ranks";
  TinyModel tiny;
  const StoredTensor& embedding = tiny.tensors.at("model.embed_tokens.weight");
  const auto* first = reinterpret_cast<const float*>(embedding.bytes.data());
  const_cast<float*>(first)['!' * TinyModel::width] = NAN;
  tiny.save_weights();
  LanguageModel model(tiny.folder.string(),
                      {.shards = std::make_shared<Shards>(rank_device(), 500000)});
  const auto answer = [&](std::string_view prompt) {
    return model.generate(ids_of(prompt), {.max_tokens = 2}).ids;
  };
  const std::vector<int32_t> expected = answer(">");
  expect_error([&] { answer("abc!def"); }, {"not finite"});
  EXPECT_EQ(answer(">"), expected);
}

}  // namespace
}  // namespace snell::distributed
