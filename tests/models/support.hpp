// The fixture of the tests that load a model.
#pragma once

#include <gmock/gmock.h>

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

/// Expects a snell::Error whose message holds all the phrases.
inline void expect_error(const std::function<void()>& action,
                         std::initializer_list<std::string> phrases) {
  std::string message = "(no error)";
  try {
    action();
  } catch (const Error& error) {
    message = error.what();
  }
  for (const std::string& phrase : phrases) EXPECT_THAT(message, testing::HasSubstr(phrase));
}

}  // namespace snell
