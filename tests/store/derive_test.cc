// Derived tensors, against a model that makes every intermediate, one element at a time.
#include "store/plan/derive.h"

#include <rapidcheck.h>

#include <algorithm>
#include <numeric>

#include "store/cache/packing.h"
#include "store/plan/fill.h"
#include "store/plan/inputs.h"
#include "store/plan/pieces.h"
#include "store/tensor/convert.h"
#include "tests/support/expect.h"
#include "tests/support/naive.h"

namespace tensord::test {
namespace {

std::byte* data_of(std::string& text) { return reinterpret_cast<std::byte*>(text.data()); }

/// A derived tensor, and what it must come to.
struct Model {
  Derived derived;
  DType dtype;
  Shape shape;
  std::string bytes;

  Model picked(Derived next, const Picked& positions) const {
    return {std::move(next), dtype, positions.shape, positions.take(bytes, byte_size(dtype, 1))};
  }

  Model cast(DType to) const {
    std::string in = bytes;
    std::string out(byte_size(to, shape), '\0');
    convert(dtype, data_of(in), to, data_of(out), element_count(shape));
    return {derived.cast(to), to, shape, out};
  }
};

/// Row-major positions in `shape` of the elements that these strides lead to.
Picked strided(const Shape& shape, const Shape& strides) {
  Picked picked{shape, {}};
  for (std::int64_t i = 0; i < element_count(shape); ++i) {
    std::int64_t& at = picked.positions.emplace_back(0);
    for (std::int64_t rest = i, dim = std::ssize(shape) - 1; dim >= 0; rest /= shape[dim--]) {
      at += rest % shape[dim] * strides[dim];
    }
  }
  return picked;
}

/// Makes up stored tensors as it makes up what is derived from them.
class Inventor {
 public:
  explicit Inventor(std::uint32_t seed) : random_(seed) {}

  std::int64_t below(std::size_t limit) { return static_cast<std::int64_t>(random_() % limit); }

  Shape any_shape() {
    Shape shape(below(4));
    for (std::int64_t& size : shape) size = below(40) == 0 ? 0 : 1 + below(6);
    if (!shape.empty() && below(4) == 0) shape.back() = 32 * (1 + below(12));
    return shape;
  }

  DType any_target() { return std::array{DType::f32, DType::f16, DType::bf16}[below(3)]; }

  /// Some tensor of that shape, with up to `depth` operations nested.
  Model invent(const Shape& shape, int depth) {
    const std::int64_t choice = depth == 0 ? 0 : below(7);
    if (choice == 1) return invent(shape, depth - 1).cast(any_target());
    if (choice == 2) return reshaped(shape, depth);
    if (choice == 3) return permuted(shape, depth);
    if (choice == 4) return sliced(shape, depth);
    if (choice >= 5 && !shape.empty()) return joined(shape, depth);
    return stored(shape);
  }

  /// The result, filled in pieces, each from a file that has only the bytes that it asked for.
  std::string get(const Request& request, std::uint64_t grain, Shape& shape) {
    Contents contents;
    contents.entries = entries_;
    const Bytes whole = std::as_bytes(std::span(file_));
    const Index index("test", std::move(contents), std::span(&whole, 1));
    const Plan plan = make_plan(index, request);
    shape = plan.shape();
    std::string out(plan.bytes(), '\0');
    const Part all{&plan, 0, plan.elements};
    Pieces pieces({&all, 1}, std::max(grain, round_up(plan.bytes() / 16, 4)));
    for (std::vector<Part> piece; !(piece = pieces.next()).empty();) {
      std::string masked(file_.size(), '\x55');
      for_each_input(piece[0], [&](const InputRange& input) {
        const Extent& extent = input.range.extent;
        masked.replace(extent.begin, extent.size(), file_, extent.begin, extent.size());
      });
      fill(
          piece[0], [&](const Entry&) { return std::as_bytes(std::span(masked)); },
          data_of(out) + piece[0].offset);
    }
    return out;
  }

