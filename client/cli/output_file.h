#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

#include "store/os/fd.h"
#include "tensord/checkpoint.h"

namespace tensord::cli {

/// A file that gets its name only at commit(), so that nobody ever sees it half written.
class OutputFile {
 public:
  /// Throws if `path` is one of the files of `source`.
  OutputFile(std::filesystem::path path, const Checkpoint& source);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void seek(std::uint64_t offset);
  void commit();

 private:
  void flush();

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  std::string what_;
  Fd file_;
  bool has_name_ = false;
  std::uint64_t position_ = 0;
  std::vector<std::byte> pending_;
};

}  // namespace tensord::cli
