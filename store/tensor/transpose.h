#pragma once

#include <cstddef>
#include <cstdint>

namespace tensord {

/// Writes the transpose of a matrix of elements of 2 or 4 bytes. The strides count the elements
/// from one row's start to the next, before and after.
void transpose(std::size_t element_bytes, const std::byte* in, std::int64_t rows,
               std::int64_t stride, std::int64_t columns, std::byte* out, std::int64_t out_stride);

}  // namespace tensord
