#include "host_matrix_unit.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "graph/scalar.hpp"

using snell::Rings;

const char* const host_matrix_prelude = R"(
struct alignas(64) CopyMap { u64 opaque[16]; };
struct Corner { i32 along, across, rest; };
struct Operand { u32 address, panel_bytes, transposed; };
struct MatrixUnit {
  virtual void init_barrier(u32 barrier, int arrivals) = 0;
  virtual void arrive(u32 barrier, int expected_bytes) = 0;
  virtual void wait_for_barrier(u32 barrier, u32 parity, const void* site) = 0;
  virtual void copy_in(u32 to, u32 barrier, const CopyMap* map, Corner corner) = 0;
  virtual void copy_out(u32 panel, const CopyMap* map, Corner corner, const u32* pairs) = 0;
  virtual void wait_for_copies_out(int still_running, const void* site) = 0;
  virtual void begin_products() = 0;
  virtual void product(int kind, f32* sums, int columns, const u32* fragment, Operand left, Operand right, bool accumulates) = 0;
  virtual void commit_products() = 0;
  virtual void wait_for_products(int still_running, const void* site) = 0;
  virtual void copy_unit(u32 to, const void* from, int bytes) = 0;
  virtual void arrive_after_units(u32 barrier) = 0;
  virtual void copy_once(u32 to, const void* from, int bytes, u32 barrier) = 0;
  virtual void barrier_among(int number, int threads, const void* site) = 0;
  virtual void wait_until_reached(const u32* count, u32 needed, const void* site) = 0;
};
#define WRAPPER UNCHECKED FUNCTION
#define UNIT hardware->matrix_unit()
#define SITE __builtin_return_address(0)
constexpr int arrivals_of_a_copy = 1;

WRAPPER u32 shared_address(const char* pointer) { return pointer - hardware->dynamic_shared_memory(1024); }
FUNCTION i32 warp_number(i32 thread) { return thread / 32; }
FUNCTION u32 pair_f16(f32 low, f32 high) { return to_f16(low) | u32(to_f16(high)) << 16; }
FUNCTION u32 pair_bf16(f32 low, f32 high) { return to_bf16(low) | u32(to_bf16(high)) << 16; }
// The product is exact in f32. Rounding the sum twice could differ from the hardware only at a tie.
FUNCTION u32 op_multiply_add_f16s(u32 a, u32 b, u32 c) {
  return pair_f16(fmaf(from_f16(a), from_f16(b), from_f16(c)), fmaf(from_f16(a >> 16), from_f16(b >> 16), from_f16(c >> 16)));
}
FUNCTION u32 op_multiply_add_bf16s(u32 a, u32 b, u32 c) {
  return pair_bf16(fmaf(from_bf16(a), from_bf16(b), from_bf16(c)), fmaf(from_bf16(a >> 16), from_bf16(b >> 16), from_bf16(c >> 16)));
}
WRAPPER void init_barrier(u32 barrier, int arrivals) { UNIT->init_barrier(barrier, arrivals); }
WRAPPER void arrive_at_barrier(u32 barrier) { UNIT->arrive(barrier, 0); }
FUNCTION void arrive_at_barrier_if(bool arrives, u32 barrier) { if (arrives) arrive_at_barrier(barrier); }
WRAPPER void wait_for_barrier(u32 barrier, u32 parity) { UNIT->wait_for_barrier(barrier, parity, SITE); }
FUNCTION void start_rings() { barrier(); }

FUNCTION void fence_for_copies() {}
WRAPPER void copy_unit(u32 to, const void* from, i32 bytes, bool = false) { UNIT->copy_unit(to, from, bytes); }
WRAPPER void arrive_after_units(u32 barrier) { UNIT->arrive_after_units(barrier); }
template <int Panels, int Rows, int Bytes, int RowBytes>
WRAPPER void copy_in(u32 to, u32 arrived, const CopyMap* map, i32 along, i32 across, i32 rest, bool leads) {
  if (!leads) return;
  UNIT->arrive(arrived, Panels * Rows * RowBytes);
  for (int panel = 0; panel < Panels; panel++) UNIT->copy_in(to + panel * Rows * 128, arrived, map, {along + 128 / Bytes * panel, across, rest});
}
WRAPPER void copy_out(u32 panel, const CopyMap* map, i32 along, i32 across, i32 rest, const u32 (&pairs)[16], u32) {
  UNIT->wait_for_copies_out(1, SITE);
  UNIT->copy_out(panel, map, {along, across, rest}, pairs);
}
WRAPPER void finish_copies() { UNIT->wait_for_copies_out(0, SITE); }

