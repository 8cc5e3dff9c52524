#include "server/upstream/packed_parts.h"

#include <algorithm>
#include <deque>

#include "store/base/fail.h"
#include "store/os/ledger.h"
#include "store/os/mapping.h"
#include "store/plan/fill.h"
#include "store/plan/fill_stored.h"

namespace tensord {
namespace {

/// Each read is an item of the request, and of its receipt.
constexpr std::size_t kMaxReads = 64;

bool is_decodable(const Plan& plan) {
  if (plan.formula() == nullptr) return false;
  bool are_all = true;
  formula::for_each_stored(*plan.formula(), [&](const Formula::Stored& input) {
    are_all &= input.weight != nullptr && input.weight->encoding;
  });
  return are_all;
}

/// `entry` is a stored tensor in the shape of a matrix.
Request request_for(const Entry& entry, const Box& box) {
  Slice slice;
  for (const Run& run : box) slice.emplace_back(Range{run.start, run.start + run.count});
  return {.slice = slice, .derived = Derived(entry.name).reshape(entry.shape), .scaled = false};
}

/// Where `inner` lies in `outer`, if it does. Neither has steps.
std::optional<Box> within(Box inner, const Box& outer) {
  for (std::size_t dim = 0; dim < inner.size(); ++dim) {
    inner[dim].start -= outer[dim].start;
    if (inner[dim].start < 0 || inner[dim].start + inner[dim].count > outer[dim].count)
      return std::nullopt;
  }
  return inner;
}

/// Widens `outer` until `inner` lies in it. Neither has steps.
void enclose(Box& outer, const Box& inner) {
  for (std::size_t dim = 0; dim < outer.size(); ++dim) {
    Run& run = outer[dim];
    const std::int64_t end = std::max(run.start + run.count, inner[dim].start + inner[dim].count);
    run.start = std::min(run.start, inner[dim].start);
    run.count = end - run.start;
  }
}

/// What a part reads or, if that is too many boxes, one box around them in each stored tensor.
std::vector<std::pair<const Entry*, Box>> boxes_to_fetch(const Part& part) {
  std::vector<std::pair<const Entry*, Box>> exact;
  std::map<const Entry*, Box> around;
  for_each_read(part, [&](const Entry& entry, const Box& box) {
    if (exact.size() <= kMaxReads) exact.emplace_back(&entry, box);
    enclose(around.try_emplace(&entry, box).first->second, box);
  });
  if (exact.size() <= kMaxReads) return exact;
  return {around.begin(), around.end()};
}

}  // namespace

bool PackedParts::add(const Part& part) {
  if (part.count == 0 || !is_decodable(*part.plan)) return false;
  Reads reads;
  std::uint64_t bytes = 0;
  for (const auto& [entry, box] : boxes_to_fetch(part)) {
    reads.emplace(entry, Read{box, bytes_ + bytes});
    bytes += byte_size(entry->dtype, element_count(box));
  }
  if (reads.size() > kMaxReads || bytes >= byte_size(part.plan->dtype, part.count)) return false;
  parts_.emplace_back(part, std::move(reads));
  bytes_ += bytes;
  return true;
}

void PackedParts::decode(const Receive& receive, std::uint64_t first_offset, std::byte* out) const {
  if (parts_.empty()) return;
  std::deque<Plan> plans;
  std::vector<Part> stored;
  for (const auto& [part, reads] : parts_) {
    for (const auto& [entry, read] : reads) {
      const Plan& plan = plans.emplace_back(make_plan(index_, request_for(*entry, read.box)));
      stored.push_back({&plan, 0, plan.elements, read.offset});
    }
  }
  std::ranges::sort(stored, {}, &Part::offset);
  const Reservation for_buffer(Expense::decoders, bytes_amount(bytes_));
  const std::shared_ptr<std::byte> buffer = allocate_private(bytes_);
  receive(stored, buffer.get());

  for (const auto& each : parts_) {
    const auto read = [&](const Entry& entry, const Box& box, DType dtype, std::byte* to) {
      for (auto [it, end] = each.second.equal_range(&entry); it != end; ++it) {
        const auto& [fetched, offset] = it->second;
        if (const std::optional<Box> place = within(box, fetched)) {
          return fill_stored({.dtype = entry.dtype, .shape = shape_of(fetched), .offset = offset},
                             *place, dtype, {buffer.get(), bytes_}, to);
        }
      }
      fail(ErrorCode::internal, "a weight's decoder has read what was not fetched");
    };
    evaluate(each.first, read, out + (each.first.offset - first_offset));
  }
}

}  // namespace tensord
