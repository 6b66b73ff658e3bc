// A buffer is a dense row-major array, in the host's memory or a device's.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "snell/device.hpp"
#include "snell/dtype.hpp"

namespace snell {

/// The element type that corresponds to the C++ type T.
template <class T>
constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8);
  using enum DType;
  if (std::is_same_v<T, bool>) return Bool;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? F32 : F64;
  if (std::is_signed_v<T>)
    return sizeof(T) == 1 ? I8 : sizeof(T) == 2 ? I16 : sizeof(T) == 4 ? I32 : I64;
  return sizeof(T) == 1 ? U8 : sizeof(T) == 2 ? U16 : sizeof(T) == 4 ? U32 : U64;
}

/// A shared handle: copies refer to the same memory.
class Buffer {
 public:
  Buffer() = default;
  /// Zeros, on the host.
  Buffer(DType type, std::vector<int64_t> shape);
  /// Zeros, on a device.
  Buffer(DType type, std::vector<int64_t> shape, const Device& device);
  /// A copy of `values` on the host.
  template <class T>
  Buffer(const std::vector<T>& values, std::vector<int64_t> shape)
      : Buffer(dtype_of<T>(), std::move(shape)) {
    write(values.data(), values.size() * sizeof(T));
  }
  /// Host memory that is not copied. `owner`, if given, keeps it alive. Snell writes to it only
  /// if it is given as a state or an output.
  static Buffer wrap(DType type, std::vector<int64_t> shape, const void* data,
                     std::shared_ptr<const void> owner = nullptr);

  /// The same for memory on a device.
  static Buffer wrap(DType type, std::vector<int64_t> shape, const void* data, const Device& device,
                     std::shared_ptr<const void> owner = nullptr);

  DType dtype() const { return type_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  int64_t numel() const;
  size_t bytes() const { return static_cast<size_t>(numel()) * size_of(type_); }
  /// The address, in the memory where the buffer lives.
  void* data() const { return data_.get(); }
  bool on_host() const { return !backend_; }
  /// The GPU that holds it; none for the host's memory.
  std::optional<Device> device() const;
  /// Whether programs on `device` use this buffer in place.
  bool is_on(const Device& device) const;

  /// This buffer if it is there already, else a copy.
  Buffer to(const Device& device) const;
  Buffer to_host() const;
  /// Overwrites the whole buffer from host memory.
  void write(const void* from, size_t bytes) const;

  /// The elements, which must be of type T.
  template <class T>
  std::vector<T> values() const {
    std::vector<T> result(static_cast<size_t>(numel()));
    read(dtype_of<T>(), result.data());
    return result;
  }
  /// The elements of any type, converted.
  std::vector<double> to_doubles() const;
  /// A host buffer of any type, with `values` converted to it.
  static Buffer from_doubles(DType type, std::vector<int64_t> shape,
                             const std::vector<double>& values);

 private:
  void read(DType expected, void* to) const;

  DType type_ = DType::F32;
  std::vector<int64_t> shape_ = {0};
  std::shared_ptr<void> data_;
  std::shared_ptr<Backend> backend_;
};

}  // namespace snell