template <int Own, int Others> FUNCTION void keep_registers() {}
template <int Transposed, int Bytes> WRAPPER Operand describe(Tile tile) {
  return {tile.slot + locate<Transposed, Bytes>(tile.pitch, tile.own, tile.depth), tile.pitch, Transposed};
}
template <int Kind, int Bytes, int TransposedLeft, int Transposed, int N>
WRAPPER void wgmma(f32 (&d)[N], bool accumulates, Tile b, Tile a) {
  UNIT->product(Kind, d, 2 * N, nullptr, describe<TransposedLeft, Bytes>(a), describe<Transposed, Bytes>(b), accumulates);
}
template <int Kind, int Bytes, int, int Transposed, int N>
WRAPPER void wgmma(f32 (&d)[N], bool accumulates, Tile b, u32 a0, u32 a1, u32 a2, u32 a3) {
  const u32 words[] = {a0, Bytes == 4 ? a2 : a1, Bytes == 4 ? a1 : a2, a3};
  UNIT->product(Kind, d, 2 * N, words, {}, describe<Transposed, Bytes>(b), accumulates);
}
template <int N> FUNCTION void pin(f32 (&)[N]) {}
WRAPPER void begin_products() { UNIT->begin_products(); }
WRAPPER void commit_products() { UNIT->commit_products(); }
template <int StillRunning> WRAPPER void wait_for_products() { UNIT->wait_for_products(StillRunning, SITE); }

WRAPPER void copy_once(u32 to, const void* from, u32 bytes, u32 arrived) { UNIT->copy_once(to, from, bytes, arrived); }
template <int Threads> WRAPPER void barrier_among() { UNIT->barrier_among(1, Threads, SITE); }
template <int Threads> WRAPPER void numbered_barrier(u32 number) { UNIT->barrier_among(number, Threads, SITE); }
WRAPPER void arrive_after_bytes(u32 barrier, u32 bytes) { UNIT->arrive(barrier, bytes); }
WRAPPER void count_arrival(u32* count) { hardware->count_arrival(count); }
WRAPPER void wait_for_count(u32* count, u32 needed) { UNIT->wait_until_reached(count, needed, SITE), hardware->see_arrivals(needed); }
FUNCTION void announce(u32* count, u32 reached) { *count = reached; }
FUNCTION bool has_reached(u32* count, u32 needed) { return *count >= needed; }
WRAPPER void wait_until_reached(u32* count, u32 needed) { UNIT->wait_until_reached(count, needed, SITE), hardware->wait(); }
FUNCTION bool is_elected() { return own_lane() == 0; }
FUNCTION u32 count_lanes(bool holds) {
  u32 count = holds;
  for (int distance = 1; distance < 32; distance *= 2) count += shuffle_xor(count, distance);
  return count;
}
WRAPPER u32 own_thread() { return hardware->thread(); }
WRAPPER char* all_shared() { return hardware->dynamic_shared_memory(1024); }
FUNCTION void gather_lanes() { shuffle_xor(0, 1); }

