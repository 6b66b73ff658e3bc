// Somebody else's kernels, as candidates for the search.
#pragma once

#include "algebra/rules.hpp"
#include "runtime/backend.hpp"

namespace snell {

/// A library's way to compute a whole kernel. It is launched like a generated one, and its
/// workspace is a parameter after the kernel's own.
struct Offer {
  /// Stands for source and for machine code alike. It starts with the library's name.
  std::string text;
  /// A call has their values in `Grid::sizes`, and after them which address each parameter is.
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
  /// For a form of one stage.
  virtual std::optional<Offer> offer(const Form& form, const Target& target) const = 0;
  virtual std::shared_ptr<const Function> load(const std::string& text) const = 0;
};

}  // namespace snell
