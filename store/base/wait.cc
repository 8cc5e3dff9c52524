#include "store/base/wait.h"

namespace tensord {
namespace {

thread_local const Poll* own_poll = nullptr;
thread_local unsigned turns = 0;

}  // namespace

PollScope::PollScope(const Poll& poll) : outer_(std::exchange(own_poll, &poll)) {}

PollScope::~PollScope() { own_poll = outer_; }

const Poll& thread_poll() {
  static const Poll none = [] {};
  return own_poll != nullptr ? *own_poll : none;
}

void poll_sometimes() {
  if (++turns % 1024 == 0) poll_thread();
}

}  // namespace tensord
