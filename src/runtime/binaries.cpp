// A file is a tag, the hash of the binary, and the binary. Any other file is built again.
#include "runtime/binaries.hpp"

#include <atomic>
#include <fstream>
#include <future>
#include <random>

#include "graph/base.hpp"
#include "runtime/system.hpp"
#include "snell/cache.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

std::string header(std::string_view binary) {
  return fmt::format("snell kernel 1 {:016x}\n", hash_text(binary));
}

fs::path path_of(const Backend& backend, const std::string& source) {
  return binaries_folder() /
         (hex(hash_text(backend.compiler() + backend.target().prelude)) + hex(hash_text(source)));
}

}  // namespace

fs::path cache::directory() {
  if (const std::string own = environment("SNELL_CACHE_DIR"); !own.empty()) return own;
  if (const std::string shared = environment("XDG_CACHE_HOME"); !shared.empty())
    return fs::path(shared) / "snell";
  return fs::path(environment("HOME")) / ".cache" / "snell";
}

fs::path binaries_folder() { return cache::directory() / "kernels"; }

void warn_about_cache(const std::string& reason) {
  static std::atomic<Hash> last_folder = 0;
  const std::string folder = cache::directory();
  if (last_folder.exchange(hash_text(folder)) != hash_text(folder))
    warn(fmt::format("the cache in {} is not fully usable: {}", folder, reason));
}

std::optional<std::string> find_binary(const Backend& backend, const std::string& source) {
  const std::string content = read_file(path_of(backend, source)).value_or("");
  std::string binary = content.substr(content.find('\n') + 1);
  return content.starts_with(header(binary)) ? std::optional(std::move(binary)) : std::nullopt;
}

void keep_binary(const Backend& backend, const std::string& source, const std::string& binary) {
  const fs::path path = path_of(backend, source);
  const fs::path partial = fmt::format("{}.{}", path.string(), std::random_device()());
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!error &&
      !(std::ofstream(partial, std::ios::binary) << header(binary) << binary << std::flush))
    error.assign(errno, std::generic_category());
  if (!error) fs::rename(partial, path, error);
  if (!error) return;
  warn_about_cache(error.message());
  fs::remove(partial, error);
}

std::vector<std::string> get_binaries(const Backend& backend,
                                      const std::vector<std::string>& sources) {
  std::vector<std::string> binaries(sources.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < sources.size(); i = next++) {
      const auto found = find_binary(backend, sources[i]);
      binaries[i] = found ? *found : backend.compile(sources[i]);
      if (!found) keep_binary(backend, sources[i], binaries[i]);
    }
  };
  std::vector<std::future<void>> threads(std::min<size_t>(host_cores(), sources.size()));
  for (std::future<void>& thread : threads) thread = std::async(std::launch::async, work);
  for (std::future<void>& thread : threads) thread.get();
  return binaries;
}

}  // namespace snell
