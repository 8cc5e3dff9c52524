#pragma once

namespace tensord {

/// A visitor of a variant, made of one lambda for each alternative.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace tensord
