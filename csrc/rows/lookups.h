// Ids in bags, and the table that they are looked up in.

#pragma once

#include "common/parallel.h"
#include "merging/batch.h"

namespace jaxops {

// The first three arguments: the table, the ids, and the bag of each. Without the last, the ids
// fill the bags in order, and all bags have one length.
struct Lookups {
  Lookups(const Call& call, const Array& rows)
      : table(call.args[0]),
        count(call.args[1].size()),
        ids(call.args[1].Flat().ints(count)),
        bags(OptionalInts(call.args[2], count)),
        num_bags(table.width > 0 ? rows.size() / table.width : 0),
        length(num_bags > 0 ? count / num_bags : 0) {
    Require(table.is_float() && table.size() > 0, "the table must hold floats");
    Require(rows.type == Type::kFloat32 && rows.size() == num_bags * table.width &&
                call.settings[0] == num_bags && call.settings[1] == table.width,
            "expected a float32 row of the table for each bag");
    Require(bags || count == num_bags * length, "the ids do not fill the bags evenly");
  }

  // Null if the id names no row.
  const char* row(int64_t i) const {
    return ids[i] >= 0 && ids[i] < table.rows ? table.row(ids[i]) : nullptr;
  }

  void Prefetch(int64_t i) const {
    if (row(i)) table.PrefetchRow(ids[i]);
  }

  Array table;
  int64_t count;
  const int32_t* ids;
  const int32_t* bags;
  int64_t num_bags;
  int64_t length;
};

}  // namespace jaxops
