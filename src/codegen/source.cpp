#include "codegen/source.hpp"

#include <algorithm>
#include <set>

#include "codegen/emitter.hpp"

namespace snell {
namespace {

int symbol_count(const Nest& nest) {
  int count = 0;
  const auto look = [&](const Expr& e) {
    for_each_atom(e, [&](const AtomPtr& atom) {
      count = std::max(count, atom->kind == Atom::Kind::Symbol ? atom->id + 1 : 0);
    });
  };
  for (const Nest::Axis& axis : nest.axes) look(axis.extent);
  walk(nest.root, [&](const Term& t) {
    for (const Expr& e : t->index) {
      look(e);
      for_each_atom(e, [&](const AtomPtr& atom) { look(atom->a); });
    }
    return true;
  });
  return count;
}

/// The function for one nest, and the call of it.
std::pair<std::string, std::string> write_part(size_t number, const Scheduled& part,
                                               const Emitter& emitter, const std::string& job,
                                               int first_address, int symbols) {
  const Nest& nest = *part.nest;
  const std::string_view job_type = name_of(index_type(2 * emitter.jobs()));
  std::string declared = fmt::format("{} job, i32 thread, char* shared", job_type);
  std::string passed = job + ", thread, shared";
  if (nest.rows >= 0) {
    declared += fmt::format(", {} jobs, const CopyMap* maps", job_type);
    passed += ", jobs, reinterpret_cast<const CopyMap*>(arguments.at)";
  }
  std::set<int> used;
  walk(nest.root, [&](const Term& t) {
    if (t->kind == Kind::Load || t->kind == Kind::Store) used.insert(t->id);
    return true;
  });
  for (const int param : used) {
    const std::string_view type = name_of(nest.params[param].type);
    declared += fmt::format(", {}* p{}", type, param);
    passed +=
        fmt::format(", pointer<{}>(arguments.at[{}])", type, first_address + part.arguments[param]);
  }
  for (int symbol = 0; symbol < symbols; symbol++) {
    declared += fmt::format(", i64 n{}", symbol);
    passed += fmt::format(", n{}", symbol);
  }
  return {
      fmt::format("// {}\n{}FUNCTION void part{}({}) {{\n{}}}\n\n", to_string(nest, part.schedule),
                  emitter.instructions(), number, declared, emitter.body()),
      fmt::format("part{}({})", number, passed)};
}

void add_channels(Source& source, const Scheduled& part, const Emitter& emitter,
                  const Target& target) {
  const Nest& nest = *part.nest;
  const auto add = [&](const Window& window, int box_rows) {
    source.maps.push_back({part.arguments[window.access->id], box_rows, extent_of(window.along),
                           extent_of(window.across), window.stride, nest.operands});
  };
  for (size_t i = 0; i < nest.channels.size(); i++)
    add(nest.channels[i].window, emitter.layout().rings[i].rows);
  if (nest.outlet) add(*nest.outlet, 2 * MatrixUnit::row_lanes);
  source.shared_bytes = static_cast<int>(emitter.layout().shared_bytes);
  source.threads = emitter.threads() + MatrixUnit::warps * target.lanes;
}

}  // namespace

Grid Source::grid(std::span<const int64_t> symbols) const {
  Grid grid{evaluate(jobs, symbols), threads, shared_bytes};
  for (const auto& [argument, box_rows, columns, rows, stride, type] : maps) {
    const auto size = [&](const Expr& e) { return std::max<int64_t>(evaluate(e, symbols), 1); };
    grid.maps.push_back({argument, box_rows, size(columns), size(rows),
                         std::max<int64_t>(size(stride), unit_of(type)),
                         static_cast<int64_t>(size_of(type))});
  }
  grid.sizes = evaluate(sizes, symbols);
  return grid;
}

Source generate(const std::vector<Scheduled>& parts, int addresses, const Target& target) {
  int symbols = 0;
  for (const Scheduled& part : parts) symbols = std::max(symbols, symbol_count(*part.nest));
  Source source;
  int first_address = 0;
  int64_t shared_bytes = 16;
  Code entry(false);
  for (size_t i = 0; i < parts.size(); i++) {
    const Emitter emitter(*parts[i].nest, parts[i].schedule, target);
    if (parts[i].nest->rows >= 0) {
      add_channels(source, parts[i], emitter, target);
      first_address = 16 * static_cast<int>(source.maps.size());
      entry.statement(entry.root(),
                      fmt::format("const i64 jobs = {};", entry.index(emitter.jobs()).text));
    }
    const auto [function, call] = write_part(
        i, parts[i], emitter, "job - " + entry.index(source.jobs).text, first_address, symbols);
    source.text += function;
    source.jobs = source.jobs +
                  (emitter.is_persistent() ? min(emitter.jobs(), target.units) : emitter.jobs());
    source.threads = std::max(source.threads, emitter.threads());
    shared_bytes = std::max(shared_bytes, emitter.shared_bytes());
    entry.statement(entry.root(),
                    parts.size() == 1
                        ? call + ";"
                        : fmt::format("if (job < {}) return thread < {} ? {} : void();",
                                      entry.index(source.jobs).text, emitter.threads(), call));
  }
  const int first_symbol = first_address + addresses;
  source.text += fmt::format(
      "using Arguments = Words<{}{}>;\nFUNCTION void run_job(i64 job, i32 thread, char* shared, "
      "const Arguments& arguments) {{\n",
      first_symbol + symbols, source.maps.empty() ? "" : ", 64");
  for (int symbol = 0; symbol < symbols; symbol++)
    source.text +=
        fmt::format("  const i64 n{} = arguments.at[{}];\n", symbol, first_symbol + symbol);
  source.text += entry.text() + "}\n\n";
  source.text += source.maps.empty() ? fmt::format("ENTRY({}, {})\n", source.threads, shared_bytes)
                                     : fmt::format("ENTRY_WITH_CHANNELS({})\n", source.threads);
  return source;
}

}  // namespace snell
