// (whole; rows, width, (first, width)...) -> pieces...
//
// Every array is taken to have that many rows. Each piece gets some columns of the whole.

#include <cstring>

#include "common/call.h"

namespace jaxops {

void Cut(const Call& call) {
  const size_t count = call.results.size();
  call.Expect(1, count, 2 + 2 * count);
  const Array& whole = call.args[0];
  const int64_t rows = call.settings[0], stride = call.settings[1], bytes = whole.item_bytes();
  const auto has_width = [&](const Array& x, int64_t width) {
    return x.type == whole.type && x.size() % rows == 0 && x.size() / rows == width;
  };
  Require(whole.type != Type::kOther && rows > 0 && has_width(whole, stride),
          "the whole must have that shape");
  for (size_t k = 0; k < count; ++k) {
    const Array& piece = call.results[k];
    const int64_t first = call.settings[2 + 2 * k], width = call.settings[3 + 2 * k];
    Require(has_width(piece, width) && first >= 0 && first <= stride - width,
            "a piece must lie within the whole");
    for (int64_t row = 0; row < rows && width > 0; ++row) {
      std::memcpy(piece.data + row * width * bytes, whole.data + (row * stride + first) * bytes,
                  width * bytes);
    }
  }
}

}  // namespace jaxops
