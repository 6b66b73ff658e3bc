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

/// The nests of a part's stages.
std::vector<const Nest*> nests_of(const Scheduled& part) {
  std::vector<const Nest*> nests = {part.nest};
  for (const Scheduled& stage : part.earlier) nests.push_back(stage.nest);
  return nests;
}

double typical_jobs(const Scheduled& part) {
  double jobs = 1;
  for (const int id : part.nest->job_order) {
    const Nest::Axis& axis = part.nest->axes[id];
    const int64_t each = part.schedule[id].tile() * part.schedule[id].serial;
    const int64_t count = axis.ordered ? 1 : (axis.length + each - 1) / each;
    jobs *= static_cast<double>(count);
  }
  return jobs;
}

std::string body_of(const Scheduled& part, const Emitter& emitter, const Target& target) {
  if (part.nest->pace == Nest::Pace::Jobs) return emitter.body();
  std::string earlier;
  for (const Scheduled& stage : part.earlier) {
    earlier += fmt::format("  // {}\n  [&] {{\n{}  }}();\n  barrier();\n",
                           to_string(*stage.nest, stage.schedule),
                           Emitter(*stage.nest, stage.schedule, target).body());
  }
  return emitter.body_with_stream(earlier);
}

/// Streamed parts divide the units by the bytes that they read.
std::vector<int> share_units(const std::vector<Scheduled>& parts, const Target& target) {
  std::vector<double> bytes;
  for (const Scheduled& part : parts) {
    const Layout layout = lay_out(*part.nest, part.schedule, target);
    bytes.push_back(static_cast<double>(layout.tiles * layout.slot_bytes));
  }
  std::vector<int> units(parts.size(), 1);
  for (auto given = std::ssize(parts); given < target.units; given++) {
    size_t neediest = 0;
    for (size_t i = 0; i < parts.size(); i++)
      neediest = bytes[i] * units[neediest] > bytes[neediest] * units[i] ? i : neediest;
    units[neediest]++;
  }
  return units;
}

/// The function for one nest, and the call of it.
std::pair<std::string, std::string> write_part(size_t number, const Scheduled& part,
                                               const Emitter& emitter, const std::string& job,
                                               int first_address, int symbols, const Syntax& syntax,
                                               const Target& target) {
  const Nest& nest = *part.nest;
  const std::string_view job_type = name_of(index_type(2 * emitter.jobs()));
  std::string declared = fmt::format("{} job, i32 thread{}", job_type, syntax.shared_parameter());
  std::string passed = fmt::format("{}({}), thread{}", job_type, job, syntax.shared_argument());
  if (nest.rows >= 0) {
    declared += fmt::format(", {} jobs, const CopyMap* maps", job_type);
    passed += ", jobs, reinterpret_cast<const CopyMap*>(arguments.at)";
  }
  std::set<int> used;
  for (const Nest* stage : nests_of(part)) {
    walk(stage->root, [&](const Term& t) {
      if ((t->kind == Kind::Load || t->kind == Kind::Store) && !nest.locals.contains(t->id))
        used.insert(t->id);
      return true;
    });
  }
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
                  emitter.instructions(), number, declared, body_of(part, emitter, target)),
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
  constexpr double most_waves = 2;
  int most_warps = 0;
  for (const Scheduled& part : parts)
    most_warps = std::max(most_warps, lay_out(*part.nest, part.schedule, target).warps);
  return std::ranges::all_of(parts, [&](const Scheduled& part) {
    const Layout layout = lay_out(*part.nest, part.schedule, target);
    if (layout.warps < most_warps && target.whole_barriers && layout.shared_bytes > 0) return false;
    // Idle warps take the room of other jobs.
    const double waves = typical_jobs(part) * most_warps / (target.units * target.resident_warps);
    return 2 * layout.warps > most_warps || waves <= most_waves;
  });
}

Source generate(const std::vector<Scheduled>& parts, int addresses, const Target& target) {
  int symbols = 0;
  for (const Scheduled& part : parts) {
    for (const Nest* nest : nests_of(part)) symbols = std::max(symbols, symbol_count(*nest));
  }
  const bool streams = parts[0].nest->pace == Nest::Pace::Streamed;
  const std::vector<int> units =
      streams ? share_units(parts, target) : std::vector(parts.size(), 1);
  // A launch beside a stream may be given idle jobs, to take the same room on every unit.
  const bool may_idle = target.stream.shared_bytes > 0 && parts[0].nest->rows < 0;
  Source source;
  if (streams) {
    source.threads = (StreamUnit::warps + 1) * target.lanes;
    source.shared_bytes = target.stream.shared_bytes;
    source.text = fmt::format("#define barrier barrier_among<{}>\n", source.threads - target.lanes);
  }
  int first_address = 0;
  int64_t shared_bytes = 16;
  Code entry(target.syntax, false);
  const Syntax& syntax = entry.syntax();
  for (size_t i = 0; i < parts.size(); i++) {
    const Emitter emitter(*parts[i].nest, parts[i].schedule, target, units[i]);
    if (parts[i].nest->rows >= 0) {
      add_channels(source, parts[i], emitter, target);
      first_address = 16 * static_cast<int>(source.maps.size());
      entry.statement(entry.root(),
                      fmt::format("const i64 jobs = {};", entry.index(emitter.jobs()).text));
    }
    const auto [function, call] =
        write_part(i, parts[i], emitter, "job - " + entry.index(source.jobs).text, first_address,
                   symbols, syntax, target);
    source.text += function;
    source.jobs = source.jobs +
                  (emitter.is_persistent() ? min(emitter.jobs(), target.units) : emitter.jobs());
    source.threads = std::max(source.threads, emitter.threads());
    shared_bytes = std::max(shared_bytes, emitter.shared_bytes());
    entry.statement(entry.root(),
                    parts.size() == 1 && !may_idle
                        ? call + ";"
                        : fmt::format("if (job < {}) {{ if (thread < {}) {}; return; }}",
                                      entry.index(source.jobs).text,
                                      streams ? source.threads : emitter.threads(), call));
  }
  if (may_idle) entry.statement(entry.root(), "wait_for_earlier_launches();");
  const int first_symbol = first_address + addresses;
  source.text += syntax.entry(first_symbol + symbols, source.maps.empty() ? 8 : 64) + " {\n";
  for (int symbol = 0; symbol < symbols; symbol++)
    source.text +=
        fmt::format("  const i64 n{} = i64({});\n", symbol, syntax.argument(first_symbol + symbol));
  source.text += entry.text() + "}\n\n";
  const bool is_alone = may_idle && source.jobs.max() <= target.units;
  source.text += streams               ? fmt::format("ENTRY_WITH_STREAM({})\n", source.threads)
                 : source.maps.empty() ? fmt::format("ENTRY{}({}, {})\n", is_alone ? "_ALONE" : "",
                                                     source.threads, shared_bytes)
                                       : fmt::format("ENTRY_WITH_CHANNELS({})\n", source.threads);
  return source;
}

}  // namespace snell
