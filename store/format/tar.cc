// An archive is a series of 512-byte headers, each followed by its data, padded to that size. A
// long name or a large size comes in an entry of its own before the file's, in GNU's way or pax's.
#include "store/format/tar.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <numeric>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/folder.h"
#include "store/format/region.h"
#include "store/format/trailing.h"

namespace tensord {
namespace {

constexpr std::uint64_t kBlock = 512;
constexpr std::uint64_t kMaxHeaders = 250'000;
constexpr std::uint64_t kMaxTextBytes = 24 << 20;

std::optional<std::uint64_t> parse_number(std::string_view digits, int base) {
  std::uint64_t value = 0;
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value, base);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

std::string_view until_nul(std::string_view text) { return text.substr(0, text.find('\0')); }

struct Header {
  bool is_sound() const {
    const auto sum = [](std::string_view part) {
      return std::accumulate(part.begin(), part.end(), 0U,
                             [](unsigned total, unsigned char c) { return total + c; });
    };
    return block.size() == kBlock && block.substr(257).starts_with("ustar") &&
           octal(148, 8) == sum(block) - sum(block.substr(148, 8)) + 8 * ' ';
  }

  char type() const { return block[156]; }

  std::string name() const {
    const bool is_posix = block[262] == '\0';
    const std::string_view folder = is_posix ? until_nul(block.substr(345, 155)) : "";
    return fmt::format("{}{}{}", folder, folder.empty() ? "" : "/",
                       until_nul(block.substr(0, 100)));
  }

  std::optional<std::uint64_t> size() const {
    if (block[124] != '\x80') return octal(124, 12);
    Cursor binary(std::as_bytes(std::span(block.substr(128, 8))), "a size");
    binary.use_big_endian();
    return binary.read<std::uint64_t>();
  }

  std::optional<std::uint64_t> octal(std::size_t at, std::size_t length) const {
    return parse_number(trim(until_nul(block.substr(at, length))), 8);
  }

  std::string_view block;
};

[[noreturn]] void refuse_damaged(std::uint64_t at) {
  fail(ErrorCode::bad_checkpoint, "the tar archive is damaged at byte {}", with_commas(at));
}

/// What earlier entries say of the next file.
struct Extension {
  /// Each record is "LENGTH KEY=VALUE\n". False if one is not.
  bool add_pax(std::string_view records) {
    while (!records.empty()) {
      const std::size_t space = records.find(' ');
      const std::uint64_t length = parse_number(records.substr(0, space), 10).value_or(0);
      if (space == records.npos || length < space + 2 || length > records.size()) return false;
      const std::string_view record = records.substr(space + 1, length - space - 2);
      if (record.starts_with("path=")) name = record.substr(5);
      if (record.starts_with("size=") && !(size = parse_number(record.substr(5), 10))) return false;
      is_sparse |= record.starts_with("GNU.sparse.");
      records.remove_prefix(length);
    }
    return true;
  }

  std::optional<std::string> name;
  std::optional<std::uint64_t> size;
  bool is_sparse = false;
};

class Tar final : public Siblings {
 public:
  Tar(const Input& input, Siblings& outer) : input_(input), outer_(outer) {
    list();
    enter_only_folder();
    for (const auto& [name, member] : members_) {
      const std::filesystem::path path = name;
      by_folder_[path.parent_path()].push_back(path.filename());
    }
  }

  Contents read() {
    if (has("sys_info") && has("storages")) {
      fail(
          ErrorCode::bad_checkpoint,
          "it is a tar archive that PyTorch 0.1 wrote. Load it with torch.load and save it again.");
    }
    Contents contents = read_model(open(main_file()), *this);
    for (const auto& [name, member] : members_) {
      if (!member.is_opened && has_checkpoint_extension(name)) {
        contents.skipped.push_back({name, "it is another checkpoint in the archive. Unpack it."});
      }
    }
    skip_trailing(trailing_, contents);
    return contents;
  }

  Input open(const std::string& name) override {
    const auto found = members_.find(normal(name));
    if (found == members_.end()) {
      fail(ErrorCode::bad_checkpoint, "the tar archive has no file {}", quote(name));
    }
    found->second.is_opened = true;
    const Region& data = found->second.data;
    return {name, data.mapped(), input_.number, input_.descriptor, data.offset()};
  }

  QuantisationSettings quantisation(const std::string& subfolder) override {
    return QuantisationSettings(config_in(subfolder));
  }

  Component component(const std::string& subfolder) override {
    return choose_component(
        by_folder_.contains(subfolder) ? std::optional(folder_at(subfolder)) : std::nullopt, "");
  }

