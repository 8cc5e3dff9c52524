// The model of the system tests, and the worker that loads it. Each element is a hash of its place,
// so the worker needs no file to check against, and a byte at the wrong offset shows.
#include <tensord/tensord.h>
#include <unistd.h>

#include <bit>
#include <fstream>
#include <iostream>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace {

constexpr std::uint64_t kTensorMebibytes = 4;
constexpr std::uint64_t kTensorBytes = kTensorMebibytes << 20;
constexpr std::uint64_t kTensorElements = kTensorBytes / sizeof(std::uint16_t);

/// A bf16 that is no NaN.
std::uint16_t element(std::uint64_t place) {
  place *= 0x9e3779b97f4a7c15;
  return ((place ^ place >> 29) * 0xbf58476d1ce4e5b9) >> 48 & 0xbfff;
}

std::string name_of(std::uint64_t tensor) { return "layer." + std::to_string(tensor); }

void write_model(const std::string& path, std::uint64_t tensors) {
  std::string header;
  for (std::uint64_t i = 0; i < tensors; ++i) {
    header += (i == 0 ? "{\"" : ",\"") + name_of(i) + R"(":{"dtype":"BF16","shape":[)" +
              std::to_string(kTensorElements) + R"(],"data_offsets":[)" +
              std::to_string(i * kTensorBytes) + "," + std::to_string((i + 1) * kTensorBytes) +
              "]}";
  }
  header += '}';
  const std::uint64_t length = header.size();
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
  std::vector<std::uint16_t> values(kTensorElements);
  for (std::uint64_t place = 0; place < tensors * kTensorElements;) {
    for (std::uint16_t& value : values) value = element(place++);
    file.write(reinterpret_cast<const char*>(values.data()), kTensorBytes);
  }
  file.close();
}

std::vector<tensord::Tensor> check_model(const std::string& checkpoint, std::uint64_t tensors) {
  auto loaded = tensord::Client::connect().open(checkpoint).load({.dtype = tensord::DType::f32});
  if (loaded.size() != tensors) throw std::runtime_error("the number of tensors is wrong");
  std::uint64_t place = 0;
  for (const tensord::Tensor& tensor : loaded) {
    for (const float value : tensor.span<float>()) {
      if (std::bit_cast<std::uint32_t>(value) != std::uint32_t{element(place)} << 16) {
        throw std::runtime_error("element " + std::to_string(place) + " is wrong");
      }
      ++place;
    }
  }
  if (place != tensors * kTensorElements) throw std::runtime_error("elements are missing");
  std::cout << place << " values are right" << std::endl;
  return loaded;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 3 ||
      !std::set<std::string>{"write", "check", "hold"}.contains(arguments[0])) {
    std::cerr << "usage: model write FILE MEBIBYTES | model check|hold CKPT MEBIBYTES\n";
    return 2;
  }
  try {
    const std::uint64_t tensors = std::stoull(arguments[2]) / kTensorMebibytes;
    if (arguments[0] == "write") {
      write_model(arguments[1], tensors);
    } else if (const auto held = check_model(arguments[1], tensors); arguments[0] == "hold") {
      pause();
    }
  } catch (const std::exception& error) {
    std::cerr << "model: " << error.what() << '\n';
    return 1;
  }
  return 0;
}
