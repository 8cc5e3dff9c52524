#include "store/format/hdf5/wire.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "store/format/cursor.h"
#include "store/tensor/fail.h"

namespace tensord::hdf5 {
namespace {

constexpr std::uint64_t kNoOffset = -1;

class Writer {
 public:
  template <typename Plain>
  Writer& plain(const Plain& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }

  template <typename Sequence>
  Writer& sequence(const Sequence& items) {
    plain(static_cast<std::uint32_t>(items.size()));
    bytes += as_text(std::as_bytes(std::span(items)));
    return *this;
  }

  std::string bytes;
};

Cursor reader(std::string_view payload) {
  return {std::as_bytes(std::span(payload)), "a message of the HDF5 helper"};
}

std::string read_text(Cursor& cursor) { return std::string(cursor.text<std::uint32_t>()); }

template <typename Item>
std::vector<Item> read_dimensions(Cursor& cursor) {
  const auto rank = cursor.read<std::uint32_t>();
  check_limit(rank, kMaxRank, "dimensions");
  std::vector<Item> items(rank);
  for (Item& item : items) item = cursor.read<Item>();
  return items;
}

/// A message with one buffer, and room for one descriptor.
struct Message {
  Message(const void* data, std::size_t size, bool has_descriptor)
      : buffer{const_cast<void*>(data), size} {
    header.msg_iov = &buffer;
    header.msg_iovlen = 1;
    header.msg_control = has_descriptor ? control : nullptr;
    header.msg_controllen = has_descriptor ? sizeof(control) : 0;
  }

  iovec buffer;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
};

bool send_all(const Fd& socket, std::string_view bytes, int descriptor) {
  for (; !bytes.empty(); descriptor = -1) {
    Message message(bytes.data(), bytes.size(), descriptor >= 0);
    if (cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      rights->cmsg_len = CMSG_LEN(sizeof(descriptor));
      std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(descriptor));
    }
    const ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket.get(), &message.header, MSG_NOSIGNAL));
    if (sent < 0) return false;
    bytes.remove_prefix(sent);
  }
  return true;
}

}  // namespace

std::string encode(const Query& query) {
  return Writer().plain(query.place).sequence(query.path).sequence(query.box).bytes;
}

Query decode_query(std::string_view payload) {
  Cursor in = reader(payload);
  return {in.read<Place>(), read_text(in), read_dimensions<Run>(in)};
}

std::string encode(const Dataset& dataset) {
  Writer out;
  out.sequence(dataset.path).plain(dataset.dtype).sequence(dataset.shape);
  out.plain(dataset.big_endian).plain(dataset.has_checksums);
  return out.plain(dataset.offset.value_or(kNoOffset)).bytes;
}

Dataset decode_dataset(std::string_view payload) {
  Cursor in = reader(payload);
  Dataset dataset{read_text(in), in.read<DType>(), read_dimensions<std::int64_t>(in),
                  in.read<std::uint8_t>() != 0, in.read<std::uint8_t>() != 0};
  if (const auto offset = in.read<std::uint64_t>(); offset != kNoOffset) dataset.offset = offset;
  if (dataset.dtype > DType::c128 || info(dataset.dtype).block_length > 1) {
    fail(ErrorCode::bad_checkpoint, "the HDF5 helper named a dtype that HDF5 does not have");
  }
  return dataset;
}

std::string encode(const TextPair& pair) {
  return Writer().sequence(pair.first).sequence(pair.second).bytes;
}

TextPair decode_pair(std::string_view payload) {
  Cursor in = reader(payload);
  return {read_text(in), read_text(in)};
}

bool send_frame(const Fd& socket, Kind kind, std::string_view payload, int descriptor) {
  constexpr std::size_t kWorthCopying = 4096;
  Writer head;
  head.plain(FrameHeader{kind, static_cast<std::uint32_t>(payload.size())});
  if (payload.size() <= kWorthCopying) head.bytes += std::exchange(payload, {});
  return send_all(socket, head.bytes, descriptor) && send_all(socket, payload, -1);
}

bool receive(const Fd& socket, std::span<std::byte> out, Fd* descriptor) {
  while (!out.empty()) {
    Message message(out.data(), out.size(), descriptor != nullptr);
    const ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket.get(), &message.header, 0));
    if (got <= 0) return false;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&message.header); rights && descriptor) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
      *descriptor = Fd(number);
    }
    out = out.subspan(got);
  }
  return true;
}

}  // namespace tensord::hdf5
