// snell-worker DEVICE THREADS: builds and times the candidates that a search sends it.
#include "search/worker.hpp"

#include <iostream>

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "snell-worker is started by Snell's search, and is of no use on its own\n";
    return 2;
  }
  try {
    snell::serve_requests(snell::Device(arguments[1], std::stoi(arguments[2])));
  } catch (const std::exception& error) {
    std::cerr << "snell-worker: " << error.what() << "\n";
    return 1;
  }
}
