// How sealed memory files outlive the daemon. Each has a label at its end that says what it is, and
// another process keeps a descriptor of it, which it gives to the next daemon.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "store/os/fd.h"

namespace tensord {

/// A file, which the depot has too for as long as `receipt` lasts.
struct Deposited {
  Fd file{};
  std::shared_ptr<void> receipt{};
  /// What the depot calls it. A file that can have no label is found by a label that has this.
  std::string name{};
};

/// Thread-safe.
class Depot {
 public:
  virtual ~Depot() = default;

  /// Once it returns, the file survives this process, if the other one is there.
  virtual Deposited deposit(Fd file) = 0;

  /// Whether it is.
  virtual bool is_reachable() const = 0;
};

/// `depot` may be null.
inline Deposited deposit(Depot* depot, Fd file) {
  return depot != nullptr ? depot->deposit(std::move(file)) : Deposited{std::move(file)};
}

struct Label {
  /// What the text describes. A layout that changes gets a new number, and no number is used again.
  enum class Kind : std::uint8_t { segment = 1, holds = 2, names = 3, gpu_segment = 4 };

  Kind kind;
  std::string text;
  /// Of what comes before the label.
  std::uint64_t content_bytes = 0;
};

/// Writes the label after the file's content, and seals the file.
void label_and_seal(const Fd& file, const Label& label);

/// Nothing unless the file is sealed, and has a label that is whole.
std::optional<Label> read_label(const Fd& file);

}  // namespace tensord
