#include "compile/program.hpp"

#include <algorithm>
#include <future>
#include <set>

namespace snell {

Buffers Program::run(const Buffers& inputs, const Buffers& outputs) const {
  return data().executable.run(inputs, outputs);
}

std::function<Buffers()> Program::start(const Buffers& inputs, const Buffers& outputs) const {
  if (auto wait = data().executable.start(inputs, outputs))
    return [program = *this, wait = std::move(wait)] { return wait(); };
  std::packaged_task<Buffers()> task([&] { return run(inputs, outputs); });
  task();
  return [results = task.get_future().share()] { return results.get(); };
}

void Program::issue(const Invocation& invocation) const { data().executable.issue(invocation); }

Ports Program::ports() const {
  const Plan& plan = data().executable.plan();
  Ports ports;
  for (const Signature::Port& input : plan.signature.inputs) {
    ports.inputs.push_back({input.name, input.type, input.shape});
    if (input.updated) ports.updates.push_back(ports.inputs.back());
  }
  std::set<int> written;
  for (const Step& step : plan.steps) written.insert(step.writes.begin(), step.writes.end());
  for (int id = 0; id < std::ssize(plan.slots); id++) {
    const Slot& slot = plan.slots[id];
    const Port port{slot.name, slot.param.type, slot.param.shape};
    if (slot.kind == Slot::Kind::Output && slot.port >= 0) ports.outputs.push_back(port);
    if (slot.kind == Slot::Kind::State && written.contains(id)) ports.updates.push_back(port);
  }
  std::ranges::sort(ports.outputs, {}, &Port::name);
  return ports;
}

std::vector<int64_t> Program::symbols(const Buffers& inputs) const {
  return data().executable.plan().signature.bind(inputs);
}

std::vector<std::vector<int64_t>> Program::output_shapes(
    const std::vector<int64_t>& symbols) const {
  const Plan& plan = data().executable.plan();
  plan.signature.check(symbols);
  std::vector<std::vector<int64_t>> shapes;
  for (const Slot& slot : plan.slots) {
    if (slot.kind != Slot::Kind::Output || slot.port < 0) continue;
    shapes.resize(std::max<size_t>(shapes.size(), slot.port + 1));
    shapes[slot.port] = evaluate(slot.param.shape, symbols);
  }
  return shapes;
}

size_t Program::scratch_bytes(const std::vector<int64_t>& symbols) const {
  return data().executable.scratch_bytes(symbols);
}

bool Program::checks_indices() const {
  return std::ranges::any_of(data().executable.plan().slots, [](const Slot& slot) {
    return slot.kind == Slot::Kind::Output && slot.port < 0;
  });
}

std::vector<std::string> Program::check_messages() const {
  return data().executable.plan().signature.check_messages;
}

double Program::time(const std::vector<Buffers>& inputs) const {
  return data().executable.time(inputs);
}
const Report& Program::report() const { return data().report; }
Device Program::device() const { return data().device; }

Program::Data& Program::data() const {
  if (!data_) fail("this Program is empty: compile() makes one");
  return *data_;
}

}  // namespace snell
