// The names of the formats that a matrix of weights can be held in.
#pragma once

#include <cstdint>
#include <string_view>

namespace snell {

/// Those up to MXFP4 are ggml's types of the same names.
enum class Quantization : uint8_t {
  None,
  Q8_0,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_NL,
  IQ4_XS,
  MXFP4,
  NVFP4,
  FP8_E4M3,
  FP8_E5M2,
  Q4_K_M,  ///< For a whole model, not for a matrix: llama.cpp's mix of Q4_K and Q6_K.
};

/// The enumerator in lower case: "none", "q8_0", ..., "q4_k_m".
constexpr std::string_view name_of(Quantization format) {
  constexpr std::string_view names[] = {
      "none", "q8_0", "q4_0",   "q4_1",   "q5_0",  "q5_1",  "q2_k",     "q3_k",     "q4_k",
      "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4", "fp8_e4m3", "fp8_e5m2", "q4_k_m"};
  return names[static_cast<size_t>(format)];
}

}  // namespace snell