  std::vector<Bytes> opened() const override { return outer_.opened(); }

 private:
  struct Member {
    Region data;
    bool is_opened = false;
  };

  static std::string normal(const std::string& name) {
    return std::filesystem::path(name).lexically_normal().relative_path();
  }

  /// macOS adds a file of attributes, "._NAME", for each file that it packs.
  static bool is_hidden(const std::string& name) {
    const std::string last = name.substr(name.rfind('/') + 1);
    return last.starts_with('.') && last != kDistributedIndex;
  }

  bool has(const std::string& name) const { return members_.contains(name); }

  void list() {
    const Region file(input_);
    Allowance headers(kMaxHeaders, "entries in a tar archive");
    Allowance text(kMaxTextBytes, "bytes of names and attributes");
    Extension next;
    std::uint64_t at = 0;
    // Without the block of zeros at its end, it may lack files.
    while (true) {
      const std::string block = file.text(at, kBlock);
      if (block.find_first_not_of('\0') == block.npos) break;
      headers.spend();
      const Header header{block};
      const auto size = next.size ? next.size : header.size();
      if (!header.is_sound() || !size) refuse_damaged(at);
      const Region data = file.part(at + kBlock, *size);
      if (header.type() == 'x' || header.type() == 'L') {
        text.spend(*size);
        const std::string said = data.text(0, *size);
        if (header.type() == 'L') next.name = until_nul(said);
        if (header.type() == 'x' && !next.add_pax(said)) refuse_damaged(at);
      } else if (header.type() != 'K') {
        const std::string name = next.name.value_or(header.name());
        text.spend(name.size());
        add(name, next.is_sparse ? 'S' : header.type(), data);
        next = {};
      }
      at += kBlock + round_up(*size, kBlock);
    }
    trailing_ = file.from(at);
  }

  /// Of two files with one name the later counts, as it does when they are unpacked.
  void add(const std::string& name, char type, const Region& data) {
    check_limit(name.size(), kMaxNameBytes, "bytes in a file's name");
    if (type == '0' || type == '\0' || type == '7') {
      if (!is_hidden(name)) members_[normal(name)] = {data};
    } else if (type == 'S') {
      fail(ErrorCode::bad_checkpoint, "it is a tar archive with sparse files. Unpack it.");
    } else if ((type == '1' || type == '2') && has_checkpoint_extension(name)) {
      fail(ErrorCode::bad_checkpoint, "it is a tar archive in which {} is a link. Unpack it.",
           quote(name));
    }
  }

  /// "tar cf model.tar models/model" puts that path before every name.
  void enter_only_folder() {
    if (members_.empty()) return;
    const std::string& first = members_.begin()->first;
    const auto differs = std::ranges::mismatch(first, members_.rbegin()->first).in1;
    const std::size_t length = std::string_view(first.begin(), differs).rfind('/') + 1;
    decltype(members_) inside;
    for (const auto& [name, member] : members_) inside[name.substr(length)] = member;
    members_ = std::move(inside);
  }

  std::string config_in(const std::filesystem::path& folder) const {
    const auto found = members_.find(folder / "config.json");
    if (found == members_.end() || found->second.data.size() > kMaxConfigBytes) return {};
    return std::string(as_text(found->second.data.mapped()));
  }

  Folder folder_at(const std::filesystem::path& path) {
    const auto sniff = [this, path](const std::string& name) {
      return is_checkpoint(name, members_.at(path / name).data.mapped());
    };
    const auto subfolders = [this, path](const auto& wanted) {
      Names found;
      for (const auto& [name, files] : by_folder_) {
        if (path.empty() && !name.empty() && wanted(files)) found.push_back(name);
      }
      return found;
    };
    return {by_folder_[path], sniff, config_in(path), subfolders};
  }

  std::string main_file() try {
    return choose_main_file(folder_at(""), "");
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument &&
        error.code() != ErrorCode::checkpoint_not_found) {
      throw;
    }
    fail(ErrorCode::bad_checkpoint, "it is a tar archive that must be unpacked: {}", error.what());
  }

  const Input& input_;
  Siblings& outer_;
  std::map<std::string, Member> members_;
  std::map<std::string, Names> by_folder_;
  Region trailing_;
};

}  // namespace

bool is_tar(Bytes bytes) { return Header{as_text(bytes).substr(0, kBlock)}.is_sound(); }

Contents read_tar(const Input& input, Siblings& siblings) {
  if (input.start != 0) {
    fail(ErrorCode::bad_checkpoint, "it is a tar archive inside another. Unpack that.");
  }
  return Tar(input, siblings).read();
}

}  // namespace tensord
