#include "tests/support/sample.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <fstream>

#include "store/format/safetensors.h"
#include "tests/support/process.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

/// Eight bytes of a tensor at a time. The top bit of each 16-bit exponent is clear.
class Pattern {
 public:
  Pattern(const std::string& name, std::uint64_t seed)
      : base_(std::hash<std::string>()(name) + seed * 0x632be59bd9b4e019) {}

  std::uint64_t operator[](std::uint64_t word) const {
    std::uint64_t bits = (base_ + word) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
    return (bits ^ bits >> 32) & 0xbfffbfffbfffbfff;
  }

 private:
  std::uint64_t base_;
};

std::string header_of(const std::vector<Spec>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::uint64_t offset = 0;
  for (const Spec& tensor : tensors) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          tensor.name, safetensors_name(tensor.dtype).value(),
                          fmt::join(tensor.shape, ","), offset, offset + tensor.bytes());
    offset += tensor.bytes();
  }
  header += '}';
  return safetensors_bytes(header.append(7 - (header.size() + 7) % 8, ' '));
}

}  // namespace

TempDir::TempDir() {
  std::string name = fs::temp_directory_path() / "tensord-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "a temporary folder can be made");
  path_ = name;
  fs::permissions(path_, fs::perms(0755));
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void write_file(const fs::path& path, std::string_view bytes) {
  fs::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  require(file.write(bytes.data(), std::ssize(bytes)).flush().good(),
          path.native() + " is written");
}

std::string safetensors_bytes(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length))
      .append(header)
      .append(data);
}

std::string sample_bytes(const Spec& tensor, std::uint64_t seed) {
  const Pattern pattern(tensor.name, seed);
  std::string bytes(tensor.bytes() + 7, '\0');
  for (std::uint64_t word = 0; word < bytes.size() / 8; ++word) {
    const std::uint64_t bits = pattern[word];
    std::memcpy(&bytes[word * 8], &bits, 8);
  }
  bytes.resize(tensor.bytes());
  return bytes;
}

void write_sample(const fs::path& path, const std::vector<Spec>& tensors, std::uint64_t seed) {
  fs::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  file << header_of(tensors);
  for (const Spec& tensor : tensors) file << sample_bytes(tensor, seed);
  require(file.flush().good(), path.native() + " is written");
}

void replace_sample(const fs::path& path, const std::vector<Spec>& tensors, std::uint64_t seed) {
  const fs::path fresh = path.native() + ".new";
  write_sample(fresh, tensors, seed);
  fs::rename(fresh, path);
}

std::uint64_t write_sparse(const fs::path& path, const std::vector<Spec>& tensors) {
  const std::string header = header_of(tensors);
  write_file(path, header);
  std::uint64_t size = header.size();
  for (const Spec& tensor : tensors) size += tensor.bytes();
  fs::resize_file(path, size);
  return header.size();
}

bool is_sample(const Tensor& tensor, std::uint64_t seed) {
  const Pattern pattern(tensor.name(), seed);
  const auto equals = [&](auto values, int shift) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &values[i], sizeof(values[i]));
      if (bits != (pattern[i / 4] >> (i % 4 * 16) & 0xffff) << shift) return false;
    }
    return !values.empty();
  };
  return tensor.dtype() == DType::f32 ? equals(tensor.span<float>(), 16)
                                      : equals(tensor.span<BFloat16>(), 0);
}

std::vector<Spec> vectors(int count, std::int64_t length) {
  std::vector<Spec> tensors(count, {"", DType::bf16, {length}});
  for (int i = 0; i < count; ++i) tensors[i].name = fmt::format("t{}", i);
  return tensors;
}

std::vector<Spec> llama(int layers, std::int64_t width, std::int64_t vocabulary) {
  std::vector<Spec> tensors;
  const auto add = [&](const std::string& name, const Shape& shape) {
    tensors.push_back({name + ".weight", DType::bf16, shape});
  };
  const std::int64_t hidden = width * 11 / 4;
  add("model.embed_tokens", {vocabulary, width});
  for (int i = 0; i < layers; ++i) {
    const std::string layer = fmt::format("model.layers.{}.", i);
    add(layer + "input_layernorm", {width});
    add(layer + "self_attn.q_proj", {width, width});
    add(layer + "self_attn.k_proj", {width / 4, width});
    add(layer + "self_attn.v_proj", {width / 4, width});
    add(layer + "self_attn.o_proj", {width, width});
    add(layer + "post_attention_layernorm", {width});
    add(layer + "mlp.gate_proj", {hidden, width});
    add(layer + "mlp.up_proj", {hidden, width});
    add(layer + "mlp.down_proj", {width, hidden});
  }
  add("model.norm", {width});
  add("lm_head", {vocabulary, width});
  return tensors;
}

}  // namespace tensord::test
