#include "sim/machine.hpp"

#include <algorithm>
#include <bit>
#include <csignal>
#include <cstring>
#include <numeric>
#include <random>

#include "core/fail.hpp"

// swapcontext() makes a system call, and a kernel switches fibers at every shuffle.
extern "C" void nybble_switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
nybble_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace nybble::sim {

Thread* current = nullptr;
Cluster cluster;

namespace {

constexpr int kSavedRegisters = 6;
/// Not a power of two, so that the tops of the stacks fall in different cache sets.
constexpr size_t kStackBytes = 48 * 1024 + 320;
constexpr size_t kMaxThreads = size_t{1024} * gpu::kMaxClusterSize;

std::mt19937_64 schedule;  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
std::vector<Thread> threads;
std::vector<Wave> waves;
const std::function<void()>* kernel = nullptr;
void* scheduler_stack = nullptr;
std::string failure;

void* enter_next_lane(Wave& wave) {
  const int lane = wave.last_lane_first ? 63 - std::countl_zero(wave.ready) : std::countr_zero(wave.ready);
  wave.ready ^= uint64_t{1} << lane;
  current = &wave.lanes[lane];
  return current->stack_pointer;
}

void suspend(const char* reason) {
  Thread& self = *current;
  self.waits_for = reason;
  nybble_switch_stacks(&self.stack_pointer,
                       self.wave->ready != 0 ? enter_next_lane(*self.wave) : scheduler_stack);
}

void thread_main() {
  (*kernel)();
  current->block->meeting.leave();
  cluster.meeting.leave();
  suspend(nullptr);
}

/// A stack on which the first switch returns into thread_main().
void* fresh_stack(size_t thread) {
  static const auto stacks = std::make_unique_for_overwrite<uint8_t[]>(kMaxThreads * kStackBytes);
  void** top = reinterpret_cast<void**>(&stacks[thread * kStackBytes] + kStackBytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(&thread_main);
  return top - 2 - kSavedRegisters;
}

void start_cluster(int64_t index, int wave_size, std::span<const std::shared_ptr<void>> shared) {
  const gpu::Grid& grid = cluster.grid;
  const int members = grid.threads * grid.cluster;
  cluster.meeting = {members, members};
  cluster.blocks.assign(grid.cluster, {});
  cluster.in_flight.clear();
  cluster.late.clear();
  cluster.exit_checks.clear();
  threads.resize(members);
  waves.assign(static_cast<size_t>(ceil_div(grid.threads, wave_size)) * grid.cluster, {});
  auto wave = waves.begin();
  for (int rank = 0; rank < grid.cluster; ++rank) {
    Block& block = cluster.blocks[rank];
    block = {static_cast<uint32_t>(index * grid.cluster + rank),
             rank,
             static_cast<uint8_t*>(shared[rank].get()),
             {grid.threads, grid.threads}};
    std::fill_n(block.shared, grid.shared_bytes, kPoison);
    for (int first = 0; first < grid.threads; first += wave_size, ++wave) {
      const int lanes = lesser(wave_size, grid.threads - first);
      wave->lanes = std::span(threads).subspan(rank * grid.threads + first, lanes);
      wave->ready = ~uint64_t{0} >> (64 - lanes);
      for (int lane = 0; lane < lanes; ++lane) {
        wave->lanes[lane] = {fresh_stack(rank * grid.threads + first + lane),
                             static_cast<uint32_t>(first + lane),
                             lane,
                             &*wave,
                             &block,
                             "its turn",
                             !grid.overlaps};
      }
    }
  }
}

void land_one_copy() {
  std::swap(cluster.in_flight.front(), cluster.in_flight[schedule() % cluster.in_flight.size()]);
  cluster.in_flight.front()();
  cluster.in_flight.pop_front();
}

void check_all_exited() {
  std::string stuck;
  for (const Wave& wave : waves) {
    const auto waiting = std::ranges::find_if(wave.lanes, &Thread::waits_for);
    if (waiting == wave.lanes.end()) continue;
    stuck += text("\n    block {}, thread {}: {}", waiting->block->index, waiting->index, waiting->waits_for);
  }
  if (!stuck.empty()) fail<Error>("simulator: deadlock. The first waiting thread of each wave:{}", stuck);
  current = nullptr;
  for (const auto& check : cluster.exit_checks) check();
}

void run_cluster() {
  std::vector<Wave*> ready;
  while (failure.empty()) {
    ready.clear();
    for (Wave& wave : waves) {
      if (wave.ready != 0) ready.push_back(&wave);
    }
    if (ready.empty() && !cluster.late.empty() && (cluster.in_flight.empty() || schedule() % 2 == 0)) {
      current = nullptr;
      cluster.late.front()();
      cluster.late.pop_front();
    } else if (!cluster.in_flight.empty() && (ready.empty() || schedule() % 4 == 0)) {
      current = nullptr;
      land_one_copy();
    } else if (ready.empty()) {
      return check_all_exited();
    } else {
      Wave& wave = *ready[schedule() % ready.size()];
      wave.last_lane_first = schedule() % 2 == 0;
      nybble_switch_stacks(&scheduler_stack, enter_next_lane(wave));
    }
  }
  throw Error(std::exchange(failure, {}));
}

/// Turns a signal into a fault for as long as it lives.
class Trap {
 public:
  explicit Trap(int signal) : signal_(signal) {
    struct sigaction action{};
    action.sa_flags = SA_NODEFER;  // The handler never returns.
    // Kernels are compiled to trap on a misaligned access, which a GPU refuses and x86 does not.
    action.sa_handler = [](int which) {
      fault(which == SIGILL ? "misaligned access" : "access out of bounds");
    };
    sigaction(signal, &action, &previous_);
  }
  Trap(const Trap&) = delete;
  Trap& operator=(const Trap&) = delete;
  ~Trap() { sigaction(signal_, &previous_, nullptr); }

 private:
  int signal_;
  struct sigaction previous_{};
};

}  // namespace

uint8_t* Block::asynchronous_view() {
  view_bytes.resize(cluster.grid.shared_bytes, kPoison);
  return view_bytes.data();
}

void Sleepers::sleep(const char* reason) {
  threads_.push_back(current);
  suspend(reason);
}

void Sleepers::wake_all() {
  for (const Thread* thread : threads_) thread->wave->ready |= uint64_t{1} << thread->lane;
  threads_.clear();
  woken_ = ++cluster.clock;
}

void Sleepers::pass() const { current->wave->synchronized = greater(current->wave->synchronized, woken_); }

void Meeting::arrive(const char* reason) {
  if (--missing > 0) {
    sleepers.sleep(reason);
  } else {
    missing = members;
    sleepers.wake_all();
  }
  sleepers.pass();
}

void Meeting::leave() {
  --members;
  if (--missing > 0) return;
  missing = members;
  sleepers.wake_all();
}

void together(void* operands, Collective collective) {
  Wave& wave = *current->wave;
  if (wave.arrived > 0 && wave.collective != collective) fault("a wave's lanes are at different operations");
  wave.collective = collective;
  wave.operands[current->lane] = operands;
  if (++wave.arrived < wave.lanes.size()) return suspend("the rest of its wave");
  wave.arrived = 0;
  collective(std::span(wave.operands).first(wave.lanes.size()));
  wave.ready = ~uint64_t{0} >> (64 - wave.lanes.size()) ^ uint64_t { 1 } << current->lane;
}

void fault(const std::string& reason) {
  if (current == nullptr) fail<Error>("simulator: {}", reason);
  failure = text("simulator: {}, in block {}, thread {}", reason, current->block->index, current->index);
  nybble_switch_stacks(&current->stack_pointer, scheduler_stack);
  std::abort();
}

void reseed(uint64_t seed) { schedule.seed(seed); }

void run(const gpu::Grid& grid, int wave_size, const std::function<void()>& body) {
  const Trap out_of_bounds(SIGSEGV);
  const Trap misaligned(SIGILL);
  std::vector<std::shared_ptr<void>> shared(grid.cluster);
  for (auto& memory : shared) memory = allocate_guarded(grid.shared_bytes, 16);
  std::vector<int64_t> order(grid.blocks / grid.cluster);
  std::iota(order.begin(), order.end(), 0);
  if (!grid.is_ordered) std::ranges::shuffle(order, schedule);
  kernel = &body;
  cluster.grid = grid;
  for (const int64_t index : order) {
    start_cluster(index, wave_size, shared);
    run_cluster();
  }
  current = nullptr;
}

}  // namespace nybble::sim
