#include "client/cli/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "store/base/text.h"

namespace tensord::cli {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// The columns that `text` takes on a terminal, as fmt pads it.
std::size_t width_of(const std::string& text) {
  const std::size_t ample = 2 * text.size();
  return ample - (fmt::formatted_size("{:{}}", text, ample) - text.size());
}

}  // namespace

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    is_right_.push_back(heading.starts_with('>'));
    if (is_right_.back()) heading.erase(0, 1);
  }
  rows_.push_back(std::move(headings));
}

void Table::add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = printable(cell);
  rows_.push_back(std::move(cells));
}

void Table::print() const {
  std::vector<std::size_t> widths(is_right_.size());
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  for (const auto& row : rows_) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += is_right_[i] ? fmt::format("{:>{}}  ", row[i], widths[i])
                           : fmt::format("{:<{}}  ", row[i], widths[i]);
    }
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

ProgressBar::ProgressBar(std::string label)
    : label_(std::move(label)), is_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (drawn_ != start_) std::fputs("\r\x1b[K", stderr);
}

bool ProgressBar::is_due() {
  if (!is_terminal_ || Clock::now() - drawn_ < 100ms) return false;
  drawn_ = Clock::now();
  return true;
}

void ProgressBar::update(std::uint64_t done_bytes, std::uint64_t total_bytes) {
  if (total_bytes == 0 || !is_due()) return;
  constexpr int kCells = 30;
  const double share =
      std::min(1.0, static_cast<double>(done_bytes) / static_cast<double>(total_bytes));
  fmt::print(stderr, "\r{} [{:<{}}] {:3.0f}%  {} of {}\x1b[K", label_,
             std::string(static_cast<std::size_t>(share * kCells), '#'), kCells, share * 100,
             human_bytes(done_bytes), human_bytes(total_bytes));
}

void ProgressBar::tick() {
  if (!is_due()) return;
  fmt::print(stderr, "\r{}... {:.1f} s\x1b[K", label_,
             std::chrono::duration<double>(drawn_ - start_).count());
}

}  // namespace tensord::cli
