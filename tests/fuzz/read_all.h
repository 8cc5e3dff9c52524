#pragma once

#include <string_view>

namespace tensord::test {

/// If `file` appears to be in `format`, opens it and reads some of each tensor, in several ways.
/// Any Error is a fine outcome. A crash, a hang, a leak or another exception is a finding.
void read_all(std::string_view format, std::string_view file);

}  // namespace tensord::test
