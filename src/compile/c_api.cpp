// snell/runtime.h, over the C++ API.
#include <algorithm>

#include "graph/node.hpp"
#include "snell/program.hpp"
#include "snell/runtime.h"

struct snell_program {
  snell::Program program;
  snell::Ports ports;
  std::vector<snell_tensor> inputs, outputs;  ///< Their names point into `ports`.
};

struct snell_file {
  std::map<std::string, snell_program> programs;
  std::string device;
};

namespace snell {
namespace {

static_assert(static_cast<int>(DType::F64) == SNELL_F64 && max_rank == SNELL_MAX_RANK);

thread_local std::string last_error;

bool succeeds(const auto& action) noexcept {
  try {
    action();
    return true;
  } catch (const std::exception& error) {
    last_error = error.what();
    return false;
  }
}

template <class T>
T& given(T* pointer, const char* what) {
  if (!pointer) fail("{} is NULL", what);
  return *pointer;
}

std::vector<snell_tensor> declare(const std::vector<Port>& ports) {
  std::vector<snell_tensor> tensors;
  for (const auto& [name, type, shape] : ports) {
    tensors.push_back(
        {name.c_str(), static_cast<snell_dtype>(type), static_cast<int>(shape.size())});
    std::ranges::transform(shape, tensors.back().shape,
                           [](const Dim& size) { return size.constant().value_or(-1); });
  }
  return tensors;
}

/// Unless `with_data`, the buffers carry only types and shapes, and must not be read.
Buffers wrap_all(const std::vector<Port>& ports, const snell_tensor* tensors, bool with_data) {
  Buffers buffers;
  for (size_t i = 0; i < ports.size(); i++) {
    const snell_tensor& x = (&given(tensors, "an array of tensors"))[i];
    if (static_cast<unsigned>(x.dtype) > SNELL_F64 || static_cast<size_t>(x.rank) > max_rank)
      fail("the tensor '{}' has no valid type and rank", ports[i].name);
    const auto type = static_cast<DType>(x.dtype);
    const std::vector<int64_t> shape(x.shape, x.shape + x.rank);
    if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; }))
      fail("the tensor '{}' is [{}]: give each of its sizes", ports[i].name, join(shape, ", "));
    if (with_data && !x.data && snell_bytes(&x) > 0)
      fail("the tensor '{}' has no data", ports[i].name);
    buffers[ports[i].name] = Buffer::wrap(type, shape, with_data ? x.data : &x);
  }
  return buffers;
}

const snell_tensor* list(const std::vector<snell_tensor>* tensors, size_t* count) {
  if (count) *count = tensors ? tensors->size() : 0;
  return tensors ? tensors->data() : nullptr;
}

}  // namespace
}  // namespace snell

using namespace snell;

const char* snell_error() { return last_error.c_str(); }

snell_file* snell_open(const char* path, const char* device, int threads) {
  std::unique_ptr<snell_file> file;
  const bool opened = succeeds([&] {
    file = std::make_unique<snell_file>();
    for (const auto& [name, program] :
         CompiledFile::load(&given(path, "the path"), device ? device : "auto", threads)) {
      snell_program& entry = file->programs[name] = {program, program.ports()};
      entry.inputs = declare(entry.ports.inputs);
      entry.outputs = declare(entry.ports.outputs);
      file->device = program.device().name();
    }
  });
  return opened ? file.release() : nullptr;
}

void snell_close(snell_file* file) { delete file; }
const char* snell_device(const snell_file* file) { return file ? file->device.c_str() : ""; }

const snell_program* snell_find(const snell_file* file, const char* name) {
  const snell_program* program = nullptr;
  succeeds([&] {
    const auto& programs = given(file, "the file").programs;
    const auto found = name ? programs.find(name) : programs.begin();
    if (found == programs.end() || (!name && programs.size() > 1)) {
      fail("name one of the file's programs: {}",
           join(programs, ", ", [](const auto& entry) { return entry.first; }));
    }
    program = &found->second;
  });
  return program;
}

const snell_tensor* snell_inputs(const snell_program* program, size_t* count) {
  return list(program ? &program->inputs : nullptr, count);
}

const snell_tensor* snell_outputs(const snell_program* program, size_t* count) {
  return list(program ? &program->outputs : nullptr, count);
}

size_t snell_bytes(const snell_tensor* tensor) {
  size_t bytes = size_of(static_cast<DType>(tensor->dtype));
  for (int axis = 0; axis < tensor->rank; axis++)
    bytes *= std::max<int64_t>(tensor->shape[axis], 0);
  return bytes;
}

bool snell_prepare(const snell_program* program, const snell_tensor* inputs, snell_tensor* outputs,
                   size_t* scratch_bytes) {
  return succeeds([&] {
    const snell_program& self = given(program, "the program");
    const auto symbols = self.program.symbols(wrap_all(self.ports.inputs, inputs, false));
    const auto shapes = self.program.output_shapes(symbols);
    for (size_t i = 0; i < shapes.size(); i++) {
      snell_tensor& output = (&given(outputs, "the array of outputs"))[i];
      void* data = output.data;
      output = self.outputs[i];
      output.data = data;
      std::ranges::copy(shapes[i], output.shape);
    }
    if (scratch_bytes) *scratch_bytes = self.program.scratch_bytes(symbols);
  });
}

bool snell_run(const snell_program* program, const snell_tensor* inputs,
               const snell_tensor* outputs) {
  return succeeds([&] {
    const snell_program& self = given(program, "the program");
    self.program.run(wrap_all(self.ports.inputs, inputs, true),
                     wrap_all(self.ports.outputs, outputs, true));
  });
}

bool snell_issue(const snell_program* program, const snell_tensor* inputs,
                 const snell_tensor* outputs, void* scratch, void* in_range, void* stream) {
  return succeeds([&] {
    const snell_program& self = given(program, "the program");
    Invocation call{.symbols = self.program.symbols(wrap_all(self.ports.inputs, inputs, true)),
                    .scratch = scratch,
                    .in_range = in_range,
                    .stream = stream};
    if (!scratch && self.program.scratch_bytes(call.symbols) > 0) fail("the scratch is NULL");
    const Buffers results = wrap_all(self.ports.outputs, outputs, true);
    for (const std::vector<int64_t>& shape : self.program.output_shapes(call.symbols)) {
      const Port& port = self.ports.outputs[call.outputs.size()];
      const Buffer& result = results.at(port.name);
      if (result.dtype() != port.type || result.shape() != shape)
        fail("the output '{}' must be {}[{}]", port.name, name_of(port.type), join(shape, ", "));
      call.outputs.push_back(result.data());
    }
    for (size_t i = 0; i < self.inputs.size(); i++) call.inputs.push_back(inputs[i].data);
    self.program.issue(call);
  });
}
