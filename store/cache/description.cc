#include "store/cache/description.h"

#include "store/base/fail.h"
#include "store/format/cursor.h"

namespace tensord {
namespace {

constexpr std::int64_t kNoOwner = -1;

}  // namespace

Provenance Provenance::of(const Snapshot& snapshot) {
  Provenance made{snapshot.content_key(), snapshot.name(), snapshot.version(), snapshot.owner(),
                  snapshot.index().format()};
  for (const auto& file : snapshot.files()) made.file_bytes += file->bytes().size();
  made.tensors = snapshot.index().size();
  return made;
}

Label to_label(const Description& description) {
  const Provenance& from = *description.provenance;
  Writer out;
  out.plain(description.decoder_revision).plain(description.id).plain(description.huge_bytes);
  out.sequence(from.content_key).sequence(from.name).sequence(from.version);
  out.plain(from.owner ? std::int64_t{*from.owner} : kNoOwner);
  out.sequence(from.format).plain(from.file_bytes).plain(from.tensors);
  for (std::size_t i = 0; i < description.keys.size(); ++i) {
    const ResultKey& key = description.keys[i];
    out.plain(key.number).plain(key.dtype).sequence(key.selection).plain(description.extents[i]);
  }
  return {Label::Kind::segment, std::move(out.bytes), description.size};
}

Label GpuLabel::to_label() const {
  Writer out;
  out.sequence(uuid)
      .plain(user)
      .sequence(memory)
      .sequence(segment.text)
      .plain(segment.content_bytes);
  return {Label::Kind::gpu_segment, std::move(out.bytes)};
}

GpuLabel GpuLabel::from(const Label& label) {
  Cursor in(std::as_bytes(std::span(label.text)), "a GPU segment's description");
  return {in.string(),
          in.read<uid_t>(),
          in.string(),
          {Label::Kind::segment, in.string(), in.read<std::uint64_t>()}};
}

Description from_label(const Label& label) {
  Cursor in(std::as_bytes(std::span(label.text)), "a segment's description");
  Description description{in.read<std::uint32_t>(), in.read<std::uint64_t>(), label.content_bytes,
                          in.read<std::uint64_t>()};
  const auto owner = [&] {
    const auto user = in.read<std::int64_t>();
    return user == kNoOwner ? std::nullopt : std::optional<uid_t>(user);
  };
  description.provenance = std::make_shared<Provenance>(
      Provenance{in.string(), in.string(), in.string(), owner(), in.string(),
                 in.read<std::uint64_t>(), in.read<std::uint64_t>()});
  for (std::uint64_t end = 0; end == 0 || !in.rest().empty();) {
    const ResultKey key{in.read<std::uint32_t>(), in.read<DType>(), in.string()};
    const auto extent = in.read<Extent>();
    if (extent.begin < end || extent.end <= extent.begin || extent.end > description.size ||
        extent.begin % kTensorAlignment != 0) {
      fail(ErrorCode::internal, "a segment's description does not fit it");
    }
    end = extent.end;
    // Under another revision even the numbers of the dtypes may differ.
    if (description.decoder_revision != kDecoderRevision) continue;
    description.keys.push_back(key);
    description.extents.push_back(extent);
  }
  return description;
}

}  // namespace tensord
