// Tables and progress bars.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace tensord::cli {

/// Aligned columns. A heading that starts with '>' makes its column flush right.
/// One that starts with '<' lets its cells lose their starts, and with '~' their ends, so that the
/// table fits 100 columns.
class Table {
 public:
  explicit Table(std::vector<std::string> headings);

  /// Cells may hold any bytes. Control characters are escaped.
  void add(std::vector<std::string> cells);
  void print() const;

 private:
  std::vector<std::size_t> widths() const;

  /// The first character of each heading.
  std::string marks_;
  std::vector<std::vector<std::string>> rows_;
};

/// A progress bar on standard error. It appears only on a terminal, and only if the work takes a
/// while.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(std::uint64_t done_bytes, std::uint64_t total_bytes);

  /// For work of unknown length: shows the time that has passed.
  void tick();

 private:
  bool is_due();

  const std::string label_;
  const bool is_terminal_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point drawn_ = start_;
};

}  // namespace tensord::cli
