#pragma once

#include <cstddef>
#include <functional>

#include "store/base/wait.h"

namespace tensord {

/// Runs `work` on up to `threads` threads at once, the caller's among them, and waits for them all.
/// It is for work that waits on storage or the network, which must not take the decoding threads.
///
/// Each is given a poll that throws once another has failed, and that on the caller's thread also
/// runs `poll`. The first failure comes out. No more threads start once one has
/// returned, or if no more can.
void in_parallel(std::size_t threads, const Poll& poll,
                 const std::function<void(const Poll&)>& work);

/// Runs work(0) to work(count - 1) as in_parallel does, on as many threads as have work.
void for_each_in_parallel(std::size_t count, std::size_t threads, const Poll& poll,
                          const std::function<void(std::size_t)>& work);

}  // namespace tensord
