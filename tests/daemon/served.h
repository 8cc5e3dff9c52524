#pragma once

#include "tests/support/daemon.h"
#include "tests/support/expect.h"

namespace tensord::test {

inline constexpr std::uint64_t kMiB = 1 << 20;
inline const Filter kAsF32{.dtype = DType::f32};

/// A daemon over a root of its own, with one bf16 sample called "model".
struct Served {
  explicit Served(std::vector<Spec> sample = vectors(4, 1024), Words flags = {},
                  Daemon::Options options = {})
      : tensors(std::move(sample)), daemon(with_root(std::move(flags)), std::move(options)) {}

  Checkpoint open(const std::string& name = "model") const { return daemon.connect().open(name); }

  const TempDir root;
  const std::string path = root / "model";
  const std::vector<Spec> tensors;
  Daemon daemon;

 private:
  Words with_root(Words flags) const {
    write_sample(path, tensors);
    flags.insert(flags.begin(), root.path());
    return flags;
  }
};

inline bool are_samples(const std::vector<Tensor>& tensors, std::uint64_t seed = 1) {
  for (const Tensor& tensor : tensors) {
    if (!is_sample(tensor, seed)) return false;
  }
  return !tensors.empty();
}

inline std::string bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size()};
}

/// Writes NAME.pem and NAME.key: a certificate for loopback that is its own authority.
inline void make_certificate(const std::string& name) {
  REQUIRE(
      run({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
           "-nodes", "-subj", "/CN=" + std::filesystem::path(name).filename().native(), "-addext",
           "subjectAltName=IP:127.0.0.1", "-keyout", name + ".key", "-out", name + ".pem"})
          .code == 0);
}

}  // namespace tensord::test
