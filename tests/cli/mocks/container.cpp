// When preloaded, shows the folder $MOCK_CGROUP in place of /sys/fs/cgroup to C++ streams.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

FILE* fopen64(const char* name, const char* mode) {
  const std::string groups = "/sys/fs/cgroup";
  std::string path = name;
  if (path.starts_with(groups)) path.replace(0, groups.size(), std::getenv("MOCK_CGROUP"));
  return reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"))(path.c_str(), mode);
}