 private:
  Model stored(const Shape& shape) {
    Entry entry{.name = std::to_string(entries_.size()),
                .dtype = any_target(),
                .shape = shape,
                .offset = file_.size()};
    const bool is_packed = !shape.empty() && shape.back() % 32 == 0 && below(2) == 0;
    if (is_packed) entry.dtype = DType::q8_0;
    if (!is_packed && below(4) == 0) {
      for (std::size_t i = 0; i < shape.size(); ++i) entry.strides.push_back(1 + below(9));
    }
    std::string bytes(byte_size(entry.dtype, element_span(entry)), '\0');
    std::ranges::generate(bytes, [&] { return static_cast<char>(random_() & 0xbb); });  // No NaN.
    file_ += bytes;
    entries_.push_back(entry);
    const Model model{Derived(entry.name), entry.dtype, shape, bytes};
    if (is_packed) return model.cast(any_target());
    return entry.strides.empty() ? model
                                 : model.picked(model.derived, strided(shape, entry.strides));
  }

  Model reshaped(const Shape& shape, int depth) {
    Shape other(1 + below(3), 1);
    std::int64_t rest = element_count(shape);
    for (std::int64_t factor = 2; rest > 1; ++factor) {
      for (; rest % factor == 0; rest /= factor) other[below(other.size())] *= factor;
    }
    other[0] *= rest;
    Model model = invent(other, depth - 1);
    model.shape = shape;
    Shape said = shape;
    if (!shape.empty() && rest > 0 && below(2) == 0) said[below(shape.size())] = -1;
    model.derived = model.derived.reshape(said);
    return model;
  }

  Model permuted(const Shape& shape, int depth) {
    Shape dims(shape.size());
    std::iota(dims.begin(), dims.end(), 0);
    std::ranges::shuffle(dims, random_);
    Shape before(shape.size());
    for (std::size_t i = 0; i < dims.size(); ++i) before[dims[i]] = shape[i];
    Shape strides;
    for (const std::int64_t dim : dims) {
      strides.push_back(element_count(Shape(before.begin() + dim + 1, before.end())));
    }
    const Model model = invent(before, depth - 1);
    return model.picked(model.derived.permute(dims), strided(shape, strides));
  }

  Model sliced(const Shape& shape, int depth) {
    Shape before;
    Slice slice;
    for (const std::int64_t size : shape) {
      const Range range{below(2) * below(3), std::nullopt, below(4) == 0 ? 2 : 1};
      slice.emplace_back(Range{range.start, *range.start + size * range.step, range.step});
      before.push_back(*range.start + size * range.step + below(2));
    }
    if (below(4) == 0) {
      slice.emplace_back(-1);
      before.push_back(1 + below(3));
    }
    const Model model = invent(before, depth - 1);
    return model.picked(model.derived.slice(slice), pick(before, slice));
  }

  Model joined(const Shape& shape, int depth) {
    const std::int64_t dim = below(shape.size());
    const bool stacks = shape[dim] > 0 && shape[dim] < 4 && below(2) == 0;
    const DType dtype = any_target();
    std::vector<Model> inputs;
    std::vector<Derived> derived;
    for (std::int64_t left = shape[dim]; left > 0 || inputs.empty();) {
      Shape part = shape;
      left -= part[dim] = stacks ? 1 : inputs.size() == 2 ? left : below(left + 1);
      if (stacks) part.erase(part.begin() + dim);
      derived.push_back(inputs.emplace_back(invent(part, depth - 1).cast(dtype)).derived);
    }
    std::string bytes;
    const std::int64_t rows = element_count(Shape(shape.begin(), shape.begin() + dim));
    for (std::int64_t row = 0; row < rows; ++row) {
      for (const Model& input : inputs) {
        const std::size_t size = input.bytes.size() / rows;
        bytes += input.bytes.substr(row * size, size);
      }
    }
    const std::int64_t said = below(2) == 0 ? dim : dim - std::ssize(shape);
    return {stacks ? Derived::stack(derived, said) : Derived::concat(derived, said), dtype, shape,
            bytes};
  }

