// Staging in shared memory. Where many threads of a job need the same operand of a fold, they can
// compute each tile of it once, together, and then all read it from shared memory.
#include <algorithm>
#include <numeric>

#include "schedule/schedule.hpp"

namespace snell {
namespace {

/// Narrower values would have to share the words of shared memory.
constexpr size_t least_element_bytes = 4;

/// Sets the operand's `order` and `loaded_bytes` from its largest load that varies along the fold.
/// Returns false if it has no such load.
bool find_loads(const Nest& nest, int fold_axis, Nest::Operand& operand) {
  const Nest::Access* widest = nullptr;
  for (const Nest::Access& access : nest.accesses) {
    if ((access.span.tile & only(fold_axis)) == 0 || !contains(operand.term, access.term)) continue;
    if (!widest || access.total_bytes > widest->total_bytes) widest = &access;
  }
  if (!widest) return false;
  operand.loaded_bytes = static_cast<int>(widest->element_bytes);
  for (const auto& [stride, axis] : widest->strides) operand.order.push_back(axis);
  for_each_axis(operand.axes & ~widest->span.tile,
                [&](int axis) { operand.order.push_back(axis); });
  return true;
}

/// Adds the largest parts of `term` that have fewer axes than its `users`.
void add_operands(const Nest& nest, Nest::Fold& fold, const Term& term, Axes users) {
  if (!depends_on(term, fold.loop.axis)) return;
  Nest::Operand operand{term, nest.span(term).tile, users};
  const bool can_stage =
      !term->stateful && operand.axes != users && size_of(term->type) >= least_element_bytes;
  if (can_stage) {
    if (!fold.operand(term) && find_loads(nest, id_of(fold.loop.axis), operand))
      fold.operands.push_back(std::move(operand));
  } else if (term->kind == Kind::Map) {
    for (const Term& part : term->operands) add_operands(nest, fold, part, users);
  }
}

/// Spreads a tile over all the job's threads, so that neighbours load neighbouring elements.
void spread_copy(const Schedule& schedule, int threads, int access_bytes, Layout::Buffer& buffer) {
  const Nest::Operand& operand = *buffer.operand;
  std::vector<int> order = operand.order;
  std::map<int, int> widest = {{order[0], access_bytes / operand.loaded_bytes}};
  // A matrix instruction reads along the fold. If memory does not run that way, a thread loads one
  // word from each of several rows, and writes them transposed.
  if (buffer.fragments && order[0] != buffer.fold_axis) {
    widest[order[0]] = std::max(4 / operand.loaded_bytes, 1);
    widest[buffer.fold_axis] =
        access_bytes / static_cast<int>(size_of(buffer.type)) * buffer.packing;
    std::ranges::stable_partition(order, [&](int axis) { return axis == buffer.fold_axis; });
  }
  int elements = 1;
  for (const int axis : order) elements *= static_cast<int>(schedule[axis].tile());
  int share = elements / std::gcd(elements, threads);
  buffer.copy = schedule;
  for (const int axis : operand.order) {
    const auto tile = static_cast<int>(schedule[axis].tile());
    const int vector = std::gcd(std::gcd(tile, std::max(widest[axis], 1)), share);
    buffer.copy[axis] = {.vector =
                             axis == buffer.fold_axis ? std::max(vector, buffer.packing) : vector};
    share /= vector;
  }
  buffer.thread_strides.resize(schedule.size());
  for (const int axis : order) {
    Digits& digits = buffer.copy[axis];
    const int runs = static_cast<int>(schedule[axis].tile()) / digits.vector;
    digits.lanes = std::gcd(runs, threads / buffer.threads);
    digits.registers = runs / digits.lanes;
    buffer.thread_strides[axis] = buffer.threads;
    buffer.threads *= digits.lanes;
  }
}

/// What a reader holds in adjacent registers is adjacent in shared memory too. Each row is padded
/// by one wide load, which puts the rows' starts in different banks. The lanes of a matrix
/// instruction read whole rows, and need no padding.
void arrange_tile(const Nest& nest, const Schedule& schedule, int access_bytes,
                  Layout::Buffer& buffer) {
  std::vector<int> order = buffer.operand->order;
  std::ranges::stable_sort(order, std::greater(), [&](int axis) {
    return std::tuple(buffer.fragments && axis == buffer.fold_axis, schedule[axis].vector,
                      schedule[axis].lanes, !nest.axes[axis].folded);
  });
  const int wide = access_bytes / static_cast<int>(size_of(buffer.type));
  buffer.strides.resize(schedule.size());
  buffer.elements = 1;
  for (const int axis : order) {
    buffer.strides[axis] = buffer.elements;
    buffer.elements *= static_cast<int>(schedule[axis].tile());
    if (axis == order[0] && !buffer.fragments)
      buffer.elements = (buffer.elements + 2 * wide - 1) / wide * wide;
  }
}

/// Says what an operand's buffer stores. `spread_copy` and `arrange_tile` fill in the rest.
Layout::Buffer buffer_for(const Nest::Operand& operand, int fold_axis, const Layout& layout) {
  Layout::Buffer buffer{&operand, fold_axis, operand.term, operand.term->type};
  if (const Layout::Multiplication* product = layout.multiplication(fold_axis)) {
    const Instruction& instruction = *product->instruction;
    const bool is_left = (operand.axes & only(product->rows)) != 0;
    buffer.fragments = is_left ? &instruction.left : &instruction.right;
    buffer.own_axis = is_left ? product->rows : product->columns;
    buffer.term = as_operand_of(instruction, operand.term);
    buffer.packing = instruction.packing();
    buffer.type = buffer.packing > 1 ? DType::U32 : instruction.operand;
  }
  return buffer;
}

}  // namespace

void find_operands(Nest& nest) {
  for (auto& [hash, fold] : nest.folds) {
    // The first tile is loaded before the loop, so there has to be one.
    if (extent_of(fold.loop.axis).min() < 1) continue;
    // A staged loop is emitted twice if its last tiles need masks. A fold inside it would then
    // reserve its shared memory twice, which the layout does not count.
    if (group(fold.loop.members)->height > 0) continue;
    for (size_t k = 0; k < fold.members.size(); k++) {
      const Term& body = fold.loop.members[k]->operands[0];
      add_operands(nest, fold, body, nest.span(body).tile);
    }
    nest.axes[id_of(fold.loop.axis)].can_stage = !fold.operands.empty();
  }
}

const char* lay_out_buffers(const Nest& nest, const Schedule& schedule, const Target& target,
                            Layout& layout) {
  for (const auto& [hash, fold] : nest.folds) {
    const int axis = id_of(fold.loop.axis);
    if (schedule[axis].slots == 1) continue;
    if (!target.lanes_are_threads || schedule[axis].slots != 2)
      return "staging takes two slots of a GPU's shared memory";
    if (nest.axes[axis].extent.max() <= schedule[axis].tile()) return "a staged fold has no loop";
    if (schedule[axis].instruction > 1) {
      if (const char* problem = choose_instruction(fold, schedule, target, layout)) return problem;
    }
    const size_t before = layout.buffers.size();
    for (const Nest::Operand& operand : fold.operands) {
      const Axes others = operand.users & ~operand.axes;
      if (places(schedule, others, &Digits::lanes) * places(schedule, others, &Digits::warps) == 1)
        continue;
      double elements = 1;
      for (const int own : operand.order) elements *= static_cast<double>(schedule[own].tile());
      if (elements > target.shared_bytes) return "it needs too much shared memory";
      Layout::Buffer& buffer = layout.buffers.emplace_back(buffer_for(operand, axis, layout));
      spread_copy(schedule, layout.warps * target.lanes, target.access_bytes, buffer);
      arrange_tile(nest, schedule, target.access_bytes, buffer);
      layout.shared_bytes += 2.0 * buffer.words() * static_cast<double>(size_of(buffer.type));
      if (points(buffer.copy, operand.axes) > target.registers)
        return "a thread has too much of a staged tile to copy";
    }
    if (layout.buffers.size() == before) return "no two threads share an operand to stage";
  }
  return nullptr;
}

const Layout::Multiplication* Layout::multiplication(int fold_axis) const {
  const auto found = std::ranges::find(multiplications, fold_axis, &Multiplication::depth);
  return found == multiplications.end() ? nullptr : &*found;
}

const Schedule& Layout::digits_for(const Schedule& schedule, Axes axes) const {
  for (const Buffer& buffer : buffers) {
    if ((axes & only(buffer.fold_axis)) != 0 && (axes & ~buffer.operand->axes) == 0)
      return buffer.copy;
  }
  return schedule;
}

double Layout::operations(const Schedule& schedule, Axes axes) const {
  const double count = points(digits_for(schedule, axes), axes);
  for (const auto& [instruction, depth, rows, columns] : multiplications) {
    const Axes all = only(depth) | only(rows) | only(columns);
    if ((axes & all) == all) return count / (instruction->sums.registers() * instruction->depth);
  }
  return count;
}

}  // namespace snell
