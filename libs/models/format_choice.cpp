// Which quantisation format each matrix of a model gets. The choices follow llama.cpp's.
#include "matrix_maker.hpp"

namespace snell::models {

using enum Quantization;

Quantization format_for(Quantization asked, Role role, int64_t layer, int64_t layers) {
  if (role == Role::Head && (asked == Q2_K || asked == Q3_K || asked == Q4_K_M)) return Q6_K;
  if (asked != Q4_K_M) return asked;
  if (role == Role::QueryKeyValue) return Q5_K;
  // The first and the last eighth of the layers, and every third one between.
  const int64_t eighth = layers / 8;
  const bool favoured = layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
  return favoured && (role == Role::Value || role == Role::Down) ? Q6_K : Q4_K;
}

Quantization fitting_format(Quantization wanted, int64_t columns) {
  if (wanted == None || columns % width_multiple(wanted) == 0) return wanted;
  constexpr std::pair<Quantization, Quantization> fallbacks[] = {
      {Q2_K, IQ4_NL}, {Q3_K, IQ4_NL}, {IQ4_XS, IQ4_NL}, {Q4_K, Q5_0}, {Q5_K, Q5_1}, {Q6_K, Q8_0}};
  for (const auto& [format, fallback] : fallbacks) {
    if (format == wanted) return fitting_format(fallback, columns);
  }
  return None;
}

}  // namespace snell::models
