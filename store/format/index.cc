#include "store/format/index.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <numeric>
#include <tuple>

#include "store/base/fail.h"
#include "store/base/suggest.h"
#include "store/base/text.h"
#include "store/format/cursor.h"

namespace tensord {
namespace {

void validate(Entry& entry, std::span<const Bytes> files) {
  const DTypeInfo& type = info(entry.dtype);
  if (entry.name.size() > kMaxNameBytes || entry.shape.size() > kMaxRank) {
    fail(ErrorCode::limit, "is past the limit of {} bytes in a name or {} dimensions",
         kMaxNameBytes, kMaxRank);
  }
  if (element_count(entry.shape) % type.block_length != 0) {
    fail(ErrorCode::bad_checkpoint, "has the shape {}, which is not whole blocks of {}",
         shape_text(entry.shape), type.name);
  }
  if (entry.assembly) return;  // Its reader has placed each chunk within its file.
  const std::uint64_t bytes = byte_size(entry.dtype, element_span(entry));
  drop_plain_strides(entry);
  if (bytes == 0) {
    entry.strides.clear();
    entry.unpacker.reset();
    entry.offset = std::min<std::uint64_t>(entry.offset, files[entry.file].size());
  }
  if (type.block_bytes == 1) entry.big_endian = false;
  if (type.block_length > 1 && (!entry.strides.empty() || entry.unpacker || entry.big_endian)) {
    fail(ErrorCode::unsupported, "is {}, which must be contiguous and little-endian", type.name);
  }
  if (const Affine* affine = entry.affine.get()) {
    const bool fits = !affine->axis || *affine->axis < entry.shape.size();
    const std::int64_t channels = fits && affine->axis ? entry.shape[*affine->axis] : 1;
    if (!fits || std::ssize(affine->scales) != channels ||
        std::ssize(affine->zero_points) != channels) {
      fail(ErrorCode::bad_checkpoint, "has scales or zero points that do not fit its shape");
    }
  }
  const std::uint64_t size = files[entry.file].size();
  if (!entry.unpacker && (entry.offset > size || bytes > size - entry.offset)) {
    fail(ErrorCode::bad_checkpoint,
         "has {} bytes from byte {}, but the file has {}. Is the download incomplete?",
         with_commas(bytes), with_commas(entry.offset), with_commas(size));
  }
}

void make_utf8(std::string& text) {
  if (!is_utf8(text)) text = as_utf8(text);
}

auto position(const Entry& e) { return std::tie(e.file, e.unpacker, e.offset); }

auto encoding(const Entry& e) {
  return std::tie(e.dtype, e.shape, e.strides, e.affine, e.big_endian, e.negate, e.conjugate,
                  e.assembly);
}

}  // namespace

void Contents::append(Contents other) {
  check_limit(entries.size() + skipped.size() + other.entries.size() + other.skipped.size(),
              kMaxTensors, "tensors");
  std::ranges::move(other.entries, std::back_inserter(entries));
  std::ranges::move(other.skipped, std::back_inserter(skipped));
  std::ranges::move(other.checks, std::back_inserter(checks));
  metadata.merge(other.metadata);
  quantisation.merge(other.quantisation);
  if (format.empty()) format = other.format;
}

void Contents::nest_in(const std::string& name) {
  const std::string prefix = name + ".";
  const auto nest_keys = [&](auto& map) {
    for (auto& [key, value] : std::exchange(map, {})) map[prefix + key] = std::move(value);
  };
  const bool is_alone = entries.size() + skipped.size() == 1;
  const auto nest = [&](std::string& inner) {
    inner = is_alone && inner == kBareTensorName ? name : prefix + inner;
  };
  for (Entry& entry : entries) nest(entry.name);
  for (SkippedEntry& entry : skipped) nest(entry.name);
  nest_keys(metadata);
  nest_keys(quantisation);
}

bool concerns_one_tensor(const Error& error) {
  return error.code() == ErrorCode::unsupported || error.code() == ErrorCode::bad_checkpoint ||
         error.code() == ErrorCode::invalid_argument;
}

bool skip_on_failure(Contents& contents, const std::string& name,
                     const std::function<void()>& add) {
  try {
    add();
    return true;
  } catch (const Error& error) {
    if (!concerns_one_tensor(error)) throw;
    contents.skipped.push_back({name, error.what()});
    return false;
  }
}

void drop_plain_strides(Entry& entry) {
  std::int64_t expected = 1;
  for (std::size_t dim = entry.strides.size(); dim-- > 0;) {
    if (entry.shape[dim] == 1) entry.strides[dim] = expected;
    if (entry.strides[dim] != expected) return;
    expected *= entry.shape[dim];
  }
  entry.strides.clear();
}

std::int64_t element_span(const Entry& entry) {
  const std::int64_t count = element_count(entry.shape);
  if (entry.strides.empty()) return count;
  if (entry.strides.size() != entry.shape.size()) {
    fail(ErrorCode::bad_checkpoint, "the strides {} do not fit the shape {}",
         shape_text(entry.strides), shape_text(entry.shape));
  }
  if (count == 0) return 0;
  std::int64_t span = 1;
  for (std::size_t dim = 0; dim < entry.shape.size(); ++dim) {
    span += element_count(Shape{entry.shape[dim] - 1, entry.strides[dim]});
    span = element_count(Shape{span});
  }
  return span;
}

struct Index::Names {
  boost::unordered_flat_map<std::string_view, std::uint32_t, std::hash<std::string_view>> numbers;
  boost::unordered_flat_map<std::string_view, const Weight*, std::hash<std::string_view>> weights;
};

Index::Index(std::string format, Contents contents, std::span<const Bytes> files)
    : format_(std::move(format)), contents_(std::move(contents)) {
  check_limit(contents_.entries.size() + contents_.skipped.size(), kMaxTensors, "tensors");
  // A reader may have made room for many more.
  if (contents_.entries.capacity() > size() + size() / 16) contents_.entries.shrink_to_fit();
  for (Entry& entry : contents_.entries) {
    poll_sometimes();
    try {
      validate(entry, files);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) {
        fail(error.code(), "{} {}", quote(entry.name), error.what());
      }
      fail(ErrorCode::bad_checkpoint, "{}: {}", quote(entry.name), error.what());
    }
  }
  for (SkippedEntry& skipped : contents_.skipped) {
    make_utf8(skipped.name);
    make_utf8(skipped.reason);
  }
  std::map<std::string, std::string> metadata;
  for (auto& [key, value] : contents_.metadata) {
    make_utf8(metadata[as_utf8(key)] = std::move(value));
  }
  contents_.metadata = std::move(metadata);
  name_entries();
  order_entries();
  find_aliases();
}

