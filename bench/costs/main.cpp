#include "backends/cuda/cuda.hpp"
#include "costs.hpp"

int main(int argc, char** argv) try {
  using namespace snell;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() >= 5 && words[0] == "record") {
    record(Device(words[1]), {words.begin() + 4, words.end()}, std::stoul(words[2]),
           std::stod(words[3]));
  } else if (words.size() == 4 && words[0] == "fit" && words[1] == "h200") {
    // An H200 need not be present to fit its timings.
    fit(describe_cuda({"NVIDIA H200", 90, 132, 2048, 1.98e9, 60 << 20, 4814e9, 227 << 10}),
        words[2], words[3]);
  } else if (words.size() == 4 && words[0] == "fit") {
    fit(Device(words[1]).backend()->target(), words[2], words[3]);
  } else {
    fail(
        "usage: snell-costs record DEVICE CANDIDATES SECONDS GRAPH... > TIMINGS\n"
        "       snell-costs fit DEVICE|h200 TIMINGS src/search/weights.def");
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return EXIT_FAILURE;
}
