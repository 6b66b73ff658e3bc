// The check on an error's message that the tests of files and of models share.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <initializer_list>
#include <string>

#include "snell/error.hpp"

namespace snell {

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
