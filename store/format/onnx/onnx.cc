#include "store/format/onnx/onnx.h"

#include <algorithm>
#include <charconv>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/onnx/protobuf.h"

namespace tensord {
namespace {

using enum DType;
using protobuf::Field;
using protobuf::for_each_field;

// The numbers of the fields in onnx.proto.
// clang-format off
enum ModelField : std::uint8_t { model_graph = 7, model_metadata = 14, model_function = 25 };
enum GraphField : std::uint8_t { graph_node = 1, graph_initialiser = 5, graph_sparse = 15 };
enum FunctionField : std::uint8_t { function_node = 7 };
enum NodeField : std::uint8_t { node_output = 2, node_operator = 4, node_attribute = 5 };
enum AttributeField : std::uint8_t {
  one_float = 2, one_int = 3, one_string = 4, one_tensor = 5, one_graph = 6,
  many_floats = 7, many_ints = 8, many_strings = 9, many_graphs = 11, one_sparse = 22 };
enum TensorField : std::uint8_t {
  dims = 1, data_type = 2, float_data = 4, int32_data = 5, int64_data = 7, tensor_name = 8,
  raw_data = 9, double_data = 10, uint64_data = 11, external_data = 13, data_location = 14 };

constexpr auto kTypes = std::to_array<std::pair<std::uint64_t, DType>>({
    {1, f32}, {2, u8}, {3, i8}, {4, u16}, {5, i16}, {6, i32}, {7, i64}, {9, boolean}, {10, f16},
    {11, f64}, {12, u32}, {13, u64}, {14, c64}, {15, c128}, {16, bf16}, {17, f8_e4m3},
    {18, f8_e4m3fnuz}, {19, f8_e5m2}, {20, f8_e5m2fnuz}, {23, f4}, {24, f8_e8m0}});
// clang-format on

constexpr std::size_t kMaxDepth = 64;
constexpr std::uint64_t kMaxCollectedBytes = 64 << 20;

/// The last field of that number, as protobuf takes it.
Field last_field(Bytes message, std::uint64_t number) {
  Field last;
  for_each_field(message, [&](const Field& field) {
    if (field.number == number) last = field;
  });
  return last;
}

/// The field that lists a tensor's elements if they are not raw, and the width of each in it.
std::pair<TensorField, std::size_t> list_for(DType dtype) {
  if (dtype == f32 || dtype == c64) return {float_data, 4};
  if (dtype == f64 || dtype == c128) return {double_data, 8};
  return {dtype == i64                   ? int64_data
          : dtype == u32 || dtype == u64 ? uint64_data
                                         : int32_data,
          info(dtype).block_bytes};
}

class Reader {
 public:
  Reader(const Input& input, Siblings& siblings) : file_(input), siblings_(siblings) {}

  Contents read() && {
    bool has_graph = false;
    const auto visit = [&](const Field& field) {
      has_graph |= field.number == model_graph;
      if (field.number == model_graph) add_graph(field.bytes, 0);
      if (field.number == model_function) add_nodes(field.bytes, function_node, 0);
      if (field.number == model_metadata) {
        check_limit(contents_.metadata.size() + 1, kMaxMetadataKeys, "metadata keys");
        collected_.spend(field.bytes.size());
        contents_.metadata[std::string(last_field(field.bytes, 1).text())] =
            last_field(field.bytes, 2).text();
      }
    };
    for_each_field(file_.mapped(), visit, /*ends_file=*/true);
    if (!has_graph) fail(ErrorCode::bad_checkpoint, "it has no ONNX graph{}", download_hint(true));
    return std::move(contents_);
  }

 private:
  void add_graph(Bytes graph, std::size_t depth) {
    check_limit(depth, kMaxDepth, "levels of subgraphs");
    for_each_field(graph, [&](const Field& field) {
      if (field.number == graph_initialiser) {
        add_tensor(last_field(field.bytes, tensor_name).text(), field.bytes);
      } else if (field.number == graph_sparse) {
        skip(last_field(last_field(field.bytes, 1).bytes, tensor_name).text(), "it is sparse");
      }
    });
    add_nodes(graph, graph_node, depth);
  }

