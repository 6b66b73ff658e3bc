// A cache file holds a tag, the binary's hash, and the binary. If they do not match, the kernel is
// built again.
#include "runtime/binaries.hpp"

#include <algorithm>
#include <atomic>
#include <fstream>
#include <future>
#include <numeric>

#include "graph/base.hpp"
#include "runtime/system.hpp"
#include "snell/cache.hpp"
#include "snell/file_draft.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view binary_tag = "snell kernel ";

std::string header(std::string_view binary) {
  return fmt::format("{}1 {:016x}\n", binary_tag, hash_text(binary));
}

/// Whether Snell wrote this file: a compiled kernel, a partly written file, or the cached choice of
/// how to split a graph among devices.
bool is_cache_file(const fs::path& path) {
  const auto is_hash = [](std::string_view text, size_t digits) {
    return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
  };
  const std::string name = path.filename();
  if (FileDraft::is_draft(path) || (name.starts_with("split-") && is_hash(name.substr(6), 16)))
    return true;
  // Other programs name files by hashes too.
  if (!is_hash(path.stem().string(), 32) ||
      name.find_first_not_of(".0123456789", 32) != std::string::npos)
    return false;
  std::string start(binary_tag.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == binary_tag;
}

fs::path path_of(const std::string& kind, const std::string& subject) {
  return binaries_folder() / (hex(hash_text(kind)) + hex(hash_text(subject)));
}

fs::path path_of(const Backend& backend, const std::string& source) {
  return path_of(backend.compiler() + backend.target().prelude, source);
}

std::optional<std::string> read_entry(const fs::path& path) {
  const std::string content = read_file(path).value_or("");
  std::string binary = content.substr(content.find('\n') + 1);
  return content.starts_with(header(binary)) ? std::optional(std::move(binary)) : std::nullopt;
}

void write_entry(const fs::path& path, const std::string& binary) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return warn_about_cache(error.message());
  try {
    FileDraft draft(path);
    draft.write(header(binary));
    draft.write(binary);
    draft.publish();
  } catch (const Error& failure) {
    warn_about_cache(failure.what());
  }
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
  return read_entry(path_of(backend, source));
}

void keep_binary(const Backend& backend, const std::string& source, const std::string& binary) {
  write_entry(path_of(backend, source), binary);
}

std::optional<std::string> cache::find(const std::string& subject) {
  return read_entry(path_of("text", subject));
}

void cache::keep(const std::string& subject, const std::string& text) {
  write_entry(path_of("text", subject), text);
}

void prune_binaries(double seconds) {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(binaries_folder(), error)) {
    if (!fs::is_regular_file(entry.symlink_status(error)) || !is_cache_file(entry.path())) continue;
    const std::chrono::duration<double> age =
        fs::file_time_type::clock::now() - entry.last_write_time(error);
    if (!error && age.count() > seconds && !fs::remove(entry.path(), error) && error)
      fail("cannot remove {}: {}", entry.path().string(), error.message());
  }
}

std::vector<std::string> get_binaries(const Backend& backend,
                                      const std::vector<std::string>& sources) {
  std::vector<std::string> binaries(sources.size());
  // Long sources go first, so that the threads end together.
  std::vector<size_t> order(sources.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t i) { return sources[i].size(); });
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t at = next++; at < order.size(); at = next++) {
      const size_t i = order[at];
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
