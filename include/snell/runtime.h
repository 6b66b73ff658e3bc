// The C API: loads a file that `snell compile` wrote, and runs it. docs/deploying.md is the guide.
//
// A call that fails returns false or NULL, and snell_error() then says why.
#ifndef SNELL_RUNTIME_H
#define SNELL_RUNTIME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct snell_file snell_file;
/// Lives as long as its file. Calls from several threads take turns.
typedef struct snell_program snell_program;

typedef enum snell_dtype {
  SNELL_BOOL,
  SNELL_I8,
  SNELL_U8,
  SNELL_I16,
  SNELL_U16,
  SNELL_I32,
  SNELL_U32,
  SNELL_I64,
  SNELL_U64,
  SNELL_E4M3,
  SNELL_E5M2,
  SNELL_F16,
  SNELL_BF16,
  SNELL_F32,
  SNELL_F64
} snell_dtype;

#define SNELL_MAX_RANK 16

/// A dense row-major array. An array of these is in the order of the program's own.
typedef struct snell_tensor {
  const char* name;  ///< Only Snell sets it.
  snell_dtype dtype;
  int rank;
  int64_t shape[SNELL_MAX_RANK];
  void* data;
} snell_tensor;

/// The reason for this thread's last failure.
const char* snell_error(void);

/// `device` is "cpu", "cuda[:N]" or "vulkan[:N]", or NULL for the kind that the file is for.
/// `threads` is the size of the CPU's pool; 0 takes one for each core.
snell_file* snell_open(const char* path, const char* device, int threads);
void snell_close(snell_file* file);
/// "cpu", "cuda:N" or "vulkan:N".
const char* snell_device(const snell_file* file);
/// `name` may be NULL if the file holds one program.
const snell_program* snell_find(const snell_file* file, const char* name);

/// What the program takes and gives, with no data, and with -1 for each size that varies.
const snell_tensor* snell_inputs(const snell_program* program, size_t* count);
const snell_tensor* snell_outputs(const snell_program* program, size_t* count);
size_t snell_bytes(const snell_tensor* tensor);

/// From the inputs' types and shapes, fills in all of `outputs` but their data. `scratch_bytes`,
/// unless it is NULL, receives what snell_issue needs.
bool snell_prepare(const snell_program* program, const snell_tensor* inputs, snell_tensor* outputs,
                   size_t* scratch_bytes);

/// Runs on the host's memory, whatever the device, and returns when the outputs are there.
bool snell_run(const snell_program* program, const snell_tensor* inputs,
               const snell_tensor* outputs);

/// Runs on the device's memory, in place. On a GPU it launches into the CUDA stream `stream`, which
/// may be capturing, and does not wait; tensors are aligned to 16 bytes there, and `scratch` to
/// 256. What is written overlaps nothing else. `in_range`, unless it is NULL, points to a byte
/// on the device that holds 1. It becomes 0 if an index was out of range, or if another of the
/// graph's checks failed, such as an assertion. snell_run gives the reason.
bool snell_issue(const snell_program* program, const snell_tensor* inputs,
                 const snell_tensor* outputs, void* scratch, void* in_range, void* stream);

#ifdef __cplusplus
}
#endif
#endif
