// Reads HDF5 files, with the helper process of helper.h. The helper lists the datasets. Those that
// are stored contiguously are then read straight from the file, and the rest through the helper.
#include "store/format/hdf5/hdf5.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/unique_id.h"
#include "store/format/cursor.h"
#include "store/format/hdf5/helper.h"
#include "store/format/zip.h"
#include "store/os/ledger.h"

namespace tensord {
namespace {

using hdf5::Kind;

constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";
constexpr std::uint64_t kMaxListingBytes = 64 << 20;

/// A dataset that only libhdf5 can read: chunked, compact, never written, or of an odd type.
class HelperDataset : public Unpacker {
 public:
  HelperDataset(int descriptor, const hdf5::Place& place, const hdf5::Dataset& dataset)
      : descriptor_(descriptor), place_(place), path_(dataset.path), chunking_(dataset.chunking) {}

  void read(const Entry& entry, const Box& box, std::byte* out) const override {
    try {
      hdf5::read_box(descriptor_, {place_, path_, box}, chunking_,
                     {out, byte_size(entry.dtype, element_count(box))});
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", quote(entry.name), error.what());
    }
  }

 private:
  int descriptor_;
  hdf5::Place place_;
  std::string path_;
  hdf5::Chunking chunking_;
};

/// libhdf5 checks a chunk's checksum whenever it reads the chunk.
void read_through(const Entry& entry, const Poll& poll) {
  constexpr std::int64_t kStep = 1 << 20;
  const Selection whole(entry.shape, Slice{});
  const std::int64_t count = element_count(entry.shape);
  const std::uint64_t bytes = byte_size(entry.dtype, std::min(kStep, count));
  const Reservation reservation(Expense::buffers, bytes_amount(bytes));
  std::vector<std::byte> buffer(bytes);
  for (std::int64_t first = 0; first < count; first += kStep) {
    poll();
    whole.for_each_box(first, std::min(kStep, count - first),
                       [&](const Box& box) { entry.unpacker->read(entry, box, buffer.data()); });
  }
}

/// "/a/b/kernel:0" is "a.b.kernel:0".
std::string name_of(std::string path) {
  if (path.starts_with('/')) path.erase(0, 1);
  std::ranges::replace(path, '/', '.');
  return path;
}

class Listing {
 public:
  Listing(const Region& packed, const Region& file)
      : descriptor_(packed.descriptor()),
        file_(file),
        place_{unique_id(), packed.offset(), packed.size(), file.size(), file.is_decoded()} {}

  Contents read() && {
    hdf5::list_file(descriptor_, place_, [&](Kind kind, std::string_view payload) {
      bytes_.spend(payload.size() + sizeof(Entry));
      if (kind == Kind::dataset) return add(hdf5::decode_dataset(payload));
      auto [name, text] = hdf5::decode_pair(payload);
      if (kind == Kind::skipped) return contents_.skipped.push_back({name_of(name), text});
      contents_.metadata[name] = std::move(text);
    });
    return std::move(contents_);
  }

 private:
  void add(const hdf5::Dataset& dataset) {
    Entry entry{.name = name_of(dataset.path),
                .dtype = dataset.dtype,
                .shape = dataset.shape,
                .file = file_.file(),
                .big_endian = dataset.big_endian};
    skip_on_failure(contents_, entry.name, [&] {
      if (dataset.offset || element_count(entry.shape) == 0) {
        file_.place(entry, dataset.offset.value_or(0));
      } else {
        entry.unpacker = std::make_shared<HelperDataset>(descriptor_, place_, dataset);
        if (dataset.has_checksums) {
          contents_.checks.emplace_back([entry](const Poll& poll) { read_through(entry, poll); });
        }
      }
      contents_.entries.push_back(std::move(entry));
    });
  }

  int descriptor_;
  const Region& file_;
  hdf5::Place place_;
  Allowance bytes_{kMaxListingBytes, "bytes of names, shapes and attributes"};
  Contents contents_;
};

}  // namespace

bool is_hdf5(Bytes bytes) {
  // A user block of 512 bytes, or of a larger power of two, may come first.
  for (std::size_t at = 0; at < bytes.size(); at = std::max<std::size_t>(512, 2 * at)) {
    if (as_text(bytes).substr(at).starts_with(kSignature)) return true;
  }
  return false;
}

Contents read_hdf5(const Input& input, Siblings& /*siblings*/) {
  const Region file(input);
  return Listing(file, file).read();
}

Contents read_hdf5_member(const ZipMember& member) {
  return Listing(member.packed, member.open()).read();
}

}  // namespace tensord
