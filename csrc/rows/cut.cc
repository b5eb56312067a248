// (whole) -> pieces...
//
// The settings are the number of rows that each array has, and then each piece's first column.

#include <cstring>

#include "common/call.h"

namespace jaxops {

void Cut(const Call& call) {
  const size_t count = call.results.size();
  call.Expect(1, count, 1 + count);
  const Array& whole = call.args[0];
  const int64_t rows = call.settings[0], bytes = whole.item_bytes();
  Require(rows > 0 && whole.size() % rows == 0, "the whole must have that many rows");
  const int64_t stride = whole.size() / rows;
  for (size_t k = 0; k < count; ++k) {
    const Array& piece = call.results[k];
    const int64_t first = call.settings[1 + k], width = piece.size() / rows;
    Require(piece.type == whole.type && piece.size() == rows * width && first >= 0 &&
                first <= stride - width,
            "a piece must lie within the whole");
    for (int64_t row = 0; row < rows && width > 0; ++row) {
      std::memcpy(piece.data + row * width * bytes, whole.data + (row * stride + first) * bytes,
                  width * bytes);
    }
  }
}

}  // namespace jaxops
