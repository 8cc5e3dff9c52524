#include "tensord/derived.h"

namespace tensord {
namespace {

Derived join(const std::vector<Derived>& inputs, std::int64_t dim, bool stacks) {
  std::vector<Derived::Step> steps;
  for (const Derived& input : inputs) {
    steps.insert(steps.end(), input.steps().begin(), input.steps().end());
  }
  steps.emplace_back(Derived::Join{std::ssize(inputs), dim, stacks});
  return Derived(std::move(steps));
}

}  // namespace

Derived Derived::concat(const std::vector<Derived>& inputs, std::int64_t dim) {
  return join(inputs, dim, /*stacks=*/false);
}

Derived Derived::stack(const std::vector<Derived>& inputs, std::int64_t dim) {
  return join(inputs, dim, /*stacks=*/true);
}

Derived Derived::then(Step step) const {
  Derived longer = *this;
  longer.steps_.push_back(std::move(step));
  return longer;
}

}  // namespace tensord
