// When preloaded, makes writing to any file in the cache fail as it does on a full disk.
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>

namespace {

namespace fs = std::filesystem;

template <class... Arguments>
ssize_t unless_in_cache(long call, int descriptor, Arguments... arguments) {
  std::error_code ignored;
  const std::string cache = fs::weakly_canonical(std::getenv("SNELL_CACHE_DIR"), ignored);
  const std::string file = fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
  if (!file.starts_with(cache + "/")) return syscall(call, descriptor, arguments...);
  errno = ENOSPC;
  return -1;
}

}  // namespace

ssize_t write(int descriptor, const void* data, size_t bytes) {
  return unless_in_cache(SYS_write, descriptor, data, bytes);
}

ssize_t writev(int descriptor, const iovec* parts, int count) {
  return unless_in_cache(SYS_writev, descriptor, parts, count);
}

ssize_t pwrite64(int descriptor, const void* data, size_t bytes, off64_t offset) {
  return unless_in_cache(SYS_pwrite64, descriptor, data, bytes, offset);
}