Index::Index(std::string format, Contents contents, std::vector<std::uint32_t> originals)
    : format_(std::move(format)), contents_(std::move(contents)), originals_(std::move(originals)) {
  name_entries();
  order_entries();
}

Index::Index(Index&&) noexcept = default;
Index::~Index() = default;

void Index::name_entries() {
  names_ = std::make_unique<Names>();
  auto& numbers = names_->numbers;
  numbers.reserve(size());
  // Duplicates are renamed last, so that a made-up name never takes one that the file uses.
  std::vector<std::uint32_t> repeats;
  for (std::uint32_t number = 0; number < size(); ++number) {
    std::string& name = contents_.entries[number].name;
    poll_sometimes();
    make_utf8(name);
    if (!numbers.emplace(name, number).second) repeats.push_back(number);
  }
  std::map<std::string, int> repeated;
  for (const std::uint32_t number : repeats) {
    std::string& name = contents_.entries[number].name;
    const std::string given = name;
    do {
      name = fmt::format("{}#{}", given, 2 + repeated[given]++);
    } while (!numbers.emplace(name, number).second);
  }
}

void Index::order_entries() {
  in_file_order_.resize(size());
  std::iota(in_file_order_.begin(), in_file_order_.end(), 0);
  // Unpackers are ordered by their first use, which unlike their addresses is repeatable.
  std::map<const Unpacker*, std::size_t> uses{{nullptr, 0}};
  std::vector<std::tuple<std::uint32_t, std::size_t, std::uint64_t>> keys;
  keys.reserve(size());
  for (const Entry& entry : contents_.entries) {
    const std::size_t use = uses.try_emplace(entry.unpacker.get(), uses.size()).first->second;
    keys.emplace_back(entry.file, use, entry.offset);
  }
  if (!std::ranges::is_sorted(keys)) {
    std::ranges::stable_sort(in_file_order_, {}, [&](std::uint32_t n) { return keys[n]; });
  }
  places_.resize(size());
  for (std::uint32_t place = 0; place < size(); ++place) places_[in_file_order_[place]] = place;
}

void Index::find_aliases() {
  originals_.resize(size());
  std::iota(originals_.begin(), originals_.end(), 0);
  const auto& entries = contents_.entries;
  const auto by_encoding = [&](std::uint32_t a, std::uint32_t b) {
    return encoding(entries[a]) < encoding(entries[b]);
  };
  for (auto first = in_file_order_.begin(); first != in_file_order_.end();) {
    const auto last = std::find_if(first, in_file_order_.end(), [&](std::uint32_t number) {
      return position(entries[number]) != position(entries[*first]);
    });
    if (last - first > 1) {
      std::map<std::uint32_t, std::uint32_t, decltype(by_encoding)> seen(by_encoding);
      for (const std::uint32_t number : std::span(first, last)) {
        if (element_count(entries[number].shape) == 0) continue;
        originals_[number] = seen.emplace(number, number).first->second;
      }
    }
    first = last;
  }
}

void Index::set_weights(std::vector<Weight> weights) {
  weights_ = std::move(weights);
  if (!weights_.empty()) owners_.resize(size());
  for (const Weight& weight : weights_) {
    names_->weights.emplace(weight.entry.name, &weight);
    for (const std::uint32_t part : weight.parts) {
      if (owners_[part] == nullptr || part == weight.parts[0]) owners_[part] = &weight;
    }
  }
}

const Weight* Index::weight_named(std::string_view name) const {
  if (weights_.empty()) return nullptr;
  const auto found = names_->weights.find(name);
  return found == names_->weights.end() ? nullptr : found->second;
}

std::optional<std::uint32_t> Index::find(std::string_view name) const {
  const auto found = names_->numbers.find(name);
  return found == names_->numbers.end() ? std::nullopt : std::optional(found->second);
}

std::uint32_t Index::number_of(std::string_view name) const {
  if (const auto number = find(name)) return *number;
  if (const Weight* weight = weight_named(name)) {
    fail(ErrorCode::tensor_not_found,
         "{} is not stored, but is decoded from {}. Ask for f32, f16 or bf16, with its scales.",
         quote(name), quote((*this)[weight->parts[0]].name));
  }
  for (const SkippedEntry& skipped : contents_.skipped) {
    if (skipped.name == name) {
      fail(ErrorCode::unsupported, "{} cannot be served: {}", quote(name),
           printable(skipped.reason));
    }
  }
  if (size() == 0) fail(ErrorCode::tensor_not_found, "no tensor {}: it has none", quote(name));
  Suggestions nearest(name);
  for (const Entry& entry : contents_.entries) {
    poll_sometimes();
    nearest.consider(entry.name);
  }
  fail(ErrorCode::tensor_not_found, "no tensor {}. The nearest names: {}", quote(name),
       nearest.text());
}

}  // namespace tensord
