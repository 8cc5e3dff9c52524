#pragma once

#include <functional>

#include "store/os/pool.h"
#include "store/source/forecast.h"
#include "store/source/members.h"
#include "store/source/snapshot.h"
#include "store/source/staging.h"

namespace tensord {

/// What all the reads of one store share.
struct ReadResources {
  Pool pool;
  std::shared_ptr<Staging> staging;

  /// For the cores and the memory that this process may use.
  static ReadResources for_this_process();
};

/// A checkpoint whose files are on this host.
class FileSnapshot final : public Snapshot {
 public:
  /// Reads the index, and nothing more.
  FileSnapshot(std::string name, const Member& main, const Neighbourhood& folder,
               ReadResources resources, const Poll& poll);

  ~FileSnapshot() override { resources_.staging->forget(files()); }

  const Members& members() const { return members_; }

  const Index& index() const override { return index_; }
  const std::string& version() const override { return version_; }
  std::string name() const override { return name_; }
  Files files() const override { return members_.files(); }
  std::uint64_t index_bytes() const override { return members_.index_bytes(); }
  State state() const override;
  std::uint64_t largest_neighbour() const override { return 2 * kHugePage; }
  bool is_direct(std::uint32_t file) const override { return members_.is_direct(file); }

  void read(const ReadRequest& request) const override;
  void check_unchanged(Parts parts) const override { check({&parts, 1}, Ask::cache); }
  void page_in(Parts parts, std::optional<std::uint32_t> run_at, const Poll& poll) const override;
  void verify(const Poll& poll) const override;

 private:
  void check(std::span<const Parts> all_parts, Ask ask) const;
  void check_read(std::span<Target* const> targets) const;
  bool start_if_small(const ReadRequest& request) const;
  std::vector<std::uint32_t> mostly_compressed_files(const ReadRequest& request) const;
  std::vector<Target*> joining_other_reads(const ReadRequest& request) const;

  const std::string name_;
  const ReadResources resources_;
  Members members_;
  const Index index_;
  const std::string version_;
  mutable Forecast forecast_{index_};
  mutable std::atomic<int> reads_ = 0;
};

}  // namespace tensord
