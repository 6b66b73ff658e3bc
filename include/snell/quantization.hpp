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
  // Snell reads the rest, and does not round to them. Those up to TQ2_0 are ggml's.
  IQ1_S,
  IQ1_M,
  IQ2_XXS,
  IQ2_XS,
  IQ2_S,
  IQ3_XXS,
  IQ3_S,
  TQ1_0,
  TQ2_0,
  /// scale * (code - zero), for blocks of any size: AWQ, GPTQ and compressed-tensors' integers.
  INT2,
  INT3,
  INT4,
  INT8,
};

/// The enumerator in lower case: "none", "q8_0", ..., "int8".
constexpr std::string_view name_of(Quantization format) {
  constexpr std::string_view names[] = {
      "none",     "q8_0",   "q4_0",  "q4_1",   "q5_0",    "q5_1",   "q2_k",  "q3_k",
      "q4_k",     "q5_k",   "q6_k",  "iq4_nl", "iq4_xs",  "mxfp4",  "nvfp4", "fp8_e4m3",
      "fp8_e5m2", "q4_k_m", "iq1_s", "iq1_m",  "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs",
      "iq3_s",    "tq1_0",  "tq2_0", "int2",   "int3",    "int4",   "int8"};
  return names[static_cast<size_t>(format)];
}

}  // namespace snell
