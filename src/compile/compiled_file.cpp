// The compiled file: a container whose description is an encoded `Contents`. The `fields` and
// `fields_of` functions here define the format. Changing one, or changing what a kernel expects of
// its launch, requires a new format version.
#include "backends/devices.hpp"
#include "compile/checker.hpp"
#include "compile/program.hpp"
#include "graph/container.hpp"
#include "graph/file.hpp"
#include "runtime/codec.hpp"

namespace snell {
namespace {

constexpr FileFormat compiled_format{"compiled", 5, size_t{1} << 32};

/// The data of a buffer, which any number of tensors in any of the file's programs may share.
struct Block {
  int64_t bytes = 0;
  std::string checksum;  ///< Empty for zeros, which take no room in the file.
  void fields(auto& visit) { visit(bytes, checksum); }
};

struct SavedProgram {
  std::string name, instruction_set, hardware;
  Permissions permissions;
  std::string graph;  ///< As text, with a block's number in place of each tensor's data.
  Plan plan;
  std::vector<int> blocks;  ///< By slot, or -1.
  std::vector<Hash> steps;
  std::vector<Routine> routines;  ///< One for each of `steps`.
  Report report;
  std::optional<Chain> chain;

  void fields(auto& visit) {
    visit(name, instruction_set, hardware, permissions.libraries, permissions.tf32,
          permissions.activation_bits, graph, plan.signature.inputs, plan.signature.symbols,
          plan.signature.accesses, plan.slots, plan.steps, blocks, steps, routines, report);
  }
};

struct Contents {
  std::vector<Block> blocks;
  std::vector<SavedProgram> programs;
  int version = compiled_format.version;

