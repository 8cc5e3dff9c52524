// A checkpoint in memory, read through the index, a plan and fill() alone.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "store/format/format.h"
#include "store/os/fd.h"
#include "store/plan/plan.h"

namespace tensord::test {

class MemoryCheckpoint : private Siblings {
 public:
  /// Gives the bytes of another file of the checkpoint, or throws.
  using Load = std::function<std::string(const std::string& name)>;

  MemoryCheckpoint(const std::string& name, std::string_view bytes, Load load);

  const Index& index() const { return *index_; }

  /// The result, filled in parts of `step` elements, a multiple of any block.
  std::string get(const Request& request, std::int64_t step = 1 << 20) const;
  std::string get(const Part& part) const;

  /// Runs the format's checksums.
  void verify() const;

 private:
  /// The bytes are on the heap, where a sanitiser sees a read past their end.
  struct File {
    std::vector<std::byte> bytes;
    Fd descriptor;
  };

  Input add(const std::string& name, std::string_view bytes);
  Input open(const std::string& name) override { return add(name, load_(name)); }
  QuantisationSettings quantisation(const std::string& /*subfolder*/) override { return {}; }
  Component component(const std::string& /*subfolder*/) override { return {}; }
  std::vector<Bytes> opened() const override;

  Load load_;
  std::deque<File> files_;
  std::optional<Index> index_;
};

}  // namespace tensord::test
