#include "store/format/quantised/schemes.h"

#include <simdjson.h>

#include <algorithm>
#include <set>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/quantised/builder.h"
#include "store/format/quantised/settings.h"

namespace tensord {
namespace {

using enum Field::Packing;

constexpr std::array<float, 16> kE2m1{0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                      -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr std::string_view kStateMark = ".quant_state.bitsandbytes__";

bool is_small_float(const Entry& entry) {
  return info(entry.dtype).kind == DTypeKind::floating &&
         info(entry.dtype).block_bytes <= info(entry.dtype).block_length;
}

bool may_be_codes(const Entry& entry) {
  const DTypeInfo& type = info(entry.dtype);
  return entry.shape.size() >= 2 &&
         (is_small_float(entry) || (type.kind == DTypeKind::integer && type.block_bytes <= 4));
}

bool is_state(const Entry& entry) {
  return entry.dtype == DType::u8 && entry.name.find(kStateMark) != std::string::npos;
}

/// What comes before `ending`, if `name` has it.
std::optional<std::string> before(const std::string& name, std::string_view ending) {
  if (!name.ends_with(ending)) return std::nullopt;
  return name.substr(0, name.size() - ending.size());
}

/// Works out single weights of one model.
class Finder {
 public:
  /// Gives the bytes of a tensor that describes another.
  using ReadNote = std::function<std::string(const Entry&)>;

  Finder(const Index& index, std::shared_ptr<const QuantisationSettings> settings, ReadNote read)
      : index_(index), shared_(std::move(settings)), read_note_(std::move(read)) {}

  /// The weight of which that entry has the codes or, for bitsandbytes, the state.
  std::optional<Weight> weight_at(std::uint32_t number) const {
    if (is_state(index_[number])) return from_state(index_[number]);
    return may_be_codes(index_[number]) ? from_codes(number) : std::nullopt;
  }

  /// For an entry that is part of no weight: a refusal, if it looks like codes all the same.
  std::optional<Weight> left_over(std::uint32_t number) const {
    const Entry& entry = index_[number];
    if (settings_.text.empty() || !may_be_codes(entry) ||
        (settings_.obstacle.empty() && !is_small_float(entry) && !entry.name.ends_with("weight"))) {
      return std::nullopt;
    }
    return make(number, entry.name, settings_.method, [&](WeightBuilder&) {
      fail(ErrorCode::unsupported,
           "it is quantised with {}, but has no scales that tensord knows. Are they in another "
           "shard? Then open the folder",
           printable(settings_.method));
    });
  }

 private:
  using Build = std::function<void(WeightBuilder&)>;

  bool has(const std::string& name) const { return index_.find(name).has_value(); }

  Weight make(std::uint32_t codes, const std::string& name, std::string scheme,
              const Build& build) const {
    Weight weight{.entry = {.name = name, .file = index_[codes].file},
                  .scheme = std::move(scheme),
                  .parts = {codes},
                  .refusal = settings_.obstacle};
    try {
      WeightBuilder builder(index_, weight);
      builder.encoding.settings = shared_;
      if (weight.refusal.empty()) build(builder);
    } catch (const Error& error) {
      if (!concerns_one_tensor(error)) throw;
      weight.refusal = error.what();
    }
    return weight;
  }

  /// For codes that mean nothing without the settings.
  void require_method(std::initializer_list<std::string_view> methods) const {
    if (std::ranges::find(methods, settings_.method) != methods.end()) return;
    fail(ErrorCode::unsupported, "it is stored as codes, as {} does, but {}", *methods.begin(),
         settings_.method.empty() ? "no config.json beside it has a quantization_config"
                                  : "config.json names " + quote(settings_.method));
  }

  std::optional<Weight> from_codes(std::uint32_t number) const {
    const Entry& codes = index_[number];
    const std::string& method = settings_.method;
    if (const auto stem = before(codes.name, "qweight")) {
      return make(number, *stem + "weight", method,
                  [&](auto& builder) { grouped(builder, *stem); });
    }
    if (const auto stem = before(codes.name, "weight_packed")) {
      return make(number, *stem + "weight", method, [&](auto& builder) { packed(builder, *stem); });
    }
    if (const auto stem = before(codes.name, "_blocks"); stem && has(*stem + "_scales")) {
      return make(number, *stem, method, [&](auto& builder) { mxfp4(builder, *stem); });
    }
    const auto scales = scales_beside(codes);
    if (!scales) return std::nullopt;
    return make(number, codes.name, method.empty() && is_small_float(codes) ? "fp8" : method,
                [&](auto& builder) { unpacked(builder, *scales); });
  }

  std::optional<std::string> scales_beside(const Entry& codes) const {
    std::vector names{codes.name + "_scale_inv", codes.name + "_scale"};
    if (const auto stem = before(codes.name, "weight"); stem && is_small_float(codes)) {
      names.insert(names.end(), {*stem + "scale_weight", *stem + "scale"});
    }
    const auto found = std::ranges::find_if(names, [&](const auto& name) { return has(name); });
    return found == names.end() ? std::nullopt : std::optional(*found);
  }

  /// One code to an element: FP8, and compressed-tensors' integers.
  void unpacked(WeightBuilder& builder, const std::string& scales_name) const {
    const Entry& codes = builder.codes();
    const Entry& scales = builder.take(scales_name);
    if (!is_small_float(codes)) require_method({"compressed-tensors"});
    // ComfyUI's grids of scales are in an order that suits a GPU.
    const std::string module = before(codes.name, "weight").value_or(codes.name);
    if (builder.find(module + "comfy_quant") != nullptr && element_count(scales.shape) > 1) {
      fail(ErrorCode::unsupported, "it has ComfyUI's block scales, which tensord does not decode");
    }
    const Shape matrix = as_matrix(codes.shape);
    Encoding& encoding = builder.encoding;
    builder.set_scales(scales, codes.shape, settings_.block_rows, settings_.block_columns);
    encoding.codes = builder.plain(codes, matrix[0], matrix[1]);
    if (const Entry* zeros = builder.find(codes.name + "_zero_point")) {
      const Shape& grid = encoding.scales.stored.shape;
      encoding.zeros = builder.plain(*zeros, grid[0], grid[1]);
    }
    add_order_of_columns(builder, codes.name, matrix[1]);
    builder.finish(matrix, codes.shape);
  }

  static void add_order_of_columns(WeightBuilder& builder, const std::string& name,
                                   std::int64_t columns) {
    if (const Entry* order = builder.find(name + "_g_idx")) {
      builder.encoding.block_of_column = builder.plain(*order, 1, columns);
    }
  }

  /// compressed-tensors: integers in words, or E2M1 in bytes.
  void packed(WeightBuilder& builder, const std::string& stem) const {
    require_method({"compressed-tensors"});
    const Entry& codes = builder.codes();
    const std::string name = stem + "weight";
    const bool is_float = codes.dtype == DType::u8;
    Shape shape = codes.shape;
    shape.back() =
        is_float ? element_count(Shape{shape.back(), 2}) : last_number(builder, name + "_shape");
    const Shape matrix = as_matrix(shape);
    const std::int64_t bits = is_float ? 4 : bits_for(matrix[1], codes);
    Encoding& encoding = builder.encoding;
    builder.set_scales(builder.take(name + "_scale"), shape, settings_.block_rows,
                       settings_.block_columns);
    encoding.codes = builder.packed(codes, matrix[0], matrix[1], low_first, bits);
    if (is_float) {
      encoding.codes.levels = kE2m1;
      if (const Entry* divisor = builder.find(name + "_global_scale")) {
        encoding.divisor = builder.plain(*divisor, 1, 1);
      }
    } else {
      const Entry* zeros = builder.find(name + "_zero_point");
      const Shape& grid = encoding.scales.stored.shape;
      // Packed zeros are raised by as much as the codes are, which cancels out.
      if (zeros != nullptr && zeros->dtype == DType::i32) {
        if (shape.size() > 2 && grid[0] / (matrix[0] / encoding.layer_rows) * bits % 32 != 0) {
          refuse_shape(*zeros);
        }
        encoding.zeros = builder.packed(*zeros, grid[0], grid[1], down_columns, bits);
      } else {
        encoding.codes.bias = 1 << (bits - 1);
        if (zeros != nullptr) encoding.zeros = builder.plain(*zeros, grid[0], grid[1]);
      }
    }
    add_order_of_columns(builder, name, matrix[1]);
    builder.finish(matrix, shape);
  }

  /// The width at which `count` numbers fill a row of `words`. Layers can differ in it.
  std::int64_t bits_for(std::int64_t count, const Entry& words) const {
    if (words.dtype != DType::i32 || count < 1) refuse_shape(words);
    const std::int64_t room = element_count(Shape{words.shape.back(), 32});
    for (const std::int64_t bits : settings_.bits) {
      const std::int64_t spare = room - element_count(Shape{count, bits});
      if (spare >= 0 && spare < 32) return bits;
    }
    if (room % count != 0) refuse_shape(words);
    return room / count;
  }

  /// AWQ and GPTQ, which store [inputs, outputs], with a row of scales for each group of inputs.
  void grouped(WeightBuilder& builder, const std::string& stem) const {
    require_method({"gptq", "awq"});
    const bool is_awq = settings_.method == "awq";
    const Entry& codes = builder.codes();
    const Entry& scales = builder.take(stem + "scales");
    const Entry& zeros = builder.take(stem + "qzeros");
    const Entry* order = builder.find(stem + "g_idx");
    for (const Entry* each : {&codes, &scales, &zeros}) {
      if (each->shape.size() != 2 || element_count(each->shape) == 0) refuse_shape(*each);
    }
    const std::int64_t groups = scales.shape[0];
    const std::int64_t outputs = scales.shape[1];
    const std::int64_t bits = bits_for(outputs, zeros);
    if (is_awq && bits != 4) fail(ErrorCode::unsupported, "it is AWQ of {} bits, not 4", bits);
    const std::int64_t inputs = is_awq ? codes.shape[0]
                                : order != nullptr
                                    ? element_count(order->shape)
                                    : element_count(Shape{codes.shape[0], 32}) / bits;
    const Shape shape{inputs, outputs};
    Encoding& encoding = builder.encoding;
    encoding.codes =
        builder.packed(codes, inputs, outputs, is_awq ? interleaved : down_columns, bits);
    encoding.zeros = builder.packed(zeros, groups, outputs, is_awq ? interleaved : low_first, bits);
    if (settings_.has_lowered_zeros) encoding.zeros->addend = UINT32_MAX / ((1U << bits) - 1);
    builder.set_scales(scales, shape, settings_.block_rows, {});
    if (order != nullptr) encoding.block_of_row = builder.plain(*order, 1, inputs);
    builder.finish(shape, shape, /*is_transposed=*/true);
  }

  /// As gpt-oss has it: [experts, outputs, groups of inputs, 16 bytes].
  void mxfp4(WeightBuilder& builder, const std::string& stem) const {
    constexpr std::array<std::int64_t, 1> kGroup{32};
    require_method({"mxfp4"});
    const Entry& codes = builder.codes();
    if (codes.dtype != DType::u8 || codes.shape.size() != 4 || codes.shape[3] != 16) {
      refuse_shape(codes);
    }
    const Shape shape{codes.shape[0], codes.shape[1], element_count(Shape{codes.shape[2], 32})};
    const Shape matrix = as_matrix(shape);
    builder.set_scales(builder.take(stem + "_scales"), shape, {}, kGroup);
    builder.encoding.codes = builder.packed(codes, matrix[0], matrix[1], low_first, 4);
    builder.encoding.codes.levels = kE2m1;
    builder.finish(matrix, shape, /*is_transposed=*/true);
  }

  /// Its state is JSON in a tensor, so it needs no settings.
  std::optional<Weight> from_state(const Entry& state) const {
    const std::size_t mark = state.name.rfind(kStateMark);
    const std::string name = state.name.substr(0, mark);
    const auto codes = index_.find(name);
    if (!codes) return std::nullopt;
    return make(*codes, name, "bitsandbytes " + state.name.substr(mark + kStateMark.size()),
                [&](WeightBuilder& builder) {
                  try {
                    simdjson::dom::parser parser;
                    bitsandbytes(builder, parser.parse(take_note(builder, state.name)));
                  } catch (const simdjson::simdjson_error& error) {
                    fail(ErrorCode::bad_checkpoint, "{} is malformed ({})", quote(state.name),
                         error.what());
                  }
                });
  }

  /// Its blocks run through the flattened weight.
  static void bitsandbytes(WeightBuilder& builder, simdjson::dom::element state) {
    const std::string& name = builder.codes().name;
    const auto size = [&](simdjson::dom::element value) {
      if (std::int64_t(value) < 1) fail(ErrorCode::bad_checkpoint, "its state has a size below 1");
      return std::int64_t(value);
    };
    const auto table = [&](const char* suffix, std::int64_t count) {
      return builder.plain(builder.take(name + suffix), 1, count).stored;
    };
    Shape shape;
    for (const simdjson::dom::element each : state["shape"]) shape.push_back(size(each));
    if (shape.size() > kMaxRank) fail(ErrorCode::bad_checkpoint, "it has too many dimensions");
    const std::int64_t count = element_count(shape);
    Encoding& encoding = builder.encoding;
    encoding.codes = builder.packed(builder.codes(), 1, count, high_first, 4);
    encoding.codes.table = table(".quant_map", 16);
    encoding.layer_rows = encoding.block_rows = 1;
    encoding.block_columns = size(state["blocksize"]);
    const std::int64_t blocks = blocks_in(count, encoding.block_columns);
    const Entry& scales = builder.take(name + ".absmax");
    if (state["nested_blocksize"].error() == simdjson::NO_SUCH_FIELD) {
      encoding.scales = builder.plain(scales, 1, blocks);
    } else {
      const std::int64_t block = size(state["nested_blocksize"]);
      encoding.scales = builder.packed(scales, 1, blocks, low_first, 8);
      encoding.scales.table = table(".nested_quant_map", 256);
      encoding.nesting = {
          builder.plain(builder.take(name + ".nested_absmax"), 1, blocks_in(blocks, block)), block,
          static_cast<float>(double(state["nested_offset"]))};
    }
    builder.finish({1, count}, shape);
  }

  const std::string& take_note(WeightBuilder& builder, const std::string& name) const {
    return builder.encoding.note = read_note_(builder.take(name));
  }

  std::int64_t last_number(WeightBuilder& builder, const std::string& name) const {
    const std::string& bytes = take_note(builder, name);
    const Entry& entry = index_[index_.number_of(name)];
    if (bytes.size() < static_cast<std::size_t>(info(entry.dtype).block_bytes) ||
        (entry.dtype != DType::i64 && entry.dtype != DType::i32)) {
      refuse_shape(entry);
    }
    Cursor cursor(std::as_bytes(std::span(bytes)).last(info(entry.dtype).block_bytes), "a shape");
    return entry.dtype == DType::i64 ? cursor.read<std::int64_t>() : cursor.read<std::int32_t>();
  }

  const Index& index_;
  const std::shared_ptr<const QuantisationSettings> shared_;
  const QuantisationSettings& settings_ = *shared_;
  const ReadNote read_note_;
};

std::string read_note(std::span<const Bytes> files, const Entry& entry) {
  constexpr std::uint64_t kMaxBytes = 4096;
  const std::uint64_t bytes = byte_size(entry.dtype, entry.shape);
  if (bytes > kMaxBytes || entry.unpacker || entry.assembly || !entry.strides.empty() ||
      entry.big_endian) {
    fail(ErrorCode::unsupported, "{} is too large, or is not stored plainly", quote(entry.name));
  }
  return std::string(as_text(files[entry.file].subspan(entry.offset, bytes)));
}

}  // namespace

bool may_have_codes(std::span<const Entry> entries) {
  return std::ranges::any_of(
      entries, [](const Entry& entry) { return may_be_codes(entry) || is_state(entry); });
}

std::vector<Weight> find_weights(const Index& index, std::span<const Bytes> files) {
  std::vector<Weight> weights;
  std::vector<bool> is_used(index.size());
  std::set<std::string> names;
  const auto add = [&](std::optional<Weight> weight) {
    if (!weight) return;
    const std::uint32_t codes = weight->parts[0];
    const std::string name = weight->entry.name;
    if (index.find(name).value_or(codes) != codes || !names.insert(name).second) {
      weight =
          Weight{.entry = {.name = index[codes].name, .file = index[codes].file},
                 .scheme = weight->scheme,
                 .parts = {codes},
                 .refusal = fmt::format("its real name, {}, is another tensor's", quote(name))};
    }
    for (const std::uint32_t part : weight->parts) is_used[part] = true;
    weights.push_back(std::move(*weight));
  };
  for (const auto& [start, settings] : index.contents().quantisation) {
    const Finder finder(index, settings, std::bind_front(read_note, files));
    std::vector<std::uint32_t> own;
    for (std::uint32_t number = 0; number < index.size(); ++number) {
      poll_sometimes();
      if (index[number].name.starts_with(start)) add(finder.weight_at(own.emplace_back(number)));
    }
    for (const std::uint32_t number : own) {
      if (!is_used[number]) add(finder.left_over(number));
    }
  }
  return weights;
}

std::optional<Weight> rebuild_weight(const Index& index, std::span<const std::uint32_t> parts,
                                     std::shared_ptr<const QuantisationSettings> settings,
                                     const std::string& note) {
  const auto state = std::ranges::find_if(parts, [&](auto part) { return is_state(index[part]); });
  return Finder(index, std::move(settings), [&](const Entry& /*entry*/) { return note; })
      .weight_at(state != parts.end() ? *state : parts[0]);
}

}  // namespace tensord
