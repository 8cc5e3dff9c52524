// Slices, shards and strides, against a model that takes one element at a time.
#include "store/plan/fill.h"

#include <rapidcheck.h>

#include <algorithm>
#include <numeric>

#include "store/plan/fill_stored.h"
#include "store/plan/pieces.h"
#include "store/tensor/convert.h"
#include "tests/support/expect.h"
#include "tests/support/naive.h"

namespace tensord::test {
namespace {

Bytes as_bytes(const std::string& text) { return std::as_bytes(std::span(text)); }

/// A tensor in a file of random bytes, and all its elements in row-major order.
struct Stored {
  Stored(std::mt19937& random, DType dtype, const Shape& shape, bool is_strided) {
    Entry entry{.name = "w", .dtype = dtype, .shape = shape, .offset = random() % 9};
    if (is_strided) {
      for (std::size_t i = 0; i < shape.size(); ++i)
        entry.strides.push_back(random() % 4 ? random() % 50 : 1);
      entry.big_endian = random() % 2;
    }
    file.resize(entry.offset + byte_size(dtype, element_span(entry)));
    std::ranges::generate(file,
                          [&] { return static_cast<char>(random() & 0xbb); });  // Never a NaN.
    elements = file.substr(entry.offset);
    if (!entry.strides.empty() || entry.big_endian) elements = walk(entry, elements);
    const Bytes bytes = as_bytes(file);
    Contents contents;
    contents.entries = {entry};
    index.emplace("test", std::move(contents), std::span(&bytes, 1));
  }

  static std::string walk(const Entry& entry, const std::string& data) {
    const std::size_t width = byte_size(entry.dtype, 1);
    std::string all;
    for (std::int64_t i = 0; i < element_count(entry.shape); ++i) {
      std::int64_t at = 0;
      for (std::int64_t rest = i, dim = std::ssize(entry.shape) - 1; dim >= 0;
           rest /= entry.shape[dim--]) {
        at += rest % entry.shape[dim] * entry.strides[dim];
      }
      all += data.substr(at * width, width);
      if (entry.big_endian) std::reverse(all.end() - static_cast<int>(width), all.end());
    }
    return all;
  }

  /// The result, filled in pieces of about `grain` bytes.
  std::string get(const Request& request, std::uint64_t grain) const {
    const Plan plan = make_plan(*index, request);
    std::string out(plan.bytes(), '\0');
    const Part whole{&plan, 0, plan.elements};
    Pieces pieces({&whole, 1}, grain);
    for (std::vector<Part> piece; !(piece = pieces.next()).empty();) {
      // Nothing outside the extent that is prefetched may be needed.
      const Extent extent = source_extent(piece[0]);
      std::string masked(file.size(), '\x55');
      masked.replace(extent.begin, extent.end - extent.begin, file, extent.begin,
                     extent.end - extent.begin);
      fill(
          piece[0], [&](const Entry&) { return as_bytes(masked); },
          reinterpret_cast<std::byte*>(&out[piece[0].offset]));
    }
    return out;
  }

  std::string whole_as(DType dtype) const {
    const std::int64_t count = element_count((*index)[0].shape);
    std::string out(byte_size(dtype, count), '\0');
    convert((*index)[0].dtype, as_bytes(elements).data(), dtype,
            reinterpret_cast<std::byte*>(out.data()), count);
    return out;
  }

