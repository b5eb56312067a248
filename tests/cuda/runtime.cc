// Stands in for XLA's custom call that launches PTX, and for the GPU behind it.
//
// Each lane of a warp is a fiber, which runs alone until it has to meet other lanes. So if a lane
// reads what another writes, with no meeting in between, the result depends on the order of the
// lanes, as it may on a GPU. Warps run one after another. Tests choose both orders.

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

constexpr unsigned kWarp = 32;
enum Order { kForwards, kBackwards, kShuffled };
Order order = kShuffled;

struct Lane {
  alignas(16) char stack[1 << 18];
  jmp_buf place;
  bool is_done;
  unsigned mask;  // The lanes that it waits for, if any.
  unsigned value, from, received;
} lanes[kWarp];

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
  for (Lane& lane = lanes[threadIdx.x % kWarp];; lane.is_done = true) {
    Switch(lane.place, scheduler);
    run_thread();
  }
}

__attribute__((noinline)) void StartFiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = lanes[threadIdx.x].stack;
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
void TryToMeet(unsigned mask) {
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

// False if a lane waits for one that never comes.
bool RunWarp(unsigned first_thread, const std::vector<unsigned>& turns) {
  for (Lane& lane : lanes) lane.is_done = false;
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (const unsigned i : turns) {
      if (lanes[i].is_done || lanes[i].mask) continue;
      threadIdx.x = first_thread + i;
      Switch(scheduler, lanes[i].place);
      has_moved = true;
    }
    for (const Lane& lane : lanes) TryToMeet(lane.mask);
  }
  return std::all_of(lanes, lanes + kWarp, [](const Lane& lane) { return lane.is_done; });
}

bool RunGrid(unsigned num_blocks, unsigned block_size) {
  static bool has_fibers = false;
  for (threadIdx.x = 0; !has_fibers && threadIdx.x < kWarp; ++threadIdx.x) {
    lanes[threadIdx.x].mask = 0;
    StartFiber();
  }
  has_fibers = true;
  std::mt19937 random;
  const unsigned warps = block_size / kWarp;
  for (const unsigned warp : InOrder(num_blocks * warps, random)) {
    blockIdx.x = warp / warps;
    if (!(has_fibers = RunWarp(warp % warps * kWarp, InOrder(kWarp, random)))) return false;
  }
  return true;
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
    char* device = copies_.emplace_back(Copy{host, std::make_unique<char[]>(size)}).device.get();
    return is_given ? std::memcpy(device, host, size) : std::memset(device, 0xFF, size);
  }

 private:
  struct Copy {
    void* host;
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
  if (num_blocks < 1 || block_size % kWarp || block_size > 1024 ||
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
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    std::memcpy(result.untyped_data(), pointers[args.size() + i], result.size_bytes());
  }
  return ffi::Error::Success();
}

}  // namespace

unsigned Exchange(unsigned mask, unsigned value, unsigned from) {
  Lane& lane = lanes[threadIdx.x % kWarp];
  lane.mask = mask, lane.value = value, lane.from = from;
  Switch(lane.place, scheduler);
  return lane.received;
}

// A NaN that was loaded keeps its bits on a GPU, so one of the orders leaves NaNs as they are.
extern "C" void SetOrder(int number) {
  order = static_cast<Order>(number);
  has_gpu_nans = order != kForwards;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(LaunchPtx, Launch,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
