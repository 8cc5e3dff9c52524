#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tensord/dtype.h"

namespace tensord {

/// Bit patterns, for the two dtypes that C++20 has no type for.
enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

/// The dtype whose elements are `T`.
template <typename T>
constexpr DType dtype_of() {
  // clang-format off
  if constexpr (std::is_same_v<T, float>) return DType::f32;
  else if constexpr (std::is_same_v<T, double>) return DType::f64;
  else if constexpr (std::is_same_v<T, Float16>) return DType::f16;
  else if constexpr (std::is_same_v<T, BFloat16>) return DType::bf16;
  else if constexpr (std::is_same_v<T, bool>) return DType::boolean;
  else if constexpr (std::is_same_v<T, std::int8_t>) return DType::i8;
  else if constexpr (std::is_same_v<T, std::int16_t>) return DType::i16;
  else if constexpr (std::is_same_v<T, std::int32_t>) return DType::i32;
  else if constexpr (std::is_same_v<T, std::int64_t>) return DType::i64;
  else if constexpr (std::is_same_v<T, std::uint8_t>) return DType::u8;
  else if constexpr (std::is_same_v<T, std::uint16_t>) return DType::u16;
  else if constexpr (std::is_same_v<T, std::uint32_t>) return DType::u32;
  else if constexpr (std::is_same_v<T, std::uint64_t>) return DType::u64;
  else if constexpr (std::is_same_v<T, std::complex<float>>) return DType::c64;
  else if constexpr (std::is_same_v<T, std::complex<double>>) return DType::c128;
  else static_assert(sizeof(T) == 0, "no dtype has this element type");
  // clang-format on
}

/// A dense, row-major, little-endian tensor that owns its memory.
///
/// It outlives its checkpoint, its client and the daemon, and nothing but a write through it
/// changes it. Such a write is seen by copies of this object, which share the memory, and by
/// nothing else.
class TENSORD_API Tensor {
 public:
  Tensor(std::string name, DType dtype, Shape shape, std::shared_ptr<std::byte> data,
         bool read_only = false, std::optional<int> gpu = std::nullopt);

  /// In private memory, which is committed only as it is written.
  static Tensor zeros(std::string name, DType dtype, Shape shape);

  const std::string& name() const { return name_; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  std::int64_t size() const { return size_; }
  bool read_only() const { return read_only_; }

  /// This process's number for the GPU that it lies on, if it does.
  std::optional<int> gpu() const { return gpu_; }

  /// Its address, in main memory or on its GPU. Do not write through that of a read-only tensor.
  void* data() const { return data_.get(); }

  /// This and the three below throw for a tensor on a GPU.
  std::span<const std::byte> bytes() const {
    if (gpu_) refuse_gpu();
    return {data_.get(), byte_size(dtype_, size_)};
  }

  /// Throws if the tensor is read-only.
  std::span<std::byte> mutable_bytes();

  /// Throws unless the dtype's elements are `T`.
  template <typename T>
  std::span<const T> span() const {
    require(dtype_of<T>());
    return {reinterpret_cast<const T*>(bytes().data()), static_cast<std::size_t>(size_)};
  }

  template <typename T>
  std::span<T> mutable_span() {
    require(dtype_of<T>());
    return {reinterpret_cast<T*>(mutable_bytes().data()), static_cast<std::size_t>(size_)};
  }

 private:
  void require(DType dtype) const;
  [[noreturn]] void refuse_gpu() const;

  std::string name_;
  Shape shape_;
  std::shared_ptr<std::byte> data_;
  std::int64_t size_;
  DType dtype_;
  bool read_only_;
  std::optional<int> gpu_;
};

/// How many of these bytes of this process lie in a daemon's memory, or in a file that one serves
/// with --direct. A page that a write has copied does not count.
TENSORD_API std::uint64_t shared_bytes(std::span<const std::byte> bytes);

}  // namespace tensord
