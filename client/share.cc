// Client::share. It asks where the daemon may have each tensor's bytes, compares them, and sends
// only those that it did not find.
#include <atomic>
#include <cstring>

#include "client/collector.h"
#include "store/base/digest.h"
#include "store/base/fail.h"
#include "store/base/parallel.h"
#include "store/os/holds.h"
#include "store/os/machine.h"
#include "tensord/client.h"

namespace tensord {
namespace {

/// The most that is sent at once, but for one larger tensor. It is in memory three times meanwhile.
constexpr std::uint64_t kUploadBytes = 64 << 20;

std::vector<Tensor> call_share(Link& link, const v1::ShareRequest& request, const Fd* file,
                               const BatchOptions& options) {
  Collector collector(link, {options.read_only});
  link.call_with_payload<v1::FetchReply>(Method::share, request, options.call,
                                         std::bind_front(&Collector::take, &collector), file);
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

/// The places at which the two lists have different bytes.
std::vector<std::size_t> differing(std::span<const Tensor> own, std::span<const Tensor> found) {
  constexpr std::size_t kPieceBytes = 1 << 20;
  constexpr std::size_t kPiecesPerThread = 2;
  constexpr std::size_t kMaxThreads = 8;
  std::vector<std::atomic<bool>> differs(own.size());
  std::vector<std::pair<std::size_t, std::size_t>> pieces;  // A tensor, and an offset in it.
  std::size_t total = 0;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::size_t size = found[i].bytes().size();
    differs[i] = size != own[i].bytes().size();
    for (std::size_t at = 0; at < size && !differs[i]; at += kPieceBytes)
      pieces.emplace_back(i, at);
    total += size;
  }
  std::atomic<std::size_t> next = 0;
  const std::size_t threads = std::min<std::size_t>(
      {1 + total / (kPiecesPerThread * kPieceBytes), usable_cores(), kMaxThreads});
  in_parallel(
      threads, [] {},
      [&](const Poll& /*poll*/) {
        for (std::size_t taken = 0; (taken = next++) < pieces.size();) {
          const auto [i, at] = pieces[taken];
          const std::size_t size = std::min(kPieceBytes, own[i].bytes().size() - at);
          if (!differs[i] && std::memcmp(&own[i].bytes()[at], &found[i].bytes()[at], size) != 0) {
            differs[i] = true;
          }
        }
      });
  std::vector<std::size_t> places;
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (differs[i]) places.push_back(i);
  }
  return places;
}

/// Sends the first few of the tensors at `places`, and returns the daemon's copies.
std::vector<Tensor> upload(Link& link, std::span<const Tensor> tensors,
                           std::span<const std::size_t> places, const BatchOptions& options) {
  const Fd file = make_memory_file("tensord-upload", 0);
  v1::ShareRequest request;
  std::uint64_t size = 0;
  for (const std::size_t place : places) {
    const Bytes bytes = tensors[place].bytes();
    if (size > 0 && size + bytes.size() > kUploadBytes) break;
    write_all(file.get(), bytes, "cannot copy the tensors to share");
    request.add_sizes(bytes.size());
    size += bytes.size();
  }
  seal(file);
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
