// A mistake is reported where it is made, with the op and the shapes.
#include <gtest/gtest.h>

#include "expectations.hpp"

using namespace snell;
using enum DType;

namespace {

struct Mistakes : ::testing::Test {
  Graph graph;
  Dim rows = graph.symbol("rows", 0, 9);
  Tensor x = graph.input("x", {8, 64}), w = graph.input("w", {32, 10});
  Tensor ragged = graph.input("ragged", {rows, 64});
  Tensor ids = graph.input("ids", {8}, I32), flags = graph.input("flags", {8}, Bool);
};

TEST_F(Mistakes, InShapes) {
  EXPECT_REFUSED(matmul(x, w), "matmul: cannot contract [8, 64] with [32, 10]: 64 ≠ 32");
  EXPECT_REFUSED(linear(x, w), "linear: cannot contract [8, 64] with [32, 10]: 64 ≠ 10");
  EXPECT_REFUSED(linear(x, x, sum(w, 0)), "linear: the bias must be [8], not [10]");
  EXPECT_REFUSED(x + w, "add: cannot broadcast [8, 64] with [32, 10]");
  EXPECT_REFUSED(where(flags, x, 0), "where: cannot broadcast [8] with [8, 64]");
  EXPECT_REFUSED(sum(x, 2), "sum: [8, 64] has no axis 2");
  EXPECT_REFUSED(mean(x, {1, -1}), "mean: axis 1 of [8, 64] is given twice");
  EXPECT_REFUSED(softmax(x, -3), "softmax: [8, 64] has no axis -3");
  EXPECT_REFUSED(reshape(x, {-1, 5}), "reshape: cannot arrange [8, 64] as [-1, 5]");
  EXPECT_REFUSED(reshape(x, {-1, -1}), "reshape: cannot arrange [8, 64] as [-1, -1]");
  EXPECT_REFUSED(permute(x, {0}), "permute: [0] is not an order of the axes of [8, 64]");
  EXPECT_REFUSED(expand(x, {4, 64}), "expand: cannot broadcast [8, 64] to [4, 64]");
  EXPECT_REFUSED(slice(x, 0, 0, 4, 0), "slice: the step through [8, 64] is 0");
  EXPECT_REFUSED(pad(x, {1}), "pad: cannot pad [8, 64] by [1]");
  EXPECT_REFUSED(cat({x, w}), "cat: cannot join [8, 64] and [32, 10] along axis 0");
  EXPECT_REFUSED(stack({x, w}), "stack: [8, 64] and [32, 10] must have the same shape");
  EXPECT_REFUSED(tril(ids), "tril: needs two axes or more, not [8]");
  EXPECT_REFUSED(gather(x, 0, ids), "gather: an index of shape [8] does not fit [8, 64]");
  EXPECT_REFUSED(index_copy(x, 0, ids, w),
                 "index_copy: the source for [8, 64] must be [8, 64], not [32, 10]");
  EXPECT_REFUSED(layer_norm(x, {8}), "layer_norm: [8] are not the last axes of [8, 64]");
  EXPECT_REFUSED(cross_entropy(w, ids),
                 "cross_entropy: the target for [32, 10] must be [32], not [8]");
  EXPECT_REFUSED(scaled_dot_product_attention(x, x, w),
                 "scaled_dot_product_attention: the query [8, 64], key [8, 64] and value [32, 10] "
                 "do not match");
  EXPECT_REFUSED(topk(x, 9, 0), "topk: axis 0 of [8, 64] may not have 9 elements");
  EXPECT_REFUSED(einsum("ij,jk", {x, w}),
                 "einsum: \"ij,jk\" does not suit [8, 64], [32, 10]: 64 ≠ 32");
  EXPECT_REFUSED(einsum("ij->k", {x}),
                 "einsum: \"ij->k\" does not suit [8, 64]: the result cannot have the label k");
  EXPECT_REFUSED(max_pool(x, {9, 1}),
                 "max_pool: a window of 9 with padding 0 does not suit axis 0 of [8, 64]");
  EXPECT_REFUSED(group_norm(x, 5),
                 "group_norm: cannot divide the channels of [8, 64] into 5 groups");
  EXPECT_REFUSED(as_strided(x, {9}, {64}),
                 "as_strided: [9] with strides [64] from 0 may not fit in [8, 64]");
  EXPECT_REFUSED(pad(ids, {8, 0}, PadMode::Reflect),
                 "pad: axis 0 of [8] may be too short to pad by [8, 0] from its own elements");
  EXPECT_REFUSED(index_put(x, {ids}, w), "index_put: cannot broadcast [32, 10] to [8, 64]");
  EXPECT_REFUSED(zeros(graph, {-2}), "zeros: the shape [-2] can have a negative size");
}

TEST_F(Mistakes, ThatOnlySomeValuesOfASymbolWouldShow) {
  EXPECT_REFUSED(x * ragged, "mul: cannot broadcast [8, 64] with [rows, 64]");
  EXPECT_REFUSED(amax(ragged, 0), "amax: axis 0 of [rows, 64] may be empty");
  EXPECT_REFUSED(select(ragged, 0, 0), "select: 0 may be outside axis 0 of [rows, 64]");
  EXPECT_REFUSED(narrow(x, 0, 0, rows),
                 "narrow: rows elements from 0 may not fit in axis 0 of [8, 64]");
  EXPECT_REFUSED(unfold(ragged, 0, 2, 1),
                 "unfold: a window of 2 may not fit in axis 0 of [rows, 64]");
  EXPECT_REFUSED(
      split(ragged, 2),
      "split: the number of parts would vary with axis 0 of [rows, 64]; use split_with_sizes");
}

TEST_F(Mistakes, InTypes) {
  EXPECT_REFUSED(linear(x, to(x, F16)),
                 "linear: f32[8, 64] and f16[8, 64] must have the same type");
  EXPECT_REFUSED(mean(ids), "mean: needs floats, not i32[8]");
  EXPECT_REFUSED(-flags, "neg: needs numbers, not bool[8]");
  EXPECT_REFUSED(x & 1, "bitwise_and: needs integers, not f32[8, 64]");
  EXPECT_REFUSED(where(ids, 1, 0), "where: the condition must be bools, not i32[8]");
  EXPECT_REFUSED(embedding(x, w), "embedding: the ids must be integers, not f32[8, 64]");
  EXPECT_REFUSED(bitcast(x, F16), "bitcast: cannot read f32[8, 64] as f16");
  EXPECT_REFUSED(pow(ids, -1), "pow: cannot raise i32[8] to the power -1");
  EXPECT_REFUSED(ids + to(ids, U64), "add: no type holds both u64 and i32");
  EXPECT_REFUSED(full(graph, {}, 300, U8), "full: u8 cannot hold 300");
}

TEST_F(Mistakes, InTheGraph) {
  const Tensor state = graph.state("s", Buffer(F32, {8}));
  EXPECT_REFUSED(graph.input("x", {1}), "input: the name 'x' is taken");
  EXPECT_REFUSED(graph.symbol("n", 3, 2), "symbol: 'n' cannot range from 3 to 2");
  EXPECT_REFUSED(graph.update(x + 1, x), "update: the first argument is not a state or an input");
  EXPECT_REFUSED(graph.update(state, ids), "update: the state 's' is f32[8], and the value i32[8]");
  EXPECT_REFUSED(x + Graph().input("x", {8, 64}), "tensors of two different graphs are combined");
  EXPECT_REFUSED(Graph().input("x", {rows}), "the symbol rows belongs to another graph");
  EXPECT_REFUSED(exp(Tensor()), "a tensor is used before it has been given a value");
}

TEST(RunMistakes, AnIndexCannotSpillIntoTheNextRow) {
  Graph graph;
  graph.output("y", index(zeros(graph, {4, 2}), {full(graph, {}, 0), full(graph, {}, 2)}));
  EXPECT_REFUSED(interpret(graph, {}),
                 "run: a gather or a scatter was given an index out of range");
}

TEST(RunMistakes, NameTheInput) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("n", 1, 4), 2});
  graph.output("y", index_select(x, 0, full(graph, {1}, 2)));
  const auto run = [&](const char* name, DType type, int64_t rows) {
    interpret(graph, {{name, Buffer(type, {rows, 2})}});
  };
  run("x", F32, 3);
  EXPECT_REFUSED(interpret(graph, {}), "run: the input 'x' is missing");
  EXPECT_REFUSED(run("z", F32, 3), "run: there is no input 'z'; the inputs are: x");
  EXPECT_REFUSED(run("x", I8, 3), "run: the input 'x' must be f32[n, 2], not i8[3, 2]");
  EXPECT_REFUSED(run("x", F32, 5), "run: the symbol 'n' is 5, over its limit of 4");
  EXPECT_REFUSED(run("x", F32, 2), "run: a gather or a scatter was given an index out of range");
}

}  // namespace
