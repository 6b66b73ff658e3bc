// The text of the files beside this one.
#pragma once

namespace snell::prelude {

extern const char* const scalar;
extern const char* const simd;
extern const char* const nvidia;
extern const char* const threads;
extern const char* const bytes;
extern const char* const hopper;
extern const char* const ampere;
extern const char* const mma;
extern const char* const rings;
extern const char* const glsl;
extern const char* const glsl_floats;
extern const char* const glsl_matrices;
extern const char* const streams;
extern const char* const chains;

}  // namespace snell::prelude
