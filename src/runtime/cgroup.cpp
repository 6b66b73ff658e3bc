#include "runtime/cgroup.hpp"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

namespace snell {
namespace {

namespace fs = std::filesystem;

/// The folders of the process's group and of its parents. Some may not exist: a container often
/// has its own group mounted as the top one.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders = {root / "sys/fs/cgroup"};
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH. Version 2 lists no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    fs::path folder = folders.front();
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
      folders.push_back(folder /= controller);
    }
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

/// The number at `place` among a file's words. Nothing for "max" or -1, which mean no limit.
std::optional<double> cgroup_number(const fs::path& file, int place = 0) {
  std::ifstream words(file);
  double number = -1;
  for (int i = 0; i <= place; i++) words >> number;
  return words && number >= 0 ? std::optional(number) : std::nullopt;
}

/// Version 1 puts "total_" before the counts that include a group's children.
double cached_file_bytes(const fs::path& folder, const std::string& prefix) {
  std::ifstream counts(folder / "memory.stat");
  double total = 0, bytes = 0;
  for (std::string name; counts >> name >> bytes;) {
    if (name == prefix + "active_file" || name == prefix + "inactive_file" ||
        name == "slab_reclaimable")
      total += bytes;
  }
  return total;
}

}  // namespace

std::optional<size_t> cgroup_free_bytes(const fs::path& root) {
  constexpr double unlimited = 0x1p62;  // Version 1 writes nearly 2^63 for no limit.
  double least = unlimited;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    const auto apply = [&](const char* limit_file, const char* usage_file, const char* prefix) {
      const double limit = cgroup_number(folder / limit_file).value_or(unlimited);
      if (limit >= unlimited) return;
      const double used =
          cgroup_number(folder / usage_file).value_or(0) - cached_file_bytes(folder, prefix);
      least = std::min(least, std::clamp(limit - used, 0.0, limit));
    };
    apply("memory.max", "memory.current", "");
    apply("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return least < unlimited ? std::optional(static_cast<size_t>(least)) : std::nullopt;
}

std::optional<double> cgroup_cores(const fs::path& root) {
  std::vector<double> limits;
  const auto apply = [&](std::optional<double> quota, std::optional<double> period) {
    if (quota.value_or(0) > 0 && period.value_or(0) > 0) limits.push_back(*quota / *period);
  };
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    apply(cgroup_number(folder / "cpu.max"), cgroup_number(folder / "cpu.max", 1));
    apply(cgroup_number(folder / "cpu.cfs_quota_us"), cgroup_number(folder / "cpu.cfs_period_us"));
  }
  return limits.empty() ? std::nullopt : std::optional(std::ranges::min(limits));
}

}  // namespace snell
