// What a store keeps on disk. `store.sqlite` lists the models and the usage, and each model has a
// folder in `graphs/` with a random name. An upload exists once its row is committed: any other
// folder there is removed when the store is opened.
#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>

#include "snell/sqlite.hpp"

namespace snell::serve {

struct Upload {
  enum class Plan : uint8_t { First, Searched, Unsearchable };

  std::string name;
  int64_t version = 0;  ///< 1, and one more each time that the name is uploaded again.
  std::string folder;
  std::string interface;  ///< As JSON.
  int64_t bytes = 0;
  double search_seconds = 0;  ///< Spent searching for its kernels so far.
  Plan plan = Plan::First;
};

struct Usage {
  std::string model;
  int64_t requests = 0;
  double seconds = 0;
};

/// Safe to use from several threads. One process at a time may have a store open.
class Catalog {
 public:
  explicit Catalog(const std::filesystem::path& root);

  /// The name of a new, empty folder.
  std::string make_folder() const;
  std::filesystem::path path_of(const std::string& folder) const { return graphs_ / folder; }

  std::vector<Upload> uploads();
  /// put() and erase() return only once the change, and the upload's folder, are synced to disk.
  void put(const Upload& upload);
  void erase(const std::string& name);
  /// note_search() and charge() do not sync, so a power cut may lose them. A failure only warns.
  void note_search(const Upload& upload);
  void charge(const std::string& key, const Usage& usage);
  std::vector<Usage> usage(const std::string& key);

  /// A hash of an API key, which is stored in place of the key.
  static std::string fingerprint(const std::string& key);

 private:
  using Arguments = std::vector<Sqlite::Argument>;
  /// Takes the lock, and reports a failure as HTTP status 500.
  std::vector<Sqlite::Row> execute(const char* sql, const Arguments& arguments = {});
  void write(bool durably, const char* sql, const Arguments& arguments);

  std::filesystem::path file_, graphs_;
  std::shared_ptr<void> lock_;
  std::optional<Sqlite> database_;  ///< Opened once the folder is locked.
  std::recursive_mutex mutex_;
};

}  // namespace snell::serve
