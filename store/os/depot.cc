#include "store/os/depot.h"

#include <array>

#include "store/base/bytes.h"
#include "store/base/digest.h"
#include "store/os/holds.h"

namespace tensord {
namespace {

/// The last bytes of the file. The label's text comes just before.
struct Footer {
  std::uint64_t content_bytes;
  std::uint64_t kind;
  std::array<char, 32> digest{};
};

Footer footer_of(const Label& label) {
  Footer footer{label.content_bytes, static_cast<std::uint64_t>(label.kind)};
  Digest digest;
  digest.add("tensord");
  digest.add({footer.content_bytes, footer.kind});
  digest.add(label.text);
  digest.text().copy(footer.digest.data(), footer.digest.size());
  return footer;
}

}  // namespace

void label_and_seal(const Fd& file, const Label& label) {
  const Footer footer = footer_of(label);
  const std::string bytes = label.text + std::string(as_text(std::as_bytes(std::span(&footer, 1))));
  write_all(file.get(), std::as_bytes(std::span(bytes)), "cannot label shared memory",
            label.content_bytes);
  seal(file);
}

std::optional<Label> read_label(const Fd& file) {
  constexpr std::uint64_t kMaxTextBytes = 1 << 30;
  const std::optional<std::uint64_t> size = sealed_size(file);
  Footer footer{};
  if (size.value_or(0) < sizeof(footer)) return std::nullopt;
  const std::uint64_t end = *size - sizeof(footer);
  read_all(file.get(), std::as_writable_bytes(std::span(&footer, 1)), "cannot read a label", end);
  if (footer.content_bytes > end || end - footer.content_bytes > kMaxTextBytes) return std::nullopt;
  Label label{static_cast<Label::Kind>(footer.kind), std::string(end - footer.content_bytes, '\0'),
              footer.content_bytes};
  read_all(file.get(), std::as_writable_bytes(std::span(label.text)), "cannot read a label",
           footer.content_bytes);
  return footer_of(label).digest == footer.digest ? std::optional(std::move(label)) : std::nullopt;
}

}  // namespace tensord
