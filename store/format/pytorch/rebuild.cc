#include "store/format/pytorch/rebuild.h"

#include <algorithm>
#include <array>
#include <utility>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/numpy_dtype.h"
#include "store/format/pytorch/latin1.h"

namespace tensord::pickle {
namespace {

using Kind = Value::Kind;
using enum DType;

struct TypeNames {
  DType dtype;
  /// As an attribute of torch, or of ml_dtypes.
  std::string_view name;
  std::string_view storage{};
};

constexpr auto kTypes = std::to_array<TypeNames>({
    {f32, "float32", "FloatStorage"},
    {bf16, "bfloat16", "BFloat16Storage"},
    {f16, "float16", "HalfStorage"},
    {f64, "float64", "DoubleStorage"},
    {i64, "int64", "LongStorage"},
    {i32, "int32", "IntStorage"},
    {i16, "int16", "ShortStorage"},
    {i8, "int8", "CharStorage"},
    {u8, "uint8", "ByteStorage"},
    {u8, "uint8", "UntypedStorage"},
    {boolean, "bool", "BoolStorage"},
    {c64, "complex64", "ComplexFloatStorage"},
    {c128, "complex128", "ComplexDoubleStorage"},
    {qint8, "qint8", "QInt8Storage"},
    {quint8, "quint8", "QUInt8Storage"},
    {qint32, "qint32", "QInt32Storage"},
    {u16, "uint16"},
    {u32, "uint32"},
    {u64, "uint64"},
    {c32, "complex32"},
    {f8_e4m3, "float8_e4m3fn"},
    {f8_e5m2, "float8_e5m2"},
    {f8_e4m3fnuz, "float8_e4m3fnuz"},
    {f8_e5m2fnuz, "float8_e5m2fnuz"},
    {f8_e8m0, "float8_e8m0fnu"},
    {f8_e5m3fnu, "float8_e5m3fnu"},
    {f4, "float4_e2m1fn_x2"},
    {bc32, "bcomplex32"},
    // PyTorch gives these bits no meaning.
    {u8, "bits1x8"},
    {u8, "bits2x4"},
    {u8, "bits4x2"},
    {u8, "bits8"},
    {u16, "bits16"},
});

DType find_dtype(std::string_view TypeNames::*column, std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, column);
  if (name.empty() || found == kTypes.end()) {
    fail(ErrorCode::unsupported, "{} is no dtype that is served", quote(name));
  }
  return found->dtype;
}

bool is_quantised(DType dtype) { return info(dtype).kind == DTypeKind::quantised; }

/// Python's truth, for the flags here.
bool is_true(Value value) { return value.kind() != Kind::none && value.integer() != 0; }

bool is_from(Value global, std::string_view package) {
  return global.module().substr(0, global.module().find('.')) == package;
}

class Builder {
 public:
  Builder(const Pickle& pickle, const Storages& storages, Budget& budget)
      : pickle_(pickle), storages_(storages), budget_(budget) {}

  /// A storage that was saved by itself.
  Entry storage(Value id) const {
    const StorageId storage = parse_storage(id);
    const Region data = open(storage);
    Entry entry{.dtype = storage.dtype(), .big_endian = storages_.big_endian};
    entry.shape = {static_cast<std::int64_t>(data.size()) / storage.element_bytes()};
    data.place(entry, 0);
    return entry;
  }

  /// (storage, offset, size, stride[, requires_grad, hooks[, metadata]])
  Entry tensor(const Object& call) const {
    return with_flags(view(call.arguments, parse_storage(call.arguments[0]).dtype()),
                      call.arguments[6]);
  }

  /// (storage, offset, size, stride, requires_grad, hooks, dtype[, metadata])
  Entry tensor_v3(const Object& call) const {
    const DType dtype = find_dtype(&TypeNames::name, call.arguments[6].name());
    if (dtype != f4) return with_flags(view(call.arguments, dtype), call.arguments[7]);
    // PyTorch counts pairs of these, where safetensors and this index count each.
    Entry entry = view(call.arguments, u8);
    drop_plain_strides(entry);
    if (!entry.strides.empty() || entry.unpacker) {
      fail(ErrorCode::unsupported, "f4 is served only if it is contiguous and not compressed");
    }
    if (entry.shape.empty()) entry.shape = {1};
    entry.shape.back() *= 2;
    entry.dtype = f4;
    return entry;
  }

  /// (storage, offset, size, stride, (scheme, scale, zero point[, axis]), ...)
  Entry quantised(const Object& call) const {
    Entry entry = view(call.arguments, parse_storage(call.arguments[0]).dtype());
    const Value parameters = call.arguments[4];
    Affine affine;
    if (parameters[0].name() == "per_tensor_affine") {
      // PyTorch narrows this scale before it multiplies, but not those of channels.
      affine.scales = {static_cast<float>(parameters[1].real())};
      affine.zero_points = {parameters[2].real()};
    } else if (parameters[0].name().starts_with("per_channel_affine")) {
      affine.axis = parameters[3].integer();
      if (*affine.axis >= entry.shape.size()) {
        fail(ErrorCode::bad_checkpoint, "it is quantised along an axis that it does not have");
      }
      affine.scales = channels(parameters[1], entry.shape[*affine.axis]);
      affine.zero_points = channels(parameters[2], entry.shape[*affine.axis]);
    } else {
      fail(ErrorCode::unsupported, "its quantisation, {}, is unknown", quote(parameters[0].name()));
    }
    if (is_quantised(entry.dtype)) entry.affine = std::make_shared<Affine>(std::move(affine));
    return entry;
  }

