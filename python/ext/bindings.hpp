// What the files of the extension share: how sizes, numbers and axes cross into C++, and the parts
// of the module.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "snell/snell.hpp"

namespace snell::python {

namespace nb = nanobind;
using namespace nb::literals;

/// Python's `Dim`. A size without symbols is a plain int there.
struct Symbolic {
  Dim size;
};

void bind_graph(nb::module_& module);
void bind_buffer(nb::module_& module);
void bind_program(nb::module_& module);
void bind_training(nb::module_& module);
void bind_lowering(nb::module_& module);
/// The tensor API: functions of the module, and the operators of `Tensor`.
void bind_ops(nb::module_& module, nb::class_<Tensor>& tensor);

/// A `Buffer` as it is, or the memory of a dense array that speaks DLPack or the buffer protocol.
Buffer to_buffer(nb::handle array);
Buffers to_buffers(const nb::dict& arrays);
/// `role` and `name` say what the array is, in the error.
void require_writable(nb::handle array, const char* role, const std::string& name);
using Arrays = nb::typed<nb::dict, nb::str, nb::any>;

}  // namespace snell::python

namespace nanobind::detail {

template <>
struct type_caster<snell::Dim> {
  NB_TYPE_CASTER(snell::Dim, const_name("int | Dim"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (int64_t number = 0; PyLong_Check(source.ptr()) && try_cast(source, number)) {
      value = number;
      return true;
    }
    if (!isinstance<snell::python::Symbolic>(source)) return false;
    value = inst_ptr<snell::python::Symbolic>(source)->size;
    return true;
  }

  static handle from_cpp(const snell::Dim& size, rv_policy, cleanup_list*) noexcept {
    if (const auto number = size.constant()) return PyLong_FromLongLong(*number);
    return make_caster<snell::python::Symbolic>::from_cpp(snell::python::Symbolic{size},
                                                          rv_policy::move, nullptr);
  }
};

template <>
struct type_caster<snell::TensorLike> {
  using Value = snell::TensorLike;
  static constexpr auto Name = const_name("Tensor | Dim | float");
  template <class T>
  using Cast = movable_cast_t<T>;
  template <class T>
  static constexpr bool can_cast() {
    return true;
  }
  explicit operator Value*() { return &value; }
  explicit operator Value&() { return value; }
  explicit operator Value&&() { return std::move(value); }

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (PyBool_Check(source.ptr())) return take<bool>(source);
    if (PyLong_Check(source.ptr())) return take<int64_t>(source) || take<uint64_t>(source);
    if (PyFloat_Check(source.ptr())) return take<double>(source);
    return take<snell::Tensor>(source) || take<snell::Dim>(source);
  }

  template <class T>
  bool take(handle source) {
    T taken{};
    if (source.is_none() || !try_cast(source, taken)) return false;
    value = Value(std::move(taken));
    return true;
  }

  Value value = 0;
};

template <>
struct type_caster<snell::AxisList> {
  NB_TYPE_CASTER(snell::AxisList, const_name("int | collections.abc.Sequence[int]"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (!PyLong_Check(source.ptr())) return try_cast(source, value.axes);
    value.axes = {0};
    return try_cast(source, value.axes[0]);
  }
};

}  // namespace nanobind::detail
