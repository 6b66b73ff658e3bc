// What the bindings of the tensor API share. Keyword arguments have the names that they have in
// C++.
#pragma once

#include <nanobind/stl/pair.h>

#include "bindings.hpp"

namespace snell::python {

/// A tensor that may be None.
using Maybe = const std::optional<Tensor>&;
inline Tensor given(Maybe tensor) { return tensor.value_or(Tensor()); }

template <class Function>
using Named = std::initializer_list<std::pair<const char*, Function>>;

void bind_views(nb::module_& module);
void bind_indexing(nb::module_& module);
void bind_reductions(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_windows(nb::module_& module);

}  // namespace snell::python

template <>
struct nanobind::detail::type_caster<snell::ValuesAndIndices> {
  using Pair = make_caster<std::pair<snell::Tensor, snell::Tensor>>;
  NB_TYPE_CASTER(snell::ValuesAndIndices, Pair::Name)

  static handle from_cpp(const Value& x, rv_policy, cleanup_list* cleanup) noexcept {
    return Pair::from_cpp(std::pair(x.values, x.indices), rv_policy::move, cleanup);
  }
};
