#include "client/neighbours.h"

#include "store/base/wait.h"

namespace tensord {

bool Neighbours::count_get(Mapper& mapper, std::uint64_t segment, std::uint64_t results,
                           const Wish& wish) {
  // Up to here the round trips take a few milliseconds, and each shows that the file is unchanged.
  constexpr std::uint64_t kFewGets = 512;
  // A get takes about as long as listing this many, so a listing at worst doubles the time.
  constexpr std::uint64_t kListedPerGet = 64;
  constexpr std::uint64_t kFewResults = 8;
  trusted_until_ = std::chrono::steady_clock::now() + kPollInterval;
  return ++gets_ > kFewGets && results > kFewResults &&
         mapper.mark_if_busy(segment, wish.read_only, 2 + results / kListedPerGet);
}

void Neighbours::add(TensorInfo tensor, Place place, const Wish& wish) {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    listed_.insert_or_assign(std::move(tensor.name),
                             Listed{wish.dtype, tensor.dtype, std::move(tensor.shape), place});
  }
}

std::optional<Tensor> Neighbours::take(Mapper& mapper, const std::string& name, const Wish& wish) {
  if (std::chrono::steady_clock::now() >= trusted_until_.load()) return std::nullopt;
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return std::nullopt;
  const auto found = listed_.find(name);
  if (found == listed_.end() || found->second.asked != wish.dtype) return std::nullopt;
  auto node = listed_.extract(found);
  lock.unlock();
  Listed& listed = node.mapped();
  auto data = mapper.take_mapped(listed.place.segment, listed.place.offset,
                                 byte_size(listed.dtype, listed.shape), wish.read_only);
  if (!data) return std::nullopt;
  return Tensor(std::move(node.key()), listed.dtype, std::move(listed.shape), std::move(data),
                wish.read_only);
}

}  // namespace tensord
