#include "codegen/source.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "codegen/chain.hpp"
#include "codegen/emitter.hpp"

namespace snell {
namespace {

const std::string wait = "  wait_for_earlier_launches();\n";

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
std::vector<const Nest*> nests_of(const Part& part) {
  std::vector<const Nest*> nests = {&part.program.nest};
  for (const TileProgram& stage : part.hosted) nests.push_back(&stage.nest);
  return nests;
}

/// The prelude's object for a ring.
std::string declare_ring(const Layout& layout, size_t number) {
  const Layout::Buffer& ring = layout.buffers[number];
  if (ring.is_result())
    return fmt::format("  Outlet c{}(base + {} + warp * {}, thread);\n", number, ring.offset,
                       2 * ring.pitch);
  return fmt::format("  Ring<{}, {}, {}, {}, {}, {}> c{}(base + {}, base + {}, thread, {});\n",
                     ring.slots, ring.panels(), ring.panel_rows(), size_of(ring.moved_type()),
                     ring.mover == Layout::Mover::Gather, ring.row_bytes(), number, ring.offset,
                     ring.barriers, layout.warps);
}

std::string stream_body(const Part& part, const Emitter& consumers, const Target& target, int units,
                        bool in_chain) {
  const TileProgram& program = part.program;
  const Layout& layout = program.layout;
  std::string text, hosted;
  for (const auto& [param, offset] : layout.temporaries) {
    text += fmt::format("  {0}* p{1} = ({0}*)(shared + {2});\n",
                        name_of(program.nest.params[param].type), param, offset);
  }
  for (const TileProgram& stage : part.hosted) {
    verify(stage, target);
    hosted += fmt::format("  // {}\n  [&]() INLINED {{\n{}  }}();\n  barrier();\n",
                          to_string(stage.nest, stage.schedule),
                          Emitter(stage, target, 1).code().text(wait));
  }
  const Layout::Buffer& ring = layout.buffers[0];
  const int flight_bytes = target.streams.flight_bytes;
  const int64_t in_flight =
      std::max<int64_t>((flight_bytes + ring.slot_bytes / 2) / ring.slot_bytes, 2);
  text += in_chain ? fmt::format("  ChainedStream<ring_start, ring_end, {}, {}> c0(thread, {});\n",
                                 ring.slot_bytes, in_flight * ring.slot_bytes, layout.warps)
                   : fmt::format("  Stream<{}, {}, {}> c0(shared, {}, thread, {});\n", ring.slots,
                                 ring.slot_bytes, in_flight, ring.offset, layout.warps);
  return text + fmt::format("  if (thread >= {}) {{\n{}{}  return;\n  }}\n{}", consumers.threads(),
                            layout.looks_up_rows() ? wait : "",
                            Emitter(program, target, units, Emitter::Role::Producer).code().text(),
                            consumers.code().text(hosted + "  c0.wait();\n"));
}

/// The declarations, the producers' code if there are any, and the consumers'.
std::string body_of(const Part& part, const Emitter& consumers, const Layout& widest,
                    const Target& target, int units, bool in_chain) {
  const TileProgram& program = part.program;
  const Layout& layout = program.layout;
  std::string text;
  if (layout.has_rings() || program.nest.instruction)
    text += "  const u32 base = shared_address(shared);\n  const i32 warp = warp_number(thread);\n";
  if (layout.producer_warps == 0)
    return text + consumers.code().text(target.lanes_are_threads ? wait : "");
  if (layout.streams()) return stream_body(part, consumers, target, units, in_chain);
  for_each_buffer(program.rings(), [&](int number) { text += declare_ring(layout, number); });
  if (program.schedule.lags)
    text +=
        fmt::format("  Turns<{}> turns(base + {}, thread, warp);\n", layout.warps, layout.turns);
  const std::string producers =
      Emitter(program, target, units, Emitter::Role::Producer).code().text();
  const auto trade = [&](int own, int others) {
    return own == others ? "" : fmt::format("  keep_registers<{}, {}>();\n", own, others);
  };
  const int waiting = layout.warps + (layout.gathers() ? layout.producer_warps : 1);
  const std::string early =
      layout.starts_early()
          ? fmt::format("  if (warp == {}) {{\n{}  }}\n", waiting,
                        Emitter(program, target, units, Emitter::Role::EarlyProducer).code().text())
          : "";
  return text + fmt::format(
                    "  start_rings();\n  if (warp >= {}) {{\n{}{}  if (warp < {}) {{\n{}  }}\n  }} "
                    "else {{\n{}{}  }}\n  finish_copies();\n",
                    layout.warps, trade(widest.producer_registers, widest.registers), early,
                    waiting, wait + producers, trade(widest.registers, widest.producer_registers),
                    consumers.code().text(wait));
}

/// The head of a part's function, and the call of it.
std::pair<std::string, std::string> signature_of(size_t number, const Part& part, DType job_type,
                                                 const std::string& job, int first_address,
                                                 size_t first_map, int symbols,
                                                 const Syntax& syntax) {
  const Nest& nest = part.program.nest;
  std::string declared =
      fmt::format("{} job, i32 thread{}", name_of(job_type), syntax.shared_parameter());
  std::string passed =
      fmt::format("{}({}), thread{}", name_of(job_type), job, syntax.shared_argument());
  if (part.program.layout.has_rings()) {
    declared += ", const CopyMap* maps";
    passed += fmt::format(", reinterpret_cast<const CopyMap*>(arguments.at) + {}", first_map);
  }
  std::set<int> used;
  for (const Nest* stage : nests_of(part)) {
    for (const Nest::Access& access : stage->accesses) used.insert(access.term->id);
    // A load that only a loop's bounds need is not among the accesses.
    for (const Term& load : parts_of(stage->root, Kind::Load)) used.insert(load->id);
  }
  for (const int param : used) {
    if (part.program.layout.temporaries.contains(param)) continue;
    const std::string_view type = name_of(nest.params[param].type);
    declared += fmt::format(", {} p{}", syntax.parameter_type(type), param);
    passed +=
        ", " + syntax.as_pointer(type, syntax.argument(first_address + part.arguments[param]));
  }
  for (int symbol = 0; symbol < symbols; symbol++) {
    declared += fmt::format(", i64 n{}", symbol);
    passed += fmt::format(", n{}", symbol);
  }
  return {fmt::format("FUNCTION void part{}({})", number, declared),
          fmt::format("part{}({})", number, passed)};
}

/// Threads that copy for themselves wait at barriers, and another job has to fill those gaps. So if
/// their states take only half of 128 registers, the compiler is told to stay within those. Returns
/// how many jobs then fit on a unit, or 0 to leave it to the compiler.
int jobs_to_fit(const std::vector<Part>& parts, int threads, const Target& target) {
  constexpr int registers = 128;
  const bool fits = std::ranges::all_of(parts, [](const Part& part) {
    const TileProgram& program = part.program;
    return !program.layout.buffers.empty() && 2 * program.state_registers <= registers;
  });
  return fits && 2 * registers * threads == target.unit_registers ? 2 : 0;
}

/// One for each buffer. Those that the copy engine does not fill get a map that is never used.
std::vector<Source::Map> maps_of(const Part& part) {
  std::vector<Source::Map> maps;
  for (const Layout::Buffer& buffer : part.program.layout.buffers) {
    if (!buffer.is_ring()) {
      maps.push_back({0, 1, 1, 1, 1, DType::U8});
      continue;
    }
    const Window& window = buffer.operand->window.value();
    const Expr columns = buffer.operand->strip ? window.stride : extent_of(window.along);
    maps.push_back({part.arguments[window.access->id], buffer.panel_rows(),
                    columns * buffer.moved_words(), extent_of(window.across),
                    window.stride * buffer.moved_words(), buffer.moved_type(), buffer.row_bytes()});
  }
  return maps;
}

/// All but the entry point.
StageSource generate_jobs(const std::vector<Part>& parts, int addresses, const Target& target,
                          bool in_chain) {
  int symbols = 0;
  for (const Part& part : parts) {
    if (const char* problem = part.program.layout.problem)
      fail("the schedule '{}' is not legal: {}",
           to_string(part.program.nest, part.program.schedule), problem);
    verify(part.program, target);
    for (const Nest* nest : nests_of(part)) symbols = std::max(symbols, symbol_count(*nest));
  }
  const Layout& first = parts[0].program.layout;
  const int producers = first.producer_warps * target.lanes;
  const std::vector<int> units = share_units(parts, target);
  // A launch beside a stream may be given idle jobs, to take the same room on every unit.
  const bool may_idle = target.streams.shared_bytes > 0 && !in_chain;
  Source source;
  std::vector<size_t> first_maps;
  for (const Part& part : parts) {
    first_maps.push_back(source.maps.size());
    if (first.has_rings()) std::ranges::move(maps_of(part), std::back_inserter(source.maps));
  }
  std::set<std::string> functions;
  const int first_address = 16 * static_cast<int>(source.maps.size());
  int64_t shared_bytes = 16;
  Code entry(target.syntax, false);
  const Syntax& syntax = entry.syntax();
  for (size_t i = 0; i < parts.size(); i++) {
    const TileProgram& program = parts[i].program;
    const Emitter emitter(program, target, units[i]);
    const auto [head, call] = signature_of(i, parts[i], index_type(2 * emitter.jobs()),
                                           "job - " + entry.index(source.jobs).text, first_address,
                                           first_maps[i], symbols, syntax);
    for (const auto& [name, text] : emitter.functions())
      source.text += functions.insert(name).second ? text : "";
    if (producers > 0)
      source.text +=
          fmt::format("#undef barrier\n#define barrier barrier_among<{}>\n", emitter.threads());
    if (producers == 0 && in_chain)
      source.text += fmt::format("#undef barrier\n#define barrier barrier_in_group<{}, {}>\n",
                                 emitter.threads(), widest_layout(parts).warps * target.lanes);
    source.text +=
        fmt::format("// {}\n{} {{\n{}}}\n\n", to_string(program.nest, program.schedule), head,
                    body_of(parts[i], emitter, widest_layout(parts), target, units[i], in_chain));
    source.jobs = source.jobs + emitter.jobs();
    source.threads = std::max(source.threads, emitter.threads() + producers);
    shared_bytes = std::max(shared_bytes, program.layout.bytes_before_stream());
    const std::string guarded =
        producers > 0 ? call : fmt::format("if (thread < {}) {}", emitter.threads(), call);
    entry.statement(entry.root(), parts.size() == 1 && !may_idle
                                      ? call + ";"
                                      : fmt::format("if (job < {}) {{ {}; return; }}",
                                                    entry.index(source.jobs).text, guarded));
  }
  source.shared_bytes = static_cast<int>(shared_bytes);
  if (may_idle) entry.statement(entry.root(), "wait_for_earlier_launches();");
  const int first_symbol = first_address + addresses;
  source.text += syntax.entry(first_symbol + symbols, source.maps.empty() ? 8 : 64) + " {\n";
  for (int symbol = 0; symbol < symbols; symbol++)
    source.text +=
        fmt::format("  const i64 n{} = i64({});\n", symbol, syntax.argument(first_symbol + symbol));
  source.text += entry.text() + "}\n\n";
  return {source, first_symbol + symbols};
}

}  // namespace

Grid Source::grid(std::span<const int64_t> symbols) const {
  Grid grid{evaluate(jobs, symbols), threads, shared_bytes};
  for (const auto& [argument, box_rows, columns, rows, stride, type, box_bytes] : maps) {
    const auto size = [&](const Expr& e) { return std::max<int64_t>(evaluate(e, symbols), 1); };
    grid.maps.push_back({argument, box_rows, size(columns), size(rows),
                         std::max<int64_t>(size(stride), unit_of(type)),
                         static_cast<int64_t>(size_of(type)), box_bytes});
  }
  grid.sizes = evaluate(sizes, symbols);
  return grid;
}

Source generate(const std::vector<Part>& parts, int addresses, const Target& target) {
  Source source = generate_jobs(parts, addresses, target, false).source;
  const Layout& first = parts[0].program.layout;
  if (first.streams()) {
    source.shared_bytes = target.streams.shared_bytes;
    source.text += fmt::format("ENTRY_WITH_STREAM({})\n", source.threads);
  } else if (first.has_rings()) {
    source.text += fmt::format("ENTRY_WITH_RINGS({}, {})\n",
                               parts[0].program.schedule.jobs_on_unit(), source.threads);
  } else {
    const int together = target.streams.shared_bytes > 0 && source.jobs.max() <= target.units
                             ? 1
                             : jobs_to_fit(parts, source.threads, target);
    const int declared = std::exchange(source.shared_bytes, 0);
    source.text += together > 0
                       ? fmt::format("ENTRY_FOR({}, {}, {})\n", together, source.threads, declared)
                       : fmt::format("ENTRY({}, {})\n", source.threads, declared);
  }
  return source;
}

StageSource generate_stage(const std::vector<Part>& parts, int addresses, const Target& target) {
  StageSource stage = generate_jobs(parts, addresses, target, true);
  stage.usual_jobs = typical(stage.source.jobs);
  stage.streams = parts[0].program.layout.streams();
  return stage;
}

}  // namespace snell