  /// The state is ([version, ]shape, dtype, Fortran order, data).
  Entry array(const Object& call) const {
    const std::size_t first = call.state.items().size() == 4 ? 0 : 1;
    Entry entry =
        describe_array(call.state[first + 1], call.state[first], is_true(call.state[first + 2]));
    place_array(entry, call.state[first + 3]);
    return entry;
  }

  /// (data, dtype, shape, order[, axes]), in protocol 5.
  Entry array_from_buffer(const Object& call) const {
    const Value arguments = call.arguments;
    Entry entry = describe_array(arguments[1], arguments[2], arguments[3].text() == "F");
    if (arguments[3].text() == "K") {
      const Shape stored = std::exchange(entry.shape, {});
      for (const std::int64_t axis : integers(arguments[4])) {
        if (axis < 0 || axis >= std::ssize(stored)) {
          fail(ErrorCode::bad_checkpoint, "its order names an axis that it does not have");
        }
        entry.shape.push_back(stored[axis]);
        entry.strides.push_back(element_count(Shape(stored.begin() + axis + 1, stored.end())));
      }
    }
    place_array(entry, arguments[0]);
    return entry;
  }

 private:
  static StorageId parse_storage(Value id) {
    const auto storage = StorageId::parse(id);
    if (!storage) fail(ErrorCode::unsupported, "its storage was not saved by torch.save");
    return *storage;
  }

  Region open(const StorageId& storage) const {
    if (!storages_.find) fail(ErrorCode::unsupported, "the file has no storages");
    const auto bytes = [&](std::int64_t count) {
      return element_count(Shape{count}) * storage.element_bytes();
    };
    Region whole = storages_.find(storage.key).part(0, bytes(storage.count));
    if (storage.view.kind() == Kind::none) return whole;
    return whole.part(bytes(storage.view[1].integer()), bytes(storage.view[2].integer()));
  }

  Entry view(Value arguments, DType dtype) const {
    Entry entry{.dtype = dtype,
                .shape = integers(arguments[2]),
                .strides = integers(arguments[3]),
                .big_endian = storages_.big_endian};
    const std::int64_t first = element_count(Shape{arguments[1].integer()});
    open(parse_storage(arguments[0])).place(entry, byte_size(dtype, first));
    return entry;
  }

  static Entry with_flags(Entry entry, Value metadata) {
    entry.conjugate =
        is_true(metadata.find("conj")) && info(entry.dtype).kind == DTypeKind::complex;
    entry.negate = is_true(metadata.find("neg"));
    return entry;
  }

  /// A number for each of `count` channels, from a list or from a tensor.
  std::vector<double> channels(Value value, std::int64_t count) const {
    budget_.listing.spend(count * sizeof(double));
    std::vector<double> numbers;
    if (!is_tensor(value)) {
      for (const Value& item : value.items()) numbers.push_back(item.real());
    } else if (const Object* call = value.object(); call != nullptr) {
      const Entry entry = tensor(*call);
      const std::int64_t width = info(entry.dtype).block_bytes;
      budget_.listing.spend(element_span(entry) * width);
      const std::string data =
          open(parse_storage(call->arguments[0]))
              .text(call->arguments[1].integer() * width, element_span(entry) * width);
      const std::int64_t stride = entry.strides.empty() ? 1 : entry.strides[0];
      for (std::int64_t i = 0; i < count && entry.shape == Shape{count}; ++i) {
        numbers.push_back(
            number(entry, std::as_bytes(std::span(data)).subspan(i * stride * width)));
      }
    }
    if (std::ssize(numbers) != count) {
      fail(ErrorCode::bad_checkpoint, "its scales or zero points do not fit its shape");
    }
    return numbers;
  }

  static double number(const Entry& entry, Bytes bytes) {
    Cursor cursor(bytes, "a tensor of scales");
    if (entry.big_endian) cursor.use_big_endian();
    switch (entry.dtype) {
      case f32: return cursor.read<float>();
      case f64: return cursor.read<double>();
      case i32: return cursor.read<std::int32_t>();
      case i64: return static_cast<double>(cursor.read<std::int64_t>());
      default: fail(ErrorCode::unsupported, "its scales are {}", to_string(entry.dtype));
    }
  }

