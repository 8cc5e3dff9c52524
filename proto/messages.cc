#include "proto/messages.h"

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr int kMaxPatterns = 1024;
constexpr std::size_t kMaxSliceBytes = 4096;

std::string dtype_name(std::optional<DType> dtype) {
  return dtype ? std::string(to_string(*dtype)) : "";
}

std::optional<DType> read_dtype(const std::string& name) {
  return name.empty() ? std::nullopt : std::optional(parse_dtype(name));
}

void write(const Shard& shard, v1::Shard& message) {
  message.set_dim(shard.dim);
  message.set_rank(shard.rank);
  message.set_world_size(shard.world_size);
  message.set_unit(shard.unit);
  message.mutable_sections()->Add(shard.sections.begin(), shard.sections.end());
}

Shard read(const v1::Shard& message) {
  if (message.sections_size() > kMaxPatterns) {
    fail(ErrorCode::limit, "a shard can have {} sections", kMaxPatterns);
  }
  return {message.dim(),
          message.rank(),
          message.world_size(),
          message.unit() == 0 ? 1 : message.unit(),
          {message.sections().begin(), message.sections().end()}};
}

template <typename Message>
Request read_request(const Message& message) {
  if (message.slice().size() > kMaxSliceBytes) {
    fail(ErrorCode::limit, "a slice can have {} characters", kMaxSliceBytes);
  }
  return {message.name(), read_dtype(message.dtype()), parse_slice(message.slice()),
          message.has_shard() ? std::optional(read(message.shard())) : std::nullopt};
}

}  // namespace

const std::string& checked_text(const std::string& text) {
  if (!is_utf8(text)) fail(ErrorCode::invalid_argument, "{} is not UTF-8", quote(text));
  return text;
}

void parse(std::string_view bytes, google::protobuf::MessageLite& message) {
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    fail(ErrorCode::invalid_argument, "the message is no {}", std::string(message.GetTypeName()));
  }
}

void write(const Request& request, v1::FetchRequest::Item& item) {
  item.set_name(checked_text(request.name));
  if (request.dtype) item.set_dtype(dtype_name(request.dtype));
  if (!request.slice.empty()) item.set_slice(to_string(request.slice));
  if (request.shard) write(*request.shard, *item.mutable_shard());
}

void write(const Filter& filter, v1::FetchRequest::Filter& message) {
  message.set_dtype(dtype_name(filter.dtype));
  for (const std::string& glob : filter.include) message.add_include(checked_text(glob));
  for (const std::string& glob : filter.exclude) message.add_exclude(checked_text(glob));
  for (const ShardRule& rule : filter.shards) {
    auto& added = *message.add_shards();
    added.set_glob(checked_text(rule.glob));
    write(rule.shard, *added.mutable_shard());
  }
  message.set_cast_integers(filter.cast_integers);
  message.set_drop_onnx_helpers(filter.drop_onnx_helpers);
}

Request read(const v1::FetchRequest::Item& item) { return read_request(item); }
Request read(const v1::GetRequest& message) { return read_request(message); }

Filter read(const v1::FetchRequest::Filter& message) {
  if (message.include_size() + message.exclude_size() + message.shards_size() > kMaxPatterns) {
    fail(ErrorCode::limit, "a filter can have {} globs. Ask for the tensors by name.",
         kMaxPatterns);
  }
  Filter filter{.dtype = read_dtype(message.dtype()),
                .include = {message.include().begin(), message.include().end()},
                .exclude = {message.exclude().begin(), message.exclude().end()},
                .cast_integers = message.cast_integers(),
                .drop_onnx_helpers = message.drop_onnx_helpers()};
  for (const auto& rule : message.shards())
    filter.shards.push_back({rule.glob(), read(rule.shard())});
  return filter;
}

}  // namespace tensord
