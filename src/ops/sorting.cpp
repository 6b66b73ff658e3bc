// Sorting and searching. A key and its index share one word, so that no two are equal and the sort
// is stable. Short runs are sorted by counting, and then merged in pairs: each element of a merged
// run finds its source by bisection, so all of them work at once and nothing is scattered.
#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/promotion.hpp"

namespace snell {
using namespace ops;
using enum DType;
namespace {

constexpr int64_t longest_axis = int64_t{1} << 31;
constexpr int64_t counted_run = 128;
constexpr int64_t block = 8;
constexpr int64_t index_bits = 0xffffffff;
constexpr int64_t after_all = std::numeric_limits<int64_t>::max();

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

/// Sorts each `run` of words: a word's place is the number that are less.
Tensor sort_runs(const Tensor& words, int64_t run) {
  const Tensor rows = unsqueeze(unflatten(words, -1, {words.size(-1) / run, run}), -2);
  const int last = rows.dim() - 1;
  const Tensor places =
      reduce(Op::Add, as_type(rows < transpose(rows, -1, -2), I32), {last}, false);
  const Tensor lands = unsqueeze(places, -2) == unsqueeze(arange(words.graph(), run, I32), 1);
  return flatten(reduce(Op::Max, where(lands, rows, ~after_all), {last}, false), -2);
}

/// Merges sorted runs in pairs, and keeps the first `kept` words of each pair.
Tensor merge_runs(const Tensor& words, int64_t run, int64_t kept) {
  const Dim length = words.size(-1);
  Shape shape = words.shape();
  shape.back() = kept == run ? ceil_div(length / run, 2) * run : length;
  const Expr place = make_axes(shape).back();
  const auto number = [&](const Expr& value) {
    return iota(words.graph(), shape, value, index_type(2 * length + 4 * run));
  };
  const Expr rank = place % kept, left = place / kept * 2 * run, right = left + run;
  const Expr left_end = min(right, length), right_end = min(right + run, length);
  // The words before this one reach up to `taken` in the left run, and to `both - taken` in the
  // right.
  const Tensor both = number(left + right + rank);
  const Tensor first = number(left + max(rank - max(right_end - right, 0), 0));
  const Tensor taken =
      bisect(first, number(min(left + rank, left_end)), run,
             [&](const Tensor& end) { return at(words, end - 1) < at(words, both - end); });
  return minimum(where(taken < number(left_end), at(words, taken), after_all),
                 where(both - taken < number(right_end), at(words, both - taken), after_all));
}

/// The `count` least words along the last axis, in order. `extended(n)` gives the `length` words,
/// and then greater ones that make them up to n.
template <class Words>
Tensor sort_words(const Dim& length, const Dim& count, const Words& extended) {
  const int64_t longest = std::min(length.max(), longest_axis);
  int64_t run = std::min(longest, counted_run);
  int64_t needed = run;
  while (needed < std::min(count.max(), longest)) needed *= 2;
  // If merged runs will be truncated to `needed` words, pad the length to a multiple of that.
  const int64_t unit = needed < longest ? needed : run;
  Tensor words = sort_runs(extended(ceil_div(length, unit) * unit), run);
  for (int64_t covered = run; covered < longest; covered *= 2) {
    const int64_t kept = std::min(2 * run, needed);
    words = merge_runs(words, run, kept);
    run = kept;
  }
  const Shape shape = splice(words.shape(), words.dim() - 1, words.dim(), {count});
  return view(words, shape, make_axes(shape));
}

/// The same for words that are few enough to leave the greatest values free for padding.
Tensor sort_words(const Tensor& words, const Dim& count) {
  return sort_words(words.size(-1), count, [&](const Dim& length) {
    if (length == words.size(-1)) return words;
    const Tensor padded = pad(words, {0, length - words.size(-1)}, after_all);
    const Tensor own = as_type(positions(words.graph(), padded.shape(), words.dim() - 1), I64);
    return minimum(padded, after_all - own);
  });
}

/// The `count` least words are in the `count` blocks with the least minima, so only those blocks
/// are sorted. Each word stands for `span` keys, and each at the last level for `widest`.
Tensor select_words(const Tensor& words, int64_t count, int64_t span, int64_t widest) {
  if (span == widest) return sort_words(words, count);
  const Tensor blocks = unflatten(words, -1, {words.size(-1) / block, block});
  const Tensor best = select_words(amin(blocks, -1), count, span * block, widest);
  const Tensor chosen = (best & index_bits) >> std::countr_zero(uint64_t(span * block));
  const Tensor places = unsqueeze(chosen, -1) * block + arange(words.graph(), block);
  return sort_words(at(words, flatten(places, -2)), count);
}

/// The indices of the `count` least keys along the last axis, in order.
Tensor order_of(const Tensor& keys, const Dim& count) {
  const Dim length = keys.size(-1);
  if (keys.dtype() == I64) {
    const Tensor by_low = order_of(bitcast(as_type(keys, U32) ^ 0x80000000U, I32), length);
    return at(by_low, order_of(at(as_type(keys >> 32, I32), by_low), count));
  }
  const auto words = [&](const Dim& extent) {
    const Tensor padded = pad(keys, {0, extent - length}, std::numeric_limits<int32_t>::max());
    return as_type(padded, I64) << 32 |
           as_type(positions(keys.graph(), padded.shape(), keys.dim() - 1), I64);
  };
  const int64_t most = std::max<int64_t>(count.max(), 1), usual = typical(length);
  int64_t span = 1;
  while (usual / span > counted_run && usual / span / (2 * block) > most) span *= block;
  if (span == 1) return sort_words(length, count, words) & index_bits;
  const Tensor least = select_words(words(max(ceil_div(length, span), most) * span), most, 1, span);
  const Shape shape = splice(keys.shape(), keys.dim() - 1, keys.dim(), {count});
  return view(least, shape, make_axes(shape)) & index_bits;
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
  const Tensor order = order_of(descending ? ~keys : keys, count.value_or(length));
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
  const auto resized = [](const Tensor& y, const Dim& length) {
    return splice(y.shape(), y.dim() - 1, y.dim(), {length});
  };
  const Tensor given = lifted(index), values = lifted(source);
  const int last = x.dim() - 1;
  const Tensor places = positions(x.graph(), resized(given, x.size(axis)), last);
  // The gather is there so that the run checks the indices' range.
  const auto [sorted, order] = sort(gather(places, last, given));
  const Tensor totals =
      scan_by_doubling(at(values, broadcast(order, values.shape())), last, combine, sorted);
  // Each place takes the total at the end of its own run, if it has one.
  const Tensor end = searchsorted(sorted, places, true) - 1;
  const Shape covered = resized(values, x.size(axis)), whole = lifted(x).shape();
  const auto spread = [&](const Tensor& y) {
    return movedim(guarded_view(broadcast(y, covered), whole, make_axes(whole), {}), -1, axis);
  };
  const Tensor total = spread(at(totals, broadcast(end, covered)));
  const Tensor written = spread((end >= 0) & (at(sorted, end) == places));
  return where(written, include_self ? combine(x, total) : total, x);
}

}  // namespace snell
