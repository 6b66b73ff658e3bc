// The compiler's public interface. The libraries on top of it have headers of their own.
#pragma once

#include "snell/buffer.hpp"
#include "snell/convolution.hpp"
#include "snell/device.hpp"
#include "snell/error.hpp"
#include "snell/graph.hpp"
#include "snell/ops.hpp"
#include "snell/program.hpp"
