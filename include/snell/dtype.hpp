// Element types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace snell {

enum class DType : uint8_t {
  Bool,
  I8,
  U8,
  I16,
  U16,
  I32,
  U32,
  I64,
  U64,
  E4M3,  ///< PyTorch's float8_e4m3fn. It has no infinity: what is larger becomes 448.
  E5M2,  ///< PyTorch's float8_e5m2.
  F16,
  BF16,
  F32,
  F64,
};

constexpr bool is_float(DType type) { return type >= DType::E4M3; }
constexpr bool is_integer(DType type) { return type != DType::Bool && !is_float(type); }
constexpr bool is_signed(DType type) {
  using enum DType;
  return is_float(type) || type == I8 || type == I16 || type == I32 || type == I64;
}

/// Bytes in one element.
constexpr size_t size_of(DType type) {
  constexpr size_t sizes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 1, 1, 2, 2, 4, 8};
  return sizes[static_cast<size_t>(type)];
}

/// "bool", "i8", "u8", ..., "e4m3", "e5m2", "f16", "bf16", "f32" or "f64".
constexpr std::string_view name_of(DType type) {
  constexpr std::string_view names[] = {"bool", "i8",   "u8",   "i16", "u16",  "i32", "u32", "i64",
                                        "u64",  "e4m3", "e5m2", "f16", "bf16", "f32", "f64"};
  return names[static_cast<size_t>(type)];
}

}  // namespace snell
