#pragma once

#include <functional>
#include <mutex>

#include "store/format/format.h"
#include "store/source/mapped_file.h"

namespace tensord {

/// A file of a checkpoint, under the name by which the main file refers to it.
struct Member {
  std::string name;
  std::shared_ptr<const MappedFile> file;
  bool direct = false;
};

/// The folder of a main file.
struct Neighbourhood {
  /// Several threads call it at once.
  std::function<Member(const std::string& name)> open;
  /// The text of the config.json in a subfolder or, for an empty name, in the folder. Or nothing.
  std::function<std::string(const std::string& subfolder)> config;
  std::function<Component(const std::string& subfolder)> component;
};

/// The files of one checkpoint, numbered as its reader opens them. On a network mount each look at
/// a file is a round trip, so whatever is done to all of them is done to many at once.
class Members {
 public:
  /// Opens the files, and returns the index that they make up.
  Index read_index(const Member& main, const Neighbourhood& folder, const Poll& poll);

  Files files() const { return files_; }
  /// The bytes that the index was found to take.
  std::uint64_t index_bytes() const { return index_memory_.amount().bytes; }
  bool is_direct(std::uint32_t number) const { return members_[number].direct; }

  /// Whether these lead to the very files that were read, and to the same quantisation.
  bool are(const Member& main, const Neighbourhood& folder, const Poll& poll) const;

  /// Runs `read`, which may use any of the files. If one has changed, that is the error to report.
  void checked(const std::function<void()>& read, const Poll& poll) const;

 private:
  class Opener;

  Reservation index_memory_{Expense::indexes};
  std::vector<Member> members_;
  /// All else that the index follows from, by subfolder: what config.json said of quantisation,
  /// and which file was chosen.
  std::map<std::string, std::string> settings_;
  std::map<std::string, Component> components_;
  std::vector<std::shared_ptr<const MappedFile>> files_;
};

}  // namespace tensord
