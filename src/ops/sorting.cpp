// Sorting and searching. A key's place in a short row is the number of keys that come before it. A
// long row is sorted by radix, a byte at a time. Both are stable, and all the keys work at once.
#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/promotion.hpp"

namespace snell {
using namespace ops;
using enum DType;
namespace {

constexpr int64_t longest_axis = int64_t{1} << 31;
/// The longest row in which every pair of keys may be compared.
constexpr int64_t longest_counted = 1024;
constexpr int64_t usual_block = 8;
/// Rough costs, in comparisons: of a launch, and of moving one key in a radix sort's pass.
constexpr double launch_work = 1 << 16, pass_work = 160;

/// Along the last axis. An index that is out of range reads the last element.
Tensor at(const Tensor& x, const Tensor& index) {
  return gather(x, -1, clamp_index(as_type(index, index.dtype() == I32 ? U32 : U64), x.size(-1)));
}

/// The greatest t from `low` to `high` for which `holds` is true of every number above `low` up to
/// t. It must be false from there on, and `widest` bounds high - low.
template <class Test>
Tensor bisect(Tensor low, const TensorLike& high, int64_t widest, const Test& holds) {
  for (auto step = std::bit_floor(static_cast<uint64_t>(widest)); step > 0; step /= 2) {
    const Tensor tried = low + step;
    low = where(high < tried, low, where(holds(tried), tried, low));
  }
  return low;
}

Shape with_length(const Tensor& x, const Dim& length) {
  return splice(x.shape(), x.dim() - 1, x.dim(), {length});
}

Tensor first_of(const Tensor& x, const Dim& count) {
  const Shape shape = with_length(x, count);
  return view(x, shape, make_axes(shape));
}

Tensor own_places(const Tensor& x) { return positions(x.graph(), x.shape(), x.dim() - 1); }

/// `length` keys from `first` on. Past their end is the greatest key, which a stable sort leaves
/// last.
Tensor padded(const Tensor& keys, const Dim& length, const Dim& first = 0) {
  const Shape shape = with_length(keys, length);
  std::vector<Expr> index = make_axes(shape);
  index.back() = index.back() + first;
  return guarded_view(keys, shape, index, {~identity(Op::Max, keys.dtype()).bits});
}

/// For each of `length` places, the greatest of the values that go there, or 0.
Tensor greatest_at(const Tensor& places, const Tensor& values, const Dim& length) {
  const Tensor none = zeros(values.graph(), with_length(values, length), values.dtype());
  return scatter_reduce(none, -1, clamp_index(places, length), values, "amax");
}

/// For each pair of elements along the last axis, the first and the second. A new last axis runs
/// over the second.
std::pair<Tensor, Tensor> pairs_of(const Tensor& x) { return {unsqueeze(x, -1), unsqueeze(x, -2)}; }

Tensor count_true(const Tensor& x) {
  return reduce(Op::Add, as_type(x, I32), {x.dim() - 1}, false);
}

/// The `values` whose `ranks` are under `count`, in the order of those.
Tensor with_ranks_under(const Dim& count, const Tensor& ranks, const Tensor& values) {
  const Tensor wanted = unsqueeze(arange(ranks.graph(), count, I32), 1);
  return reduce(Op::Add, where(unsqueeze(ranks, -2) == wanted, unsqueeze(values, -2), 0),
                {ranks.dim()}, false);
}

/// The places of the `count` least keys, in order. Of equal keys, the earlier comes first.
Tensor order_by_counting(const Tensor& keys, const Dim& count) {
  const Tensor places = own_places(keys);
  const auto [key, other] = pairs_of(keys);
  const auto [place, other_place] = pairs_of(places);
  const Tensor ranks = count_true((other < key) | ((other == key) & (other_place < place)));
  // To pick a few by comparison is less work than to move them all.
  constexpr int64_t few = 64;
  return typical(count) > few ? first_of(greatest_at(ranks, places, keys.size(-1)), count)
                              : with_ranks_under(count, ranks, places);
}

/// The places of the keys, in the order of their bits from `low` up to `high`. A pass moves each
/// place to the end of its digit's run in its block, less the equal digits after it in that block.
Tensor order_by_radix(const Tensor& given, int low, int high) {
  constexpr int64_t block = 128, digit_bits = 8, digits = 1 << digit_bits;
  // With an odd number of blocks, rows and digits do not all compete for a few lines of a cache.
  const Dim blocks = ceil_div(given.size(-1), block) / 2 * 2 + 1, length = blocks * block;
  const Tensor keys = padded(given, length);
  const Tensor own = as_type(own_places(keys), index_type(blocks * digits));
  const auto [within, other_within] = pairs_of(arange(keys.graph(), block, I32));
  Tensor order = own;
  for (int shift = low; shift < high; shift += digit_bits) {
    const bool has_sign = shift + digit_bits == 8 * static_cast<int>(size_of(keys.dtype()));
    const Tensor bits = as_type(keys >> shift, I32) & (digits - 1);
    const Tensor unmoved = has_sign ? bits ^ (digits / 2) : bits;
    const Tensor digit = shift == low ? unmoved : at(unmoved, order);
    const auto [mine, other] = pairs_of(unflatten(digit, -1, {blocks, block}));
    const Tensor from_end =
        as_type(flatten(count_true((other == mine) & ~(other_within < within)), -2), own.dtype());
    const Tensor run =
        as_type(digit, own.dtype()) * blocks + (own >> std::countr_zero<uint64_t>(block));
    const Tensor ends = scan(Op::Add, greatest_at(run, from_end, blocks * digits), keys.dim() - 1);
    order = greatest_at(at(ends, run) - from_end, order, length);
  }
  return first_of(order, given.size(-1));
}

/// The work of ordering rows like those of `keys`, by counting and by radix.
struct Work {
  double rows, passes;

