// Memory that a kernel needs for one call, and that is kept for the next.
//
// If it were freed, malloc might hand it back to the system, along with XLA's own temporaries.
// Their page faults would then take longer than the whole step.

#pragma once

#include <memory>
#include <mutex>
#include <utility>

namespace jaxops {

// Its values are not initialized. For each type, the last one to be given up is kept.
template <class T>
class Workspace {
 public:
  explicit Workspace(size_t size) {
    Swap();
    if (own_.size < size) own_ = {std::unique_ptr<T[]>(new T[size]), size};
  }
  ~Workspace() { Swap(); }

  T& operator[](size_t i) const { return own_.values[i]; }

 private:
  struct Block {
    std::unique_ptr<T[]> values;
    size_t size = 0;
  };

  void Swap() {
    static std::mutex mutex;
    static Block& spare = *new Block;  // A kernel may still be running when statics are destroyed.
    const std::lock_guard lock(mutex);
    std::swap(own_, spare);
  }

  Block own_;
};

}  // namespace jaxops
