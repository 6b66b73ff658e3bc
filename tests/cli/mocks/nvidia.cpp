// Stands in for the NVIDIA driver and for NVRTC, as far as opening a device goes. $MOCK_NVIDIA
// describes the machine: "DRIVER_VERSION GPUS CAPABILITY NVRTC_MAJOR".
#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace {

struct Machine {
  Machine() {
    std::istringstream(std::getenv("MOCK_NVIDIA")) >> driver >> gpus >> capability >> nvrtc;
  }
  int driver = 0, gpus = 0, capability = 0, nvrtc = 0;
};

int answer(auto* to, auto value) {
  *to = value;
  return 0;
}

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) { return answer(version, Machine().driver); }
int cuInit(unsigned) { return Machine().gpus > 0 ? 0 : 100; }
int cuGetErrorString(int, const char** text) { return answer(text, "no device is detected"); }
int cuDeviceGetCount(int* count) { return answer(count, Machine().gpus); }
int cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "Mock GPU") < 0; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int major = 75;
  constexpr int minor = 76;
  const int capability = Machine().capability;
  return answer(value, attribute == major   ? capability / 10
                       : attribute == minor ? capability % 10
                                            : 64);
}

int nvrtcVersion(int* major, int* minor) {
  return answer(major, Machine().nvrtc) + answer(minor, 0);
}
}
