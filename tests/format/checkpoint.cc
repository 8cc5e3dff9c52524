#include "tests/format/checkpoint.h"

#include <sys/mman.h>
#include <unistd.h>

#include "store/base/fail.h"
#include "store/plan/fill.h"

namespace tensord::test {

MemoryCheckpoint::MemoryCheckpoint(const std::string& name, std::string_view bytes, Load load)
    : load_(std::move(load)) {
  index_.emplace(read_index(add(name, bytes), *this));
}

Input MemoryCheckpoint::add(const std::string& name, std::string_view bytes) {
  const Bytes data = std::as_bytes(std::span(bytes));
  const File& file = files_.emplace_back(File{
      {data.begin(), data.end()}, Fd(memfd_create("checkpoint", MFD_CLOEXEC), "memfd_create")});
  if (write(file.descriptor.get(), data.data(), data.size()) != std::ssize(data)) {
    fail_system("write");
  }
  return {name, file.bytes, static_cast<std::uint32_t>(files_.size() - 1), file.descriptor.get()};
}

std::vector<Bytes> MemoryCheckpoint::opened() const {
  std::vector<Bytes> all;
  for (const File& file : files_) all.emplace_back(file.bytes);
  return all;
}

std::string MemoryCheckpoint::get(const Part& part) const {
  std::string out(byte_size(part.plan->dtype, part.count), '\0');
  fill(
      part, [&](const Entry& entry) { return Bytes(files_[entry.file].bytes); },
      reinterpret_cast<std::byte*>(out.data()));
  return out;
}

std::string MemoryCheckpoint::get(const Request& request, std::int64_t step) const {
  const Plan plan = make_plan(*index_, request);
  std::string out;
  for (std::int64_t first = 0; first < plan.elements; first += step) {
    out += get(Part{&plan, first, std::min(step, plan.elements - first)});
  }
  return out;
}

void MemoryCheckpoint::verify() const {
  for (const auto& check : index_->contents().checks) check([] {});
}

}  // namespace tensord::test
