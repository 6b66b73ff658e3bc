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
    options.speculation = false;  // Its programs would double the time that compiling takes.
    return LanguageModel(tiny_.folder.string(), options);
  }

  TinyModel tiny_;
};

}  // namespace snell
