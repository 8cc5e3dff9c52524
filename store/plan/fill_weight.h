// Decodes part of a quantised weight's matrix, from its own blocks alone.
#pragma once

#include "store/plan/field_reader.h"

namespace tensord {

void fill_weight(const Encoding& encoding, const Box& box, DType dtype, const ReadBox& read,
                 std::byte* out);

/// Visits all that fill_weight() reads for any box within `tile`.
void for_each_read(const Encoding& encoding, const Tile& tile,
                   const std::function<void(const Entry&, const Box&)>& visit);

}  // namespace tensord
