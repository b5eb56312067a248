// Sharing a range of rows among the caller and XLA's thread pool.

#pragma once

#include <atomic>
#include <cfenv>
#include <memory>
#include <thread>

#include "common/call.h"
#include "common/isa.h"

namespace jaxops {

// How a range is cut into tasks.
struct Plan {
  int64_t count;
  int64_t grain;
  int64_t num_tasks;
  int64_t num_workers;

  Plan(const Call& call, int64_t rows, int64_t rows_per_task)
      : count(rows),
        grain(rows_per_task),
        num_tasks((count + grain - 1) / grain),
        // Waking a thread costs about as much as a few tasks.
        num_workers(std::max<int64_t>(std::min(call.num_threads, num_tasks / 4), 1)) {}

  // For tasks that are each worth waking a thread for.
  static Plan OfLarge(int64_t tasks, int64_t threads) { return Plan(tasks, threads); }

 private:
  Plan(int64_t tasks, int64_t threads)
      : count(tasks),
        grain(1),
        num_tasks(tasks),
        num_workers(std::max<int64_t>(std::min(tasks, threads), 1)) {}
};

// The rows in a task that reads or writes them at random.
inline int64_t RowsPerTask(int64_t width) {
  return std::max<int64_t>(8192 / std::max<int64_t>(width, 16), 1);
}

// How many rows ahead to prefetch.
constexpr int64_t kAhead = 16;

// Calls `body(isa, worker, begin, end)` for each task. It may throw only std::bad_alloc.
//
// The caller takes tasks too, and waits only for those that a helper has begun. So a busy pool
// cannot deadlock it, and a helper that starts late finds no task and never touches `body`.
template <class Body>
void ParallelFor(const Call& call, const Plan& plan, const Body& body) {
  struct Progress {
    alignas(64) std::atomic<int64_t> next{0};
    alignas(64) std::atomic<int64_t> done{0};
    std::atomic<bool> lacks_memory{false};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, plan, task_body = &body](int64_t worker) {
    int64_t done = 0;
    for (int64_t task; (task = progress->next.fetch_add(1)) < plan.num_tasks; ++done) {
      const int64_t begin = task * plan.grain, end = std::min(begin + plan.grain, plan.count);
      try {
        WithBestIsa([&](auto isa) { (*task_body)(isa, worker, begin, end); });
      } catch (const std::bad_alloc&) {
        progress->lacks_memory = true;
      }
    }
    progress->done.fetch_add(done);
  };

  // XLA flushes subnormals by a flag of each thread, so helpers take the caller's flags.
  std::fenv_t flags;
  std::fegetenv(&flags);
  try {
    for (int64_t worker = 1; worker < plan.num_workers; ++worker) {
      call.schedule([work, worker, flags] {
        std::fenv_t own;
        std::fegetenv(&own);
        std::fesetenv(&flags);
        work(worker);
        std::fesetenv(&own);
      });
    }
  } catch (const std::bad_alloc&) {
    // Helpers may have begun, so this must not unwind. The caller does the rest.
  }
  work(0);
  while (progress->done.load() < plan.num_tasks) std::this_thread::yield();
  if (progress->lacks_memory) throw std::bad_alloc();
}

// Float32 working space for each worker, zeroed and on cache lines of its own.
class Scratch {
 public:
  Scratch(int64_t num_workers, int64_t size)
      : stride_((size + 31) / 16 * 16), values_(num_workers * stride_ + 16) {}

  float* operator[](int64_t worker) {
    const auto skip = -reinterpret_cast<uintptr_t>(values_.data()) % 64 / sizeof(float);
    return values_.data() + skip + worker * stride_;
  }

 private:
  int64_t stride_;
  std::vector<float> values_;
};

}  // namespace jaxops
