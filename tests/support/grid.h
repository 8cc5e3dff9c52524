// Large compressed checkpoints. Each has one f32 matrix, "grid", whose values follow from their
// place.
#pragma once

#include <string>

#include "tensord/checkpoint.h"

namespace tensord::test {

/// Deflated, and stored column by column.
void write_grid_npz(const std::string& path, std::int64_t rows, std::int64_t columns);

/// With gzip, in chunks of `chunk`.
void write_grid_hdf5(const std::string& path, std::int64_t rows, std::int64_t columns,
                     const Shape& chunk);

/// Gets some rows, and throws unless they are right.
void get_grid_rows(const Checkpoint& checkpoint, std::int64_t first, std::int64_t count,
                   const CallOptions& call = {});

}  // namespace tensord::test
