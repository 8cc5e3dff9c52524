#pragma once

#include "store/plan/plan.h"

namespace tensord {

/// The most operations between a stored tensor and a derived one.
inline constexpr std::size_t kMaxDepth = 32;

/// Checks a request for a derived tensor against the index. One that comes to no more than a slice
/// of a stored tensor gets the plan of that slice, and so shares its memory.
Plan derive(const Index& index, const Request& request);

/// The quantised weight that `name` means when it is cast, or null if it means a stored tensor.
/// Throws if the cast would give bare codes.
const Weight* weight_for(const Index& index, const std::string& name);

/// For a request that names such a weight, or a tensor that is stored in chunks.
Plan plan_named(const Index& index, Request request);

}  // namespace tensord
