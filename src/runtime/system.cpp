#include "runtime/system.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <link.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstring>
#include <fstream>
#include <set>
#include <sstream>

#include "graph/base.hpp"
#include "runtime/backend.hpp"
#include "runtime/cgroup.hpp"

namespace snell {
namespace {

/// What follows "key...:" in a file of /proc.
std::string field(const char* path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t start = line.find_first_not_of(" \t", line.find(':') + 1);
    if (line.starts_with(key) && start != std::string::npos) return line.substr(start);
  }
  return "";
}

}  // namespace

std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return access(name.c_str(), X_OK) == 0 ? name : "";
  const char* path = std::getenv("PATH");
  std::istringstream folders(path ? path : "/usr/local/bin:/usr/bin:/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string candidate = fmt::format("{}/{}", folder, name);
    if (access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return "";
}

std::vector<std::string> find_files(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

void* open_library(const std::string& name) { return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL); }
void close_library(void* library) { dlclose(library); }
void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

std::optional<std::string> read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream content;
  content << file.rdbuf();
  return content.str();
}

size_t host_free_bytes() {
  const size_t kilobytes =
      std::strtoull(field("/proc/meminfo", "MemAvailable").c_str(), nullptr, 10);
  const size_t on_host =
      kilobytes > 0 ? kilobytes * 1024
                    : static_cast<size_t>(sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return std::min(on_host, cgroup_free_bytes().value_or(on_host));
}

std::shared_ptr<void> allocate_host(size_t bytes) {
  constexpr size_t alignment = 64;
  constexpr size_t large = size_t{1} << 20;
  const auto out_of_memory = [&] {
    return OutOfMemory(fmt::format("out of memory on the host: {} bytes are needed and {} are free",
                                   bytes, host_free_bytes()));
  };
  if (bytes < large) {
    const size_t padded = (bytes / alignment + 1) * alignment;
    void* memory = std::aligned_alloc(alignment, padded);
    if (!memory) throw out_of_memory();
    return {std::memset(memory, 0, padded), std::free};
  }
  // Linux would overcommit, and then kill the process when the memory is first used.
  if (bytes > 64 * large && bytes > host_free_bytes()) throw out_of_memory();
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw out_of_memory();
  return {memory, [bytes](void* start) { munmap(start, bytes); }};
}

int host_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 1;
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto siblings =
        read_file(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    cores.insert(siblings.value_or(std::to_string(cpu)));
  }
  // Keep within a container's CPU quota: threads that spin beyond it would be throttled.
  const int count = static_cast<int>(cores.size());
  return std::min(count, static_cast<int>(std::ceil(cgroup_cores().value_or(count))));
}

std::string host_model() {
  const std::string name = field("/proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

std::string host_features() {
  static const std::string features =
      field("/proc/cpuinfo", "flags") + field("/proc/cpuinfo", "Features");
  return features;
}

std::filesystem::path own_executable() {
  std::error_code ignored;
  Dl_info info{};
  link_map* module = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_executable), &info, reinterpret_cast<void**>(&module),
          RTLD_DL_LINKMAP);
  return std::filesystem::canonical(module && *module->l_name ? module->l_name : "/proc/self/exe",
                                    ignored);
}

MemoryFile::MemoryFile(const std::string& content)
    : descriptor_(memfd_create("snell", MFD_CLOEXEC)) {
  if (descriptor_ >= 0 && write(descriptor_, content.data(), content.size()) == std::ssize(content))
    return;
  const std::string reason = std::strerror(errno);
  ::close(descriptor_);
  fail("cannot make a file in memory: {}", reason);
}

MemoryFile::~MemoryFile() { ::close(descriptor_); }

std::string MemoryFile::path() const {
  return fmt::format("/proc/{}/fd/{}", getpid(), descriptor_);
}

std::shared_ptr<void> load_code(const std::string& library, const char* symbol) {
  const MemoryFile file(library);
  // The loader tells libraries apart by path, and descriptors are reused. Spelling the content's
  // hash in redundant slashes makes the path unique without holding the descriptor open.
  std::string path = file.path();
  const Hash content = hash_text(library);
  for (int bit = 0; bit < 64; bit++) path.insert(0, content >> bit & 1 ? "/." : "//.");
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) fail("cannot load a compiled kernel: {}", dlerror());
  const std::shared_ptr<void> owner(handle, dlclose);
  void* address = dlsym(handle, symbol);
  if (!address) fail("a compiled kernel lacks its entry point");
  return {owner, address};
}

Process::Process(const std::vector<std::string>& command, Role role) {
  const std::string program = find_program(command.at(0));
  if (program.empty()) fail("cannot find the program {}", command[0]);
  std::vector<char*> arguments;
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    fail("cannot start {}: {}", program, std::strerror(errno));
  const sigset_t no_signals{};
  // vfork copies no page tables, which matters beside gigabytes of weights.
  const pid_t pid = vfork();
  if (pid == 0) {
    std::signal(SIGTERM, SIG_DFL);
    sigprocmask(SIG_SETMASK, &no_signals, nullptr);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (role == Role::Worker) setpgid(0, 0);
    dup2(ends[1], STDIN_FILENO);
    dup2(ends[1], STDOUT_FILENO);
    if (role == Role::Tool) dup2(ends[1], STDERR_FILENO);
    execv(program.c_str(), arguments.data());
    _exit(127);
  }
  ::close(ends[1]);
  if (pid < 0) {
    ::close(ends[0]);
    fail("cannot start {}: {}", program, std::strerror(errno));
  }
  pid_ = pid;
  socket_ = ends[0];
}

Process::~Process() {
  ::close(socket_);
  if (pid_ <= 0) return;
  kill(-pid_, SIGTERM);  // A compiler then removes its temporary files.
  kill(pid_, SIGKILL);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void end_tools_with_this_process() {
  std::signal(SIGTERM, [](int) {
    kill(-getpid(), SIGTERM);
    _exit(128 + SIGTERM);
  });
}

bool Process::send(const std::string& bytes) {
  for (size_t sent = 0; sent < bytes.size();) {
    const ssize_t count = ::send(socket_, bytes.data() + sent, bytes.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    sent += std::max<ssize_t>(count, 0);
  }
  return true;
}

bool Process::receive(std::string& bytes, int milliseconds) {
  pollfd waiting{socket_, POLLIN, 0};
  for (; poll(&waiting, 1, milliseconds) > 0; milliseconds = 0) {
    char chunk[1 << 16];
    const ssize_t count = read(socket_, chunk, sizeof(chunk));
    if (count <= 0) return count < 0 && errno == EINTR;
    bytes.append(chunk, count);
  }
  return true;
}

int Process::finish(std::string& output) {
  shutdown(socket_, SHUT_WR);
  while (receive(output, -1)) {
  }
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = -1;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace snell
