// The stand-in's devices, as this process and its children see them.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <string>

#include "tests/gpu/stand_in.h"

namespace tensord::test {

inline const std::string kFirstGpu = "first" + std::to_string(getpid()) + ":256";
inline const std::string kSecondGpu = "second" + std::to_string(getpid()) + ":256";

inline const bool kHasDevices =
    setenv("STAND_IN_GPUS", (kFirstGpu + "," + kSecondGpu).c_str(), 1) == 0 &&
    setenv("LD_LIBRARY_PATH", STAND_IN_FOLDER, 1) == 0;

}  // namespace tensord::test