  std::mt19937 random_;
  std::string file_;
  std::vector<Entry> entries_;
};

/// An index with no file behind it.
struct Listed {
  Listed() : index(make()) {}

  static Index make() {
    Contents contents;
    for (const char* name : {"a", "b", "c", "d"}) {
      contents.entries.push_back({.name = name, .dtype = DType::bf16, .shape = {4, 6}});
    }
    contents.entries.push_back({.name = "f32", .dtype = DType::f32, .shape = {4, 6}});
    contents.entries.push_back({.name = "packed", .dtype = DType::q8_0, .shape = {2, 32}});
    contents.entries.push_back({.name = "tied", .dtype = DType::bf16, .shape = {4, 6}});
    return {"test", std::move(contents), std::vector<std::uint32_t>{0, 1, 2, 3, 4, 5, 0}};
  }

  Plan plan(const Derived& derived, std::optional<DType> dtype = {}) const {
    return make_plan(index, {.dtype = dtype, .derived = derived});
  }

  bool are_one(const Derived& one, const Derived& other) const {
    return ResultKey::of(plan(one)) == ResultKey::of(plan(other));
  }

  const Index index;
  const Derived a{"a"};
  const Derived b{"b"};
  const Derived c{"c"};
  const Derived d{"d"};
};

}  // namespace

TEST_CASE("derived tensors") {
  CHECK(
      rc::check("any nesting, with a shard, in any pieces, is the model's", [](std::uint32_t seed) {
        Inventor inventor(seed);
        const Shape shape = inventor.any_shape();
        Model model = inventor.invent(shape, 1 + static_cast<int>(inventor.below(6)));
        Request request{.derived = model.derived};
        if (inventor.below(2) == 0)
          model = model.cast(request.dtype.emplace(inventor.any_target()));
        if (!shape.empty() && inventor.below(3) == 0) {
          const std::int64_t dim = inventor.below(shape.size());
          const std::int64_t first = inventor.below(shape[dim] + 1);
          request.shard = {dim, 0, 2, 1, {first, shape[dim] - first}};
          std::vector<Shape> indices;
          for (const std::int64_t size : shape) {
            Shape& all = indices.emplace_back(size);
            std::iota(all.begin(), all.end(), 0);
          }
          std::erase_if(indices[dim], [&](std::int64_t i) {
            return i < first ? 2 * i >= first : 2 * (i - first) >= shape[dim] - first;
          });
          model = model.picked(model.derived, pick_indices(shape, indices));
        }
        Shape got;
        RC_ASSERT(inventor.get(request, 8 << inventor.below(12), got) == model.bytes);
        RC_ASSERT(got == model.shape);
      }));
}

TEST_CASE_FIXTURE(Listed, "the usual spellings of one tensor have one key, and others do not") {
  const auto concat = Derived::concat;
  const auto stack = Derived::stack;
  CHECK(are_one(stack({a, b}, 0), concat({a, b}, 0)));
  CHECK(are_one(concat({concat({a, b}, 1), c}, -1), concat({a, concat({b, c}, 1)}, 1)));
  CHECK(are_one(concat({stack({a, b}, 0), stack({c, d}, 0)}, 1), concat({a, c, b, d}, 0)));
  CHECK(are_one(concat({a, b}, 0).transpose(), concat({a.transpose(), b.permute({1, 0})}, 1)));
  CHECK(are_one(concat({a.cast(DType::f32), b.cast(DType::f32)}, 0),
                concat({a, b}, 0).cast(DType::f32)));
  CHECK(are_one(concat({a, b}, 0), concat({Derived("tied"), b}, 0)));
  CHECK(are_one(a.cast(DType::f32).cast(DType::f16), a.cast(DType::f16)));

  CHECK(!are_one(concat({a, b}, 0), concat({b, a}, 0)));
  CHECK(!are_one(concat({a, b}, 0), concat({a, b}, 1)));
  CHECK(!are_one(concat({a, b}, 1), stack({a, b}, 2)));
  CHECK(!are_one(a.transpose(), a.reshape({6, 4})));
  CHECK(!are_one(a.cast(DType::f16).cast(DType::f32), a.cast(DType::f32)));
}

TEST_CASE_FIXTURE(Listed, "one that comes to a stored tensor, or a slice of one, is that") {
  const ResultKey whole = ResultKey::of(make_plan(index, {"b"}));
  CHECK(ResultKey::of(plan(b.transpose().transpose().reshape({-1}))) == whole);
  CHECK(ResultKey::of(plan(Derived::stack({a, b, c}).slice({1}))) == whole);
  CHECK(ResultKey::of(plan(Derived::concat({a, b}, 1).slice(parse_slice(":, 7::2")))) ==
        ResultKey::of(make_plan(index, {"b", {}, parse_slice(":, 1::2")})));
  CHECK(plan(b.reshape({2, -1})).shape() == Shape{2, 12});
}

TEST_CASE_FIXTURE(Listed, "a derived tensor that makes no sense is refused with the cause") {
  CHECK_FAILS(plan(Derived::concat({a, b.transpose()})), invalid_argument, "[4, 6] and [6, 4]");
  CHECK_FAILS(plan(Derived::stack({a, b.slice({0})})), invalid_argument, "cannot be stacked");
  CHECK_FAILS(plan(Derived::concat({a, b}, 2)), out_of_range, "no dimension 2");
  CHECK_FAILS(plan(Derived::concat({})), invalid_argument, "nothing to join");
  CHECK_FAILS(plan(Derived::concat({a, Derived("e")})), tensor_not_found, "\"e\"");
  CHECK_FAILS(plan(a.reshape({5, -1})), invalid_argument, "cannot become [5, -1]");
  CHECK_FAILS(plan(a.reshape({-1, -1})), invalid_argument, "cannot become");
  CHECK_FAILS(plan(a.permute({0, -2})), invalid_argument, "each dimension");
  CHECK_FAILS(plan(a.cast(DType::i32)), invalid_argument, "f32, f16, bf16");
  CHECK_FAILS(plan(Derived("packed").transpose()), invalid_argument, "Ask for f32");
  CHECK_FAILS(plan(Derived::concat({a, Derived("f32")})), invalid_argument, "several dtypes");
  CHECK(plan(Derived::concat({a, Derived("f32")}), DType::f16).bytes() == 96);
  CHECK_FAILS(plan(Derived({DType::f32})), invalid_argument, "lacks its inputs");
  CHECK_FAILS(plan(Derived(std::vector<Derived::Step>(2, Derived::Stored{"a"}))), invalid_argument,
              "leave 2");
}

TEST_CASE_FIXTURE(Listed, "depth and inputs have limits") {
  Derived deep = a;
  for (std::size_t i = 0; i < kMaxDepth; ++i) deep = deep.transpose();
  CHECK(plan(deep).shape() == Shape{4, 6});
  CHECK_FAILS(plan(deep.transpose()), limit, "32 deep");
  const Derived wide = Derived::stack(std::vector(kMaxInputs, a), 2);
  CHECK(plan(wide).shape() == Shape{4, 6, kMaxInputs});
  CHECK_FAILS(plan(Derived::concat({wide, wide}, 2)), limit, "16,384");
  CHECK_FAILS(make_plan(index, {.shard = Shard{0, 0, 2, 1, {2, 2}}, .derived = wide}), limit,
              "16,384");
}

}  // namespace tensord::test
