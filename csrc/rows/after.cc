// (ids, arrays to wait for...) -> ids
//
// It does nothing. It exists so that XLA sees the ids depend on the arrays.

#include "common/call.h"

namespace jaxops {

void After(const Call& call) { call.InPlace(0, 0); }

}  // namespace jaxops
