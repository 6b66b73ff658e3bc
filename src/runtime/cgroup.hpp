// The limits that a container, systemd or a batch scheduler sets through Linux's control groups.
// Both versions are read, and the tightest limit of the process's group and its parents counts.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace snell {

/// What is left of the memory limit, if there is one. Cached files count as free, since the kernel
/// drops them before it kills a process. `root` holds proc/ and sys/.
std::optional<size_t> cgroup_free_bytes(const std::filesystem::path& root = "/");
/// The CPU quota in cores, if there is one.
std::optional<double> cgroup_cores(const std::filesystem::path& root = "/");

}  // namespace snell
