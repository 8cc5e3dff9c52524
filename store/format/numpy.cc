// Reads NumPy's .npy files, and the .npz archives that hold several of them.
#include "store/format/numpy.h"

#include <charconv>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/numpy_dtype.h"
#include "store/format/pytorch/walk.h"
#include "store/format/trailing.h"
#include "store/format/zip.h"

namespace tensord {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::uint64_t kMaxHeaderBytes = 1 << 20;
constexpr std::uint64_t kMaxAllHeaderBytes = 64 << 20;

/// The Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class Header {
 public:
  explicit Header(std::string_view text) : rest_(text) {
    expect("{");
    while (!accept("}")) {
      const std::string_view key = string();
      expect(":");
      if (key == "descr") {
        descriptor = accept("[") || accept("(") ? record() : string();
      } else if (key == "fortran_order") {
        fortran_order = accept("True");
        if (!*fortran_order) expect("False");
      } else if (key == "shape") {
        shape = tuple();
      } else {
        malformed();
      }
      accept(",");
    }
    if (!descriptor || !fortran_order || !shape) {
      fail(ErrorCode::bad_checkpoint, "the NumPy header lacks descr, fortran_order or shape");
    }
  }

  std::optional<std::string> descriptor;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;

 private:
  [[noreturn]] void malformed() const {
    fail(ErrorCode::bad_checkpoint, "the NumPy header is malformed at {}",
         quote(rest_.substr(0, 30)));
  }

  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) malformed();
  }

  /// With its escapes as they are written.
  std::string_view string() {
    const char mark = accept("\"") ? '"' : '\'';
    if (mark == '\'') expect("'");
    for (std::size_t end = 0; end < rest_.size(); end += rest_[end] == '\\' ? 2 : 1) {
      if (rest_[end] != mark) continue;
      const std::string_view text = rest_.substr(0, end);
      rest_.remove_prefix(end + 1);
      return text;
    }
    malformed();
  }

  /// Passes over the fields of a structured dtype, and gives the code for one.
  std::string_view record() {
    for (int depth = 1; depth > 0;) {
      if (accept("[") || accept("(")) {
        ++depth;
      } else if (accept("]") || accept(")")) {
        --depth;
      } else if (rest_.empty() || rest_[0] == '\'' || rest_[0] == '"') {
        string();
      } else {
        rest_.remove_prefix(1);
      }
    }
    return "V";
  }

  Shape tuple() {
    Shape sizes;
    expect("(");
    while (!accept(")")) {
      const auto [end, error] =
          std::from_chars(rest_.data(), rest_.data() + rest_.size(), sizes.emplace_back());
      if (error != std::errc() || sizes.back() < 0) malformed();
      check_limit(sizes.size(), kMaxRank, "dimensions");
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2's long.
      accept(",");
    }
    return sizes;
  }

  std::string_view rest_;
};

class Arrays {
 public:
  Contents contents;

  /// Adds the array in a .npy file, and gives its end. Throws `unsupported` if it holds no numbers.
  std::uint64_t add(const Region& file, const std::string& name) {
    const std::string prefix = file.text(0, std::min<std::uint64_t>(file.size(), 12));
    if (!prefix.starts_with(kMagic)) fail(ErrorCode::unsupported, "it is not a NumPy array");
    Cursor cursor(std::as_bytes(std::span(prefix)), "the NumPy header", file.ends_file());
    cursor.take(kMagic.size());
    const int version = cursor.read<std::uint16_t>() & 0xff;
    if (version < 1 || version > 3) {
      fail(ErrorCode::unsupported, "it is in version {} of NumPy's format, not 1, 2 or 3", version);
    }
    const std::uint64_t length =
        version == 1 ? cursor.read<std::uint16_t>() : cursor.read<std::uint32_t>();
    check_limit(length, kMaxHeaderBytes, "bytes in a NumPy header");
    header_bytes_.spend(length);
    Header header(file.text(cursor.position(), length));
    const std::uint64_t start = cursor.position() + length;

    if (header.descriptor->starts_with("|O")) {
      // Such as a dict of arrays, which is how Keras writes a layer.
      const pickle::Pickle objects(file.from(start), budget_);
      pickle::list_tensors(objects, {{name, objects.root()}}, {}, budget_, contents);
      return start + objects.length();
    }
    Entry entry = numpy_entry(*header.descriptor, std::move(*header.shape), *header.fortran_order);
    entry.name = name;
    file.place(entry, start);
    const std::uint64_t end = start + byte_size(entry.dtype, element_count(entry.shape));
    contents.entries.push_back(std::move(entry));
    return end;
  }

 private:
  Allowance header_bytes_{kMaxAllHeaderBytes, "bytes of NumPy headers"};
  pickle::Budget budget_;
};

}  // namespace

bool is_npy(Bytes bytes) { return as_text(bytes).starts_with(kMagic); }

Contents read_npy(const Input& input, Siblings& /*siblings*/) {
  Arrays arrays;
  try {
    const Region file(input);
    skip_trailing(file.from(arrays.add(file, std::string(kBareTensorName))), arrays.contents);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;
    arrays.contents.skipped.push_back({std::string(kBareTensorName), error.what()});
  }
  return std::move(arrays.contents);
}

Contents read_npz(const Zip& zip) {
  Arrays arrays;
  for (const ZipMember& member : zip.members()) {
    const std::string name =
        member.name.substr(0, member.name.size() - (member.name.ends_with(".npy") ? 4 : 0));
    skip_on_failure(arrays.contents, name, [&] { arrays.add(member.open(), name); });
  }
  arrays.contents.format = "npz";
  return std::move(arrays.contents);
}

}  // namespace tensord