  Work(const Tensor& keys, int bits)
      : rows(static_cast<double>(typical(numel(with_length(keys, 1))))),
        passes(std::ceil(bits / 8.0)) {}
  double by_counting(int64_t length) const {
    const auto n = static_cast<double>(length);
    return length > longest_counted ? infinity : rows * n * (n + 32) + 3 * launch_work;
  }
  double by_radix(int64_t length) const {
    return passes * (rows * static_cast<double>(length) * pass_work + 6 * launch_work);
  }
  double least(int64_t length) const { return std::min(by_counting(length), by_radix(length)); }
};

/// The places of the `count` least keys along the last axis, in order. The keys differ only in
/// their bits from `low` up to `high`.
Tensor order_of_all(const Tensor& keys, const Dim& count, int low, int high) {
  const Work work(keys, high - low);
  const int64_t usual = typical(keys.size(-1));
  return keys.size(-1).max() <= longest_counted && work.by_counting(usual) <= work.by_radix(usual)
             ? order_by_counting(keys, count)
             : first_of(order_by_radix(keys, low, high), count);
}

/// The least key in each of so many blocks, of the keys and the padding after them. The whole
/// blocks are reduced apart from the rest, so that their loads need no mask.
Tensor block_minima(const Tensor& keys, int64_t block, const Dim& blocks) {
  const Dim whole = keys.size(-1) / block, rest = keys.size(-1) % block;
  const Tensor minima =
      padded(amin(unflatten(first_of(keys, whole * block), -1, {whole, block}), -1), blocks);
  if (rest == 0) return minima;
  const Tensor last = padded(keys, block, whole * block);
  return where(own_places(minima) == whole, amin(last, -1, true), minima);
}

/// Whether the blocks that hold so many least keys are few enough to be sorted by counting.
bool fits_counting(int64_t count) { return count * usual_block <= longest_counted; }

/// The length of the blocks in which to look for the `count` least keys; 1 if it is less work to
/// sort them all.
int64_t block_for(const Work& work, int64_t length, int64_t count) {
  const bool counts = fits_counting(count);
  int64_t block = 2;
  while (length / block / block >= 2 * count && (block < usual_block || !counts)) block *= 2;
  const double of_blocks =
      counts ? work.by_counting(count * block) : work.least(count) + work.least(count * block);
  return work.least(length / block) + of_blocks + launch_work < work.least(length) ? block : 1;
}

/// A key of 32 bits with its place below it. No two in a row are equal.
Tensor with_places(const Tensor& keys) {
  return as_type(keys, I64) << 32 | as_type(own_places(keys), I64);
}
Tensor place_in(const Tensor& placed) { return as_type(as_type(placed, U32), I32); }

/// The `count` least of keys `with_places`, in order, and at most `most`. Each level deals the keys
/// out in turn to blocks of its length, so that neighbours are compared side by side.
Tensor least_by_levels(const Tensor& placed, const Dim& count, int64_t most,
                       std::span<const int64_t> levels) {
  Tensor left = placed;
  if (!levels.empty()) {
    const Dim blocks = placed.size(-1) / levels[0];
    const Tensor minima = amin(unflatten(placed, -1, {levels[0], blocks}), -2);
    const Tensor chosen = place_in(least_by_levels(minima, most, most, levels.subspan(1))) % blocks;
    const Tensor turns = unsqueeze(arange(placed.graph(), levels[0], I32), 1);
    left = at(placed, flatten(unsqueeze(chosen, -2) + turns * blocks, -2));
  }
  const auto [key, other] = pairs_of(left);
  return with_ranks_under(count, count_true(other < key), left);
}

/// The same as `order_of_all`. A few least keys are in the `count` blocks with the least minima, so
/// only those blocks are sorted. The least minima are found in the same way, unless each level
/// would take the many launches of a radix sort.
Tensor order_of(const Tensor& keys, const Dim& count, int low, int high) {
  const Dim length = keys.size(-1);
  const int64_t most = std::clamp<int64_t>(count.max(), 1, longest_axis), usual = typical(length);
  const Work work(keys, high - low);
  const int64_t block = block_for(work, usual, most);
  if (block == 1) return order_of_all(keys, count, low, high);
  if (fits_counting(most) && keys.dtype() == I32) {
    std::vector<int64_t> levels;
    int64_t span = 1;
    for (int64_t next = block; next > 1; next = block_for(work, usual / span, most)) {
      levels.push_back(next);
      span *= next;
    }
    const Dim left = max(ceil_div(length, span), most);
    if (left.max() <= longest_counted && index_type(left * span) == I32)
      return place_in(least_by_levels(with_places(padded(keys, left * span)), count, most, levels));
  }
  const Dim blocks = max(ceil_div(length, block), most);
  const Tensor all = padded(keys, blocks * block);
  Tensor chosen = order_of_all(block_minima(keys, block, blocks), most, low, high);
  // A radix sort breaks ties by position.
  chosen = at(chosen, order_of_all(chosen, most, 0, std::bit_width<uint64_t>(blocks.max())));
  const Tensor first = as_type(unsqueeze(chosen, -1), index_type(blocks * block)) * block;
  const Tensor places = flatten(first + arange(keys.graph(), block, first.dtype()), -2);
  return at(places, order_of_all(at(all, places), count, low, high));
}

/// The bits in which the ordered keys of a type may differ, from the first up to the second.
std::pair<int, int> bits_of_keys(DType type) {
  if (is_half(type) || is_byte_float(type)) return {is_half(type) ? 16 : 0, 32};
  return {0, size_of(type) == 8 ? 64 : is_signed(type) ? 32 : 8 * static_cast<int>(size_of(type))};
}

ValuesAndIndices first_in_order(Name op, const Tensor& x, int axis, std::optional<Dim> count,
                                bool descending) {
  const std::vector<int> axes = checked_axes(op, x, axis);
  const Dim length = axes.empty() ? 1 : x.size(axis);
  if (length.min() > longest_axis)
    fail("{}: axis {} of {} is too long", op, axis, to_string(x.shape()));
  if (count && (count->min() < 0 || !at_most(*count, length)))
    fail("{}: axis {} of {} may not have {} elements", op, axis, to_string(x.shape()),
         count->str());
  if (length.max() <= 1) {
    const Tensor values = axes.empty() ? x : narrow(x, axis, 0, count.value_or(length));
    return {values, zeros(x.graph(), values.shape(), I64)};
  }
  const Tensor rows = movedim(x, axis, -1), keys = ordered_keys(rows);
  const auto [low, high] = bits_of_keys(x.dtype());
  const Tensor order =
      as_type(order_of(descending ? ~keys : keys, count.value_or(length), low, high), I64);
  // Gather a half as bits. Otherwise it might keep f32 digits that its key lacks, and be out of
  // order.
  const Tensor values = same_as(
      at(rows, order),
      is_half(x.dtype()) ? bitcast(at(bitcast(rows, I16), order), x.dtype()) : at(rows, order));
  return {movedim(values, -1, axis), movedim(order, -1, axis)};
}

ValuesAndIndices at_rank(Name op, const Tensor& x, int axis, const Dim& rank, bool keepdim) {
  const auto [values, indices] = first_in_order(op, x, axis, rank + 1, false);
  const auto pick = [&](const Tensor& sorted) {
    if (x.dim() == 0) return sorted;
    return keepdim ? narrow(sorted, axis, rank, 1) : select(sorted, axis, rank);
  };
  return {pick(values), pick(indices)};
}

}  // namespace

Tensor ops::ordered_keys(const Tensor& x) {
  const DType type = size_of(x.dtype()) == 8 ? I64 : I32;
  const int64_t top = identity(Op::Max, type).bits;
  if (x.dtype() == U32 || x.dtype() == U64) return bitcast(x, type) ^ top;
  if (!is_float(x.dtype())) return as_type(x, type);
  if (is_byte_float(x.dtype())) return ordered_keys(as_type(x, F32));
  // A bitcast of the half itself sees it rounded, as it would be in memory.
  const Tensor bits = is_half(x.dtype()) ? as_type(bitcast(x, I16), I32) << 16 : bitcast(x, type);
  return where(isnan(x), ~top, where(bits < 0, top - bits, bits));
}

ValuesAndIndices sort(const Tensor& x, int axis, bool descending) {
  return first_in_order("sort", x, axis, {}, descending);
}

Tensor argsort(const Tensor& x, int axis, bool descending) {
  return first_in_order("argsort", x, axis, {}, descending).indices;
}

ValuesAndIndices topk(const Tensor& x, const Dim& k, int axis, bool largest) {
  if (k == 1 && !nonempty_axes("topk", x, axis).empty() && largest) return max(x, axis, true);
  return first_in_order("topk", x, axis, k, largest);
}

ValuesAndIndices kthvalue(const Tensor& x, const Dim& k, int axis, bool keepdim) {
  if (k.min() < 1) fail("kthvalue: k counts from 1, and is {}", k.str());
  return at_rank("kthvalue", x, axis, k - 1, keepdim);
}

ValuesAndIndices median(const Tensor& x, int axis, bool keepdim) {
  const Dim length = nonempty_axes("median", x, axis).empty() ? 1 : x.size(axis);
  const ValuesAndIndices middle = at_rank("median", x, axis, (length - 1) / 2, keepdim);
  if (!is_float(x.dtype())) return middle;
  const auto [spoilt, first_nan] = max(isnan(x), axis, keepdim);
  return {where(spoilt, NAN, middle.values), where(spoilt, first_nan, middle.indices)};
}

Tensor searchsorted(const Tensor& sorted, const Tensor& values, bool right) {
  const int last = checked_axis("searchsorted", sorted, -1);
  if (last > 0 && (values.dim() != sorted.dim() ||
                   splice(sorted.shape(), last, last + 1, {values.size(-1)}) != values.shape())) {
    fail("searchsorted: the leading axes of {} and {} differ", to_string(sorted.shape()),
         to_string(values.shape()));
  }
  const Dim length = sorted.size(-1);
  const Tensor none = zeros(values.graph(), values.shape(), index_type(2 * length));
  // If the axis may be empty, pad it with one element for the search to read.
  const Tensor table = length.min() > 0 ? sorted : pad(sorted, {0, 1});
  const auto is_before = [&](const Tensor& count) {
    const Tensor place = clamp_index(count - 1, table.size(-1));
    const Tensor met = last > 0 ? gather(table, -1, place) : take(table, 0, place);
    return right ? ~(met > values) : ~(met >= values);
  };
  return as_type(bisect(none, length, std::min(length.max(), int64_t{1} << 40), is_before), I64);
}

Tensor ops::scatter_by_sorting(const Tensor& x, int axis, const Tensor& index, const Tensor& source,
                               const Combiner& combine, bool include_self) {
  if (numel(source.shape()) == 0) return x;
  const auto lifted = [&](const Tensor& y) { return movedim(y, axis, -1); };
  const Tensor given = lifted(index), values = lifted(source);
  const int last = x.dim() - 1;
  const Tensor places = positions(x.graph(), with_length(given, x.size(axis)), last);
  // The gather is there so that the run checks the indices' range.
  const Tensor keys = gather(places, last, given);
  const Tensor order =
      order_of_all(keys, keys.size(-1), 0, std::bit_width<uint64_t>(x.size(axis).max()));
  const Tensor sorted = at(keys, order);
  const Tensor totals =
      scan_by_doubling(at(values, broadcast(order, values.shape())), last, combine, sorted);
  // Each place takes the total at the end of its own run, if it has one.
  const Tensor end = searchsorted(sorted, places, true) - 1;
  const Shape covered = with_length(values, x.size(axis)), whole = lifted(x).shape();
  const auto spread = [&](const Tensor& y) {
    return movedim(guarded_view(broadcast(y, covered), whole, make_axes(whole), {}), -1, axis);
  };
  const Tensor total = spread(at(totals, broadcast(end, covered)));
  const Tensor written = spread((end >= 0) & (at(sorted, end) == places));
  return where(written, include_self ? combine(x, total) : total, x);
}

}  // namespace snell
