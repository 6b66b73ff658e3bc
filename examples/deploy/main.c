// run_compiled FILE [SIZE] runs a compiled file on f32 inputs that count 0, 1, 2 and so on, and
// prints the start of each f32 output. Every size that varies is SIZE, or 1.
#include <snell/runtime.h>
#include <stdio.h>
#include <stdlib.h>

static void check(bool succeeded) {
  if (succeeded) return;
  fprintf(stderr, "%s\n", snell_error());
  exit(EXIT_FAILURE);
}

static void* zeros(size_t bytes) {
  void* memory = calloc(bytes + 1, 1);
  if (!memory) abort();
  return memory;
}

static size_t floats_in(const snell_tensor* tensor) {
  return tensor->dtype == SNELL_F32 ? snell_bytes(tensor) / sizeof(float) : 0;
}

int main(int argc, char** argv) {
  if (argc < 2) return fputs("usage: run_compiled FILE [SIZE]\n", stderr), 2;
  snell_file* file = snell_open(argv[1], NULL, 0);
  check(file);
  const snell_program* program = snell_find(file, NULL);
  check(program);

  size_t input_count, output_count;
  const snell_tensor* declared = snell_inputs(program, &input_count);
  snell_outputs(program, &output_count);
  snell_tensor* inputs = zeros((input_count + output_count) * sizeof(snell_tensor));
  snell_tensor* outputs = inputs + input_count;

  for (size_t i = 0; i < input_count; i++) {
    snell_tensor* x = &inputs[i];
    *x = declared[i];
    for (int axis = 0; axis < x->rank; axis++) {
      if (x->shape[axis] < 0) x->shape[axis] = argc > 2 ? atoi(argv[2]) : 1;
    }
    x->data = zeros(snell_bytes(x));
    for (size_t k = 0; k < floats_in(x); k++) ((float*)x->data)[k] = (float)k;
  }
  check(snell_prepare(program, inputs, outputs, NULL));
  for (size_t i = 0; i < output_count; i++) outputs[i].data = zeros(snell_bytes(&outputs[i]));

  check(snell_run(program, inputs, outputs));

  for (const snell_tensor* y = outputs; y < outputs + output_count; y++) {
    printf("%s:", y->name);
    for (size_t k = 0; k < floats_in(y) && k < 8; k++) printf(" %g", ((float*)y->data)[k]);
    printf("\n");
  }
  for (size_t i = 0; i < input_count + output_count; i++) free(inputs[i].data);
  free(inputs);
  snell_close(file);
}
