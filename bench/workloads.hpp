// The benchmark's programs in Snell's tensor API. workloads.py has the same ones in PyTorch's.
#pragma once

#include <string>
#include <vector>

#include "snell/snell.hpp"

/// Throws snell::Error for a name that is not known.
snell::Tensor workload(const std::string& name, const std::vector<snell::Tensor>& inputs);
