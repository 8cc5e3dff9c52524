#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "store/format/region.h"

namespace tensord {

inline constexpr std::uint64_t kMaxZipMembers = 250'000;
inline constexpr std::uint64_t kMaxZipDirectoryBytes = 24 << 20;

struct ZipMember {
  std::string name;
  /// Its bytes as they lie in the archive.
  Region packed;
  std::uint64_t size = 0;
  std::uint32_t crc = 0;
  std::uint16_t method = 0;
  bool is_encrypted = false;

  /// Its content. Throws unless it is stored or deflated, and not encrypted.
  Region open() const;
};

/// The directory of a zip archive.
class Zip {
 public:
  explicit Zip(const Region& archive);

  /// In the directory's order, and without folders.
  const std::vector<ZipMember>& members() const { return *members_; }

  /// Null if there is none. Of two with one name it takes the later, as Python does.
  const ZipMember* find(std::string_view name) const;

  /// What follows the archive's end record.
  const Region& trailing() const { return trailing_; }

  /// For Contents::checks: compares every member with its CRC.
  std::function<void(const Poll&)> crc_check() const;

 private:
  std::shared_ptr<std::vector<ZipMember>> members_;
  std::vector<const ZipMember*> by_name_;
  Region trailing_;
};

}  // namespace tensord
