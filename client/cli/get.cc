// The get command, which prints one tensor or writes it to a file.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cstring>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/output_file.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/tensor/convert.h"

namespace tensord::cli {
namespace {

constexpr std::int64_t kPreviewed = 32;

std::string npy_header(const TensorInfo& tensor) {
  const DTypeInfo& type = info(tensor.dtype);
  const bool is_native = type.kind == DTypeKind::boolean || type.kind == DTypeKind::integer ||
                         tensor.dtype == DType::f16 || tensor.dtype == DType::f32 ||
                         tensor.dtype == DType::f64 || tensor.dtype == DType::c64 ||
                         tensor.dtype == DType::c128;
  if (!is_native) {
    fail(ErrorCode::unsupported, "a NumPy file cannot hold {}. Add --dtype f32, or use --raw.",
         type.name);
  }
  // The names of these dtypes start with NumPy's letters for them.
  std::string text = fmt::format("{{'descr': '<{}{}', 'fortran_order': False, 'shape': ({}{})}}",
                                 type.name[0], type.block_bytes, fmt::join(tensor.shape, ", "),
                                 tensor.shape.size() == 1 ? "," : "");
  constexpr std::string_view kMagic("\x93NUMPY\x01\x00", 8);
  text.append(63 - (kMagic.size() + 2 + text.size()) % 64, ' ') += '\n';
  return std::string(kMagic) + char(text.size() & 0xff) + char(text.size() >> 8) + text;
}

template <typename T>
void append_values(Json& values, const Tensor& tensor, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, &tensor.bytes()[i * sizeof(T)], sizeof(T));
    values.push_back(value);
  }
}

/// The first elements: exact integers, or floats. A complex number is two of them.
Json first_values(const Tensor& tensor, std::int64_t count) {
  Json values = Json::array();
  switch (tensor.dtype()) {
    case DType::i32: append_values<std::int32_t>(values, tensor, count); return values;
    case DType::u32: append_values<std::uint32_t>(values, tensor, count); return values;
    case DType::i64: append_values<std::int64_t>(values, tensor, count); return values;
    case DType::u64: append_values<std::uint64_t>(values, tensor, count); return values;
    case DType::f64: append_values<double>(values, tensor, count); return values;
    case DType::c64: append_values<float>(values, tensor, 2 * count); return values;
    case DType::c128: append_values<double>(values, tensor, 2 * count); return values;
    default: break;
  }
  if (!can_convert(tensor.dtype(), DType::f32)) return values;
  const DTypeInfo& type = info(tensor.dtype());
  std::vector<float> wide((count + type.block_length - 1) / type.block_length * type.block_length);
  convert(tensor.dtype(), tensor.bytes().data(), DType::f32,
          reinterpret_cast<std::byte*>(wide.data()), std::ssize(wide));
  for (const float value : std::span(wide).first(count)) {
    if (type.kind == DTypeKind::boolean) {
      values.push_back(value != 0);
    } else {
      values.push_back(type.kind == DTypeKind::integer ? Json(std::lround(value)) : Json(value));
    }
  }
  return values;
}

void preview(const Context& context, const Tensor& tensor, Json json, std::string text) {
  const Json values = first_values(tensor, std::min(tensor.size(), kPreviewed));
  const std::size_t row =
      tensor.shape().empty() ? 1 : std::min<std::size_t>(tensor.shape().back(), 8);
  const bool is_complex = info(tensor.dtype()).kind == DTypeKind::complex;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Json& value = values[i];
    if (is_complex && i % 2 == 1) {
      text += fmt::format("{:+.6g}j", value.get<double>());
      continue;
    }
    if ((is_complex ? i / 2 : i) % row == 0) text += '\n';
    text += value.is_number_float() ? fmt::format(" {:>12.6g}", value.get<double>())
                                    : fmt::format(" {:>12}", value.dump());
  }
  if (values.empty() && tensor.size() > 0) {
    text += "\nIt has no preview as stored. Try --dtype f32, or --raw.";
  } else if (tensor.size() > kPreviewed) {
    text += fmt::format("\n ... and {} more", with_commas(tensor.size() - kPreviewed));
  }
  json["first_values"] = values;
  context.report(json, text);
}

}  // namespace

void get(const Context& context) {
  const Arguments& arguments = context.arguments;
  if (arguments.raw && isatty(STDOUT_FILENO) != 0) {
    fail(ErrorCode::invalid_argument,
         "--raw would write binary data to the terminal. Redirect or pipe it.");
  }
  const Checkpoint checkpoint = context.open();
  const Tensor tensor = [&] {
    ProgressBar bar("getting");
    GetOptions options{.dtype = arguments.filter.dtype,
                       .slice = arguments.slice,
                       .read_only = true,
                       .call = context.call,
                       .scaled = arguments.filter.scaled};
    options.call.on_wait = [&] { bar.tick(); };
    return checkpoint.get(arguments.name, options);
  }();
  if (arguments.raw) return write_all(STDOUT_FILENO, tensor.bytes(), "cannot write the output");

  const TensorInfo described{tensor.name(), tensor.dtype(), tensor.shape()};
  Json json = to_json(described);
  json["version"] = checkpoint.version();
  const std::string summary =
      fmt::format("{}: {} {}, {}", printable(tensor.name()), to_string(tensor.dtype()),
                  shape_text(tensor.shape()), human_bytes(tensor.bytes().size()));
  if (arguments.output.empty()) return preview(context, tensor, json, summary);

  OutputFile file(arguments.output, checkpoint);
  file.write(npy_header(described));
  file.write(tensor.bytes());
  file.commit();
  context.report(json, summary + ", saved in " + printable(arguments.output));
}

}  // namespace tensord::cli
