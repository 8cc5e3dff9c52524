#include "tests/fuzz/read_all.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "tests/format/checkpoint.h"

namespace tensord::test {
namespace {

/// A few bytes can describe terabytes, so the reading is bounded.
constexpr std::uint32_t kTensors = 40;
constexpr std::int64_t kElements = 1024;

/// Only fixtures that are read without a helper, whatever name the input makes up.
std::string load_sibling(const std::string& name) {
  if (name.find('/') != std::string::npos || name.ends_with(".h5") || name.ends_with(".keras")) {
    fail(ErrorCode::checkpoint_not_found, "no {}", quote(name));
  }
  return read_file(TENSORD_FIXTURES "/" + name);
}

void read_ends(const MemoryCheckpoint& checkpoint, const Request& request) try {
  const Plan plan = make_plan(checkpoint.index(), request);
  const std::int64_t count = std::min(plan.elements, kElements);
  if (count > 0) checkpoint.get(Part{&plan, 0, count});
  if (plan.elements > count) checkpoint.get(Part{&plan, plan.elements - count, count});
} catch (const Error&) {
}

}  // namespace

void read_all(std::string_view format, std::string_view file) try {
  const Format* found = recognise(std::as_bytes(std::span(file)));
  if (found != nullptr && found->name != format) return;
  const MemoryCheckpoint checkpoint("split-00001-of-00003.gguf", file, load_sibling);
  const Index& index = checkpoint.index();
  bool is_small = true;
  for (std::uint32_t number = 0; number < index.size(); ++number) {
    const Entry& entry = index[number];
    is_small &= element_count(entry.shape) <= 100 * kElements;
    if (number >= kTensors) continue;
    read_ends(checkpoint, {entry.name});
    if (entry.shape.empty() || info(entry.dtype).kind == DTypeKind::complex) continue;
    read_ends(checkpoint, {entry.name, DType::f32, {Ellipsis{}, Range{1, {}, 2}}});
  }
  for (const Weight& weight : index.weights()) {
    read_ends(checkpoint, {weight.entry.name, DType::f32});
    read_ends(checkpoint, {weight.entry.name, DType::bf16, {Ellipsis{}, Range{1, {}, 2}}});
  }
  if (is_small) checkpoint.verify();
} catch (const Error&) {
}

}  // namespace tensord::test
