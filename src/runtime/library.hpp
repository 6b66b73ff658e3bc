// Kernels from vendor libraries such as cuBLASLt, as candidates for the search.
#pragma once

#include "algebra/rules.hpp"
#include "runtime/backend.hpp"

namespace snell {

/// A library's way to compute a whole kernel. It is launched like a generated one, and its
/// workspace is a parameter after the kernel's own.
struct Offer {
  /// Serves as both the kernel's source and its binary. It starts with the library's name.
  std::string text;
  /// A call's `Grid::sizes` holds the values of these, and then the index in its arguments of each
  /// parameter's address.
  Shape sizes;
  int64_t workspace_bytes = 0;
};

class Library {
 public:
  struct Function : snell::Function {
    virtual void launch(const Call& call, void* queue) const = 0;
  };

  virtual ~Library() = default;
  virtual std::string_view name() const = 0;
  /// The library's kernel for `form`, if it has one. The form must have a single stage.
  /// `may_round` says whether its operands may be rounded for matrix instructions, as to TF32.
  virtual std::optional<Offer> offer(const Form& form, bool may_round) const = 0;
  virtual std::shared_ptr<const Function> load(const std::string& text) const = 0;
};

}  // namespace snell
