#include "codegen/chain.hpp"

#include <algorithm>

namespace snell {
namespace {

/// Of shared memory, before the stages' own.
constexpr int control_bytes = 1024;

}  // namespace

Target within_chain(Target target) {
  target.resident_warps = target.max_warps = Streams::warps;
  // A unit's registers are in four parts, and one of those has the warp that fills as well.
  target.registers = target.unit_registers / (Streams::warps + 4) / target.lanes / 8 * 8;
  target.rings = {};
  return target;
}

Source generate_chain(std::span<const StageSource> kinds, size_t words, const Target& target) {
  const int consumers = Streams::warps * target.lanes;
  const int ring_end = target.rings.shared_bytes - control_bytes;
  std::string stages, cases;
  int64_t ring_start = 0;
  bool streams = false;
  for (size_t kind = 0; kind < kinds.size(); kind++) {
    const Source& stage = kinds[kind].source;
    const int alignment = stage.shared_bytes < 1024 ? Rings::panel_bytes : 1024;
    const int64_t bytes = (std::max(stage.shared_bytes, 1) + alignment - 1) / alignment * alignment;
    const int64_t groups = std::max<int64_t>(
        std::min({(kinds[kind].usual_jobs - 1) / target.units + 1,
                  int64_t{consumers / stage.threads}, target.shared_bytes / bytes}),
        1);
    ring_start = std::max(ring_start, groups * bytes);
    streams |= kinds[kind].streams;
    stages += fmt::format("namespace kind{} {{\n{}}}\n\n", kind, stage.text);
    cases += fmt::format(
        "      case {0}: return chain.run<{1}, {2}, {3}, kind{0}::Arguments, "
        "kind{0}::run_job>();\n",
        kind, stage.threads, groups, bytes);
  }
  Source source{.jobs = target.units,
                .threads = consumers + (streams ? target.lanes : 0),
                .shared_bytes = target.rings.shared_bytes};
  source.text = fmt::format(
      "#define wait_for_earlier_launches wait_for_earlier_stages\n"
      "constexpr int ring_start = {0}, ring_end = {1};\n\n{2}"
      "using Table = Words<{3}>;\n"
      "KERNEL_FOR_A_UNIT({4}, Table) {{\n"
      "  run_chain<{5}, {6}>(arguments.at, block, thread, [](const Chain<{5}, {6}>& chain) INLINED "
      "{{\n"
      "    switch (chain.stage.kind) {{\n{7}    }}\n  }});\n}}\n",
      ring_start, ring_end, stages, words, source.threads, target.units, consumers, cases);
  return source;
}

}  // namespace snell
