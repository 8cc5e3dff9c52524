#include "client/gpu_mapper.h"

#include "store/base/fail.h"
#include "store/gpu/gpu_mapping.h"
#include "store/os/mapping.h"

namespace tensord {

struct GpuMapper::View {
  View(const Gpu& gpu, const Mapper::Segment& segment, const Fd& memory)
      : hold(segment.file.get(), 0, 1, Mapping::Access::read), mapping(gpu, segment.size, memory) {}

  /// It is never read. It keeps the file's lock, and takes no descriptor.
  Mapping hold;
  GpuMapping mapping;
};

std::shared_ptr<std::byte> GpuMapper::map(const Gpu& gpu, const Mapper::Segment& segment,
                                          const Fd& memory, std::uint64_t offset,
                                          std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<View> view = views_[segment.id].lock();
  if (!view) {
    views_[segment.id] = view = std::make_shared<View>(gpu, segment, memory);
    views_.prune();
  }
  if (offset > view->mapping.size() || size > view->mapping.size() - offset) {
    fail(ErrorCode::internal, "the daemon placed a tensor outside its segment");
  }
  return {view, view->mapping.data() + offset};
}

}  // namespace tensord
