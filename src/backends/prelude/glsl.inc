// The start of Vulkan's prelude: types, integers, memory and the entry point, with the
// interpreter's meanings. The compiler drops what is not called, so a kernel needs a feature of the
// device only if it has values of that type.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_shader_subgroup_shuffle : require

#define FUNCTION
#define ROLLED [[dont_unroll]]
#define wait_for_earlier_launches()

// SignedZeroInfNanPreserve.
#if KEEPS_NANS
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, 32);
#endif

#define i8 int8_t
#define u8 uint8_t
#define i16 int16_t
#define u16 uint16_t
#define i32 int
#define u32 uint
#define i64 int64_t
#define u64 uint64_t
#define f32 float
#define f64 double
// Floats of under 32 bits are only ever moved and converted.
#define e4m3 u8
#define e5m2 u8
#define f16 u16
#define bf16 u16

// ---- Scalars ----

// T is held in the bits of U.
#define SCALAR(T, U, bits)                          \
  U bits_of(T x) { return bits(x); }                \
  bool op_equal(T a, T b) { return a == b; }        \
  bool nonzero(T x) { return x != T(0); }           \
  T op_select(bool c, T a, T b) { return c ? a : b; }
SCALAR(bool, u32, u32) SCALAR(f32, u32, floatBitsToUint) SCALAR(f64, u64, doubleBitsToUint64)

// Mesa 22.3 wrongly compares a constant with an i32 that is widened, unless both are unsigned.
#define TOP 0x8000000000000000ul
#define INTEGER(T, U, width, is_signed)                                                             \
  SCALAR(T, U, U)                                                                                   \
  bool op_less(T a, T b) { return is_signed && width == 64 ? U(a) + TOP < U(b) + TOP : a < b; }     \
  T op_add(T a, T b) { return a + b; }                                                              \
  T op_mul(T a, T b) { return a * b; }                                                              \
  T op_div(T a, T b) { return b == T(0) || (is_signed && b == ~T(0)) ? a * b : a / b; }             \
  T op_mod(T a, T b) { return b == T(0) ? b : a - op_div(a, b) * b; }                               \
  T op_shift_left(T a, T b) { return U(b) < U(width) ? a << i32(b) : T(0); }                        \
  T op_shift_right(T a, T b) { return U(b) < U(width) ? a >> i32(b) : is_signed ? a >> width - 1 : T(0); } \
  T op_max(T a, T b) { return max(a, b); }                                                          \
  T op_min(T a, T b) { return min(a, b); }
INTEGER(i8, u8, 8, true) INTEGER(i16, u16, 16, true) INTEGER(i32, u32, 32, true) INTEGER(i64, u64, 64, true)
INTEGER(u8, u8, 8, false) INTEGER(u16, u16, 16, false) INTEGER(u32, u32, 32, false) INTEGER(u64, u64, 64, false)

bool op_add(bool a, bool b) { return a || b; }
bool op_mul(bool a, bool b) { return a && b; }
bool op_div(bool a, bool b) { return a && b; }
bool op_mod(bool a, bool b) { return false; }
bool op_shift_left(bool a, bool b) { return a; }
bool op_shift_right(bool a, bool b) { return a && !b; }
bool op_less(bool a, bool b) { return !a && b; }
bool op_max(bool a, bool b) { return a || b; }

// For indices: the divisor is positive.
#define INDEX(T, U)                                               \
  T unsigned_div(T a, T b) { return T(U(a) / U(b)); }             \
  T unsigned_mod(T a, T b) { return T(U(a) % U(b)); }             \
  T floor_div(T a, T b) { return op_less(a, T(0)) ? ~(~a / b) : a / b; } \
  T floor_mod(T a, T b) { return a - floor_div(a, b) * b; }
INDEX(i32, u32) INDEX(i64, u64)

// ---- Words of four bytes ----

#if HAS_DOTS
// OpSDot and OpSUDot, on packed bytes.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
i32 signed_dot(i32 a, i32 b, spirv_literal i32 format);
spirv_instruction(id = 4452) i32 mixed_dot(i32 a, i32 b, spirv_literal i32 format);
i32 op_dot(i32 a, i32 b) { return signed_dot(a, b, 0); }
i32 op_dot(i32 a, u32 b) { return mixed_dot(a, i32(b), 0); }
#else
#define PRODUCT(at) bitfieldExtract(a, at, 8) * i32(bitfieldExtract(b, at, 8))
i32 op_dot(i32 a, i32 b) { return PRODUCT(0) + PRODUCT(8) + PRODUCT(16) + PRODUCT(24); }
i32 op_dot(i32 a, u32 b) { return PRODUCT(0) + PRODUCT(8) + PRODUCT(16) + PRODUCT(24); }
#endif
#define dot_add(a, b, sum) (op_dot(a, b) + sum)

