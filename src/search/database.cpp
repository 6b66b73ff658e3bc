#include "search/database.hpp"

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

/// Holds imported winners until they have been checked on this machine. A file may lack this table.
constexpr const char* imported_table =
    "TABLE imported (kernel TEXT, device TEXT, candidate TEXT, source TEXT, seconds REAL, "
    "deviation REAL, made REAL, PRIMARY KEY (kernel, device))";

}  // namespace

std::filesystem::path results_file() { return cache::directory() / "results.sqlite"; }

Database::Database(const std::filesystem::path& path, bool writes, int milliseconds)
    : Sqlite(path, writes, milliseconds) {
  const std::string name = std::filesystem::absolute(path).string();
  query("PRAGMA temp_store = MEMORY");
  query(writes ? "BEGIN IMMEDIATE" : "BEGIN");
  const auto number = [&](const std::string& sql) { return query(sql).at(0).at(0).integer; };
  if (writes && number("SELECT count(*) FROM sqlite_master") == 0) {
    for (const char* table : tables) query(table);
    query(fmt::format("PRAGMA application_id = {}", application_id));
    query(fmt::format("PRAGMA user_version = {}", format_version));
  }
  if (number("PRAGMA application_id") != application_id)
    fail("{} is not a file of Snell's search results", name);
  if (const int64_t version = number("PRAGMA user_version"); version > format_version) {
    fail("{} has format version {}, and this Snell reads up to {}: it needs a newer Snell", name,
         version, format_version);
  }
  if (number("SELECT count(*) FROM sqlite_master WHERE name = 'imported'") == 0)
    query(fmt::format("CREATE {} {}", writes ? "" : "TEMP", imported_table));
  query("COMMIT");
}

}  // namespace snell
