// A warp's tile of sums on mma.sync, on top of the hardware's wrappers. `Blocks` is how many times 16
// rows it has. Each fragment is loaded once, and serves the whole tile.

FUNCTION u32 op_two_f16s(f32 x) { return pair_f16(x, x); }
FUNCTION u32 op_two_bf16s(f32 x) { return pair_bf16(x, x); }

// Element (own, depth) of a tile. What lies whole swizzles further on is a constant apart.
template <int Transposed, int Bytes> FUNCTION u32 address_in(Tile tile, u32 own, u32 depth, u32 more_own) {
  const u32 whole = Transposed ? 0 : more_own * 128;
  return tile.slot + whole + swizzled(locate<Transposed, Bytes>(tile.pitch, tile.own + own + (Transposed ? more_own : 0), tile.depth + depth));
}

// For 16 rows or columns, 32 bytes deep. `Swapped` gives the words in the order of a right operand.
template <int Transposed, int Bytes, int Swapped> FUNCTION void load_fragment(u32* words, Tile tile, u32 first, bool is_whole, bool is_cut) {
  const u32 lane = own_lane(), half = is_whole ? lane >> 3 + Swapped & 1 : 0, deep = lane >> 4 - Swapped & 1;
  load_matrices<Transposed>(words, address_in<Transposed, Bytes>(tile, 8 * half + (Transposed ? 0 : lane % 8), 16 / Bytes * deep + (Transposed ? lane % 8 : 0), first));
  // cp.async brings an f32 as it is, and the instruction would cut it short. Some operands are meant to be.
  _Pragma("unroll") for (int i = 0; Bytes == 4 && !is_cut && i < 4; i++) words[i] = bitcast<u32>(to_tf32(bitcast<f32>(words[i])));
}

template <class Kind, int Bytes, int Blocks, int Transposed, class Sum, int N>
FUNCTION void mma_fragments(Sum (&d)[N], bool accumulates, Tile right, const u32* left, bool is_cut) {
  constexpr int columns = 2 * N / Blocks;
  _Pragma("unroll") for (int i = 0; i < N; i++) d[i] = accumulates ? d[i] : 0, hold(d[i]);
  _Pragma("unroll") for (int column = 0; column < columns; column += 16) {
    u32 b[4];
    load_fragment<Transposed, Bytes, 1>(b, right, column, column + 8 < columns, is_cut);
    _Pragma("unroll") for (int block = 0; block < Blocks; block++) {
      Sum* sums = d + (block * columns + column) / 2;
      mma_words(sums, left + 4 * block, b[0], b[1], Kind());
      if (column + 8 < columns) mma_words(sums + 4, left + 4 * block, b[2], b[3], Kind());
    }
  }
}
template <class Kind, int Bytes, int Blocks, int TransposedLeft, int Transposed, int CutLeft, int Cut, class Sums>
FUNCTION void mma_tile(Sums& d, bool accumulates, Tile right, Tile left) {
  u32 a[4 * Blocks];
  _Pragma("unroll") for (int block = 0; block < Blocks; block++) load_fragment<TransposedLeft, Bytes, 0>(a + 4 * block, left, 16 * block, true, CutLeft);
  mma_fragments<Kind, Bytes, Blocks, Transposed>(d, accumulates, right, a, Cut);
}
template <class Kind, int Bytes, int Blocks, int, int Transposed, int, int Cut, class Sums, class... Words>
FUNCTION void mma_tile(Sums& d, bool accumulates, Tile right, u32 first, Words... others) {
  const u32 given[] = {first, others...};
  u32 a[4 * Blocks];
  // The two words that `pair_f32` makes are the first and the third of a fragment.
  _Pragma("unroll") for (int i = 0; i < 4 * Blocks; i++) a[i] = given[Bytes == 4 ? i / 4 * 4 + i % 2 * 2 + i / 2 % 2 : i];
  mma_fragments<Kind, Bytes, Blocks, Transposed>(d, accumulates, right, a, Cut);
}

// The depth may be in any order that both operands share. A lane takes two neighbours of each 16,
// chosen so that no two lanes want one bank, whichever way the tile lies.
template <int Transposed> FUNCTION void load_f64_pair(f64* to, Tile tile, u32 first, u32 half) {
  const u32 own = own_lane() / 4, quarter = own_lane() % 4, depth = 2 * (2 * quarter + quarter / 2 ^ half);
  if constexpr (Transposed) {
    _Pragma("unroll") for (int i = 0; i < 2; i++) to[i] = *at_shared_address<f64>(address_in<1, 8>(tile, own, depth + i, first));
  } else {
    const auto pack = *at_shared_address<Pack<f64, 2>>(address_in<0, 8>(tile, own, depth, first));
    to[0] = part(pack, 0), to[1] = part(pack, 1);
  }
}
template <int Blocks, int TransposedLeft, int Transposed, int N>
FUNCTION void mma_f64_tile(f64 (&d)[N], bool accumulates, Tile right, Tile left) {
  constexpr int columns = 2 * N / Blocks;
  _Pragma("unroll") for (int i = 0; i < N; i++) d[i] = accumulates ? d[i] : 0;
  _Pragma("unroll") for (int i = 0; N <= 16 && i < N; i++) hold(d[i]);
  _Pragma("unroll") for (int half = 0; half < 2; half++) {
    f64 a[4 * Blocks];
    _Pragma("unroll") for (int i = 0; i < 2 * Blocks; i++) load_f64_pair<TransposedLeft>(a + 2 * i, left, 8 * i, half);
    _Pragma("unroll") for (int column = 0; column < columns; column += 8) {
      f64 b[2];
      load_f64_pair<Transposed>(b, right, column, half);
      _Pragma("unroll") for (int i = 0; i < 4 * Blocks; i += 4) mma_words(d + (i / 4 * columns + column) / 2, a[i], a[i + 2], a[i + 1], a[i + 3], b[0], b[1]);
    }
  }
}
