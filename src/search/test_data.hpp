// The data that a step is timed and checked on.
#pragma once

#include "check/reference.hpp"
#include "runtime/executable.hpp"
#include "search/trial.hpp"

namespace snell {

/// Random floats, and for integers and masks what lies at `addresses`, which are by slot. Those
/// that have no address are made up too.
Setup make_setup(const Plan& plan, const Step& step, std::vector<int64_t> symbols, Backend& backend,
                 const std::vector<void*>& addresses);
/// Gives the floats from operand `first` on, `count` of them, positive values.
void make_positive(Setup& setup, size_t first, size_t count);

/// Shortens the patterns until one result of each kernel takes at most this much work to evaluate,
/// or as far as helps. The step itself does as much work as ever.
void repeat_to_save_work(Setup& setup, const Step& step, double most_work);

struct HardData {
  std::string name;
  Setup setup;
};
/// Variants of a setup on which a rewrite that is only right in exact arithmetic goes wrong:
/// offsets, extreme scales and constant rows. One more has other indices and masks.
std::vector<HardData> make_hard_data(const Setup& setup, const Step& step);

/// The reference of the kernel whose operands start at `first`. Sets their probes to its samples.
Reference choose_probes(Setup& setup, size_t first, const Kernel& kernel, const Target& target,
                        const Effort& effort, const Tick& tick);

}  // namespace snell