// For mma.sync. Each lane reads the other lanes' words as the instruction's description places them.
template <class T> WRAPPER T* at_shared_address(u32 address) { return reinterpret_cast<T*>(hardware->dynamic_shared_memory(1024) + address); }
template <class T> FUNCTION void hold(T&) {}
FUNCTION f32 to_tf32(f32 x) { return x == x ? bitcast<f32>(bitcast<u32>(x) + 0x1000 & ~0x1fffu) : x; }
template <int Transposed> FUNCTION void load_matrices(u32* to, u32 address) {
  const int g = own_lane() / 4, t = own_lane() % 4;
  for (int i = 0; i < 4; i++) {
    const auto half = [&](int row, int column) -> u32 { return *at_shared_address<u16>(from_lane(address, 8 * i + row) + 2 * column); };
    const u32 low = Transposed ? half(2 * t, g) : half(g, 2 * t);
    to[i] = low | (Transposed ? half(2 * t + 1, g) : half(g, 2 * t + 1)) << 16;
  }
}
struct of_f16 { static f32 dot(u32 a, u32 b) { return from_f16(a) * from_f16(b) + from_f16(a >> 16) * from_f16(b >> 16); } };
struct of_bf16 { static f32 dot(u32 a, u32 b) { return from_bf16(a) * from_bf16(b) + from_bf16(a >> 16) * from_bf16(b >> 16); } };
struct of_f32 { static f32 dot(u32 a, u32 b) { return bitcast<f32>(a & ~0x1fffu) * bitcast<f32>(b & ~0x1fffu); } };
struct of_i8 { static i32 dot(u32 a, u32 b) { return dot_add(i32(a), i32(b), 0); } };
struct of_f64 { static f64 dot(f64 a, f64 b) { return a * b; } };
// Lane 4g + t has words t and t + 4 of rows g and g + 8 and of column g, and those rows' sums in columns 2t and 2t + 1.
template <class Sum, class Word, class Kind> FUNCTION void mma_words(Sum* d, const Word* a, Word b0, Word b1, Kind) {
  const int g = own_lane() / 4, t = own_lane() % 4;
  for (int k = 0; k < 8; k++) {
    const Word upper = from_lane(a[k / 4 * 2], 4 * g + k % 4), lower = from_lane(a[k / 4 * 2 + 1], 4 * g + k % 4);
    for (int c = 0; c < 2; c++) {
      const Word right = from_lane(k < 4 ? b0 : b1, 4 * (2 * t + c) + k % 4);
      d[c] += Kind::dot(upper, right), d[2 + c] += Kind::dot(lower, right);
    }
  }
}
FUNCTION void mma_words(f64* d, f64 a0, f64 a1, f64 a2, f64 a3, f64 b0, f64 b1) {
  const f64 a[] = {a0, a1, a2, a3};
  mma_words(d, a, b0, b1, of_f64());
}
FUNCTION void let_next_launch_start() {}

#define ENTRY_WITH_STREAM(threads) ENTRY_WITH_RINGS(2, threads)
#define INLINED
#define KERNEL_FOR_A_UNIT(threads, Arguments)                                                             \
  FUNCTION void run_block(u32, i32, const Arguments&);                                                    \
  extern "C" UNCHECKED __attribute__((visibility("default"))) void snell_kernel(                          \
      Hardware* given, const u64* launch, i64 job, i32 thread) {                                          \
    (hardware = given)->dynamic_shared_memory(threads);                                                   \
    Arguments arguments;                                                                                  \
    __builtin_memcpy(&arguments, launch, sizeof(arguments));                                              \
    run_block(job, thread, arguments);                                                                    \
  }                                                                                                       \
  FUNCTION void run_block(u32 block, i32 thread, const Arguments& arguments)
#define ENTRY_WITH_RINGS(jobs, threads) ENTRY_WITH(hardware->dynamic_shared_memory(threads))
)";

std::string define_host_wgmma(const snell::Instruction& row, const std::string& function,
                              const snell::Instruction::Call& call) {
  using enum snell::DType;
  constexpr std::array kinds = {F16, BF16, F32, E4M3, E5M2};
  return fmt::format("#define {} wgmma<{}, {}, {:d}, {:d}>\n", function,
                     std::ranges::find(kinds, row.operand) - kinds.begin(), size_of(row.operand),
                     call.left_transposed, call.right_transposed);
}

namespace {

constexpr uint32_t row_bytes = Rings::panel_bytes;

constexpr int warp_rows = 16;
constexpr int most_depth = 32;
constexpr int group_warps = 4;

/// `kind` is 0 for f16, 1 for bf16, 2 for TF32, 3 for e4m3 and 4 for e5m2.
float widen(uint32_t word, int kind) {
  if (kind == 2) return std::bit_cast<float>(word & ~0x1fffU);
  if (kind > 2) {
    const auto type = kind == 3 ? snell::DType::E4M3 : snell::DType::E5M2;
    return static_cast<float>(snell::read_element(type, &word, 0).real());
  }
  static const std::vector<float> halves = [] {
    std::vector<float> all(1 << 16);
    for (size_t i = 0; i < all.size(); i++) {
      const auto bits = static_cast<uint16_t>(i);
      all[i] = static_cast<float>(snell::read_element(snell::DType::F16, &bits, 0).real());
    }
    return all;
  }();
  return kind == 1 ? std::bit_cast<float>(word << 16) : halves[word & 0xffff];
}

/// What the copy engine does to the four f32 of a unit, since their map says that they are TF32.
void round_to_tf32(char* unit) {
  std::array<uint32_t, 4> words{};
  std::memcpy(words.data(), unit, sizeof(words));
  for (uint32_t& word : words) word += std::isnan(std::bit_cast<float>(word)) ? 0 : 0x1000;
  std::memcpy(unit, words.data(), sizeof(words));
}

/// The row and the first column of a lane's i-th pair, in sums and in operands alike.
std::pair<int, int> place_of_pair(int lane, int i) {
  return {lane / 4 + i % 2 * 8, i / 2 * 8 + lane % 4 * 2};
}

}  // namespace

