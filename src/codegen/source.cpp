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
                                               int first_address, int symbols,
                                               const Syntax& syntax) {
  const Nest& nest = *part.nest;
  const std::string_view job_type = name_of(index_type(2 * emitter.jobs()));
  std::string declared = fmt::format("{} job, i32 thread{}", job_type, syntax.shared_parameter());
  std::string passed = fmt::format("{}({}), thread{}", job_type, job, syntax.shared_argument());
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
    declared += fmt::format(", {} p{}", syntax.parameter_type(type), param);
    passed +=
        ", " + syntax.as_pointer(type, syntax.argument(first_address + part.arguments[param]));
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

bool can_share_launch(const std::vector<Scheduled>& parts, const Target& target) {
  if (!target.whole_barriers) return true;
  int most_warps = 0;
  int least_at_a_barrier = INT32_MAX;
  for (const Scheduled& part : parts) {
    const Layout layout = lay_out(*part.nest, part.schedule, target);
    most_warps = std::max(most_warps, layout.warps);
    if (layout.shared_bytes > 0) least_at_a_barrier = std::min(least_at_a_barrier, layout.warps);
  }
  return most_warps <= least_at_a_barrier;
}

Source generate(const std::vector<Scheduled>& parts, int addresses, const Target& target) {
  int symbols = 0;
  for (const Scheduled& part : parts) symbols = std::max(symbols, symbol_count(*part.nest));
  Source source;
  int first_address = 0;
  int64_t shared_bytes = 16;
  Code entry(target.syntax, false);
  const Syntax& syntax = entry.syntax();
  for (size_t i = 0; i < parts.size(); i++) {
    const Emitter emitter(*parts[i].nest, parts[i].schedule, target);
    if (parts[i].nest->rows >= 0) {
      add_channels(source, parts[i], emitter, target);
      first_address = 16 * static_cast<int>(source.maps.size());
      entry.statement(entry.root(),
                      fmt::format("const i64 jobs = {};", entry.index(emitter.jobs()).text));
    }
    const auto [function, call] =
        write_part(i, parts[i], emitter, "job - " + entry.index(source.jobs).text, first_address,
                   symbols, syntax);
    source.text += function;
    source.jobs = source.jobs +
                  (emitter.is_persistent() ? min(emitter.jobs(), target.units) : emitter.jobs());
    source.threads = std::max(source.threads, emitter.threads());
    shared_bytes = std::max(shared_bytes, emitter.shared_bytes());
    entry.statement(entry.root(),
                    parts.size() == 1
                        ? call + ";"
                        : fmt::format("if (job < {}) {{ if (thread < {}) {}; return; }}",
                                      entry.index(source.jobs).text, emitter.threads(), call));
  }
  const int first_symbol = first_address + addresses;
  source.text += syntax.entry(first_symbol + symbols, source.maps.empty() ? 8 : 64) + " {\n";
  for (int symbol = 0; symbol < symbols; symbol++)
    source.text +=
        fmt::format("  const i64 n{} = i64({});\n", symbol, syntax.argument(first_symbol + symbol));
  source.text += entry.text() + "}\n\n";
  source.text += source.maps.empty() ? fmt::format("ENTRY({}, {})\n", source.threads, shared_bytes)
                                     : fmt::format("ENTRY_WITH_CHANNELS({})\n", source.threads);
  return source;
}

}  // namespace snell
