// What hopper.inc reaches, for one job on the host: barriers in shared memory, the copy engine and
// products. Whatever the hardware does by itself is done late. A copy in spoils its slot at once
// and fills it at a random time, a copy out reads its panel at a random time, and a product reads
// its operands and writes its sums only when a wait needs it to.
#pragma once

#include <deque>
#include <map>
#include <span>

#include "target/target.hpp"
#include "thread_block.hpp"

/// In place of hopper.inc, and of the part of nvidia.inc that only channels use.
extern const char* const host_matrix_prelude;
/// In place of the `define` of a row for wgmma.
std::string define_host_wgmma(const snell::Instruction& row, const std::string& function,
                              const snell::Instruction::Call& call);

/// The prelude declares the virtual methods in this order. Shared addresses are offsets.
class HostMatrixUnit {
 public:
  /// As `arguments_of` lays it out when there is no copy engine.
  struct Map {
    uint64_t address;
    int64_t columns, rows, stride, box_rows, element_bytes, box_bytes;
  };
  struct Corner {
    int32_t along, across, rest;
  };
  struct Operand {
    uint32_t address, panel_bytes, transposed;
  };
  /// Faults unless the job may touch this much of global memory.
  using Check =
      std::function<void(const void* address, uint64_t bytes, bool writes, bool is_early)>;
  /// Whether the running thread has yet to wait for the earlier launches.
  using IsEarly = std::function<bool()>;

  HostMatrixUnit(ThreadBlock& block, Dice& dice, std::span<char> shared, Check check,
                 IsEarly is_early);

  virtual void init_barrier(uint32_t barrier, int arrivals);
  virtual void arrive(uint32_t barrier, int expected_bytes);
  virtual void wait_for_barrier(uint32_t barrier, uint32_t parity, const void* site);
  virtual void copy_in(uint32_t to, uint32_t barrier, const Map* map, Corner corner);
  virtual void copy_out(uint32_t panel, const Map* map, Corner corner, const uint32_t* pairs);
  virtual void wait_for_copies_out(int still_running, const void* site);
  virtual void begin_products();
  /// The left operand is `fragment`, unless that is null.
  virtual void product(int kind, float* sums, int columns, const uint32_t* fragment, Operand left,
                       Operand right, bool accumulates);
  virtual void commit_products();
  virtual void wait_for_products(int still_running, const void* site);
  virtual void copy_unit(uint32_t to, const void* from, int bytes);
  virtual void arrive_after_units(uint32_t barrier);
  virtual void copy_once(uint32_t to, const void* from, int bytes, uint32_t barrier);
  virtual void barrier_among(int number, int threads, const void* site);
  virtual void wait_until_reached(const uint32_t* count, uint32_t needed, const void* site);

  /// Perhaps completes a copy, and always does with `must`. Says whether it did.
  bool advance(bool must);
  /// Faults if the job has left something running.
  void finish();

 private:
  static constexpr int lanes = ThreadBlock::lanes;

  struct Barrier {
    int arrivals, missing;
    int64_t bytes = 0;
    uint32_t parity = 0;
  };
  struct Meeting {
    int arrived = 0, expected = 0, round = 0;
  };
  struct Copy {
    uint32_t panel;
    Map map;
    Corner corner;
    uint32_t barrier = 0;  ///< Of a copy in.
    int warp = -1;         ///< Of a copy out.
    bool is_early = false;
  };
  struct Product {
    int kind;
    bool in_registers, accumulates;
    int columns;
    Operand left, right;
    std::array<float*, lanes> sums;
    std::array<std::array<uint32_t, 4>, lanes> fragments;
  };
  struct Warp {
    std::deque<Product> running;
    size_t done = 0;
    snell::Hash history = 0;
  };
  struct Unit {
    uint32_t to;
    const void* from;
    int bytes;
  };
  struct Gather {
    uint32_t barrier;
    int thread;
    std::vector<Unit> units;
    bool counts_bytes = false;  ///< In place of arriving.
  };
  struct Thread {
    std::vector<Unit> units;
    size_t issued = 0;
    std::vector<size_t> commits;
    bool has_begun = false;
  };

  char* at(uint32_t address, uint32_t bytes);
  char* swizzled(uint32_t address, uint32_t bytes);
  Barrier& barrier_at(uint32_t address);
  void settle(Barrier& barrier);
  void start(const Copy& copy);
  void complete(size_t copy);
  void multiply(const Product& product, int warp);

  ThreadBlock& block_;
  Dice& dice_;
  std::span<char> shared_;
  Check check_;
  IsEarly is_early_;
  double haste_;
  std::map<int, Meeting> meetings_;  ///< By the number of a barrier among some of the threads.
  std::map<uint32_t, Barrier> barriers_;
  std::vector<Copy> copies_;
  std::vector<Gather> gathers_;
  std::map<int, Warp> warps_;
  std::map<int, Thread> threads_;
};
