#include "store/cache/gpu_writer.h"

#include "store/plan/pieces.h"

namespace tensord {

void GpuWriter::write(Parts piece, const Target::Fill& fill) {
  std::byte* const to = mapping_.data() + piece[0].offset;
  const std::uint64_t bytes = end_offset(piece) - piece[0].offset;
  if (!needs_buffer(bytes)) {
    return memory_.uploader().upload(to, bytes,
                                     [&](std::byte* pinned) { fill_buffer(piece, fill, pinned); });
  }
  const std::shared_ptr<std::byte> buffer = allocate_private(bytes);
  fill_buffer(piece, fill, buffer.get());
  memory_.uploader().upload(to, {buffer.get(), bytes});
}

Backing GpuWriter::finish(Depot* depot, Description description) {
  memory_.gpu().synchronise();
  Backing backing{deposit(depot, mapping_.share())};
  Fd file = make_memory_file("tensord-gpu", 0);
  if (depot != nullptr) {
    const GpuLabel label{memory_.gpu().uuid(), description.home.user, backing.gpu_memory.name,
                         to_label(description)};
    label_and_seal(file, label.to_label());
  } else {
    seal(file);
  }
  backing.file = deposit(depot, std::move(file));
  return backing;
}

}  // namespace tensord
