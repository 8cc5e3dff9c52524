// Tensors that are stored in chunks, as a distributed checkpoint's are.
#include "store/format/pytorch/assembly.h"

#include "tests/format/fixtures.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

Chunk chunk(Shape origin, Shape shape, DType dtype = DType::f32) {
  return {{.dtype = dtype, .shape = std::move(shape)}, std::move(origin)};
}

TEST_CASE("chunks must give each element once") {
  const Chunk top = chunk({0, 0}, {1, 4});
  const Entry uneven = assemble({3, 4}, {chunk({1, 3}, {2, 1}), top, chunk({1, 0}, {2, 3})});
  CHECK(uneven.assembly->chunks.at(1).assembly->dim == 1);
  for (const Chunk& rest : {chunk({2, 0}, {1, 4}), chunk({0, 0}, {3, 4}), chunk({1, 0}, {2, 3}),
                            chunk({1, 0}, {3, 4}), chunk({1, 0}, {0, 4}), top}) {
    CHECK_FAILS(assemble({3, 4}, {top, rest}), bad_checkpoint, "overlap, or leave");
  }
  CHECK_FAILS(assemble({3, 4}, {top, chunk({1, 0}, {2, 4}, DType::f16)}), bad_checkpoint, "dtype");
  CHECK_FAILS(assemble({3, 4}, {}), bad_checkpoint, "no rank");
}

TEST_CASE("a shard of a distributed checkpoint needs only the files that have it") {
  const MemoryCheckpoint checkpoint = open_fixture(".metadata");
  const auto files_for = [&](const Slice& slice) {
    return make_plan(checkpoint.index(), {"model.grid", {}, slice}).files().size();
  };
  CHECK(files_for({}) == 4);
  CHECK(files_for({Range{0, 3}}) == 2);
  CHECK(files_for({Range{3, 5}, Ellipsis{}, Range{5, 6}}) == 1);
}

}  // namespace
}  // namespace tensord::test
