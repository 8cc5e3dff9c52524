// Converts the public request types to protobuf messages and back, checking their limits.
#pragma once

#include <optional>
#include <string>

#include "proto/tensord/v1/tensord.pb.h"
#include "tensord/request.h"

namespace tensord {

/// Throws if the text is not UTF-8, which a message's strings must be.
const std::string& checked_text(const std::string& text);

/// Throws unless `bytes` are a message of that type.
void parse(std::string_view bytes, google::protobuf::MessageLite& message);

void write(const Request& request, v1::FetchRequest::Item& item);
void write(const Filter& filter, v1::FetchRequest::Filter& message);

Request read(const v1::FetchRequest::Item& item);
Request read(const v1::GetRequest& message);
Filter read(const v1::FetchRequest::Filter& message);

}  // namespace tensord