HostMatrixUnit::HostMatrixUnit(ThreadBlock& block, Dice& dice, std::span<char> shared, Check check,
                               IsEarly is_early)
    : block_(block),
      dice_(dice),
      shared_(shared),
      check_(std::move(check)),
      is_early_(std::move(is_early)),
      haste_(shared.empty() ? 0 : dice.pick({0.0, 0.2, 0.8})) {}

char* HostMatrixUnit::at(uint32_t address, uint32_t bytes) {
  if (size_t{address} + bytes > shared_.size()) block_.fault("an address is outside shared memory");
  return &shared_[address];
}

char* HostMatrixUnit::swizzled(uint32_t address, uint32_t bytes) {
  return at(address ^ (address >> 3 & 0x70), bytes);
}

void HostMatrixUnit::init_barrier(uint32_t barrier, int arrivals) {
  if (barrier % 8 != 0) block_.fault("a barrier is misaligned");
  std::memset(at(barrier, 8), 0, 8);
  barriers_[barrier] = {arrivals, arrivals};
}

HostMatrixUnit::Barrier& HostMatrixUnit::barrier_at(uint32_t address) {
  if (!barriers_.contains(address) || *reinterpret_cast<uint64_t*>(at(address, 8)) != 0)
    block_.fault("a barrier was never made, or was overwritten");
  return barriers_[address];
}

void HostMatrixUnit::settle(Barrier& barrier) {
  if (barrier.missing < 0) block_.fault("a barrier has too many arrivals");
  if (barrier.missing > 0 || barrier.bytes != 0) return;
  barrier.missing = barrier.arrivals;
  barrier.parity ^= 1;
}

void HostMatrixUnit::arrive(uint32_t barrier, int expected_bytes) {
  Barrier& state = barrier_at(barrier);
  state.bytes += expected_bytes;
  state.missing--;
  settle(state);
}

void HostMatrixUnit::wait_for_barrier(uint32_t barrier, uint32_t parity, const void* site) {
  const Barrier& state = barrier_at(barrier);
  block_.wait_until(site, [&] { return state.parity != parity; });
}

void HostMatrixUnit::start(const Copy& copy) {
  const Map& map = copy.map;
  if (map.address % 16 != 0 || map.stride * map.element_bytes % 16 != 0 ||
      copy.corner.along * map.element_bytes % 16 != 0 ||
      copy.panel % (map.box_bytes == row_bytes ? 8 * row_bytes : 128) != 0)
    block_.fault("a copy is misaligned");
  if (std::min({map.columns, map.rows, map.stride, map.box_rows}) < 1 || map.box_rows > 256)
    block_.fault("the copy engine cannot take a map");
  copies_.emplace_back(copy).is_early = is_early_();
}

void HostMatrixUnit::copy_in(uint32_t to, uint32_t barrier, const Map* map, Corner corner) {
  start({to, *map, corner, barrier});
  const auto bytes = static_cast<uint32_t>(map->box_rows * map->box_bytes);
  std::memset(at(to, bytes), 0xff, bytes);
}

void HostMatrixUnit::copy_out(uint32_t panel, const Map* map, Corner corner,
                              const uint32_t* pairs) {
  const int lane = block_.thread() % lanes;
  for (int i = 0; i < 16; i++) {
    const auto [row, column] = place_of_pair(lane, i);
    std::memcpy(swizzled(panel + row * row_bytes + 2 * column, 4), &pairs[i], 4);
  }
  block_.wait_until(nullptr, [] { return true; });
  if (lane == 0) start({panel, *map, corner, 0, block_.thread() / lanes});
}

