#include "form_runner.hpp"

#include <algorithm>
#include <cstring>

#include "algebra/evaluate.hpp"
#include "algebra/rewrites.hpp"

using namespace snell;

namespace {

/// Holds a pattern that no test expects, so that an element left unwritten shows.
Buffer poisoned(DType type, const Shape& shape, const std::vector<int64_t>& symbols) {
  Buffer buffer(type, evaluate(shape, symbols));
  std::memset(buffer.data(), 0x5b, buffer.bytes());
  return buffer;
}

void for_each_point(Evaluator& evaluator, std::span<const Expr> axes,
                    const std::function<void()>& visit) {
  if (axes.empty()) return visit();
  for (int64_t i = 0, end = evaluator.value(extent_of(axes[0])); i < end; i++) {
    evaluator.bind(axes[0], i);
    for_each_point(evaluator, axes.subspan(1), visit);
  }
}

void run_store(const Term& store, const std::vector<Buffer>& params,
               const std::vector<int64_t>& symbols) {
  Evaluator evaluator(symbols, [&](const Term& load, std::span<const int64_t> index) {
    const Buffer& source = params[load->id];
    if (source.numel() == 0) return Scalar();
    ensure(index[0] >= 0 && (index[0] + 1) * size_of(load->type) <= source.bytes(),
           "a load is out of range");
    return read_element(load->type, source.data(), index[0]);
  });
  const Expr& ordered = store->index.back();
  std::vector<Expr> axes = store->axes;
  std::ranges::stable_partition(axes, [&](const Expr& axis) { return axis != ordered; });
  const Buffer& target = params[store->id];
  for_each_point(evaluator, axes, [&] {
    if (!evaluator.value(store->operands[1]).bits) return;
    const int64_t place = evaluator.value(store->index[0]);
    ensure(place >= 0 && place < target.numel(), "a store is out of range");
    const Scalar pair[] = {read_element(target.dtype(), target.data(), place),
                           evaluator.value(store->operands[0])};
    write_element(
        target.dtype(), target.data(), place,
        store->write == Write::Set ? pair[1] : apply(store->op, store->type, store->type, pair));
  });
}

Term with_split_folds(const Term& stage, int64_t parts) {
  if (parts == 0) return stage;
  return rewrite(stage, [&](const Term& t, Rewriter& self) {
    return t->kind == Kind::Fold ? split_fold(t, parts, fresh_id(stage)) : self.descend(t);
  });
}

}  // namespace

FormRunner::FormRunner(const Graph& graph) : graph_(graph) {
  Regions regions = lower(GraphAccess::data(graph));
  fuse(regions, [](const Kernel&) { return 1.0; });
  for (const auto& [id, region] : regions.list)
    steps_.push_back({region, derive_forms(*region.kernel, {.lanes = 2})});
}

size_t FormRunner::choices() const {
  size_t most = 1;
  for (const Step& step : steps_) most = std::max(most, step.forms.size());
  return most;
}

Buffers FormRunner::run(const Buffers& inputs, size_t choice, int64_t parts) const {
  const GraphData& data = GraphAccess::data(graph_);
  const std::vector<int64_t> symbols = Signature(data).bind(inputs);
  std::map<int, Buffer> tensors;
  const auto tensor = [&](int id) {
    const Node& node = data.nodes[id];
    if (const auto* p = node.as<primitive::Input>()) return inputs.at(p->name);
    if (const auto* p = node.as<primitive::Constant>()) return p->data;
    if (const auto* p = node.as<primitive::State>()) return p->data;
    if (!tensors.contains(id)) tensors[id] = poisoned(node.type, node.shape, symbols);
    return tensors[id];
  };
  for (const Step& step : steps_) {
    const Form& form = step.forms[choice % step.forms.size()];
    std::vector<Buffer> params;
    for (const int id : step.region.tensors) params.push_back(tensor(id));
    for (const Param& param : std::span(form.params).subspan(params.size()))
      params.push_back(poisoned(param.type, param.shape, symbols));
    for (const Term& stage : form.stages) {
      const Term stores = with_split_folds(stage, parts);
      for (const Term& store : stores->operands) run_store(store, params, symbols);
    }
  }
  const auto copy_of = [&](int id) {
    const Buffer source = tensor(id);
    Buffer copy(source.dtype(), source.shape());
    copy.write(source.data(), source.bytes());
    return copy;
  };
  Buffers outputs;
  for (const auto& [name, id] : data.outputs) outputs[name] = copy_of(id);
  std::map<int, Buffer> updates;
  for (const auto& [state, id] : data.updates) updates[state] = copy_of(id);
  for (const auto& [state, next] : updates) tensor(state).write(next.data(), next.bytes());
  return outputs;
}

bool FormRunner::used(std::string_view rule) const {
  return std::ranges::any_of(steps_, [&](const Step& step) {
    return std::ranges::any_of(step.forms, [&](const Form& f) { return f.rules.contains(rule); });
  });
}

int FormRunner::passes(const Dim& extent) const {
  int total = 0;
  for (const Step& step : steps_) {
    std::vector<int> counts;
    for (const Form& form : step.forms) {
      if (form.rules.contains("split")) continue;
      int& count = counts.emplace_back();
      walk(group(form.stages), [&](const Term& t) {
        count += t->kind == Kind::Fold && extent_of(t->index[0]) == extent;
        return true;
      });
    }
    total += std::ranges::min(counts);
  }
  return total;
}

std::string FormRunner::str(size_t choice) const {
  return join(steps_, "\n", [&](const Step& step) {
    const Form& form = step.forms[choice % step.forms.size()];
    return "rules: " + join(form.rules, ", ") + "\n" +
           join(form.stages, "then\n", [](const Term& stage) { return to_string(stage); });
  });
}