  void add_nodes(Bytes owner, std::uint64_t number, std::size_t depth) {
    for_each_field(owner, [&](const Field& node) {
      if (node.number != number) return;
      const bool is_constant = last_field(node.bytes, node_operator).text() == "Constant";
      const std::string_view output = is_constant ? last_field(node.bytes, node_output).text() : "";
      for_each_field(node.bytes, [&](const Field& attribute) {
        if (attribute.number != node_attribute) return;
        if (is_constant) return add_constant(output, attribute.bytes);
        for_each_field(attribute.bytes, [&](const Field& field) {
          if (field.number == one_graph || field.number == many_graphs) {
            add_graph(field.bytes, depth + 1);
          }
        });
      });
    });
  }

  void add_constant(std::string_view name, Bytes attribute) {
    Field value;
    for_each_field(attribute, [&](const Field& field) {
      const bool is_value = field.number >= one_float && field.number <= many_strings;
      if (is_value || field.number == one_sparse) value = field;
    });
    const std::uint64_t kind = value.number;
    if (kind == one_tensor) return add_tensor(name, value.bytes);
    if (kind == one_sparse) return skip(name, "it is sparse");
    if (kind == one_string || kind == many_strings) return skip(name, "it is text");
    if (kind == 0 || kind == one_graph) return skip(name, "it has no value of its own");
    add(name, [&](Entry& entry) {
      entry.dtype = kind == one_float || kind == many_floats ? f32 : i64;
      const std::size_t width = info(entry.dtype).block_bytes;
      Region data = collect(attribute, kind, width, entry.dtype == f32);
      if (kind >= many_floats) entry.shape = {static_cast<std::int64_t>(data.size() / width)};
      return data;
    });
  }

  void add_tensor(std::string_view name, Bytes tensor) {
    add(name, [&](Entry& entry) {
      const std::uint64_t code = last_field(tensor, data_type).value;
      const auto* type = std::ranges::find(kTypes, code, [](const auto& t) { return t.first; });
      if (type == kTypes.end()) {
        fail(ErrorCode::unsupported, "ONNX's type {} is text, is narrower than a byte, or is new",
             code);
      }
      entry.dtype = type->second;
      for_each_number(tensor, dims, 0, [&](std::uint64_t size) {
        check_limit(entry.shape.size() + 1, kMaxRank, "dimensions");
        entry.shape.push_back(static_cast<std::int64_t>(size));
      });
      if (element_count(entry.shape) % info(entry.dtype).block_length != 0) {
        fail(ErrorCode::unsupported, "it is an odd number of f4");
      }
      const std::uint64_t bytes = byte_size(entry.dtype, entry.shape);
      if (last_field(tensor, data_location).value == 1) return external(tensor, bytes);
      const Field raw = last_field(tensor, raw_data);
      return raw.is_delimited ? in_file(raw.bytes) : listed(tensor, entry.dtype, bytes);
    });
  }

  /// `describe` gives the entry its dtype and shape, and returns its data.
  void add(std::string_view name, const std::function<Region(Entry&)>& describe) {
    count(name);
    Entry entry{.name = std::string(name)};
    try {
      const Region data = describe(entry);
      if (data.size() != byte_size(entry.dtype, entry.shape)) {
        fail(ErrorCode::bad_checkpoint, "it has {} bytes for {} {}", with_commas(data.size()),
             to_string(entry.dtype), shape_text(entry.shape));
      }
      data.place(entry, 0);
      contents_.entries.push_back(std::move(entry));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported) {
        fail(error.code() == ErrorCode::invalid_argument ? ErrorCode::bad_checkpoint : error.code(),
             "{}: {}", quote(name), error.what());
      }
      contents_.skipped.push_back({std::string(name), error.what()});
    }
  }

  void skip(std::string_view name, const char* reason) {
    count(name);
    contents_.skipped.push_back({std::string(name), reason});
  }

  void count(std::string_view name) {
    check_limit(name.size(), kMaxNameBytes, "bytes in a name");
    tensors_.spend();
  }

