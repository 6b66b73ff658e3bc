// A GPU for machines that have none: the CUDA text that Snell emits, built for the host and run
// with threads as fibers. Jobs run in seeded random order, and shared memory starts as garbage.
//
// The host's compiler reports every load and store. A run throws std::runtime_error for
//  - an access that is misaligned, or outside shared memory and the launch's allocations;
//  - a write, or a read of what an earlier launch of the batch wrote, before the launch has waited;
//  - an access to what another job of the same launch wrote, unless a chain has waited for it;
//  - a shuffle or a barrier that some lanes or warps miss, and a deadlock;
//  - a copy or a product that the hardware would refuse, or that outlives its job.
#pragma once

#include "backends/cuda/cuda.hpp"
#include "snell/device.hpp"

/// The GPU that the device is described as.
snell::CudaHardware h200();

/// Always the same device. A search cannot use it, since workers open devices by name.
snell::Device host_cuda();
/// The same with three multiprocessors, since all the jobs of a chain run at once.
snell::Device small_host_cuda();
