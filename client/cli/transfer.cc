// The commands that stream a whole checkpoint.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <numeric>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/output_file.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/safetensors.h"

namespace tensord::cli {
namespace {

/// Streams the checkpoint to `sink` under a progress bar, and returns the bytes.
std::uint64_t stream(const Context& context, const Checkpoint& checkpoint, const char* label,
                     const StreamSink& sink) {
  ProgressBar bar(label);
  std::uint64_t done = 0;
  std::uint64_t total = 0;
  const auto start = [&](const std::vector<TensorInfo>& tensors) {
    for (const TensorInfo& tensor : tensors) total += tensor.bytes();
    sink.start(tensors);
  };
  const auto data = [&](std::size_t tensor, Bytes bytes) {
    sink.data(tensor, bytes);
    bar.update(done += bytes.size(), total);
  };
  checkpoint.stream(context.arguments.filter, {start, data, sink.on_skipped}, context.call);
  return total;
}

/// Where each tensor starts among the data. The widest elements go first, so that all are aligned.
std::vector<std::uint64_t> lay_out(const std::vector<TensorInfo>& tensors) {
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) {
    const DTypeInfo& type = info(tensors[i].dtype);
    return type.block_bytes / type.block_length;
  });
  std::vector<std::uint64_t> offsets(tensors.size());
  std::uint64_t end = 0;
  for (const std::size_t i : order) offsets[i] = std::exchange(end, end + tensors[i].bytes());
  return offsets;
}

/// The length, and then the JSON, padded so that the data starts aligned.
std::string safetensors_header(const std::vector<TensorInfo>& tensors,
                               const std::vector<std::uint64_t>& offsets,
                               std::map<std::string, std::string> metadata) {
  metadata.try_emplace("format", "pt");  // transformers looks for it.
  std::string text = R"({"__metadata__":)" + nlohmann::json(metadata).dump();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorInfo& tensor = tensors[i];
    const auto dtype = safetensors_name(tensor.dtype);
    if (!dtype || tensor.name == "__metadata__") {
      fail(ErrorCode::unsupported, "safetensors cannot hold {}, which is {}. {}",
           quote(tensor.name), to_string(tensor.dtype),
           info(tensor.dtype).kind == DTypeKind::quantised ? "Add --dtype f32, f16 or bf16."
                                                           : "Leave it out with --exclude.");
    }
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                        Json(tensor.name).dump(), *dtype, fmt::join(tensor.shape, ","), offsets[i],
                        offsets[i] + tensor.bytes());
  }
  text += '}';
  text.append(63 - (text.size() + 7) % 64, ' ');
  const std::uint64_t length = text.size();
  if (length > 100'000'000) {
    fail(ErrorCode::limit, "the header would pass safetensors' limit of 100 MB. Use --include.");
  }
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

class Sha256 {
 public:
  Sha256() { check(EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr)); }

  void add(Bytes bytes) { check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size())); }

  /// The digest in hexadecimal. What is added next goes into a new one.
  std::string finish() {
    std::array<unsigned char, 32> digest{};
    check(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr));
    check(EVP_DigestInit_ex(context_.get(), nullptr, nullptr));
    return fmt::format("{:02x}", fmt::join(digest, ""));
  }

 private:
  static void check(int result) {
    if (result != 1) fail(ErrorCode::internal, "OpenSSL cannot compute SHA-256");
  }

  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

void export_checkpoint(const Context& context) {
  const Checkpoint checkpoint = context.open();
  context.check_globs(checkpoint);
  const auto& metadata = checkpoint.metadata(context.call);
  std::vector<Skipped> skipped;
  OutputFile file(context.arguments.output, checkpoint);
  std::size_t count = 0;
  std::vector<std::uint64_t> next;  // Where each tensor's next bytes go in the file.
  const auto start = [&](const std::vector<TensorInfo>& tensors) {
    count = tensors.size();
    if (count == 0 && !checkpoint.tensors().empty()) {
      fail(ErrorCode::invalid_argument, "--include and --exclude leave no tensor to export");
    }
    next = lay_out(tensors);
    const std::string header = safetensors_header(tensors, next, metadata);
    file.write(header);
    for (std::uint64_t& offset : next) offset += header.size();
  };
  const auto write = [&](std::size_t tensor, Bytes data) {
    file.seek(std::exchange(next[tensor], next[tensor] + data.size()));
    file.write(data);
  };
  const auto note = [&](const std::vector<Skipped>& entries) { skipped = entries; };
  const std::uint64_t bytes = stream(context, checkpoint, "exporting", {start, write, note});
  file.commit();
  warn_of_skipped(skipped);
  context.report({{"output", context.arguments.output},
                  {"tensors", count},
                  {"bytes", bytes},
                  {"skipped", to_json(skipped)}},
                 fmt::format("wrote {} tensors, {}, to {}", with_commas(count), human_bytes(bytes),
                             printable(context.arguments.output)));
}

void verify(const Context& context) {
  const Checkpoint checkpoint = context.open();
  {
    ProgressBar bar("checking");
    CallOptions call = context.call;
    call.on_wait = [&] { bar.tick(); };
    checkpoint.verify(call);
  }
  const std::vector<TensorInfo>& tensors = checkpoint.tensors(context.call);
  std::vector<std::string> digests;
  Sha256 sha256;
  const auto finish_until = [&](std::size_t tensor) {
    while (digests.size() < tensor) digests.push_back(sha256.finish());
  };
  const std::uint64_t bytes = stream(context, checkpoint, "reading",
                                     {[](const auto&) {},
                                      [&](std::size_t tensor, Bytes data) {
                                        finish_until(tensor);
                                        sha256.add(data);
                                      },
                                      warn_of_skipped});
  finish_until(tensors.size());

  Json listed = Json::array();
  std::string text;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    listed.emplace_back(to_json(tensors[i]))["sha256"] = digests[i];
    text += fmt::format("{}  {}\n", digests[i], printable(tensors[i].name));
  }
  const std::size_t skipped = checkpoint.skipped(context.call).size();
  context.report(
      {{"version", checkpoint.version()},
       {"tensors", listed},
       {"skipped", to_json(checkpoint.skipped())}},
      text + fmt::format("ok: {} tensors, {}{}", with_commas(tensors.size()), human_bytes(bytes),
                         skipped == 0 ? "" : fmt::format("; {} skipped and not read", skipped)));
}

}  // namespace tensord::cli