u32 op_lookup(u64 low, u64 high, u32 entries) {
  u32 result = 0;
  [[unroll]] for (i32 at = 0; at < 32; at += 8)
    result |= (u32(((entries >> at & 8) != 0 ? high : low) >> (entries >> at & 7) * 8) & 0xff) << at;
  return result;
}

// ---- Memory ----

// An address is a u64, or in shared memory an i32, and a pack of adjacent elements is the first words of a uvec4.
#define ACCESS(bytes, Stored, widened, narrowed)                                            \
  layout(buffer_reference, buffer_reference_align = bytes) buffer At##bytes { Stored x; };  \
  uvec4 load_pack_##bytes(u64 address) { const Stored x = At##bytes(address).x; return widened; } \
  void store_pack_##bytes(u64 address, uvec4 x) { At##bytes(address).x = narrowed; }
ACCESS(1, u8, uvec4(x, 0, 0, 0), u8(x.x))
ACCESS(2, u16, uvec4(x, 0, 0, 0), u16(x.x))
ACCESS(4, u32, uvec4(x, 0, 0, 0), x.x)
ACCESS(8, uvec2, uvec4(x, 0, 0), x.xy)
ACCESS(16, uvec4, x, x)

// An atomic maximum, as in threads.inc.
layout(buffer_reference, buffer_reference_align = 4) buffer AtSigned { i32 x; };
void raise_i32(u64 address, i32 x) { atomicMax(AtSigned(address).x, x); }
void raise_u32(u64 address, u32 x) { atomicMax(At4(address).x, x); }
void raise_f32(u64 address, f32 x) {
  if ((At4(address).x & 0x7fffffff) > 0x7f800000) return;
  const i32 bits = (floatBitsToInt(x) & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : floatBitsToInt(x);
  if (bits >= 0) atomicMax(AtSigned(address).x, bits);
  if (bits < 0) atomicMin(At4(address).x, u32(bits));
}

// Element i of a pack, with the later ones of its word above it.
u32 field_1(uvec4 pack, i32 i) { return pack[i >> 2] >> (i & 3) * 8; }
u32 field_2(uvec4 pack, i32 i) { return pack[i >> 1] >> (i & 1) * 16; }
u32 field_4(uvec4 pack, i32 i) { return pack[i]; }
u64 field_8(uvec4 pack, i32 i) { return pack64(i == 0 ? pack.xy : pack.zw); }

// A pack that has only this element.
uvec4 alone(u32 bits, i32 byte) { return uvec4(equal(ivec4(0, 1, 2, 3), ivec4(byte >> 2))) * (bits << (byte & 3) * 8); }
uvec4 alone(u64 bits, i32 byte) { return byte == 0 ? uvec4(unpack32(bits), 0, 0) : uvec4(0, 0, unpack32(bits)); }

// ENTRY declares shared memory, and defines these. Threads may write different bytes of a word at once.
uvec4 load_pack_16(i32 address);
void store_pack_16(i32 address, uvec4 pack);
u32 read_word(i32 at);
void write_word(i32 at, u32 x);
void write_bits(i32 at, u32 mask, u32 x);
#define NARROW_ACCESS(bytes)                                                                              \
  uvec4 load_pack_##bytes(i32 at) { return uvec4(read_word(at) >> (at & 3 & -bytes) * 8, bytes == 8 ? read_word(at + 4) : 0, 0, 0); } \
  void store_pack_##bytes(i32 at, uvec4 pack) {                                                           \
    const u32 mask = bytes == 1 ? 0xff : 0xffff;                                                          \
    if (bytes < 4) write_bits(at, mask << (at & 3) * 8, (pack.x & mask) << (at & 3) * 8);                 \
    if (bytes >= 4) write_word(at, pack.x);                                                               \
    if (bytes == 8) write_word(at + 4, pack.y);                                                           \
  }
NARROW_ACCESS(1) NARROW_ACCESS(2) NARROW_ACCESS(4) NARROW_ACCESS(8)
uvec4 pack_or_zeros(bool keeps, uvec4 pack) { return keeps ? pack : uvec4(0); }