  /// `dtype` is numpy.dtype("f4", ...) with the state (version, "<", ...).
  static Entry describe_array(Value dtype, Value shape, bool fortran_order) {
    const Object* call = dtype.object();
    if (call == nullptr) fail(ErrorCode::bad_checkpoint, "the array has no dtype");
    const Value type = call->arguments[0];
    const bool is_extension = is_from(type, "ml_dtypes");
    const std::string descriptor = fmt::format("{}{}", call->state[1].text().substr(0, 1),
                                               is_extension ? "u1" : type.text().substr(0, 32));
    Entry entry = numpy_entry(descriptor, integers(shape), fortran_order);
    if (is_extension) entry.dtype = find_dtype(&TypeNames::name, type.name());
    return entry;
  }

  void place_array(Entry& entry, Value data) const {
    if (element_count(entry.shape) == 0) return pickle_.source().place(entry, 0);
    // _codecs.encode(text, "latin1")
    const Object* call = data.object();
    const bool is_encoded = call != nullptr && call->callable.name() == "encode";
    (is_encoded ? latin1_bytes(pickle_.region_of(call->arguments[0])) : pickle_.region_of(data))
        .place(entry, 0);
  }

  const Pickle& pickle_;
  const Storages& storages_;
  Budget& budget_;
};

struct Function {
  std::string_view package;
  std::string_view name;
  /// One of these two.
  Entry (Builder::*build)(const Object&) const;
  std::string_view refusal{};
};

constexpr std::string_view kPythonArray = "it is an array.array. Save it as a NumPy array.";

constexpr auto kFunctions = std::to_array<Function>({
    {"torch", "_rebuild_tensor_v2", &Builder::tensor},
    {"torch", "_rebuild_tensor", &Builder::tensor},
    {"torch", "_rebuild_tensor_v3", &Builder::tensor_v3},
    {"torch", "_rebuild_qtensor", &Builder::quantised},
    {"numpy", "_reconstruct", &Builder::array},
    {"numpy", "_frombuffer", &Builder::array_from_buffer},
    {"torch", "_rebuild_sparse_tensor", nullptr, "it is sparse. Save its to_dense()."},
    {"torch", "_rebuild_sparse_csr_tensor", nullptr, "it is sparse. Save its to_dense()."},
    {"torch", "_rebuild_nested_tensor", nullptr, "it is a nested tensor, with no one shape"},
    {"torch", "_rebuild_njt", nullptr, "it is a nested tensor, with no one shape"},
    {"torch", "_rebuild_meta_tensor_no_storage", nullptr, "it is a meta tensor, with no data"},
    {"torch", "_rebuild_wrapper_subclass", nullptr, "it is a subclass with no data of its own"},
    {"torch", "_load_from_bytes", nullptr, "its storage was not saved by torch.save"},
    {"array", "array", nullptr, kPythonArray},
    {"array", "_array_reconstructor", nullptr, kPythonArray},
    {"numpy", "_mareconstruct", nullptr, "it is a masked array"},
});

const Function* find_function(Value value) {
  const Object* object = value.object();
  if (object == nullptr || object->callable.kind() != Kind::global) return nullptr;
  const auto* found = std::ranges::find(kFunctions, object->callable.name(), &Function::name);
  return found != kFunctions.end() && is_from(object->callable, found->package) ? found : nullptr;
}

}  // namespace

Shape integers(Value value) {
  // torch.Size((2, 3))
  const Object* object = value.object();
  if (object != nullptr && object->callable.name() == "Size") value = object->arguments[0];
  if (value.kind() != Kind::tuple && value.kind() != Kind::object) {
    fail(ErrorCode::bad_checkpoint, "its shape or strides are no tuple");
  }
  check_limit(value.items().size(), kMaxRank, "dimensions");
  Shape numbers;
  numbers.reserve(value.items().size());
  for (const Value& item : value.items()) numbers.push_back(item.integer());
  return numbers;
}

std::optional<StorageId> StorageId::parse(Value id) {
  if (id.kind() != Kind::persistent || id[0].text() != "storage" || id[4].kind() != Kind::integer) {
    return std::nullopt;
  }
  return StorageId{id[1].name(), id[2].text(), id[4].integer(), id[5]};
}

DType StorageId::dtype() const { return find_dtype(&TypeNames::storage, type); }

std::int64_t StorageId::element_bytes() const {
  return type == "QUInt4x2Storage" || type == "QUInt2x4Storage" ? 1 : info(dtype()).block_bytes;
}

bool is_tensor(Value value) { return find_function(value) != nullptr || StorageId::parse(value); }

Entry rebuild(Value value, const Pickle& pickle, const Storages& storages, Budget& budget) {
  const Builder builder(pickle, storages, budget);
  const Function* function = find_function(value);
  if (function != nullptr && function->build == nullptr) {
    fail(ErrorCode::unsupported, "{}", function->refusal);
  }
  Entry entry =
      function != nullptr ? (builder.*function->build)(*value.object()) : builder.storage(value);
  if (is_quantised(entry.dtype) && !entry.affine) {
    fail(ErrorCode::unsupported, "it is quantised, but has no scale");
  }
  return entry;
}

}  // namespace tensord::pickle
