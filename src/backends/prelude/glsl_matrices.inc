// Cooperative matrices of 16 × 8 sums, 16 halves deep. This is not in the common prelude, since its
// types make the compiler use Vulkan's memory model.
#ifndef LEFT
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix : require
#define LEFT fcoopmatNV<16, gl_ScopeSubgroup, 16, 16>
#define RIGHT fcoopmatNV<16, gl_ScopeSubgroup, 16, 8>
#define SUMS fcoopmatNV<32, gl_ScopeSubgroup, 16, 8>

#define shared_address(memory) 0u
#define warp_number(thread) (thread / LANES)
// An operand: its slot in shared memory, its first row or column, its first depth, and a row's bytes.
#define tile uvec4
u32 pair_f16(f32 low, f32 high) { return packFloat2x16(f16vec2(low, high)); }
#define to_f16(x) float16BitsToUint16(float16_t(x))
#define quick_exp2 exp2
#define quick_recip(x) (1 / x)
#define quick_div(a, b) (a / b)
#define quick_tanh op_tanh

// ENTRY defines these, once it has declared shared memory.
LEFT left_0(tile at, u32 first);
LEFT left_1(tile at, u32 first);
RIGHT right_0(tile at, u32 first);
RIGHT right_1(tile at, u32 first);
#define MATRIX_LOAD(Matrix, name, transposed, by_columns)                                        \
  Matrix name(tile at, u32 first) {                                                              \
    const u32 own = at.y + first;                                                                \
    const u32 byte = at.x + (transposed ? at.z * at.w + 2 * own : own * at.w + 2 * at.z);        \
    Matrix matrix;                                                                               \
    coopMatLoadNV(matrix, memory, byte / 16, at.w / 16, by_columns);                             \
    return matrix;                                                                               \
  }
#undef MATRIX_LOADS
#define MATRIX_LOADS                                                            \
  MATRIX_LOAD(LEFT, left_0, false, false) MATRIX_LOAD(LEFT, left_1, true, true) \
  MATRIX_LOAD(RIGHT, right_0, false, true) MATRIX_LOAD(RIGHT, right_1, true, false)

// The words come in the order of the sums, and the matrix holds a row's two words together.
LEFT left_of(u32 w0, u32 w2, u32 w1, u32 w3) {
  const f16vec2 pairs[] = {unpackFloat2x16(w0), unpackFloat2x16(w1), unpackFloat2x16(w2), unpackFloat2x16(w3)};
  LEFT matrix;
  [[unroll]] for (i32 i = 0; i < 8; i++) matrix[i] = pairs[i / 2][i % 2];
  return matrix;
}
#define MULTIPLY(d, first, accumulates, left, right) {                           \
    SUMS sums;                                                                   \
    [[unroll]] for (i32 i = 0; i < 4; i++) sums[i] = accumulates ? d[first + i] : 0; \
    sums = coopMatMulAddNV(left, right, sums);                                   \
    [[unroll]] for (i32 i = 0; i < 4; i++) d[first + i] = sums[i];               \
  }
#endif
