// The data that a step is timed and checked on.
#pragma once

#include "check/reference.hpp"
#include "runtime/executable.hpp"
#include "search/trial.hpp"

namespace snell {

/// The floats are random. Integers and masks are copied from `addresses`, which are by slot, or are
/// random too where the address is null.
Setup make_setup(const Plan& plan, const Step& step, std::vector<int64_t> symbols, Backend& backend,
                 const std::vector<void*>& addresses);
/// Gives positive values to the float operands in [first, first + count).
void make_positive(Setup& setup, size_t first, size_t count);

/// Shortens the patterns until one result of each kernel takes at most this much work to evaluate,
/// or until shortening stops helping. The tensors keep their sizes.
void repeat_to_save_work(Setup& setup, const Step& step, double most_work);

struct HardCase {
  std::string name;
  Setup setup;
  std::vector<Reference> references;  ///< By kernel; the caller fills them in.
};
/// Variants of a setup on which a rewrite that is only right in exact arithmetic goes wrong:
/// offsets, extreme scales and constant rows. One more has other indices and masks.
std::vector<HardCase> make_hard_cases(const Setup& setup, const Step& step);

/// The reference of the kernel whose operands start at `first`. Sets their probes to its samples.
Reference choose_probes(Setup& setup, size_t first, const Kernel& kernel, const Target& target,
                        const Effort& effort, const Tick& tick);

}  // namespace snell
