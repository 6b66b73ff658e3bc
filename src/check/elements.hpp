// Reads single elements of a tensor, from the host, a device or a repeating pattern.
#pragma once

#include <unordered_map>

#include "graph/scalar.hpp"
#include "runtime/backend.hpp"

namespace snell {

class Elements {
 public:
  /// A tensor of `count` elements that repeats `pattern`, which must outlive this object.
  Elements(DType type, int64_t count, const std::string& pattern);
  /// A tensor in a device's memory. Only the pages that are read are copied to the host, each once,
  /// so the tensor must not change while this object is in use.
  Elements(DType type, int64_t count, Backend& backend, const void* address);

  /// An offset out of range reads the nearest element.
  Scalar at(int64_t offset);
  /// After how many elements the tensor repeats itself; 0 if it is not known to.
  int64_t period() const { return period_; }

 private:
  const char* page(int64_t number);

  DType type_;
  int64_t count_;
  int64_t period_ = 0;
  const char* address_;
  Backend* device_ = nullptr;  ///< Null if the host can read the address.
  std::unordered_map<int64_t, std::string> pages_;
  std::pair<int64_t, const char*> last_page_{-1, nullptr};
};

}  // namespace snell