u32 shuffled(u32 x, u32 distance) { return subgroupShuffleXor(x, distance); }
u64 shuffled(u64 x, u32 distance) { return pack64(subgroupShuffleXor(unpack32(x), distance)); }
#define SWAP(T, Word, from_bits) T swap_lanes(T x, u32 distance) { return from_bits(shuffled(Word(bits_of(x)), distance)); }
SWAP(bool, u32, bool) SWAP(i8, u32, i8) SWAP(u8, u32, u8) SWAP(i16, u32, i16) SWAP(u16, u32, u16) SWAP(i32, u32, i32)
SWAP(u32, u32, u32) SWAP(f32, u32, uintBitsToFloat) SWAP(i64, u64, i64) SWAP(u64, u64, u64) SWAP(f64, u64, uint64BitsToDouble)

// What is named after its type.
bool low_byte_is_set(u32 x) { return (x & 0xff) != 0; }
#define TYPE(T, bytes, Word, from_bits)                                                          \
  T from_word_##T(Word bits) { return from_bits(bits); }                                         \
  T part_##T(uvec4 pack, i32 i) { return from_bits(field_##bytes(pack, i)); }                    \
  T load_##T(u64 address) { return from_bits(field_##bytes(load_pack_##bytes(address), 0)); }    \
  void store_##T(u64 address, T x) { store_pack_##bytes(address, alone(Word(bits_of(x)), 0)); }  \
  uvec4 as_part_##T(T x, i32 i) { return alone(Word(bits_of(x)), i * bytes); }                   \
  T load_##T(i32 address) { return from_bits(field_##bytes(load_pack_##bytes(address), 0)); }    \
  void store_##T(i32 address, T x) { store_pack_##bytes(address, alone(Word(bits_of(x)), 0)); }
TYPE(bool, 1, u32, low_byte_is_set) TYPE(i8, 1, u32, i8) TYPE(u8, 1, u32, u8) TYPE(e4m3, 1, u32, u8) TYPE(e5m2, 1, u32, u8)
TYPE(i16, 2, u32, i16) TYPE(u16, 2, u32, u16) TYPE(f16, 2, u32, u16) TYPE(bf16, 2, u32, u16)
TYPE(i32, 4, u32, i32) TYPE(u32, 4, u32, u32) TYPE(f32, 4, u32, uintBitsToFloat)
TYPE(i64, 8, u64, i64) TYPE(u64, 8, u64, u64) TYPE(f64, 8, u64, uint64BitsToDouble)

#define STORE_PACK(T, bytes, address, values) {                                   \
    const T x[] = values;                                                         \
    uvec4 pack = uvec4(0);                                                        \
    [[unroll]] for (i32 i = 0; i < x.length(); i++) pack |= as_part_##T(x[i], i); \
    store_pack_##bytes(address, pack);                                            \
  }

// ---- A launch ----

// The first arguments are pushed, and any others are in memory. A large grid is several dispatches.
layout(push_constant) uniform Pushed { i64 first_job; u64 others; u64 at[PUSHED]; } pushed;
#define ARGUMENT(i) (i < PUSHED ? pushed.at[min(i, PUSHED - 1)] : load_u64(pushed.others + u64(8 * i)))

#define WORD(at) memory[at >> 4][at >> 2 & 3]
#define MATRIX_LOADS
#define ENTRY_FOR(jobs, threads, shared_bytes) ENTRY(threads, shared_bytes)
#define ENTRY(threads, shared_bytes)                                                              \
  layout(local_size_x = threads) in;                                                              \
  shared uvec4 memory[shared_bytes / 16];                                                         \
  uvec4 load_pack_16(i32 at) { return memory[at >> 4]; }                                          \
  void store_pack_16(i32 at, uvec4 pack) { memory[at >> 4] = pack; }                              \
  u32 read_word(i32 at) { return WORD(at); }                                                      \
  void write_word(i32 at, u32 x) { WORD(at) = x; }                                                \
  void write_bits(i32 at, u32 mask, u32 x) { atomicAnd(WORD(at), ~mask); atomicOr(WORD(at), x); } \
  MATRIX_LOADS                                                                                    \
  void main() { run_job(pushed.first_job + i64(gl_WorkGroupID.x), i32(gl_SubgroupID * LANES + gl_SubgroupInvocationID)); }
