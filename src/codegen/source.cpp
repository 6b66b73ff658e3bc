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

}  // namespace

Source generate(const std::vector<Scheduled>& parts, int addresses, const Target& target) {
  int symbols = 0;
  for (const Scheduled& part : parts) symbols = std::max(symbols, symbol_count(*part.nest));
  Source source;
  int64_t shared_bytes = 16;
  Code entry(false);
  for (size_t i = 0; i < parts.size(); i++) {
    const Nest& nest = *parts[i].nest;
    const Emitter emitter(nest, parts[i].schedule, target);
    std::string declared =
        fmt::format("{} job, i32 thread, char* shared", name_of(index_type(emitter.jobs())));
    std::string passed = fmt::format("job - {}, thread, shared", entry.index(source.jobs).text);
    std::set<int> used;
    for (const Nest::Access& access : nest.accesses) used.insert(access.param);
    for (const int param : used) {
      const std::string_view type = name_of(nest.params[param].type);
      declared += fmt::format(", {}* p{}", type, param);
      passed += fmt::format(", pointer<{}>(arguments.at[{}])", type, parts[i].arguments[param]);
    }
    for (int symbol = 0; symbol < symbols; symbol++) {
      declared += fmt::format(", i64 n{}", symbol);
      passed += fmt::format(", n{}", symbol);
    }
    source.text += fmt::format("// {}\nFUNCTION void part{}({}) {{\n{}}}\n\n",
                               to_string(nest, parts[i].schedule), i, declared, emitter.body());
    source.jobs = source.jobs + emitter.jobs();
    source.threads = std::max(source.threads, emitter.threads());
    shared_bytes = std::max(shared_bytes, emitter.shared_bytes());
    const std::string call = fmt::format("part{}({})", i, passed);
    entry.statement(entry.root(),
                    parts.size() == 1
                        ? call + ";"
                        : fmt::format("if (job < {}) return thread < {} ? {} : void();",
                                      entry.index(source.jobs).text, emitter.threads(), call));
  }
  source.text += fmt::format(
      "using Arguments = Words<{}>;\nFUNCTION void run_job(i64 job, i32 thread, char* shared, "
      "const Arguments& arguments) {{\n",
      addresses + symbols);
  for (int symbol = 0; symbol < symbols; symbol++)
    source.text += fmt::format("  const i64 n{} = arguments.at[{}];\n", symbol, addresses + symbol);
  source.text += fmt::format("{}}}\n\nENTRY({}, {})\n", entry.text(), source.threads, shared_bytes);
  return source;
}

}  // namespace snell