  Region in_file(Bytes bytes) const {
    return file_.part(bytes.data() - file_.mapped().data(), bytes.size());
  }

  /// Visits a repeated field's numbers, packed or not. `width` is 0 for varints.
  static void for_each_number(Bytes message, std::uint64_t number, std::size_t width,
                              const std::function<void(std::uint64_t)>& visit) {
    for_each_field(message, [&](const Field& field) {
      if (field.number != number) return;
      if (!field.is_delimited) return visit(field.value);
      for (Cursor cursor(field.bytes, "a list of numbers"); !cursor.rest().empty();) {
        visit(width == 0   ? protobuf::read_varint(cursor)
              : width == 4 ? cursor.read<std::uint32_t>()
                           : cursor.read<std::uint64_t>());
      }
    });
  }

  Region collect(Bytes message, std::uint64_t number, std::size_t width, bool is_fixed) {
    std::string bytes;
    for_each_number(message, number, is_fixed ? width : 0, [&](std::uint64_t value) {
      collected_.spend(width);
      bytes.append(reinterpret_cast<const char*>(&value), width);
    });
    return protobuf::collected(file_, std::move(bytes));
  }

  /// Every usual writer packs a list into one field, which is then read in place.
  Region listed(Bytes tensor, DType dtype, std::uint64_t bytes) {
    if (dtype == f4)
      fail(ErrorCode::unsupported, "it is f4, and is a list of numbers, not raw data");
    const auto list = list_for(dtype);
    const bool is_fixed = list.first == float_data || list.first == double_data;
    std::size_t fields = 0;
    for_each_field(tensor, [&](const Field& field) { fields += field.number == list.first; });
    const Field only = last_field(tensor, list.first);
    if (fields != 1 || !only.is_delimited)
      return collect(tensor, list.first, list.second, is_fixed);
    const Region data = in_file(only.bytes);
    return is_fixed ? data : protobuf::varints(data, bytes / list.second, list.second);
  }

  Region external(Bytes tensor, std::uint64_t bytes) {
    std::string location;
    std::uint64_t offset = 0;
    for_each_field(tensor, [&](const Field& field) {
      if (field.number != external_data) return;
      const std::string_view key = last_field(field.bytes, 1).text();
      const std::string_view value = last_field(field.bytes, 2).text();
      check_limit(value.size(), kMaxNameBytes, "bytes in a file's name");
      if (key == "location") location = value;
      if (key != "offset" && key != "length") return;
      const char* const end = value.data() + value.size();
      const auto [stop, error] =
          std::from_chars(value.data(), end, key == "offset" ? offset : bytes);
      if (error != std::errc() || stop != end) {
        fail(ErrorCode::bad_checkpoint, "its {} is {}", key, quote(value));
      }
    });
    // Any file at all would pass for raw data, so a model may name only those in its own folder.
    if (location.empty() || leaves_folder(location)) {
      fail(ErrorCode::bad_checkpoint, "its data is in {}, which is outside the model's folder",
           quote(location));
    }
    auto found = others_.find(location);
    if (found == others_.end()) found = others_.emplace(location, siblings_.open(location)).first;
    return found->second.part(offset, bytes);
  }

  const Region file_;
  Siblings& siblings_;
  std::map<std::string, Region> others_;
  Allowance tensors_{kMaxTensors, "tensors"};
  Allowance collected_{kMaxCollectedBytes, "bytes of metadata and of numbers that are not packed"};
  Contents contents_;
};

}  // namespace

// It has no magic number. Its first field is a small version, and its next is one of the model's
// strings, its number, its graph or its operator sets. TensorFlow's models start so with version 1.
bool is_onnx(Bytes bytes) {
  const std::string_view file = as_text(bytes);
  return file.size() > 3 && file[0] == '\x08' && file[1] > 1 && file[1] < 32 &&
         std::string_view("\x12\x1a\x22\x28\x32\x3a\x42").find(file[2]) != file.npos;
}

Contents read_onnx(const Input& input, Siblings& siblings) {
  return Reader(input, siblings).read();
}

}  // namespace tensord
