#include "store/base/digest.h"

#include <fmt/format.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

namespace tensord {

struct Digest::State : XXH3_state_t {};

Digest::Digest() : state_(std::make_unique<State>()) { XXH3_128bits_reset(state_.get()); }

Digest::~Digest() = default;

void Digest::add(std::span<const std::byte> bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string Digest::text() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::uint64_t fingerprint(std::span<const std::byte> bytes) {
  constexpr std::size_t kSamples = 32;
  constexpr std::size_t kSampleBytes = 128;
  std::uint64_t hash = bytes.size();
  if (bytes.size() <= kSamples * kSampleBytes) {
    return XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
  }
  for (std::size_t i = 0; i < kSamples; ++i) {
    const std::size_t start = (bytes.size() - kSampleBytes) * i / (kSamples - 1);
    hash = XXH3_64bits_withSeed(&bytes[start], kSampleBytes, hash);
  }
  return hash;
}

}  // namespace tensord
