// What a store keeps on disk. `store.sqlite` lists the models and the usage, and each model has a
// folder in `graphs/` with a random name. An upload exists once its row is committed: any other
// folder there is removed when the store is opened.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <variant>
#include <vector>

struct sqlite3;
struct sqlite3_stmt;

namespace snell::serve {

struct Upload {
  enum class Plan : uint8_t { First, Searched, Unsearchable };

  std::string name;
  int64_t version = 0;  ///< 1, and one more each time that the name is uploaded again.
  std::string folder;
  std::string interface;  ///< As JSON.
  int64_t bytes = 0;
  double search_seconds = 0;  ///< So far.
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
  /// These two return when the change, and the upload's folder, would survive a power cut.
  void put(const Upload& upload);
  void erase(const std::string& name);
  /// These two survive the end of the process. They warn if they fail.
  void note_search(const Upload& upload);
  void charge(const std::string& key, const Usage& usage);
  std::vector<Usage> usage(const std::string& key);

  /// What stands for an API key on disk.
  static std::string fingerprint(const std::string& key);

 private:
  using Value = std::variant<int64_t, double, std::string>;
  void execute(const char* sql, const std::vector<Value>& values = {},
               const std::function<void(sqlite3_stmt*)>& take_row = {});
  void write(bool durably, const char* sql, const std::vector<Value>& values);

  std::filesystem::path file_, graphs_;
  std::shared_ptr<void> lock_;
  std::shared_ptr<sqlite3> database_;
  std::recursive_mutex mutex_;
};

}  // namespace snell::serve
