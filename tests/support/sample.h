// Checkpoints whose every byte follows from a seed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "tensord/checkpoint.h"

namespace tensord::test {

/// A new folder that anyone may enter, removed with this object.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// Truncates and writes in place, as `cp` does. Missing folders are made.
void write_file(const std::filesystem::path& path, std::string_view bytes);

using Spec = TensorInfo;

/// A safetensors file with this header and data, and no padding.
std::string safetensors_bytes(std::string_view header, std::string_view data = "");

/// Writes safetensors in place. Its f16, bf16, f32 and f64 values are finite, and below 2.
void write_sample(const std::filesystem::path& path, const std::vector<Spec>& tensors,
                  std::uint64_t seed = 1);

/// Writes a new file, and renames it over `path`.
void replace_sample(const std::filesystem::path& path, const std::vector<Spec>& tensors,
                    std::uint64_t seed);

/// Writes safetensors whose data is one hole, and returns the byte at which the data starts.
std::uint64_t write_sparse(const std::filesystem::path& path, const std::vector<Spec>& tensors);

/// The bytes that write_sample gives a tensor.
std::string sample_bytes(const Spec& tensor, std::uint64_t seed = 1);

/// Whether `tensor` is all of the bf16 sample of its name, as bf16 or as f32.
bool is_sample(const Tensor& tensor, std::uint64_t seed = 1);

/// `count` bf16 vectors called "t0", "t1" and so on.
std::vector<Spec> vectors(int count, std::int64_t length);

/// The bf16 tensors of a Llama model with untied embeddings.
std::vector<Spec> llama(int layers, std::int64_t width, std::int64_t vocabulary);

}  // namespace tensord::test