  void fields(auto& visit) {
    visit(blocks, programs);
    if (version < 2) return;
    for (SavedProgram& saved : programs) visit(saved.plan.signature.check_messages);
    if (version < 3) return;
    for (SavedProgram& saved : programs) {
      for (KernelReport& kernel : saved.report.kernels)
        visit(kernel.labels, kernel.missed_by_search);
    }
    if (version < 4) return;
    for (SavedProgram& saved : programs) {
      for (Routine& routine : saved.routines) {
        for (Routine::Launch& launch : routine.launches) {
          for (Source::Map& map : launch.source.maps) visit(map.box_bytes);
        }
      }
    }
    if (version < 5) return;
    for (SavedProgram& saved : programs) visit(saved.chain, saved.report.chained_launches);
  }
};

struct SavedTerm {
  int64_t coefficient = 0;
  std::vector<Atom> atoms;
  void fields(auto& visit) { visit(coefficient, atoms); }
};

}  // namespace

static void fields_of(auto& visit, Expr& e) {
  int64_t offset = offset_of(e);
  std::vector<SavedTerm> terms;
  for (const Monomial& monomial : monomials(e)) {
    terms.push_back({monomial.coefficient});
    for (const AtomPtr& atom : monomial.atoms) terms.back().atoms.push_back(*atom);
  }
  visit(offset, terms);
  if (!visit.reads) return;
  e = offset;
  for (SavedTerm& term : terms) {
    Expr product = term.coefficient;
    for (Atom& atom : term.atoms) product = product * make_atom(std::move(atom));
    e = e + product;
  }
}
static void fields_of(auto& visit, Atom& x) { visit(x.kind, x.id, x.a, x.b, x.min, x.max, x.name); }
static void fields_of(auto& visit, Access& x) { visit(x.shape, x.index, x.extents); }
static void fields_of(auto& visit, Signature::Port& x) {
  visit(x.name, x.type, x.shape, x.updated);
}
static void fields_of(auto& visit, Param& x) { visit(x.type, x.shape, x.constant); }
static void fields_of(auto& visit, Slot& x) { visit(x.kind, x.param, x.name, x.port); }
static void fields_of(auto& visit, Step& x) { visit(x.slots, x.writes, x.hash, x.at_load); }
static void fields_of(auto& visit, Routine& x) { visit(x.launches, x.temporaries); }
static void fields_of(auto& visit, Routine::Launch& x) {
  visit(x.binary, x.source.jobs, x.source.threads, x.source.shared_bytes, x.source.maps,
        x.source.sizes);
}
static void fields_of(auto& visit, Source::Map& x) {
  visit(x.argument, x.box_rows, x.columns, x.rows, x.stride, x.type);
}
static void fields_of(auto& visit, Chain& x) { visit(x.kernel, x.words, x.links); }
static void fields_of(auto& visit, Chain::Link& x) { visit(x.step, x.stages); }
static void fields_of(auto& visit, Chain::Stage& x) { visit(x.kind, x.words, x.jobs); }
static void fields_of(auto& visit, Label& x) { visit(x.op, x.module, x.line); }
static void fields_of(auto& visit, Report& x) {
  visit(x.kernels, x.bandwidth, x.plain_rate, x.product_rate, x.scratch_bytes);
}
static void fields_of(auto& visit, KernelReport& x) {
  visit(x.name, x.count, x.terms, x.rules, x.schedule, x.estimated_seconds, x.measured_seconds,
        x.deviation, x.limit_seconds, x.bytes, x.operations, x.work_varies, x.feeds, x.tensors,
        x.source);
}

namespace {

Contents read_contents(const Container& file) {
  Contents contents{.version = file.version()};
  Codec<true>{file.description()}(contents);
  if (contents.programs.empty()) fail("it holds no program");
  return contents;
}

/// Loads the program's machine code. Returns why it cannot run here, or "" on success.
std::string load_code_of(SavedProgram& saved, Backend& backend) {
  try {
    if (std::string reason = backend.obstacle(saved.instruction_set); !reason.empty())
      return reason;
    for (Routine& routine : saved.routines) {
      for (Routine::Launch& launch : routine.launches)
        launch.function = backend.load(launch.binary);
    }
    // On a GPU with fewer units, its blocks could not all run at once.
    if (saved.chain && saved.chain->kernel.source.jobs.max() > backend.target().units)
      saved.chain.reset();
    if (saved.chain) saved.chain->kernel.function = backend.load(saved.chain->kernel.binary);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

struct CompiledFile::Parts {
  static Program restore(SavedProgram saved, const std::vector<Buffer>& blocks,
                         const Device& device) {
    const auto view = [&](DType type, const std::vector<int64_t>& shape, size_t number) {
      const auto block = std::make_shared<Buffer>(blocks.at(number));
      Buffer tensor = Buffer::wrap(type, shape, block->data(), device, block);
      if (tensor.bytes() != block->bytes()) fail("it is damaged: a tensor has the wrong size");
      return tensor;
    };
    const Graph graph =
        read_graph(saved.graph, [&](DType type, auto& shape, std::string_view word) {
          return view(type, shape, std::stoul(std::string(word)));
        });
    if (const std::string reason = load_code_of(saved, *device.backend()); !reason.empty())
      return compile_again(graph, saved.permissions, device, reason);
    StepRunner checker;
    if (environment_asks_for_checks()) {
      checker = checker_for_loaded_plan(saved.plan, graph, saved.permissions, device);
      if (!checker)
        return compile_again(graph, saved.permissions, device,
                             "SNELL_CHECK needs the terms of its kernels, which it does not hold");
    }

    for (size_t id = 0; id < saved.plan.slots.size(); id++) {
      Slot& slot = saved.plan.slots[id];
      if (saved.blocks.at(id) >= 0)
        slot.data = view(slot.param.type, evaluate(slot.param.shape, {}), saved.blocks[id]);
    }
    std::map<Hash, Routine> routines;
    for (size_t i = 0; i < saved.steps.size(); i++)
      routines[saved.steps[i]] = std::move(saved.routines.at(i));
    Program program;
    program.data_.reset(new Program::Data{
        graph, saved.permissions, device,
        Executable(std::move(saved.plan), device, std::move(routines), std::move(checker)),
        saved.instruction_set, std::move(saved.report)});
    program.data_->executable.set_chain(std::move(saved.chain));
    return program;
  }

  static Program compile_again(const Graph& graph, const Permissions& permissions,
                               const Device& device, const std::string& reason) {
    try {
      Program program = compile(graph, {.device = device,
                                        .libraries = permissions.libraries,
                                        .tf32 = permissions.tf32,
                                        .activation_bits = permissions.activation_bits});
      warn(fmt::format("a compiled file's graph was compiled again, since {}", reason));
      return program;
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      fail("{}, and its graph cannot be compiled here: {}", reason, error.what());
    }
  }
};

void CompiledFile::save(const std::filesystem::path& path, const Programs& programs) {
  if (programs.empty()) fail("cannot write {}: there is no program", path.string());
  Contents contents;
  std::vector<Buffer> data;
  std::map<std::pair<void*, size_t>, int> numbers;
  const auto number_of = [&](const Buffer& buffer) {
    const auto [entry, is_new] =
        numbers.try_emplace({buffer.data(), buffer.bytes()}, contents.blocks.size());
    if (!is_new) return entry->second;
    const Buffer host = buffer.to_host();
    const bool is_zero = raw_bytes(host).find_first_not_of('\0') == std::string_view::npos;
    contents.blocks.push_back(
        {std::ssize(raw_bytes(host)), is_zero ? "" : checksum(raw_bytes(host))});
    if (!is_zero) data.push_back(buffer);
    return entry->second;
  };
  for (const auto& [name, program] : programs) {
    const Program::Data& parts = program.data();
    SavedProgram& saved = contents.programs.emplace_back(SavedProgram{
        name, parts.instruction_set, parts.device.description(), parts.permissions,
        write_graph(GraphAccess::data(parts.graph),
                    [&](const Buffer& buffer) { return std::to_string(number_of(buffer)); }),
        parts.executable.whole_plan()});
    for (const Slot& slot : saved.plan.slots) {
      const bool has_data = slot.kind == Slot::Kind::Constant || slot.kind == Slot::Kind::State;
      saved.blocks.push_back(has_data ? number_of(slot.data) : -1);
    }
    for (const auto& [step, routine] : parts.executable.routines()) {
      saved.steps.push_back(step);
      saved.routines.push_back(routine);
    }
    saved.report = parts.report;
    saved.chain = parts.executable.chain();
  }
  write_container(path, compiled_format, encode(contents), data);
}

Programs CompiledFile::load(const std::filesystem::path& path, std::string_view device_name,
                            int threads) {
  Programs programs;
  Container::open(path, compiled_format, [&](Container& file) {
    Contents contents = read_contents(file);
    const Device device = open_for_code(device_name, threads, contents.programs[0].instruction_set);
    std::vector<Buffer> blocks;
    for (const auto& [bytes, sum] : contents.blocks) {
      blocks.push_back(sum.empty() ? Buffer(DType::U8, {bytes}, device)
                                   : file.read(DType::U8, {bytes}, sum).to(device));
    }
    file.expect_end();
    for (SavedProgram& saved : contents.programs) {
      Program& program = programs[saved.name];
      program = Parts::restore(std::move(saved), blocks, device);
    }
  });
  return programs;
}

CompiledFile CompiledFile::inspect(const std::filesystem::path& path) {
  CompiledFile summary;
  Container::open(path, compiled_format, [&](Container& file) {
    for (SavedProgram& saved : read_contents(file).programs) {
      summary.instruction_set = saved.instruction_set;
      summary.hardware = saved.hardware;
      summary.reports[saved.name] = std::move(saved.report);
    }
  });
  return summary;
}

void Program::save(const std::filesystem::path& path) const {
  CompiledFile::save(path, {{"graph", *this}});
}

Program Program::load(const std::filesystem::path& path, std::string_view device, int threads) {
  const Programs programs = CompiledFile::load(path, device, threads);
  if (programs.size() > 1) {
    fail("{} holds several programs ({}): use CompiledFile::load", path.string(),
         join(programs, ", ", [](const auto& entry) { return entry.first; }));
  }
  return programs.begin()->second;
}

}  // namespace snell
