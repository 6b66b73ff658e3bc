#include "rule_problem.hpp"

#include <cmath>

#include "form_runner.hpp"

using namespace snell;

Dim Problem::symbol(int64_t least, int64_t typical, int64_t value) {
  const Dim size = graph.symbol(fmt::format("n{}", symbols_.size()), least,
                                dice.pick<int64_t>({8192, unbounded}), typical);
  symbols_.push_back(value);
  integers({size}, 0, 0);  // A symbol is read off an input's shape.
  return size;
}

Dim Problem::size(int64_t least) {
  const int64_t count = dice.between(least, 5);
  return dice.chance(0.25) ? symbol(least, 4, count) : count;
}

Dim Problem::any_size() { return size(dice.chance(0.2) ? 0 : 1); }

Dim Problem::length() {
  return dice.chance(0.5) ? symbol(1, 4096, dice.between(1, 19)) : dice.between(7, 19);
}

int64_t Problem::value(const Dim& size) const { return evaluate(size, symbols_); }

Tensor Problem::input(const Shape& shape, DType element, const std::function<double()>& draw) {
  std::vector<double> values(value(numel(shape)));
  for (double& x : values) x = draw();
  const std::string name = fmt::format("x{}", inputs.size());
  inputs[name] = Buffer::from_doubles(element, evaluate(shape, symbols_), values);
  return graph.input(name, shape, element);
}

Tensor Problem::reals(const Shape& shape, double centre) {
  return input(shape, type, [&] { return centre + dice.real(-2, 2); });
}

Tensor Problem::spiked(const Shape& shape, const std::vector<double>& specials) {
  const double share = dice.pick({0.0, 0.05, 0.4, 0.95});
  return input(shape, type, [&] {
    return dice.chance(share) ? specials[dice.below(std::ssize(specials))] : dice.real(-2, 2);
  });
}

Tensor Problem::integers(const Shape& shape, int64_t low, int64_t high, DType element) {
  return input(shape, element, [&] { return static_cast<double>(dice.between(low, high)); });
}

double Problem::lowest() const {
  return type == DType::F64 ? std::numeric_limits<double>::lowest()
                            : std::numeric_limits<float>::lowest();
}

namespace {

::testing::AssertionResult is_close(const Problem& problem, const Buffer& actual,
                                    const Buffer& expected) {
  const std::vector<double> got = actual.to_doubles();
  const std::vector<double> wanted = expected.to_doubles();
  for (size_t i = 0; i < wanted.size(); i++) {
    const double allowed = problem.tolerance * (1 + std::abs(wanted[i]));
    const bool agrees = std::isnan(wanted[i])
                            ? std::isnan(got[i]) || (problem.masks_hide_nans && got[i] == 0)
                        : std::isinf(wanted[i]) ? got[i] == wanted[i]
                                                : std::abs(got[i] - wanted[i]) <= allowed;
    if (!agrees)
      return ::testing::AssertionFailure() << fmt::format("[{}] {} ≠ {}", i, got[i], wanted[i]);
  }
  return ::testing::AssertionSuccess();
}

}  // namespace

void fuzz(std::string_view rule, int seeds, const std::function<Tensor(Problem&)>& build) {
  int fired = 0;
  for (int seed = 0; seed < seeds; seed++) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Problem problem(seed);
    problem.graph.output("y", build(problem));
    const Buffer expected = interpret(problem.graph, problem.inputs).at("y");
    const FormRunner runner(problem.graph);
    for (size_t choice = 0; choice < runner.choices(); choice++) {
      for (const int64_t parts : {int64_t{0}, problem.dice.between(2, 7)}) {
        ASSERT_TRUE(is_close(problem, runner.run(problem.inputs, choice, parts).at("y"), expected))
            << "in " << parts << " parts\n"
            << runner.str(choice);
      }
    }
    if (problem.one_pass) {
      EXPECT_EQ(runner.passes(*problem.one_pass), 1) << runner.str(0);
    }
    fired += runner.used(rule);
  }
  EXPECT_GE(3 * fired, seeds) << rule << " led to a form for only " << fired << " seeds";
}
