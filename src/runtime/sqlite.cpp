#include "snell/sqlite.hpp"

#include <sqlite3.h>

namespace snell {

Sqlite::Sqlite(const std::filesystem::path& path, bool creates, int milliseconds)
    : path_(std::filesystem::absolute(path)) {
  sqlite3* handle = nullptr;
  const int status = sqlite3_open_v2(
      path_.c_str(), &handle, SQLITE_OPEN_READWRITE | (creates ? SQLITE_OPEN_CREATE : 0), nullptr);
  handle_.reset(handle, sqlite3_close);
  check(status);
  sqlite3_busy_timeout(handle, milliseconds);
}

void Sqlite::check(int status) const {
  if (status == SQLITE_OK || status == SQLITE_DONE) return;
  const std::string message = path_.string() + ": " + sqlite3_errmsg(handle_.get());
  if (status == SQLITE_CORRUPT || status == SQLITE_NOTADB) throw CorruptDatabase(message);
  throw Error(message);
}

std::vector<Sqlite::Row> Sqlite::query(const std::string& sql,
                                       const std::vector<Argument>& arguments) {
  sqlite3_stmt* statement = nullptr;
  check(sqlite3_prepare_v2(handle_.get(), sql.c_str(), -1, &statement, nullptr));
  const std::shared_ptr<sqlite3_stmt> owner(statement, sqlite3_finalize);
  for (int place = 1; const Argument& argument : arguments) {
    if (const auto* text = std::get_if<std::string>(&argument))
      check(
          sqlite3_bind_text64(statement, place, text->data(), text->size(), nullptr, SQLITE_UTF8));
    if (const auto* integer = std::get_if<int64_t>(&argument))
      check(sqlite3_bind_int64(statement, place, *integer));
    if (const auto* real = std::get_if<double>(&argument))
      check(sqlite3_bind_double(statement, place, *real));
    place++;
  }
  std::vector<Row> rows;
  int status = sqlite3_step(statement);
  for (; status == SQLITE_ROW; status = sqlite3_step(statement)) {
    Row& row = rows.emplace_back();
    for (int i = 0; i < sqlite3_column_count(statement); i++) {
      row.push_back({sqlite3_column_int64(statement, i), sqlite3_column_double(statement, i)});
      if (const unsigned char* text = sqlite3_column_text(statement, i))
        row.back().text = reinterpret_cast<const char*>(text);
    }
  }
  check(status);
  return rows;
}

}  // namespace snell