  std::string file;
  std::string elements;
  std::optional<Index> index;
};

Shape random_shape(std::mt19937& random, int least_rank) {
  Shape shape(least_rank + random() % 4);
  for (std::int64_t& size : shape) size = random() % 20 ? 1 + random() % 5 : 0;
  if (!shape.empty() && random() % 3 == 0) shape.back() = 30 + random() % 40;
  return shape;
}

/// RapidCheck draws the seeds. CTest fixes its own through RC_PARAMS.
void for_all_seeds(const char* claim, const std::function<void(std::mt19937&)>& property) {
  CHECK(rc::check(claim, [&](std::uint32_t seed) {
    std::mt19937 random(seed);
    property(random);
  }));
}

}  // namespace

TEST_CASE("slices") {
  for_all_seeds("any slice of any layout, in any pieces, is the model's", [](std::mt19937& random) {
    const DType dtype = std::array{DType::u8, DType::bf16, DType::f32, DType::i64}[random() % 4];
    const Shape shape = random_shape(random, 0);
    const Stored stored(random, dtype, shape, random() % 2);
    const DType wanted = std::array{dtype, DType::f32, DType::f16}[random() % 3];
    const Slice slice = random_slice(random, shape);
    const Picked picked = pick(shape, slice);
    RC_ASSERT(Selection(shape, parse_slice(to_string(slice))).shape() == picked.shape);
    RC_ASSERT(stored.get({"w", wanted, slice}, 8 << random() % 10) ==
              picked.take(stored.whole_as(wanted), byte_size(wanted, 1)));
  });
  for_all_seeds("a slice may cut through blocks when they are decoded", [](std::mt19937& random) {
    const DType dtype = std::array{DType::f4, DType::q8_0, DType::q4_k}[random() % 3];
    const Shape shape{1 + std::int64_t(random() % 4),
                      info(dtype).block_length * std::int64_t(1 + random() % 3)};
    const Stored stored(random, dtype, shape, false);
    const Slice slice = random_slice(random, shape);
    RC_ASSERT(stored.get({"w", DType::f32, slice}, 8 << random() % 10) ==
              pick(shape, slice).take(stored.whole_as(DType::f32), 4));
    RC_ASSERT(stored.get({"w"}, 512) == stored.elements);
  });
}

TEST_CASE("shards") {
  for_all_seeds("each section is dealt out in equal runs of units", [](std::mt19937& random) {
    Shape shape = random_shape(random, 1);
    Shard shard{.dim = std::int64_t(random() % shape.size()),
                .world_size = 1 + std::int64_t(random() % 4),
                .unit = 1 + std::int64_t(random() % 3),
                .sections = Shape(1 + random() % 3)};
    shard.rank = random() % shard.world_size;
    for (std::int64_t& size : shard.sections) size = random() % 7 * shard.unit;
    shape[shard.dim] =
        std::accumulate(shard.sections.begin(), shard.sections.end(), std::int64_t{0});

    std::vector<Shape> indices;
    for (const std::int64_t size : shape) {
      Shape& all = indices.emplace_back(size);
      std::iota(all.begin(), all.end(), 0);
    }
    indices[shard.dim].clear();
    std::int64_t at = 0;
    for (const std::int64_t size : shard.sections) {
      const std::int64_t each = (size / shard.unit + shard.world_size - 1) / shard.world_size;
      for (std::int64_t i = 0; i < size; ++i, ++at) {
        if (i / shard.unit / each == shard.rank) indices[shard.dim].push_back(at);
      }
    }
    const Picked picked = pick_indices(shape, indices);
    const Stored stored(random, DType::bf16, shape, random() % 2);
    RC_ASSERT(Selection(shape, shard).shape() == picked.shape);
    RC_ASSERT(stored.get({"w", DType::f32, {}, shard}, 8 << random() % 10) ==
              picked.take(stored.whole_as(DType::f32), 4));
  });
}

TEST_CASE("a slice or a shard that does not fit is refused") {
  const Shape shape{6, 4};
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  CHECK(Selection(shape, Slice{Range{-kMost, kMost, kMost}}).shape() == Shape{1, 4});
  CHECK(Selection(shape, Shard{-1, kMost - 1, kMost}).shape() == Shape{6, 0});
  CHECK_FAILS(Selection(shape, parse_slice("0,0,0")), out_of_range, "3 indices");
  CHECK_FAILS(Selection(shape, parse_slice("-7")), out_of_range, "index -7");
  CHECK_FAILS(Selection(shape, parse_slice("...,...")), invalid_argument, "only one");
  for (const char* text : {"1,,2", "a", "1:2:3:4", "99999999999999999999", "1.5"}) {
    CHECK_FAILS(parse_slice(text), invalid_argument, "is no index");
  }
  CHECK_FAILS(Selection(shape, Shard{2, 0, 2}), out_of_range, "no dimension 2");
  CHECK_FAILS(Selection(shape, Shard{0, 2, 2}), invalid_argument, "rank 2");
  CHECK_FAILS(Selection(shape, Shard{0, 0, 2, 4}), out_of_range, "does not divide");
  CHECK_FAILS(Selection(shape, Shard{0, 0, 2, 1, {2, 3}}), out_of_range, "do not add up");
}

}  // namespace tensord::test
