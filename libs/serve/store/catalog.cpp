#include "serve/store/catalog.hpp"

#include <dirent.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include <random>
#include <set>

#include "formats/file.hpp"
#include "serve/http/http.hpp"

namespace snell::serve {
namespace {

namespace fs = std::filesystem;

constexpr int store_version = 1;
constexpr const char* store_schema[] = {
    "BEGIN",
    "CREATE TABLE models(name TEXT PRIMARY KEY, version INTEGER, folder TEXT, interface TEXT,"
    " bytes INTEGER, search_seconds REAL, plan INTEGER)",
    "CREATE TABLE usage(key TEXT, model TEXT, requests INTEGER, seconds REAL,"
    " PRIMARY KEY(key, model))",
    "PRAGMA user_version = 1", "COMMIT"};

std::shared_ptr<DIR> open_folder(const fs::path& path) {
  DIR* folder = opendir(path.c_str());
  if (!folder) throw errno_error(path, "open");
  return {folder, closedir};
}

void sync_folder(const fs::path& path) {
  if (fsync(dirfd(open_folder(path).get())) != 0) throw errno_error(path, "write");
}

}  // namespace

Catalog::Catalog(const fs::path& root)
    : file_(fs::absolute(root) / "store.sqlite"), graphs_(fs::absolute(root) / "graphs") {
  std::error_code error;
  if (fs::create_directories(root, error)) fs::permissions(root, fs::perms::owner_all);
  if (error) throw file_error(root, "cannot be made a folder: " + error.message());
  const std::shared_ptr<DIR> folder = open_folder(root);
  if (flock(dirfd(folder.get()), LOCK_EX | LOCK_NB) != 0)
    throw file_error(root, "another server has this store open");
  lock_ = folder;

  database_.emplace(file_, /*creates=*/true);
  const int64_t version = execute("PRAGMA user_version").at(0).at(0).integer;
  if (version > store_version) {
    throw file_error(
        file_, fmt::format("its format is version {}, and this Snell reads up to {}: upgrade it",
                           version, store_version));
  }
  if (version == 0) {
    // A new, empty database lists no uploads, so the clean-up below would delete them all.
    if (fs::exists(graphs_)) throw file_error(graphs_, "exists, but store.sqlite lists no store");
    for (const char* statement : store_schema) execute(statement);
  }
  execute("PRAGMA journal_mode = WAL");
  fs::create_directory(graphs_);
  sync_folder(root);

  std::set<fs::path> kept;
  for (const Upload& upload : uploads()) kept.insert(path_of(upload.folder));
  for (const fs::directory_entry& entry : fs::directory_iterator(graphs_)) {
    if (!kept.contains(entry.path())) fs::remove_all(entry.path(), error);
  }
}

std::vector<Sqlite::Row> Catalog::execute(const char* sql, const Arguments& arguments) try {
  const std::scoped_lock lock(mutex_);
  return database_->query(sql, arguments);
} catch (const Error& error) {
  throw HttpError(500, error.what());
}

void Catalog::write(bool durably, const char* sql, const Arguments& arguments) {
  const std::scoped_lock lock(mutex_);
  try {
    execute(durably ? "PRAGMA synchronous = FULL" : "PRAGMA synchronous = NORMAL");
    execute(sql, arguments);
  } catch (const Error& error) {
    if (durably) throw;
    fmt::print(stderr, "snell: warning: {}\n", error.what());
  }
}

std::string Catalog::make_folder() const {
  std::random_device random;
  std::string folder = fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
  fs::create_directory(path_of(folder));
  return folder;
}

std::vector<Upload> Catalog::uploads() {
  std::vector<Upload> list;
  for (const Sqlite::Row& row : execute(
           "SELECT name, version, folder, interface, bytes, search_seconds, plan FROM models")) {
    list.push_back({row[0].text, row[1].integer, row[2].text, row[3].text, row[4].integer,
                    row[5].real, static_cast<Upload::Plan>(row[6].integer)});
  }
  return list;
}

void Catalog::put(const Upload& upload) {
  sync_folder(path_of(upload.folder));
  sync_folder(graphs_);
  write(true, "INSERT OR REPLACE INTO models VALUES(?, ?, ?, ?, ?, 0, 0)",
        {upload.name, upload.version, upload.folder, upload.interface, upload.bytes});
}

void Catalog::erase(const std::string& name) {
  write(true, "DELETE FROM models WHERE name = ?", {name});
}

void Catalog::note_search(const Upload& upload) {
  write(false, "UPDATE models SET search_seconds = ?, plan = ? WHERE folder = ?",
        {upload.search_seconds, static_cast<int64_t>(upload.plan), upload.folder});
}

void Catalog::charge(const std::string& key, const Usage& usage) {
  write(false,
        "INSERT INTO usage VALUES(?1, ?2, ?3, ?4) ON CONFLICT(key, model) DO UPDATE"
        " SET requests = requests + ?3, seconds = seconds + ?4",
        {fingerprint(key), usage.model, usage.requests, usage.seconds});
}

std::vector<Usage> Catalog::usage(const std::string& key) {
  std::vector<Usage> list;
  const char* sql = "SELECT model, requests, seconds FROM usage WHERE key = ? ORDER BY model";
  for (const Sqlite::Row& row : execute(sql, {fingerprint(key)}))
    list.push_back({row[0].text, row[1].integer, row[2].real});
  return list;
}

std::string Catalog::fingerprint(const std::string& key) {
  return key.empty() ? "" : fmt::format("{:012x}", XXH3_64bits(key.data(), key.size()) >> 16);
}

}  // namespace snell::serve
