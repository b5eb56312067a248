// (ids, arrays to wait for...) -> ids. That XLA sees the dependence is all the work.

#include "call.h"

namespace jaxops {

void After(const Call& call) { call.InPlace(0, 0); }

}  // namespace jaxops
