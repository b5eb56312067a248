// Stands in for XLA's custom call that launches PTX, and for the GPU behind it.
//
// Each lane of a warp is a fiber, which runs alone until it has to meet other lanes. So if a lane
// reads what another writes, with no meeting in between, the result depends on the order of the
// lanes, as it may on a GPU. Blocks run one after another, and so do a block's warps, each until it
// ends or comes to the block's barrier. Tests choose all three orders.

#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

struct Index {
  unsigned x;
};
Index threadIdx, blockIdx;
bool has_gpu_nans;

namespace {

namespace ffi = xla::ffi;

constexpr unsigned kWarp = 32, kMaxBlock = 256;
enum Order { kForwards, kBackwards, kShuffled };
Order order = kShuffled;

struct Lane {
  alignas(16) char stack[1 << 18];
  jmp_buf place;
  bool is_done, is_at_barrier;
  unsigned mask;  // The lanes that it waits for, if any.
  unsigned value, from, received;
} block[kMaxBlock];

jmp_buf scheduler;
std::function<void()> run_thread;

// The C library's own `_longjmp`. The one that AddressSanitizer puts before it is far slower, as it
// clears its marks from the frames that a jump abandons. A fiber comes back to its frames.
const auto Jump = reinterpret_cast<void (*)(jmp_buf, int)>(dlsym(RTLD_NEXT, "_longjmp"));

// `swapcontext` makes a system call, so contexts only start the fibers.
__attribute__((noinline)) void Switch(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) Jump(to, 1);
}

void RunLane() {
  for (Lane& lane = block[threadIdx.x];; lane.is_done = true) {
    Switch(lane.place, scheduler);
    run_thread();
  }
}

__attribute__((noinline)) void StartFiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = block[threadIdx.x].stack;
  context.uc_stack.ss_size = sizeof(Lane::stack);
  makecontext(&context, RunLane, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

std::vector<unsigned> InOrder(unsigned count, std::mt19937& random) {
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == kBackwards) std::reverse(numbers.begin(), numbers.end());
  if (order == kShuffled) std::shuffle(numbers.begin(), numbers.end(), random);
  return numbers;
}

// If all the lanes of the mask have come to it, hands each its value, and lets them go on.
void TryToMeet(Lane* lanes, unsigned mask) {
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    const Lane& lane = lanes[__builtin_ctz(rest)];
    if (lane.mask != mask || !(mask >> lane.from & 1)) return;
  }
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    Lane& lane = lanes[__builtin_ctz(rest)];
    lane.received = lanes[lane.from].value;
    lane.mask = 0;
  }
}

void RunWarp(unsigned first_thread, const std::vector<unsigned>& turns) {
  Lane* const lanes = block + first_thread;
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (const unsigned i : turns) {
      if (lanes[i].is_done || lanes[i].is_at_barrier || lanes[i].mask) continue;
      threadIdx.x = first_thread + i;
      Switch(scheduler, lanes[i].place);
      has_moved = true;
    }
    for (unsigned i = 0; i < kWarp; ++i) TryToMeet(lanes, lanes[i].mask);
  }
}

// False if a lane waits for one that never comes.
bool RunBlock(unsigned size, std::mt19937& random) {
  const auto all = [&](bool Lane::* flag) {
    return std::all_of(block, block + size, std::mem_fn(flag));
  };
  do {
    for (unsigned i = 0; i < size; ++i) block[i].is_done = block[i].is_at_barrier = false;
    for (const unsigned warp : InOrder(size / kWarp, random)) {
      RunWarp(warp * kWarp, InOrder(kWarp, random));
    }
  } while (all(&Lane::is_at_barrier));
  return all(&Lane::is_done);
}

bool RunGrid(unsigned num_blocks, unsigned block_size) {
  static bool has_fibers = false;
  for (threadIdx.x = 0; !has_fibers && threadIdx.x < kMaxBlock; ++threadIdx.x) {
    block[threadIdx.x].mask = 0;
    StartFiber();
  }
  has_fibers = true;
  std::mt19937 random;
  for (const unsigned number : InOrder(num_blocks, random)) {
    blockIdx.x = number;
    if (!(has_fibers = RunBlock(block_size, random))) return false;
  }
  return true;
}

// The arrays of this size stand for those in the host's memory, whose bytes cross the link.
size_t counted_size = -1;
std::vector<const char*> counted;

