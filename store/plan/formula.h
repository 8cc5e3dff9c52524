// A derived tensor in normal form: which stored element goes to each of its places.
//
// The functions here keep that form. Casts lie on the stored tensors, any run of slices,
// permutations and reshapes is one view, and views lie under concatenations wherever they can. So
// the usual spellings of one tensor get one key, and a shard names only the tensors that it needs.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "store/format/gather.h"

namespace tensord {

struct Formula {
  using Ptr = std::shared_ptr<const Formula>;

  struct Stored {
    const Entry* entry;
    std::uint32_t number;
    /// What its values are rounded to, in turn, before the last cast.
    std::vector<DType> roundings{};
    /// If set, it has `entry`, and `number` is that of its codes.
    const Weight* weight = nullptr;
    /// If `entry` is a chunk of the tensor `number`, which one, from 1.
    std::uint32_t chunk = 0;
  };

  /// Strides over the row-major elements of `base`.
  struct View {
    Ptr base;
    std::int64_t start;
    Shape strides;

    /// `box` must not be empty.
    Layout layout(const Box& box) const;
  };

  /// At least two inputs, none of them empty.
  struct Concat {
    std::vector<Ptr> inputs;
    std::size_t dim;
    /// Where each input ends along `dim`.
    Shape ends;

    /// Visits the inputs that `box` touches, in order, each with its own part of the box.
    void split(Box box, const std::function<void(const Ptr&, const Box&)>& visit) const;
  };

  Shape shape;
  /// None while inputs of different dtypes wait for a cast.
  std::optional<DType> dtype;
  std::size_t input_count;
  std::variant<Stored, View, Concat> form;
};

/// These trust their arguments to fit, but for kMaxInputs.
namespace formula {

Formula::Ptr stored(const Entry& entry, std::uint32_t number);
Formula::Ptr decoded(const Weight& weight);
Formula::Ptr concat(const std::vector<Formula::Ptr>& inputs, std::size_t dim);
Formula::Ptr select(const Formula::Ptr& input, const Selection& selection);
Formula::Ptr permute(const Formula::Ptr& input, const std::vector<std::size_t>& dims);
Formula::Ptr transpose(const Formula::Ptr& input, std::size_t one, std::size_t other);
Formula::Ptr reshape(const Formula::Ptr& input, const Shape& shape);
Formula::Ptr cast(const Formula::Ptr& input, DType dtype);

void for_each_stored(const Formula& formula,
                     const std::function<void(const Formula::Stored&)>& visit);

/// Equal for two formulas only if, cast alike, they have the same elements in the same order.
/// The formula must not be empty.
std::string key(const Formula& formula);

}  // namespace formula
}  // namespace tensord