void HostMatrixUnit::wait_for_copies_out(int still_running, const void* site) {
  const int warp = block_.thread() / lanes;
  block_.wait_until(site, [&] {
    const auto is_own = [&](const Gather& gather) { return gather.thread / lanes == warp; };
    return std::ranges::count(copies_, warp, &Copy::warp) <= still_running &&
           std::ranges::none_of(gathers_, is_own);
  });
}

void HostMatrixUnit::complete(size_t index) {
  const auto [panel, map, corner, barrier, warp, is_early] = copies_[index];
  copies_.erase(copies_.begin() + static_cast<ptrdiff_t>(index));
  const bool out = warp >= 0;
  for (int64_t row = 0; row < map.box_rows; row++) {
    const int64_t across = corner.across + row;
    for (int unit = 0; unit < map.box_bytes / 16; unit++) {
      const int64_t along = corner.along + 16 / map.element_bytes * unit;
      const bool inside = across >= 0 && across < map.rows && along >= 0 && corner.rest >= 0;
      const int64_t bytes =
          inside ? std::clamp<int64_t>(map.element_bytes * (map.columns - along), 0, 16) : 0;
      const auto plain = static_cast<uint32_t>(panel + row * map.box_bytes + int64_t{16} * unit);
      char* near = map.box_bytes == row_bytes ? swizzled(plain, 16) : at(plain, 16);
      if (!out) std::memset(near, 0, 16);
      if (bytes == 0) continue;
      char* far = reinterpret_cast<char*>(map.address) + 16 * int64_t{corner.rest} +
                  map.element_bytes * (across * map.stride + along);
      check_(far, bytes, out, is_early);
      std::memcpy(out ? far : near, out ? near : far, bytes);
      if (!out && map.element_bytes == 4) round_to_tf32(near);
    }
  }
  if (out) return;
  barrier_at(barrier).bytes -= map.box_rows * map.box_bytes;
  settle(barrier_at(barrier));
}

void HostMatrixUnit::copy_unit(uint32_t to, const void* from, int bytes) {
  if (to % 16 != 0 || reinterpret_cast<uintptr_t>(from) % 16 != 0)
    block_.fault("a copy is misaligned");
  if (bytes > 0) check_(from, bytes, false, is_early_());
  std::memset(at(to, 16), 0xff, 16);
  threads_[block_.thread()].units.push_back({to, from, bytes});
}

void HostMatrixUnit::arrive_after_units(uint32_t barrier) {
  gathers_.push_back(
      {barrier, block_.thread(), std::exchange(threads_[block_.thread()].units, {})});
}

void HostMatrixUnit::copy_once(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  if (bytes <= 0 || bytes % 16 != 0) block_.fault("a copy is misaligned");
  copy_unit(to, from, bytes);
  std::memset(at(to, bytes), 0xff, bytes);
  arrive_after_units(barrier);
  gathers_.back().counts_bytes = true;
}

void HostMatrixUnit::barrier_among(int number, int threads, const void* site) {
  Meeting& meeting = meetings_[number];
  if (number > 15 || (meeting.arrived > 0 && meeting.expected != threads))
    block_.fault("there is no such barrier, or its warps disagree about how many they are");
  const int round = meeting.round;
  meeting = meeting.arrived + 1 == threads ? Meeting{0, 0, round + 1}
                                           : Meeting{meeting.arrived + 1, threads, round};
  block_.wait_until(site, [&] { return meeting.round > round; });
}

void HostMatrixUnit::wait_until_reached(const uint32_t* count, uint32_t needed, const void* site) {
  block_.wait_until(site, [&] { return *count >= needed; });
}

bool HostMatrixUnit::advance(bool must) {
  if (!gathers_.empty() && (copies_.empty() || dice_.chance(0.9))) {
    if (!must && !dice_.chance(haste_)) return false;
    const int thread = gathers_[dice_.below(std::ssize(gathers_))].thread;
    const auto oldest = std::ranges::find(gathers_, thread, &Gather::thread);
    for (const auto& [to, from, bytes] : oldest->units)
      std::memcpy(std::memset(at(to, 16), 0, 16), from, bytes);
    if (oldest->counts_bytes) {
      barrier_at(oldest->barrier).bytes -= oldest->units[0].bytes;
      settle(barrier_at(oldest->barrier));
    } else {
      arrive(oldest->barrier, 0);
    }
    gathers_.erase(oldest);
    return true;
  }
  if (copies_.empty() || (!must && !dice_.chance(haste_))) return false;
  // A wait counts a warp's copies out from the oldest.
  const auto chosen = copies_.begin() + dice_.below(std::ssize(copies_));
  complete((chosen->warp < 0 ? chosen : std::ranges::find(copies_, chosen->warp, &Copy::warp)) -
           copies_.begin());
  return true;
}

