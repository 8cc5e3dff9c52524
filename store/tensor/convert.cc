#include "store/tensor/convert.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "store/tensor/dequantise.h"
#include "store/tensor/kernels.h"

namespace tensord {
namespace {

Decoder decoder(DType dtype) {
  return info(dtype).kind == DTypeKind::quantised ? block_decoder(dtype) : element_decoder(dtype);
}

/// Whether elements of `dtype` at that address can be used as an array of float.
bool are_floats(DType dtype, const std::byte* address) {
  return dtype == DType::f32 && reinterpret_cast<std::uintptr_t>(address) % alignof(float) == 0;
}

}  // namespace

bool can_convert(DType from, DType to) {
  return from == to || (decoder(from) != nullptr && element_encoder(to) != nullptr);
}

void convert(DType from, const std::byte* in, DType to, std::byte* out, std::int64_t count) {
  if (count == 0) return;
  if (from == to) {
    std::memcpy(out, in, byte_size(from, count));
    return;
  }
  const Decoder decode = decoder(from);
  if (are_floats(to, out)) return decode(in, count, reinterpret_cast<float*>(out));
  const Encoder encode = element_encoder(to);
  if (are_floats(from, in)) return encode(reinterpret_cast<const float*>(in), count, out);
  constexpr std::int64_t kStep = 2048;  // Whole blocks of every dtype, and within the L1 cache.
  alignas(64) std::array<float, kStep> wide;
  for (std::int64_t done = 0; done < count; done += kStep) {
    const std::int64_t step = std::min(kStep, count - done);
    decode(in + byte_size(from, done), step, wide.data());
    encode(wide.data(), step, out + byte_size(to, done));
  }
}

}  // namespace tensord
