// Stands in for the NVIDIA driver and for NVRTC, as far as opening a device goes. $MOCK_NVIDIA
// describes the machine: "DRIVER_VERSION GPUS CAPABILITY NVRTC_MAJOR". A copy of this library
// that lies beside a file "version" is the NVRTC that it describes: "MAJOR MINOR
// NEWEST_CAPABILITY".
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace {

struct Machine {
  Machine() {
    std::istringstream(std::getenv("MOCK_NVIDIA")) >> driver >> gpus >> capability >> nvrtc;
  }
  int driver = 0, gpus = 0, capability = 0, nvrtc = 0;
};

struct Compiler {
  Compiler() {
    static const char here = 0;
    Dl_info library{};
    dladdr(&here, &library);
    std::ifstream file(std::filesystem::path(library.dli_fname).replace_filename("version"));
    if (!(file >> major >> minor >> capability)) major = Machine().nvrtc;
  }
  int major = 0, minor = 0, capability = 90;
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
  return answer(major, Compiler().major) + answer(minor, Compiler().minor);
}
int nvrtcGetNumSupportedArchs(int* count) { return answer(count, 2); }
int nvrtcGetSupportedArchs(int* capabilities) {
  return answer(capabilities, 80) + answer(capabilities + 1, Compiler().capability);
}
}