void HostMatrixUnit::begin_products() { threads_[block_.thread()].has_begun = true; }

void HostMatrixUnit::product(int kind, float* sums, int columns, const uint32_t* fragment,
                             Operand left, Operand right, bool accumulates) {
  Thread& thread = threads_[block_.thread()];
  Warp& warp = warps_[block_.thread() / lanes];
  if (!thread.has_begun) block_.fault("a product has no fence before it");
  if (columns % 8 != 0 || columns > 256) block_.fault("there is no product of this width");
  const size_t index = thread.issued++ - warp.done;
  if (index == warp.running.size()) {
    for (const Copy& copy : copies_) {
      const auto fills = [&](const Operand& x) {
        return x.address - copy.panel < copy.map.box_rows * copy.map.box_bytes;
      };
      if (fills(right) || (!fragment && fills(left)))
        block_.fault("a product starts before its operand has arrived");
    }
    warp.running.push_back({kind, fragment != nullptr, accumulates, columns, left, right});
    warp.history = snell::hash_of(warp.history, left.address, right.address, columns);
  }
  Product& product = warp.running[index];
  if (product.left.address != left.address || product.right.address != right.address)
    block_.fault("the lanes of a product disagree");
  product.sums[block_.thread() % lanes] = sums;
  if (fragment) std::copy_n(fragment, 4, product.fragments[block_.thread() % lanes].begin());
}

void HostMatrixUnit::commit_products() {
  Thread& thread = threads_[block_.thread()];
  thread.commits.push_back(thread.issued);
  thread.has_begun = false;
}

void HostMatrixUnit::wait_for_products(int still_running, const void* site) {
  block_.wait_until(site, [] { return true; });
  const std::vector<size_t>& commits = threads_[block_.thread()].commits;
  if (std::ssize(commits) <= still_running) return;
  const int number = block_.thread() / lanes;
  for (Warp& warp = warps_[number]; warp.done < commits.end()[-1 - still_running]; warp.done++) {
    multiply(warp.running.front(), number);
    warp.running.pop_front();
  }
}

void HostMatrixUnit::multiply(const Product& product, int warp) {
  const int bytes = product.kind == 2 ? 4 : product.kind > 2 ? 1 : 2;
  const int depth = most_depth / bytes;
  const auto element = [&](const Operand& x, int own, int k) {
    if (x.transposed && bytes != 2) block_.fault("only halves can be transposed");
    const uint32_t offset = x.transposed ? own / 64 * x.panel_bytes + k * row_bytes + own % 64 * 2
                                         : own * row_bytes + bytes * k;
    uint32_t word = 0;
    std::memcpy(&word, swizzled(x.address + offset, bytes), bytes);
    return widen(word, product.kind);
  };
  float left[warp_rows][most_depth];
  for (int row = 0; row < warp_rows; row++) {
    for (int k = 0; k < depth; k++) {
      const int word = k * bytes / 4;
      left[row][k] =
          product.in_registers
              ? widen(product.fragments[row % 8 * 4 + word % 4][word / 4 * 2 + row / 8] >>
                          k * bytes % 4 * 8,
                      product.kind)
              : element(product.left, warp % group_warps * warp_rows + row, k);
    }
  }
  for (int column = 0; column < product.columns; column++) {
    float right[most_depth];
    for (int k = 0; k < depth; k++) right[k] = element(product.right, column, k);
    for (int row = 0; row < warp_rows; row++) {
      float& sum =
          product.sums[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
      float total = product.accumulates ? sum : 0;
      for (int k = 0; k < depth; k++) total += left[row][k] * right[k];
      sum = total;
    }
  }
}

void HostMatrixUnit::finish() {
  if (!copies_.empty() || !gathers_.empty()) block_.fault("the job ends with a copy on its way");
  for (const auto& [number, warp] : warps_) {
    if (!warp.running.empty()) block_.fault("the job ends with a product running");
    const auto next = warps_.find(number - number % group_warps + (number + 1) % 4);
    if (warp.history != (next == warps_.end() ? 0 : next->second.history))
      block_.fault("the four warps of a product disagree");
  }
}
