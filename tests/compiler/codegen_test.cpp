// Terms that are legal, but that graphs reach too seldom for random ones to cover.
#include <gtest/gtest.h>

#include "codegen/source.hpp"
#include "devices.hpp"
#include "random_schedules.hpp"
#include "runtime/binaries.hpp"
#include "snell/buffer.hpp"

namespace snell {
namespace {

/// The one f32 that `value` gives, when parameter 1 holds `x` and its fold has these digits.
float run(const Term& value, const std::vector<float>& x, const Digits& digits,
          const Device& device) {
  Backend& backend = *device.backend();
  const Nest nest(Form{{{DType::F32, {}}, {DType::F32, {std::ssize(x)}}},
                       {group({store(0, {0}, value, number(DType::Bool, 1))})}},
                  0);
  const Source source = generate({part_with(nest, digits, backend.target())}, 2, backend.target());
  const Buffer result(DType::F32, {}, device);
  const Buffer input = Buffer(x, {std::ssize(x)}).to(device);
  const Call call{
      backend.load(get_binaries(backend, {source.text})[0]),
      source.grid({}),
      {reinterpret_cast<uintptr_t>(result.data()), reinterpret_cast<uintptr_t>(input.data())}};
  backend.record({call})->run();
  return result.values<float>()[0];
}

TEST(Codegen, MembersThatAreAlikeEachCountAnElementOnce) {
  const Expr axis = make_axis(0, 4);
  const Term total = member(Op::Add, load(1, DType::F32, {axis}));
  const Term both = close(Loop(axis, {total, total}));
  const Term product = map(Op::Mul, {pick(both, 0), pick(both, 1)});
  for (const Device& device : test_devices()) {
    for (const Digits& digits : {Digits(), Digits{.registers = 4}})
      EXPECT_EQ(run(product, {1, 2, 3, 4}, digits, device), 100) << device.name();
  }
}

}  // namespace
}  // namespace snell
