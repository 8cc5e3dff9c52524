// The one routine that turns stored elements into a result, for every transport.
#pragma once

#include <cstddef>
#include <functional>

#include "store/plan/plan.h"

namespace tensord {

/// Results outlive the daemon, and the next one serves them only if it has this same number. Raise
/// it with any change to the bytes that a key stands for: in a reader, a kernel, the spelling of a
/// key or the order of DType. A test fails until you do.
inline constexpr std::uint32_t kDecoderRevision = 1;

/// Gives the file that holds an entry. Only the bytes that for_each_input() names need be there.
using FileOf = std::function<Bytes(const Entry&)>;

/// Writes the elements of `part` to `out`, little-endian and row-major, in the plan's dtype.
void fill(const Part& part, const FileOf& file_of, std::byte* out);

/// Writes a box of a stored tensor, row-major, in a dtype.
using ReadBox = std::function<void(const Entry&, const Box&, DType, std::byte* out)>;

/// As fill(), for a part that has a formula, and with the stored elements from anywhere.
void evaluate(const Part& part, const ReadBox& read, std::byte* out);

/// Visits boxes within which all the reads of evaluate() lie.
void for_each_read(const Part& part, const std::function<void(const Entry&, const Box&)>& visit);

}  // namespace tensord
