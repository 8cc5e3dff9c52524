// Client::share. It asks where the daemon may have each tensor's bytes, compares them, and sends
// only those that it did not find.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "client/collector.h"
#include "store/base/digest.h"
#include "store/base/fail.h"
#include "store/base/parallel.h"
#include "store/cache/host_writer.h"
#include "store/os/machine.h"
#include "store/plan/pieces.h"
#include "tensord/client.h"

namespace tensord {
namespace {

/// The most that is sent at once, but for one larger tensor. It is in memory three times meanwhile.
constexpr std::uint64_t kUploadBytes = 64 << 20;

std::vector<Tensor> call_share(Link& link, const v1::ShareRequest& request, const Fd* file,
                               const BatchOptions& options) {
  Collector collector(link, {options.read_only}, nullptr);
  link.call_with_payload<v1::FetchReply>(
      Method::share, request, options.call, std::bind_front(&Collector::take, &collector),
      [&] { collector.restart(); }, file);
  std::vector<Tensor> blocks = collector.finish();
  if (std::ssize(blocks) != request.sizes_size()) {
    fail(ErrorCode::internal, "the daemon placed {} tensors of {}", blocks.size(),
         request.sizes_size());
  }
  return blocks;
}

std::vector<Tensor> suggestions(Link& link, std::span<const Tensor> tensors,
                                const BatchOptions& options) {
  v1::ShareRequest request;
  for (const Tensor& tensor : tensors) {
    request.add_sizes(tensor.bytes().size());
    request.add_fingerprints(fingerprint(tensor.bytes()));
  }
  return call_share(link, request, nullptr, options);
}

/// Some tensors' bytes one after another, which can be worked on in pieces.
class Blocks {
 public:
  Blocks(std::span<const Tensor> tensors, std::span<const std::size_t> places)
      : places_(places), plans_(places.size(), {.dtype = DType::u8}) {
    for (std::size_t i = 0; i < places.size(); ++i) {
      parts_.push_back({&plans_[i], 0, std::ssize(tensors[places[i]].bytes()), end_offset(parts_)});
    }
  }

  std::uint64_t size() const { return end_offset(parts_); }

  /// That of the part's tensor.
  std::size_t place_of(const Part& part) const { return places_[part.plan - plans_.data()]; }

  void for_each_piece(const std::function<void(Parts)>& work) const {
    const auto pieces = cut_into_pieces(parts_, kHugePage);
    for_each_in_parallel(
        pieces.size(), copying_threads(), [] {}, [&](std::size_t i) { work(pieces[i]); });
  }

 private:
  const std::span<const std::size_t> places_;
  const std::vector<Plan> plans_;
  std::vector<Part> parts_;
};

/// The places at which the two lists have different bytes.
std::vector<std::size_t> differing(std::span<const Tensor> own, std::span<const Tensor> found) {
  std::vector<std::atomic<bool>> differs(own.size());
  std::vector<std::size_t> places;
  for (std::size_t i = 0; i < own.size(); ++i) {
    differs[i] = found[i].bytes().size() != own[i].bytes().size();
    if (!differs[i]) places.push_back(i);
  }
  const Blocks blocks(own, places);
  blocks.for_each_piece([&](Parts piece) {
    for (const Part& part : piece) {
      const std::size_t i = blocks.place_of(part);
      if (!differs[i] && std::memcmp(&own[i].bytes()[part.first], &found[i].bytes()[part.first],
                                     part.count) != 0) {
        differs[i] = true;
      }
    }
  });
  std::vector<std::size_t> different;
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (differs[i]) different.push_back(i);
  }
  return different;
}

/// Sends the first few of the tensors at `places`, and returns the daemon's copies.
std::vector<Tensor> upload(Link& link, std::span<const Tensor> tensors,
                           std::span<const std::size_t> places, const BatchOptions& options) {
  v1::ShareRequest request;
  std::uint64_t size = 0;
  for (const std::size_t place : places) {
    size += tensors[place].bytes().size();
    if (request.sizes_size() > 0 && size > kUploadBytes) break;
    request.add_sizes(tensors[place].bytes().size());
  }
  const Blocks blocks(tensors, places.first(request.sizes_size()));
  HostWriter writer(blocks.size());
  blocks.for_each_piece([&](Parts piece) {
    writer.write(piece, [&](std::byte* out) {
      for (const Part& part : piece) {
        const Bytes bytes = tensors[blocks.place_of(part)].bytes().subspan(part.first, part.count);
        out = std::ranges::copy(bytes, out).out;
      }
    });
  });
  const Fd file = std::move(writer.finish(nullptr, {}).file.file);
  return call_share(link, request, &file, options);
}

/// `block`, with the name, dtype and shape of `like`.
Tensor shaped(Tensor block, const Tensor& like) {
  const auto owner = std::make_shared<const Tensor>(std::move(block));
  if (owner->bytes().size() != like.bytes().size()) {
    fail(ErrorCode::internal, "the daemon placed a tensor of another size");
  }
  return {like.name(),
          like.dtype(),
          like.shape(),
          {owner, const_cast<std::byte*>(owner->bytes().data())},
          owner->read_only()};
}

}  // namespace

std::vector<Tensor> Client::share(std::span<const Tensor> tensors,
                                  const BatchOptions& options) const {
  std::vector<Tensor> shared = suggestions(*link_, tensors, options);
  const std::vector<std::size_t> missing = differing(tensors, shared);
  for (std::size_t done = 0; done < missing.size();) {
    for (Tensor& block : upload(*link_, tensors, std::span(missing).subspan(done), options)) {
      shared[missing[done++]] = std::move(block);
    }
  }
  for (std::size_t i = 0; i < shared.size(); ++i)
    shared[i] = shaped(std::move(shared[i]), tensors[i]);
  return shared;
}

}  // namespace tensord
