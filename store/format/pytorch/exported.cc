#include "store/format/pytorch/exported.h"

#include <simdjson.h>

#include <array>
#include <map>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/json_limits.h"
#include "store/format/pytorch/pytorch.h"
#include "store/format/zip.h"

namespace tensord {
namespace {

using enum DType;
using Element = simdjson::dom::element;

/// By the numbers of ScalarType in torch.export's schema.
constexpr auto kTypes = std::to_array<std::pair<std::int64_t, DType>>(
    {{1, u8},       {2, i8},   {3, i16},      {4, i32},      {5, i64},          {6, f16},
     {7, f32},      {8, f64},  {9, c32},      {10, c64},     {11, c128},        {12, boolean},
     {13, bf16},    {28, u16}, {29, f8_e4m3}, {30, f8_e5m2}, {31, f8_e4m3fnuz}, {32, f8_e5m2fnuz},
     {33, f8_e8m0}, {34, u32}, {35, u64}});
constexpr std::int64_t kStrided = 7;

/// Where a program's tensors are described: the program's name goes between the two.
struct Table {
  std::string_view before;
  std::string_view after;
};

// From PyTorch 2.9 they are JSON beside raw data. Before, each was a dict that torch.save wrote.
constexpr auto kTables = std::to_array<Table>({
    {"data/weights/", "_weights_config.json"},
    {"data/constants/", "_constants_config.json"},
    {"data/weights/", ".pt"},
    {"data/constants/", ".pt"},
    {"serialized_state_dict.pt", ""},
    {"serialized_constants.pt", ""},
});

Shape numbers_in(Element list) {
  Shape numbers;
  for (const Element number : list) {
    numbers.push_back(number["as_int"]);
    check_limit(numbers.size(), kMaxRank, "dimensions");
  }
  return numbers;
}

class Reader {
 public:
  Reader(const Zip& zip, const std::string& root)
      : zip_(zip), big_endian_(is_big_endian(zip, root)) {}

  Contents read_table(const ZipMember& member) try {
    if (!member.name.ends_with(".json")) return member.size == 0 ? Contents() : saved_in(member);
    json_.spend(member.size);
    const std::string text = member.open().text(0, member.size);
    refuse_crowded_json(text, {{kMaxMetadataKeys, "keys"}, {kMaxTensors, "tensors"}});
    const std::string folder = member.name.substr(0, member.name.rfind('/') + 1);
    Contents all;
    simdjson::dom::parser parser;
    for (const auto field : simdjson::dom::object(parser.parse(text)["config"])) {
      poll_sometimes();
      const std::string name(field.key);
      skip_on_failure(all, name, [&] { add(name, field.value, folder, all); });
    }
    return all;
  } catch (const simdjson::simdjson_error& error) {
    fail(ErrorCode::bad_checkpoint, "{} is malformed ({})", quote(member.name), error.what());
  }

 private:
  /// Each member is parsed once, however many names lead to it.
  const Contents& saved_in(const ZipMember& member) {
    auto found = saved_.find(&member);
    if (found == saved_.end()) found = saved_.emplace(&member, read_saved(member.open())).first;
    tensors_.spend(found->second.entries.size() + found->second.skipped.size());
    return found->second;
  }

  void add(const std::string& name, Element payload, const std::string& folder, Contents& all) {
    const std::string path = folder + std::string(std::string_view(payload["path_name"]));
    const ZipMember* member = zip_.find(path);
    if (member == nullptr) {
      fail(ErrorCode::bad_checkpoint, "the archive lacks its data, {}", quote(path));
    }
    if (payload["tensor_meta"].is_null()) fail(ErrorCode::unsupported, "it is not a tensor");
    if (!bool(payload["use_pickle"]))
      return all.entries.push_back(raw(name, payload["tensor_meta"], *member));
    Contents inner = saved_in(*member);
    inner.nest_in(name);
    all.append(std::move(inner));
  }

  Entry raw(const std::string& name, Element described, const ZipMember& member) {
    const std::int64_t number = described["dtype"];
    const auto* type = std::ranges::find(kTypes, number, &std::pair<std::int64_t, DType>::first);
    if (type == kTypes.end())
      fail(ErrorCode::unsupported, "its dtype, number {}, is unknown", number);
    if (std::int64_t(described["layout"]) != kStrided)
      fail(ErrorCode::unsupported, "it is not dense");
    Entry entry{.name = name,
                .dtype = type->second,
                .shape = numbers_in(described["sizes"]),
                .strides = numbers_in(described["strides"]),
                .big_endian = big_endian_};
    if (member.size == 0 && element_count(entry.shape) > 0) {
      fail(ErrorCode::unsupported, "it was exported with no data");
    }
    // Views of one member share its decompressor, if it has one.
    if (!opened_.contains(&member)) opened_.emplace(&member, member.open());
    const std::int64_t first = described["storage_offset"]["as_int"];
    opened_[&member].place(entry, byte_size(entry.dtype, Shape{first}));
    tensors_.spend();
    return entry;
  }

  const Zip& zip_;
  const bool big_endian_;
  Allowance json_{64 << 20, "bytes of JSON about its tensors"};
  Allowance tensors_{kMaxTensors, "tensors"};
  std::map<const ZipMember*, Contents> saved_;
  std::map<const ZipMember*, Region> opened_;
};

}  // namespace

Contents read_exported(const Zip& zip, const std::string& root) {
  Reader reader(zip, root);
  std::map<std::string, Contents> programs;
  for (const auto& [before, after] : kTables) {
    const std::string start = root + std::string(before);
    for (const ZipMember& member : zip.members()) {
      if (!member.name.starts_with(start)) continue;
      const std::string rest = member.name.substr(start.size());
      if (!rest.ends_with(after)) continue;
      programs[rest.substr(0, rest.size() - after.size())].append(reader.read_table(member));
    }
  }
  if (programs.empty()) {
    fail(ErrorCode::bad_checkpoint,
         "it is a .pt2 archive with no exported program. AOTInductor compiles the weights into "
         "its library. Use the archive of torch.export.save.");
  }
  Contents all;
  for (auto& [name, contents] : programs) {
    if (programs.size() > 1) contents.nest_in(name);
    all.append(std::move(contents));
  }
  all.format = "pt2";
  return all;
}

}  // namespace tensord
