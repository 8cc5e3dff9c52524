#include "proto/messages.h"

#include "store/base/fail.h"
#include "store/base/overloaded.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr int kMaxPatterns = 1024;
constexpr std::size_t kMaxSliceBytes = 4096;
constexpr std::size_t kMaxLabelBytes = 4096;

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

Slice read_slice(const std::string& text) {
  if (text.size() > kMaxSliceBytes) {
    fail(ErrorCode::limit, "a slice can have {} characters", kMaxSliceBytes);
  }
  return parse_slice(text);
}

void write(const Shape& numbers, v1::Step::Numbers& message) {
  message.mutable_values()->Add(numbers.begin(), numbers.end());
}

Shape read(const v1::Step::Numbers& message) {
  if (message.values_size() > kMaxPatterns) {
    fail(ErrorCode::limit, "a step can have {} numbers", kMaxPatterns);
  }
  return {message.values().begin(), message.values().end()};
}

void write(const Derived::Step& step, v1::Step& message) {
  std::visit(
      Overloaded{
          [&](const Derived::Stored& stored) { message.set_stored(checked_text(stored.name)); },
          [&](const Derived::Join& join) {
            auto& written = *(join.stacks ? message.mutable_stack() : message.mutable_concat());
            written.set_inputs(join.inputs);
            written.set_dim(join.dim);
          },
          [&](const Slice& slice) { message.set_slice(to_string(slice)); },
          [&](const Derived::Transpose& dims) {
            write({dims.first, dims.second}, *message.mutable_transpose());
          },
          [&](const Derived::Permute& order) { write(order.dims, *message.mutable_permute()); },
          [&](const Derived::Reshape& to) { write(to.shape, *message.mutable_reshape()); },
          [&](DType dtype) { message.set_cast(dtype_name(dtype)); }},
      step);
}

Derived::Step read(const v1::Step& step) {
  switch (step.operation_case()) {
    case v1::Step::kStored: return Derived::Stored{step.stored()};
    case v1::Step::kConcat:
      return Derived::Join{step.concat().inputs(), step.concat().dim(), false};
    case v1::Step::kStack: return Derived::Join{step.stack().inputs(), step.stack().dim(), true};
    case v1::Step::kSlice: return read_slice(step.slice());
    case v1::Step::kPermute: return Derived::Permute{read(step.permute())};
    case v1::Step::kReshape: return Derived::Reshape{read(step.reshape())};
    case v1::Step::kCast: return parse_dtype(step.cast());
    case v1::Step::kTranspose: {
      const Shape dims = read(step.transpose());
      if (dims.size() != 2) fail(ErrorCode::invalid_argument, "a transpose takes two dimensions");
      return Derived::Transpose{dims[0], dims[1]};
    }
    case v1::Step::OPERATION_NOT_SET: break;
  }
  fail(ErrorCode::unsupported, "the daemon knows no such step. Is it older than the client?");
}

template <typename Message>
Request read_request(const Message& message, const std::string& label) {
  Request request{message.name(), read_dtype(message.dtype()), read_slice(message.slice()),
                  message.has_shard() ? std::optional(read(message.shard())) : std::nullopt};
  request.scaled = !message.unscaled();
  if (message.steps().empty()) return request;
  if (!request.name.empty()) fail(ErrorCode::invalid_argument, "give a name or steps, not both");
  if (label.size() > kMaxLabelBytes) {
    fail(ErrorCode::limit, "a derived tensor's name can have {} bytes", kMaxLabelBytes);
  }
  std::vector<Derived::Step> steps;
  steps.reserve(message.steps_size());
  for (const v1::Step& step : message.steps()) steps.push_back(read(step));
  request.name = label;
  request.derived.emplace(std::move(steps));
  return request;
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
  // A daemon that knows no steps must not take the label for the name of a stored tensor.
  *(request.derived ? item.mutable_label() : item.mutable_name()) = checked_text(request.name);
  if (request.derived) {
    for (const Derived::Step& step : request.derived->steps()) write(step, *item.add_steps());
  }
  if (request.dtype) item.set_dtype(dtype_name(request.dtype));
  if (!request.slice.empty()) item.set_slice(to_string(request.slice));
  if (request.shard) write(*request.shard, *item.mutable_shard());
  item.set_unscaled(!request.scaled);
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
  message.set_unscaled(!filter.scaled);
}

Request read(const v1::FetchRequest::Item& item) { return read_request(item, item.label()); }
Request read(const v1::GetRequest& message) { return read_request(message, ""); }

Filter read(const v1::FetchRequest::Filter& message) {
  if (message.include_size() + message.exclude_size() + message.shards_size() > kMaxPatterns) {
    fail(ErrorCode::limit, "a filter can have {} globs. Ask for the tensors by name.",
         kMaxPatterns);
  }
  Filter filter{.dtype = read_dtype(message.dtype()),
                .include = {message.include().begin(), message.include().end()},
                .exclude = {message.exclude().begin(), message.exclude().end()},
                .cast_integers = message.cast_integers(),
                .drop_onnx_helpers = message.drop_onnx_helpers(),
                .scaled = !message.unscaled()};
  for (const auto& rule : message.shards())
    filter.shards.push_back({rule.glob(), read(rule.shard())});
  return filter;
}

}  // namespace tensord
