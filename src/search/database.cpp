#include "search/database.hpp"

#include <sqlite3.h>

#include "graph/base.hpp"
#include "snell/cache.hpp"

namespace snell {
namespace {

constexpr int application_id = 0x536e656c;  // "Snel"
constexpr int format_version = 1;

/// Hashes are in hexadecimal, and `made` is in seconds since 1970.
constexpr const char* tables[] = {
    "CREATE TABLE winners (kernel TEXT, device TEXT, candidate TEXT, source TEXT, seconds REAL, "
    "deviation REAL, made REAL, PRIMARY KEY (kernel, device))",
    "CREATE TABLE trials (kernel TEXT, device TEXT, candidate TEXT, source TEXT, seconds REAL, "
    "PRIMARY KEY (kernel, device, candidate))",
};

/// Winners from elsewhere wait here until they have been checked. A file need not have this table.
constexpr const char* imported_table =
    "TABLE imported (kernel TEXT, device TEXT, candidate TEXT, source TEXT, seconds REAL, "
    "deviation REAL, made REAL, PRIMARY KEY (kernel, device))";

}  // namespace

std::filesystem::path results_file() { return cache::directory() / "results.sqlite"; }

Database::Database(const std::filesystem::path& path, bool writes, int milliseconds)
    : path_(std::filesystem::absolute(path)) {
  sqlite3* handle = nullptr;
  const int status = sqlite3_open_v2(
      path_.c_str(), &handle, SQLITE_OPEN_READWRITE | (writes ? SQLITE_OPEN_CREATE : 0), nullptr);
  handle_.reset(handle, sqlite3_close);
  check(status);
  sqlite3_busy_timeout(handle, milliseconds);
  query("PRAGMA temp_store = MEMORY");
  query(writes ? "BEGIN IMMEDIATE" : "BEGIN");
  const auto number = [&](const std::string& sql) { return std::stoi(query(sql).at(0).at(0)); };
  if (writes && number("SELECT count(*) FROM sqlite_master") == 0) {
    for (const char* table : tables) query(table);
    query(fmt::format("PRAGMA application_id = {}", application_id));
    query(fmt::format("PRAGMA user_version = {}", format_version));
  }
  if (number("PRAGMA application_id") != application_id)
    fail("{} is not a file of Snell's search results", path_.string());
  if (const int version = number("PRAGMA user_version"); version > format_version) {
    fail("{} has format version {}, and this Snell reads up to {}: it needs a newer Snell",
         path_.string(), version, format_version);
  }
  if (number("SELECT count(*) FROM sqlite_master WHERE name = 'imported'") == 0)
    query(fmt::format("CREATE {} {}", writes ? "" : "TEMP", imported_table));
  query("COMMIT");
}

void Database::check(int status) const {
  if (status == SQLITE_OK || status == SQLITE_ROW || status == SQLITE_DONE) return;
  const std::string message = fmt::format("{}: {}", path_.string(), sqlite3_errstr(status));
  if (status == SQLITE_CORRUPT || status == SQLITE_NOTADB) throw CorruptDatabase(message);
  throw Error(message);
}

std::vector<Database::Row> Database::query(const std::string& sql,
                                           const std::vector<Argument>& arguments) {
  sqlite3_stmt* statement = nullptr;
  check(sqlite3_prepare_v2(handle_.get(), sql.c_str(), -1, &statement, nullptr));
  const std::shared_ptr<sqlite3_stmt> owner(statement, sqlite3_finalize);
  for (int i = 0; i < std::ssize(arguments); i++) {
    const auto* text = std::get_if<std::string>(&arguments[i]);
    check(text ? sqlite3_bind_text(statement, i + 1, text->c_str(), -1, nullptr)
               : sqlite3_bind_double(statement, i + 1, std::get<double>(arguments[i])));
  }
  std::vector<Row> rows;
  int status = sqlite3_step(statement);
  for (; status == SQLITE_ROW; status = sqlite3_step(statement)) {
    Row& row = rows.emplace_back();
    for (int column = 0; column < sqlite3_column_count(statement); column++) {
      const unsigned char* text = sqlite3_column_text(statement, column);
      row.emplace_back(text ? reinterpret_cast<const char*>(text) : "");
    }
  }
  check(status);
  return rows;
}

}  // namespace snell
