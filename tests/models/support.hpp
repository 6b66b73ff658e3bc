// The fixture of the tests that load a model.
#pragma once

#include <gmock/gmock.h>

#include "../core/expect_error.hpp"
#include "snell/language_model.hpp"
#include "tiny_model.hpp"

namespace snell {

class ModelTest : public testing::Test {
 protected:
  LanguageModel load(ModelOptions options = {}) const {
    options.device = Device(test_device());
    return LanguageModel(tiny_.folder.string(), options);
  }

  std::vector<float> logits(const ModelOptions& options = {}) const {
    return load(options).logits(ids_of("Light"));
  }

  TinyModel tiny_;
};

}  // namespace snell
