// The call by which a worker moves bytes of its own into shared memory.
#include "service/headers.h"
#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

std::vector<Placement> placements_for(Call& call, const v1::ShareRequest& request) {
  ContentIndex& contents = call.service.store().contents;
  const std::span sizes(request.sizes().data(), request.sizes_size());
  if (const Fd* file = call.exchange.file()) {
    const auto upload =
        call.memory.run([&] { return std::make_shared<Upload>(*file, sizes, call.caller.user); });
    return contents.store(upload, call.poll);
  }
  if (request.fingerprints_size() != request.sizes_size()) {
    fail(ErrorCode::invalid_argument, "each block needs a fingerprint, or a memfd with its bytes");
  }
  std::vector<ContentIndex::Claim> claims;
  for (const std::uint64_t fingerprint : request.fingerprints()) {
    claims.push_back({sizes[claims.size()], fingerprint});
  }
  return contents.suggest(claims, call.caller.user, call.poll);
}

}  // namespace

void share(Call& call, const v1::ShareRequest& request) {
  if (!call.caller.shares_memory) {
    fail(ErrorCode::unsupported,
         "memory can be shared only with a daemon on the same host, over its local socket");
  }
  if (std::cmp_greater(request.sizes_size(), kMaxTensors)) {
    fail(ErrorCode::limit, "a batch can share {} tensors", with_commas(kMaxTensors));
  }
  call.memory.add(request.sizes_size() * kBytesPerResult);
  Headers headers(call, "");
  auto size = request.sizes().begin();
  for (const Placement& placement : placements_for(call, request)) {
    const std::uint64_t bytes = placement.segment ? *size : 0;
    headers.add("", DType::u8, {static_cast<std::int64_t>(bytes)}, {placement});
    call.served += bytes;
    ++size;
  }
  headers.send({}, true);
}

}  // namespace tensord
