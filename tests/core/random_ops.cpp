// The ops of random graphs. Each says how large its result may be and whether it is exact.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/primitives.hpp"
#include "random_builder.hpp"

using namespace snell;

namespace {

using Builder = RandomBuilder;
using Value = RandomValue;
using Result = std::optional<RandomValue>;

bool never_empty(const Dim& extent) { return extent.min() > 0; }

/// By what factor a value of this shape may grow.
int64_t room(const Builder& b, const Shape& shape, int64_t limit = Builder::max_elements) {
  int64_t count = 1;
  for (const Dim& extent : shape) count *= std::max<int64_t>(b.largest(extent), 1);
  return limit / count;
}

Shape with_size(Shape shape, int axis, const Dim& extent) {
  shape[axis] = extent;
  return shape;
}

/// Mostly the last one.
int some_axis(Builder& b, const Value& x) {
  return b.dice.chance(0.4) ? x.tensor.dim() - 1 : b.dice.below(x.tensor.dim());
}

/// Elements of one or the other.
Value either(const Tensor& result, const Value& x, const Value& y) {
  return {result, std::max(x.bound, y.bound), std::min(x.grid, y.grid)};
}

Value added(const Tensor& result, const Value& x, const Value& y) {
  return computed(result, x.bound + y.bound, std::min(x.grid, y.grid));
}

/// Sums of up to `count` elements of `x`.
Value summed(const Builder& b, const Tensor& result, const Value& x, const Dim& count) {
  return computed(result, x.bound * std::max<double>(b.largest(count), 1), x.grid);
}

Value as_float(Builder& b, const Value& x) {
  return tamed(is_float(x.type()) ? x : converted(x, b.float_type()));
}

/// Bools that broadcast to `shape`: a band, a length for each row, or data.
Tensor some_mask(Builder& b, const Shape& shape) {
  const int form = b.dice.below(5);
  if (form == 0 || shape.empty()) return b.partner(shape, DType::Bool).tensor;
  const DType type = b.dice.pick({DType::I32, DType::I64});
  const Tensor column = arange(b.graph(), shape.back(), type);
  if (form == 1 || shape.size() == 1) {
    const Shape rows = with_size(shape, static_cast<int>(shape.size()) - 1, 1);
    return column < to(b.indices(rows, shape.back() + 1), type);
  }
  const Tensor row = unsqueeze(arange(b.graph(), shape.end()[-2], type), 1) + b.dice.between(-1, 3);
  if (form == 2) return column < row + 1;
  return form == 3 ? column >= row : (column <= row) & (row - b.dice.between(1, 20) < column);
}

// Views.

Result permuted(Builder& b, const Value& x) {
  if (x.tensor.dim() < 2) return {};
  std::vector<int> order(x.tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < x.tensor.dim(); i++) std::swap(order[i], order[b.dice.below(i)]);
  return x.moved(permute(x.tensor, order));
}

Result sliced(Builder& b, const Value& x) {
  const int axis = some_axis(b, x);
  const Dim extent = x.tensor.size(axis);
  const int form = b.dice.below(5);
  if (form == 0) return x.moved(flip(x.tensor, axis));
  if (form == 1 && never_empty(extent))
    return x.moved(select(x.tensor, axis, b.dice.pick<Dim>({0, -1, extent.min() / 2})));
  if (b.largest(extent) < 4) return {};
  const Dim start = b.dice.between(0, 2);
  const Dim end = b.dice.pick<Dim>({extent, -1, extent / 2 + 2, 16});
  return x.moved(slice(x.tensor, axis, start, end, b.dice.pick({1, 1, 2, 3})));
}

Result reshaped(Builder& b, const Value& x) {
  const int axis = some_axis(b, x);
  const bool merges = axis > 0 && b.dice.chance(0.6);
  const Tensor merged = merges ? flatten(x.tensor, axis - 1, axis) : x.tensor;
  const int cut = merges ? axis - 1 : axis;
  const int64_t factor = b.dice.pick({2, 3, 4, 8, 16, 32});
  if (merged.dim() >= 4 || merged.size(cut) % factor != 0 || (merges && b.dice.chance(0.4)))
    return merges ? Result(x.moved(merged)) : Result();
  const Dim rest = merged.size(cut) / factor;
  return x.moved(
      unflatten(merged, cut, b.dice.chance(0.5) ? Shape{rest, factor} : Shape{factor, rest}));
}

Result repeated(Builder& b, const Value& x) {
  const int64_t limit = room(b, x.tensor.shape());
  if (x.tensor.dim() >= 4 || limit < 3) return {};
  const int axis = b.dice.below(x.tensor.dim() + 1);
  if (axis < x.tensor.dim() && b.dice.chance(0.3))
    return x.moved(repeat_interleave(x.tensor, b.dice.between(2, 3), axis));
  const Tensor thin = unsqueeze(x.tensor, axis);
  return x.moved(expand(thin, with_size(thin.shape(), axis, b.size(limit))));
}

Result padded(Builder& b, const Value& x) {
  const int axis = some_axis(b, x);
  const Dim extent = x.tensor.size(axis);
  if (room(b, with_size(x.tensor.shape(), axis, extent + 6)) < 1) return {};
  std::vector<Dim> widths(2 * static_cast<size_t>(x.tensor.dim() - axis));
  widths.end()[-2] = b.dice.between(never_empty(extent) ? -1 : 0, 3);
  widths.end()[-1] = b.dice.between(0, 3);
  return either(pad(x.tensor, widths, b.dice.pick({0, 0, 1})), x, {{}, 1, 1});
}

Result windows(Builder& b, const Value& x) {
  const int axis = some_axis(b, x);
  const int64_t size = b.dice.between(2, 4);
  if (x.tensor.dim() >= 4 || x.tensor.size(axis).min() < size || room(b, x.tensor.shape()) < size)
    return {};
  return x.moved(unfold(x.tensor, axis, size, b.dice.between(1, 3)));
}

Result joined(Builder& b, const Value& x) {
  const int axis = some_axis(b, x);
  const Shape shape = x.tensor.shape();
  const int64_t limit = room(b, with_size(shape, axis, 1)) - b.largest(shape[axis]);
  if (limit < 1) return {};
  const bool alike = limit >= b.largest(shape[axis]) && b.dice.chance(0.4);
  const Value y = b.other(alike ? shape : with_size(shape, axis, b.size(limit)), x.type());
  return either(cat({x.tensor, y.tensor}, axis), x, y);
}

// Elementwise ops.

/// Rounds to 8 bits, and takes the greater of that and an input of the same type.
Result through_bytes(Builder& b, const Value& x) {
  const DType type = b.dice.pick({DType::E4M3, DType::E5M2});
  const Tensor other = b.fresh(x.tensor.shape(), type).tensor;
  return Value{to(maximum(to(tamed(x).tensor, type), other), x.type()), 4};
}

Result cast(Builder& b, const Value& x) {
  const DType type = b.any_type();
  if (type == x.type() && is_float(type) && tamed(x).exact()) return through_bytes(b, x);
  if (type == x.type() || (!x.exact() && !is_float(type))) return {};
  return converted(x, type);
}

/// Brings in the bits of an input: a computed float may have either zero, and more digits.
Result reinterpreted(Builder& b, const Value& x) {
  using enum DType;
  if (!is_integer(x.type())) return {};
  const size_t bytes = size_of(x.type());
  const DType type = bytes == 1   ? I8
                     : bytes == 2 ? b.dice.pick({F16, BF16})
                     : bytes == 4 ? F32
                                  : F64;
  return computed(x.tensor ^ bitcast(b.fresh(x.tensor.shape(), type).tensor, x.type()), 0, 1);
}

Result function(Builder& b, const Value& given) {
  const Value x = as_float(b, given);
  const Tensor& t = x.tensor;
  const int form = b.dice.below(14);
  if (form == 0) return x.moved(relu(t));
  if (form == 1) return x.moved(abs(t));
  if (form == 2) return x.moved(-t);
  if (form == 3) return computed(t * t, x.bound * x.bound, x.grid * x.grid);
  if (form == 4) return Value{exp(t), std::exp(x.bound)};
  if (form == 5) return Value{b.dice.chance(0.5) ? silu(t) : gelu(t, "tanh"), x.bound};
  using Function = Tensor (*)(const Tensor&);
  if (form < 10) return Value{b.dice.pick<Function>({sin, cos, tanh, sigmoid})(t), 1};
  return Value{b.dice.pick<Function>({log, log2, sqrt, rsqrt, reciprocal})(t * t + 1), 5};
}

Result arithmetic(Builder& b, const Value& given) {
  if (given.type() == DType::Bool) return {};
  const Value x = tamed(given);
  Value y;
  if (b.dice.chance(0.15)) {
    y = computed(full_like(x.tensor, b.dice.between(1, 3)), 3, 1);
  } else if (x.tensor.dim() > 0 && b.dice.chance(0.1)) {
    const Dim extent = x.tensor.size(-1);
    y = tamed(computed(arange(b.graph(), extent, x.type()), b.largest(extent) + 1, 1));
  } else {
    y = b.partner(x.tensor.shape(), x.type());
  }
  const int form = b.dice.below(9);
  if (form < 2) return added(x.tensor + y.tensor, x, y);
  if (form == 2) return added(x.tensor - y.tensor, x, y);
  if (form == 3) return either(maximum(x.tensor, y.tensor), x, y);
  if (form == 4) return either(minimum(x.tensor, y.tensor), x, y);
  if (form == 5 && is_float(x.type())) return Value{x.tensor / (abs(y.tensor) + 1), x.bound};
  return computed(x.tensor * y.tensor, x.bound * y.bound, x.grid * y.grid);
}

Result bitwise(Builder& b, const Value& x) {
  if (is_float(x.type())) return {};
  const Tensor y = b.partner(x.tensor.shape(), x.type()).tensor;
  using Function = Tensor (*)(const TensorLike&, const TensorLike&);
  const Function function = x.type() == DType::Bool || b.dice.chance(0.3)
                                ? b.dice.pick<Function>({operator&, operator|, operator^ })
                                : b.dice.pick<Function>({operator<<, operator>>, floor_divide,
                                                         remainder, fmod});
  // A run refuses a divisor of zero.
  const bool divides = function == Function{floor_divide} || function == Function{remainder} ||
                       function == Function{fmod};
  return computed(function(x.tensor, divides ? where(y == 0, 1, y) : y), 0, 1);
}

Result rounded(Builder& b, const Value& given) {
  const Value x = tamed(given);
  if (!is_float(x.type()) || !x.exact()) return {};
  if (b.dice.chance(0.25)) return computed(fmod(x.tensor, 1.5), 1.5, std::min(x.grid, 0.5));
  using Function = Tensor (*)(const Tensor&);
  return Value{b.dice.pick<Function>({floor, ceil, round})(x.tensor), 4, 1};
}

Result compared(Builder& b, const Value& x) {
  if (!x.exact()) return {};
  const Value y = b.partner(x.tensor.shape(), x.type());
  if (!y.exact()) return {};
  using Function = Tensor (*)(const TensorLike&, const TensorLike&);
  const Tensor holds = b.dice.pick<Function>({operator<, operator>=, operator==, operator!= })(
      x.tensor, y.tensor);
  if (b.dice.chance(0.3)) return Value{holds, 1, 1};
  const Value z = b.partner(x.tensor.shape(), b.any_type());
  return z.moved(where(holds, z.tensor, zeros_like(z.tensor)));
}

Result selected(Builder& b, const Value& x) {
  const Tensor mask = some_mask(b, x.tensor.shape());
  const Value y = b.partner(x.tensor.shape(), x.type());
  return either(where(mask, x.tensor, y.tensor), x, y);
}

// Folds.

Result reduced(Builder& b, const Value& given) {
  const Value x = tamed(given);
  std::vector<int> axes = {some_axis(b, x)};
  Dim count = x.tensor.size(axes[0]);
  if (axes[0] > 0 && b.dice.chance(0.2)) {
    axes.insert(axes.begin(), b.dice.below(axes[0]));
    count = count * x.tensor.size(axes[0]);
  }
  const bool keepdim = b.dice.chance(0.4);
  const int form = b.dice.below(8);
  if (form < 3 || !never_empty(count)) return summed(b, sum(x.tensor, axes, keepdim), x, count);
  if (form == 3) return x.moved(amax(x.tensor, axes, keepdim));
  if (form == 4) return x.moved(amin(x.tensor, axes, keepdim));
  if (form == 5 && is_float(x.type())) return Value{mean(x.tensor, axes, keepdim), x.bound};
  if (!x.exact()) return {};
  const auto position = b.dice.chance(0.7) ? argmax : argmin;
  return Value{position(x.tensor, axes.back(), keepdim), static_cast<double>(b.largest(count)), 1};
}

Result masked_fold(Builder& b, const Value& given) {
  const Value x = as_float(b, given);
  const Tensor mask = some_mask(b, x.tensor.shape());
  const int axis = b.dice.chance(0.8) ? x.tensor.dim() - 1 : some_axis(b, x);
  if (b.dice.chance(0.5))
    return summed(b, sum(where(mask, x.tensor, 0), axis), x, x.tensor.size(axis));
  // Unlike amax, the primitive takes an axis that may be empty.
  const Tensor greatest = ops::reduce(Op::Max, where(mask, x.tensor, -INFINITY), {axis}, false);
  return either(maximum(greatest, -4), x, {{}, 4, 1});
}

/// Folds that need the result of another fold.
Result normalised(Builder& b, const Value& given) {
  const Value x = as_float(b, given);
  const Tensor& t = x.tensor;
  const int axis = some_axis(b, x);
  const int form = b.dice.below(9);
  if (form < 2) return Value{softmax(t, axis), 1};
  if (form == 2) return Value{log_softmax(t, axis), 20};
  if (!never_empty(t.size(axis)) || !never_empty(t.size(-1))) return {};
  const double spread = std::sqrt(static_cast<double>(b.largest(t.size(-1))));
  if (form == 3) return Value{logsumexp(t, axis), 16};
  if (form == 4) return Value{var(t, axis, 0, b.dice.chance(0.5)), x.bound * x.bound};
  if (form == 5) return Value{rms_norm(t, {t.size(-1)}, {}, 0.01), spread};
  if (form == 6) return Value{layer_norm(t, {t.size(-1)}, {}, {}, 0.01), spread};
  if (form == 7) return Value{mean(pow(t - mean(t, axis, true), 3), axis), 512};
  if (t.dim() != 2 || !never_empty(t.size(1))) return {};
  return Value{cross_entropy(t, b.indices({t.size(0)}, t.size(1)), "none"), 20};
}

Result scanned(Builder& b, const Value& given) {
  const Value x = tamed(given);
  const Tensor& t = x.tensor;
  const int axis = some_axis(b, x);
  const int form = b.dice.below(4);
  if (form == 0) {
    return x.moved(add_node(b.graph(), primitive::Scan{Op::Max, axis}, x.type(), t.shape(), {t}));
  }
  if (form == 1) return computed(cumprod(is_float(x.type()) ? cos(t * 0.125) : t, axis), 1, 0);
  return summed(b, cumsum(t, axis), x, t.size(axis));
}

Result multiplied(Builder& b, const Value& given) {
  const Value x = given.type() == DType::Bool ? as_float(b, given) : tamed(given);
  const Shape shape = x.tensor.shape();
  const Dim& depth = shape.back();
  if (b.largest(depth) > 2048) return {};
  const int64_t limit = std::min(room(b, shape, Builder::max_terms),
                                 room(b, with_size(shape, x.tensor.dim() - 1, 1)));
  Shape right = {depth, b.size(limit)};
  if (shape.size() > 2 && b.dice.chance(0.5)) right.insert(right.begin(), shape.end()[-3]);
  Value y;
  if (is_float(x.type()) && right.size() == 2 && depth % 8 == 0 && b.dice.chance(0.3)) {
    // Small integers with a scale for each block.
    const Dim block = depth % 32 == 0 ? 32 : 8;
    const Value steps = converted(b.fresh({right[1], depth / block, block}, DType::I8), x.type());
    const Value scales = b.fresh({right[1], depth / block, 1}, x.type());
    y = tamed(computed(transpose(flatten(steps.tensor * scales.tensor, 1), 0, 1),
                       steps.bound * scales.bound, steps.grid * scales.grid));
  } else {
    y = b.other(right, x.type());
  }
  return summed(b, matmul(x.tensor, y.tensor), {{}, x.bound * y.bound, x.grid * y.grid}, depth);
}

Result attended(Builder& b, const Value& given) {
  if (given.tensor.dim() < 2 || !never_empty(given.tensor.size(-1))) return {};
  const Value query = as_float(b, given);
  Shape shape = query.tensor.shape();
  const int last = query.tensor.dim() - 1;
  if (b.largest(shape[last]) > 128) return {};
  const Dim keys = b.size(room(b, shape, Builder::max_terms / 2));
  const Shape scores = with_size(shape, last, keys);
  if (last > 1 && shape[last - 2] % 2 == 0 && b.dice.chance(0.5))
    shape[last - 2] = shape[last - 2] / 2;
  shape[last - 1] = keys;
  const Value key = b.other(shape, query.type());
  const Value value = b.other(shape, query.type());
  AttentionOptions options{.is_causal = b.dice.chance(0.3), .scale = 0.125};
  if (b.dice.chance(0.4)) options.mask = some_mask(b, scores);
  return Value{scaled_dot_product_attention(query.tensor, key.tensor, value.tensor, options),
               value.bound};
}

// Indexing and state.

Result gathered(Builder& b, const Value& x) {
  const int axis = some_axis(b, x);
  const Shape shape = x.tensor.shape();
  if (!never_empty(shape[axis])) return {};
  const Dim count = b.size(room(b, with_size(shape, axis, 1)));
  if (b.dice.chance(0.5))
    return x.moved(index_select(x.tensor, axis, b.indices({count}, shape[axis])));
  return x.moved(gather(x.tensor, axis, b.indices(with_size(shape, axis, count), shape[axis])));
}

/// Writes `source` into `base`, whose shape differs only along `axis`.
Value write_into(Builder& b, const Value& base, int axis, Value source) {
  const Dim limit = base.tensor.size(axis);
  const int form = b.dice.below(5);
  if (form < 2) {
    const Tensor places = b.indices({source.tensor.size(axis)}, limit);
    return either(index_copy(base.tensor, axis, places, source.tensor), base, source);
  }
  // The indices need not cover the other axes.
  if (axis > 0 && b.dice.chance(0.2)) source.tensor = slice(source.tensor, 0, 0, 2);
  const Tensor places = b.indices(source.tensor.shape(), limit);
  if (form == 2) return either(scatter(base.tensor, axis, places, source.tensor), base, source);
  const Tensor total = scatter_add(base.tensor, axis, places, source.tensor);
  return added(total, base, summed(b, total, source, places.size(axis)));
}

Result scattered(Builder& b, const Value& given) {
  const Value x = tamed(given);
  const int axis = some_axis(b, x);
  const Shape shape = x.tensor.shape();
  const Dim extent = b.size(room(b, with_size(shape, axis, 1)));
  const bool is_base = b.dice.chance(0.5);
  if (!never_empty(is_base ? shape[axis] : extent)) return {};
  const Value y = b.other(with_size(shape, axis, extent), x.type());
  return is_base ? write_into(b, x, axis, y) : write_into(b, y, axis, x);
}

Result remembered(Builder& b, const Value& given) {
  const Value x = tamed(given);
  Shape shape = x.tensor.shape();
  const int axis = some_axis(b, x);
  const bool scatters = b.dice.chance(0.7);
  if (scatters) shape[axis] = b.size(room(b, with_size(shape, axis, 1)));
  if (!numel(shape).constant() || !never_empty(numel(shape))) return {};
  const Value old = b.state(shape, x.type());
  // A flip reads other elements than it writes, so it cannot be done in place.
  const Tensor read = b.dice.chance(0.5) || scatters ? old.tensor : flip(old.tensor, axis);
  Value next = scatters ? write_into(b, old, axis, x) : added(read + x.tensor, old, x);
  if (scatters && b.dice.chance(0.2)) next = write_into(b, next, axis, x);
  b.graph().update(old.tensor, next.tensor);
  if (b.dice.chance(0.3)) b.keep(old);
  return next;
}

struct Choice {
  Result (*apply)(Builder&, const Value&);
  int weight;
  bool needs_axis;
};

constexpr Choice choices[] = {
    {permuted, 5, true},  {sliced, 5, true},       {reshaped, 7, true},
    {repeated, 4, false}, {padded, 3, true},       {windows, 4, true},
    {joined, 3, true},    {cast, 7, false},        {reinterpreted, 3, false},
    {function, 7, false}, {arithmetic, 14, false}, {bitwise, 10, false},
    {rounded, 3, false},  {compared, 4, false},    {selected, 3, false},
    {reduced, 9, true},   {masked_fold, 3, true},  {normalised, 7, true},
    {scanned, 3, true},   {multiplied, 9, true},   {attended, 3, true},
    {gathered, 4, true},  {scattered, 3, true},    {remembered, 4, true},
};

}  // namespace

std::optional<RandomValue> random_op(RandomBuilder& builder, const RandomValue& x) {
  int total = 0;
  for (const Choice& choice : choices) total += choice.weight;
  const Choice* choice = choices;
  for (int rest = builder.dice.below(total); rest >= choice->weight; choice++)
    rest -= choice->weight;
  if (choice->needs_axis && x.tensor.dim() == 0) return {};
  return choice->apply(builder, x);
}
