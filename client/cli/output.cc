#include "client/cli/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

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

/// `text` in at most `width` columns, with "..." for what is left out.
std::string shortened(std::string text, std::size_t width, bool loses_start) {
  if (width_of(text) <= width) return text;
  // No character takes more than 4 bytes.
  text = loses_start ? text.substr(text.size() - std::min(text.size(), 4 * width))
                     : text.substr(0, 4 * width);
  while (!is_utf8(text) || width_of(text) + 3 > width)
    text.erase(loses_start ? 0 : text.size() - 1, 1);
  return loses_start ? "..." + text : text + "...";
}

}  // namespace

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    marks_ += heading.c_str()[0];
    if (heading.find_first_of("><~") == 0) heading.erase(0, 1);
  }
  rows_.push_back(std::move(headings));
}

void Table::add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = printable(cell);
  rows_.push_back(std::move(cells));
}

std::vector<std::size_t> Table::widths() const {
  constexpr std::size_t kMostColumns = 100;
  constexpr std::size_t kLeastWidth = 12;
  std::vector<std::size_t> all(marks_.size());
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) all[i] = std::max(all[i], width_of(row[i]));
  }
  const auto slack = [&](std::size_t i) {
    return marks_[i] == '<' || marks_[i] == '~' ? all[i] - std::min(all[i], kLeastWidth) : 0;
  };
  for (std::size_t total = std::accumulate(all.begin(), all.end(), 2 * (all.size() - 1));
       total > kMostColumns; --total) {
    std::size_t widest = 0;
    for (std::size_t i = 1; i < all.size(); ++i) widest = slack(i) > slack(widest) ? i : widest;
    if (slack(widest) == 0) break;
    --all[widest];
  }
  return all;
}

void Table::print() const {
  const std::vector<std::size_t> widths = this->widths();
  for (const auto& row : rows_) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = shortened(row[i], widths[i], marks_[i] == '<');
      line += marks_[i] == '>' ? fmt::format("{:>{}}  ", cell, widths[i])
                               : fmt::format("{:<{}}  ", cell, widths[i]);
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