void Count(const char* at, size_t size, size_t& total) {
  for (const char* start : counted) total += size_t(at - start) < counted_size ? size : 0;
}

// Each array gets an allocation of its exact size, whose ends AddressSanitizer can guard, and with
// no more alignment than XLA promises. A new result starts as NaN, or as -1.
class DeviceMemory {
 public:
  void* Add(const ffi::AnyBuffer& buffer, bool is_given) {
    void* const host = buffer.untyped_data();
    for (const Copy& copy : copies_) {
      if (copy.host == host) return copy.device.get();
    }
    const size_t size = buffer.size_bytes();
    char* device =
        copies_.emplace_back(Copy{host, size, std::make_unique<char[]>(size)}).device.get();
    if (size == counted_size) counted.push_back(device);
    return is_given ? std::memcpy(device, host, size) : std::memset(device, 0xFF, size);
  }

  // Not only results change: custom_call.py may pass an offloaded array as an operand alone.
  void WriteBack() const {
    for (const auto& [host, size, device] : copies_) {
      if (size && std::memcmp(host, device.get(), size)) std::memcpy(host, device.get(), size);
    }
  }

  ~DeviceMemory() { counted.clear(); }

 private:
  struct Copy {
    void* host;
    size_t size;
    std::unique_ptr<char[]> device;
  };
  std::vector<Copy> copies_;
};

// In place of PTX, `kernel_data` has the path of a library.
ffi::Error Launch(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes) {
  static std::mutex one_gpu;
  const std::lock_guard lock(one_gpu);
  const std::string path(*attributes.get<std::string_view>("kernel_data"));
  void* const library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) return ffi::Error::Internal(dlerror());
  const auto kernel = reinterpret_cast<bool (*)(void* const*, unsigned)>(dlsym(library, "Kernel"));
  const int32_t num_blocks = *attributes.get<int32_t>("grid_x");
  const int32_t block_size = *attributes.get<int32_t>("block_x");
  if (num_blocks < 1 || block_size % kWarp || block_size > int{kMaxBlock} ||
      args.size() + results.size() > 512) {
    return ffi::Error::InvalidArgument("a GPU would refuse this launch");
  }

  DeviceMemory memory;
  std::vector<void*> pointers;
  for (size_t i = 0; i < args.size(); ++i) {
    pointers.push_back(memory.Add(*args.get<ffi::AnyBuffer>(i), true));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    pointers.push_back(memory.Add(**results.get<ffi::AnyBuffer>(i), false));
  }
  bool is_called = false;
  run_thread = [&] { is_called = kernel(pointers.data(), pointers.size()); };

  // XLA has this thread flush subnormal values to zero, and a GPU does not.
  std::fenv_t settings;
  std::fegetenv(&settings);
  std::fesetenv(FE_DFL_ENV);
  const bool has_ended = RunGrid(num_blocks, block_size);
  std::fesetenv(&settings);

  if (!is_called) return ffi::Error::InvalidArgument("the kernel takes another number of pointers");
  if (!has_ended) return ffi::Error::Internal("a lane waits for one that never comes");
  memory.WriteBack();
  return ffi::Error::Success();
}

}  // namespace

unsigned Exchange(unsigned mask, unsigned value, unsigned from) {
  Lane& lane = block[threadIdx.x];
  lane.mask = mask, lane.value = value, lane.from = from;
  Switch(lane.place, scheduler);
  return lane.received;
}

void __syncthreads() {
  block[threadIdx.x].is_at_barrier = true;
  Switch(block[threadIdx.x].place, scheduler);
}

// A NaN that was loaded keeps its bits on a GPU, so one of the orders leaves NaNs as they are.
extern "C" void SetOrder(int number) {
  order = static_cast<Order>(number);
  has_gpu_nans = order != kForwards;
}

// Compiled with -fsanitize=thread, a kernel calls these at each access to memory. Here they count.
extern "C" {
size_t bytes_read, bytes_written;
void CountArraysOf(size_t size) { counted_size = size, bytes_read = bytes_written = 0; }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_read_range(char* at, size_t size) { Count(at, size, bytes_read); }
void __tsan_write_range(char* at, size_t size) { Count(at, size, bytes_written); }
#define HOOKS(size)                                                 \
  void __tsan_read##size(char* at) { __tsan_read_range(at, size); } \
  void __tsan_write##size(char* at) { __tsan_write_range(at, size); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(LaunchPtx, Launch,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
