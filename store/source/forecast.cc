#include "store/source/forecast.h"

#include <algorithm>

#include "store/plan/inputs.h"

namespace tensord {
namespace {

constexpr std::chrono::seconds kPause{2};
/// A model's code asks for a layer's tensors in an order of its own.
constexpr int kNearTensors = 16;

}  // namespace

bool Forecast::is_active() const {
  const std::lock_guard lock(mutex_);
  return Clock::now() < ends_;
}

void Forecast::start_afresh() {
  is_read_.assign(index_.size(), false);
  for (Sequence& sequence : sequences_) sequence.kept_bytes = sequence.place = 0;
  if (!sequences_[0].numbers.empty()) return;
  sequences_[0].numbers = sequences_[1].numbers = index_.in_file_order();
  std::ranges::sort(
      sequences_[1].numbers,
      {}, [&](std::uint32_t number) -> auto& { return index_[number].name; });
  for (Sequence& sequence : sequences_) {
    sequence.places.resize(index_.size());
    for (std::uint32_t place = 0; place < index_.size(); ++place) {
      sequence.places[sequence.numbers[place]] = place;
    }
  }
}

/// How many unread tensors a get at `place` has jumped over, counted as far as matters. Tensors
/// that were packed with an earlier get are served by the cache, so their gets are not seen.
int Forecast::passed_over(const Sequence& sequence, std::uint32_t place) const {
  const auto [first, last] = std::minmax(sequence.place, place);
  int unread = 0;
  for (std::uint32_t between = first + 1; between < last && unread <= kNearTensors; ++between) {
    unread += is_read_[index_.original(sequence.numbers[between])] ? 0 : 1;
  }
  return unread + (place < sequence.place ? 1 : 0);
}

std::vector<FileRange> Forecast::advance(std::uint32_t number, Parts parts, std::uint64_t most) {
  const std::lock_guard lock(mutex_);
  if (Clock::now() >= ends_) start_afresh();
  // A second worker is behind the first, whose guess stands.
  if (is_read_[number]) return {};
  ends_ = Clock::now() + kPause;

  std::uint64_t bytes = 0;
  for (const Part& part : parts) {
    is_read_[part.plan->number] = true;
    bytes += byte_size(part.plan->entry->dtype, part.count);
  }
  for (Sequence& sequence : sequences_) {
    const std::uint32_t place = sequence.places[number];
    const int jump = passed_over(sequence, place);
    // Of two orders that the gets are near, the one that they keep to exactly must win.
    const std::uint64_t gained = jump == 0 ? bytes : bytes * 3 / 4;
    sequence.kept_bytes =
        jump > kNearTensors ? sequence.kept_bytes / 2 : sequence.kept_bytes + gained;
    sequence.place = place;
  }

  const Sequence& best = *std::ranges::max_element(sequences_, {}, &Sequence::kept_bytes);
  std::vector<FileRange> ranges;
  std::uint64_t left = std::min(most, best.kept_bytes / 4);
  for (std::size_t place = best.place + 1; place < index_.size() && left > 0; ++place) {
    const Plan plan = whole_plan(index_, best.numbers[place], std::nullopt);
    if (is_read_[plan.number]) continue;
    for_each_input({&plan, 0, plan.elements}, [&](InputRange input) {
      Extent& extent = input.range.extent;
      extent.end = extent.begin + std::min(extent.size(), left);
      left -= std::min(left, input.bytes);
      append_joined(ranges, input.range);
    });
  }
  return ranges;
}

}  // namespace tensord
