#include "search/results.hpp"

#include "runtime/binaries.hpp"
#include "snell/cache.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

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

Hash parse_hash(const std::string& text) { return std::strtoull(text.c_str(), nullptr, 16); }

bool has_results() {
  std::error_code error;
  return fs::file_size(results_file(), error) > 0 && !error;
}

void make_directory() {
  std::error_code error;
  fs::create_directories(cache::directory(), error);
  if (error) fail("cannot make {}: {}", cache::directory().string(), error.message());
}

/// For each kernel, the imported winner if it has one, else its own.
constexpr const char* listed_winners =
    "(SELECT * FROM imported UNION ALL SELECT * FROM winners WHERE (kernel, device) NOT IN (SELECT "
    "kernel, device FROM imported))";

/// Adds the trials in `from`, and to `table` its winners that are faster than any in `into`.
/// Returns the number of kernels in `from`.
size_t merge(Database& into, std::string_view table, const fs::path& from) {
  into.query("ATTACH ? AS other", {fs::absolute(from).string()});
  const bool has_imported =
      !into.query("SELECT 1 FROM other.sqlite_master WHERE name = 'imported'").empty();
  const std::string offered = fmt::format("(SELECT * FROM other.winners {})",
                                          has_imported ? "UNION SELECT * FROM other.imported" : "");
  into.query("BEGIN IMMEDIATE");
  into.query("INSERT OR IGNORE INTO main.trials SELECT * FROM other.trials");
  into.query(fmt::format(
      "REPLACE INTO main.{} SELECT * FROM {} AS new WHERE NOT EXISTS (SELECT 1 FROM (SELECT * FROM "
      "main.winners UNION ALL SELECT * FROM main.imported) AS old WHERE old.kernel = new.kernel "
      "AND old.device = new.device AND old.seconds <= new.seconds) ORDER BY seconds DESC",
      table, offered));
  into.query("COMMIT");
  return into.query("SELECT DISTINCT kernel, device FROM " + offered).size();
}

}  // namespace

fs::path results_file() { return cache::directory() / "results.sqlite"; }

Database::Database(const fs::path& path, bool writes, int milliseconds)
    : Sqlite(path, writes, milliseconds) {
  const std::string name = fs::absolute(path).string();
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

void Results::attempt(bool writes, const std::function<void(Database&)>& work) {
  if (!writes && !has_results()) return;
  try {
    if (writes) make_directory();
    // A lock that is held for long must not stall the search.
    Database database(results_file(), writes, failed_ ? 10 : 500);
    work(database);
    failed_ = false;
  } catch (const Error& error) {
    failed_ = true;
    std::error_code rename_error;
    const bool corrupt = dynamic_cast<const CorruptDatabase*>(&error) != nullptr;
    if (corrupt) fs::rename(results_file(), results_file().concat(".corrupt"), rename_error);
    warn_about_cache(error.what() +
                     std::string(corrupt && !rename_error ? "; it has been set aside" : ""));
  }
}

std::vector<Results::Winner> Results::winners(Hash kernel) {
  std::vector<Winner> found;
  attempt(false, [&](Database& database) {
    for (const auto& row : database.query(
             "SELECT candidate, source, seconds, deviation, is_imported FROM (SELECT *, 0 AS "
             "is_imported FROM winners UNION ALL SELECT *, 1 FROM imported) WHERE kernel = ? AND "
             "device = ? ORDER BY is_imported",
             {hex(kernel), kind_})) {
      found.push_back(
          {{row[0].text, parse_hash(row[1].text), row[2].real, row[3].real}, row[4].integer == 1});
    }
  });
  return found;
}

void Results::remove(Hash kernel, bool imported) {
  attempt(true, [&](Database& database) {
    database.query(fmt::format("DELETE FROM {} WHERE kernel = ? AND device = ?",
                               imported ? "imported" : "winners"),
                   {hex(kernel), kind_});
  });
}

std::vector<Hash> Results::tried(Hash kernel) {
  std::vector<Hash> sources;
  attempt(false, [&](Database& database) {
    for (const auto& row : database.query(
             "SELECT source FROM trials WHERE kernel = ? AND device = ?", {hex(kernel), kind_}))
      sources.push_back(parse_hash(row[0].text));
  });
  return sources;
}

void Results::save(Hash kernel, const std::vector<Result>& trials, const Result& winner) {
  attempt(true, [&](Database& database) {
    database.query("BEGIN IMMEDIATE");
    for (const Result& trial : trials)
      database.query("REPLACE INTO trials VALUES (?, ?, ?, ?, ?)",
                     {hex(kernel), kind_, trial.candidate, hex(trial.source), trial.seconds});
    database.query("REPLACE INTO winners VALUES (?, ?, ?, ?, ?, ?, strftime('%s'))",
                   {hex(kernel), kind_, winner.candidate, hex(winner.source), winner.seconds,
                    winner.deviation});
    database.query("COMMIT");
  });
}

std::vector<cache::Entry> cache::list() {
  std::vector<Entry> entries;
  if (!has_results()) return entries;
  const std::string sql = fmt::format(
      "SELECT kernel, device, candidate, seconds, deviation, (SELECT count(*) FROM trials WHERE "
      "trials.kernel = best.kernel AND trials.device = best.device) FROM {} AS best ORDER BY "
      "device, kernel",
      listed_winners);
  for (const auto& row : Database(results_file(), false).query(sql)) {
    entries.push_back(
        {row[0].text, row[1].text, row[2].text, row[3].real, row[4].real, row[5].integer});
  }
  return entries;
}

size_t cache::export_to(const fs::path& file) {
  if (std::error_code ignored; fs::exists(file, ignored)) fail("{} exists already", file.string());
  const bool any = !list().empty();
  Database copy(file, true);
  return any ? merge(copy, "winners", results_file()) : 0;
}

size_t cache::import_from(const fs::path& file) {
  Database checked(file, false);
  // Both tables are read here, so that damage is reported under this file's name.
  checked.query("SELECT max(seconds) FROM trials");
  if (!checked
           .query("SELECT 1 FROM (SELECT * FROM winners NOT INDEXED UNION ALL SELECT * FROM "
                  "imported NOT INDEXED) WHERE (seconds > 0 AND kernel || device || candidate NOT "
                  "GLOB '*[^ -~]*') IS NOT TRUE")
           .empty())
    fail("{} is damaged: a result in it has no time, or is not plain text", file.string());
  make_directory();
  Database own(results_file(), true);
  return merge(own, "imported", file);
}

size_t cache::prune(double days) {
  if (!(days >= 0)) fail("prune: the number of days must be 0 or more, not {}", days);
  const double seconds = days > 0 ? days * 86400 : -1e9;
  prune_binaries(seconds);
  if (!has_results()) return 0;
  Database database(results_file(), true);
  database.query("BEGIN IMMEDIATE");
  const std::string listed = fmt::format("SELECT kernel, device FROM {}", listed_winners);
  const size_t before = database.query(listed).size();
  for (const char* table : {"winners", "imported"})
    database.query(fmt::format("DELETE FROM {} WHERE made < strftime('%s') - ?", table), {seconds});
  const size_t count = before - database.query(listed).size();
  database.query(fmt::format("DELETE FROM trials WHERE (kernel, device) NOT IN ({})", listed));
  database.query("COMMIT");
  database.query("VACUUM");
  return count;
}

}  // namespace snell
