// What the examples of the search share: made-up inputs, the speed as it rises, and a check.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <snell/snell.hpp>

/// The command line is [DEVICE [SECONDS]].
struct Demonstration {
  Demonstration(int argc, char** argv)
      : device(argc > 1 ? argv[1] : "auto"),
        seconds(argc > 2 ? std::strtod(argv[2], nullptr) : 20) {}

  bool on_gpu() const { return device.name() != "cpu"; }
  snell::DType type() const { return on_gpu() ? snell::DType::BF16 : snell::DType::F32; }

  snell::Buffer random(const std::vector<int64_t>& shape) {
    std::vector<double> values(snell::Buffer(snell::DType::U8, shape).numel());
    for (double& value : values) value = std::normal_distribution<>()(generator);
    return snell::Buffer::from_doubles(type(), shape, values).to(device);
  }

  /// Prints the speed whenever it rises, and then the winner with the rules that derived it.
  snell::Program search(const snell::Graph& graph, double operations,
                        const snell::Steering& steering = {}) const {
    double shown = INFINITY;
    const auto show = [&](const snell::SearchProgress& now) {
      if (now.best_seconds == 0 || now.best_seconds > 0.995 * shown) return true;
      if (std::isinf(shown))
        std::printf("first plan                      %8.3f TFLOP/s\n",
                    operations / now.first_seconds / 1e12);
      shown = now.best_seconds;
      std::printf("%5.1f s, %2d plans, %4d kernels %8.3f TFLOP/s\n", now.elapsed_seconds, now.plans,
                  now.measured, operations / shown / 1e12);
      return true;
    };
    snell::Program program =
        snell::compile(graph, {.search = std::chrono::duration<double>(seconds),
                               .device = device,
                               .libraries = false,
                               .on_progress = show,
                               .steering = steering});
    std::printf("\n%s", program.report().str().c_str());
    return program;
  }

  /// Compares the output "y" with the interpreter's, and returns the exit status.
  int check(const snell::Graph& graph, const snell::Program& program,
            const snell::Buffers& inputs) const {
    const std::vector<double> ours = program.run(inputs).at("y").to_doubles();
    const std::vector<double> exact = snell::interpret(graph, inputs).at("y").to_doubles();
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < exact.size(); i++) {
      error = std::hypot(error, ours[i] - exact[i]);
      size = std::hypot(size, exact[i]);
    }
    std::printf("On a small input it is within %.1e of the interpreter.\n", error / size);
    return error < size * (on_gpu() ? 2e-2 : 1e-5) ? EXIT_SUCCESS : EXIT_FAILURE;
  }

  snell::Device device;
  double seconds;
  std::mt19937 generator{1};
};
