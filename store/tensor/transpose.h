#pragma once

#include <cstddef>
#include <cstdint>

namespace tensord {

/// Writes the transpose of a matrix, row-major. Its `rows` start `stride` elements apart, and each
/// has `columns` adjacent elements of 2 or 4 bytes.
void transpose(std::size_t element_bytes, const std::byte* in, std::int64_t rows,
               std::int64_t stride, std::int64_t columns, std::byte* out);

}  // namespace tensord
