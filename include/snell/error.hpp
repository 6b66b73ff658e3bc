// Everything that Snell throws derives from snell::Error.
#pragma once

#include <stdexcept>

namespace snell {

/// A mistake in the caller's program, data or files, or something missing from the machine.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A device has too little memory. The message gives the needed and the free bytes.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A fault in Snell itself.
class InternalError : public Error {
 public:
  using Error::Error;
};

}  // namespace snell
