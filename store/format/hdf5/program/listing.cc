// Lists the datasets of an HDF5 file by walking its groups. A dataset is listed under each of its
// names. A group is entered only once, through the first hard link to it, so the walk ends even if
// links form a cycle, and a group is named by its own path rather than by a soft link to it.
#include "store/format/hdf5/program/listing.h"

#include <algorithm>
#include <map>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/hdf5/program/dataset.h"
#include "store/format/hdf5/program/file.h"

namespace tensord::hdf5 {
namespace {

constexpr std::uint64_t kMaxLinks = 250'000;
constexpr int kMaxDepth = 256;

/// Equal for two handles on one object.
std::string identity(hid_t object) {
#if H5_VERSION_GE(1, 12, 0)
  H5O_info2_t about;
  checked(H5Oget_info3(object, &about, H5O_INFO_BASIC));
  return {reinterpret_cast<const char*>(&about.token), sizeof(about.token)};
#else
  H5O_info_t about;
  checked(H5Oget_info2(object, &about, H5O_INFO_BASIC));
  return std::to_string(about.addr);
#endif
}

using Links = std::map<std::string, H5L_type_t>;

class Lister {
 public:
  explicit Lister(const Emit& emit) : emit_(emit) {}

  void group(hid_t group, const std::string& path, int depth) {
    check_limit(depth, kMaxDepth, "levels of groups");
    const auto [first, is_new] = groups_.emplace(identity(group), path);
    if (!is_new) {
      return skip(path, "it is another name for the group " + quote(first->second + "/"));
    }
    for (const auto& [name, type] : links_of(group)) {
      const std::string child = fmt::format("{}/{}", path, name);
      check_limit(child.size() - 1, kMaxNameBytes, "bytes in a name");
      if (const Handle next = follow(group, name, type, child); next >= 0) {
        this->group(next, child, depth + 1);
      }
    }
  }

 private:
  void skip(const std::string& path, const std::string& reason) {
    emit_(Kind::skipped, encode(TextPair{path, reason}));
  }

  Links links_of(hid_t group) {
    H5G_info_t about;
    checked(H5Gget_info(group, &about));
    links_.spend(about.nlinks);
    Links links;
    const auto add = [](hid_t, const char* name, const H5L_info_t* link, void* out) {
      static_cast<Links*>(out)->emplace(name, link->type);
      return 0;
    };
    checked(H5Literate(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, add, &links));
    return links;
  }

  /// Lists what a link leads to or, if that is a group to enter, returns it.
  Handle follow(hid_t group, const std::string& name, H5L_type_t type, const std::string& path) {
    if (type != H5L_TYPE_HARD && type != H5L_TYPE_SOFT) {
      skip(path, "it is an external link, to a file that is not opened");
      return {};
    }
    try {
      Handle object(H5Oopen(group, name.c_str(), H5P_DEFAULT));
      const H5I_type_t kind = H5Iget_type(object);
      if (kind == H5I_GROUP && type == H5L_TYPE_HARD) return object;
      if (kind == H5I_GROUP) skip(path, "it is a soft link to a group, which has its own name");
      if (kind == H5I_DATASET) emit_(Kind::dataset, encode(describe_dataset(object, path)));
    } catch (const Error& error) {
      if (!concerns_one_tensor(error)) throw;
      skip(path,
           (type == H5L_TYPE_SOFT ? "it is a soft link, and " : "") + std::string(error.what()));
    }
    return {};
  }

  const Emit& emit_;
  Allowance links_{kMaxLinks, "links"};
  /// The path by which each group was entered.
  std::map<std::string, std::string> groups_;
};

void list_attributes(hid_t root, const Emit& emit) {
  std::vector<std::string> names;
  const auto add = [](hid_t, const char* name, const H5A_info_t*, void* out) {
    auto& all = *static_cast<std::vector<std::string>*>(out);
    all.emplace_back(name);
    return all.size() < kMaxMetadataKeys ? 0 : 1;
  };
  // The result is ignored, because an attribute that libhdf5 cannot read should not fail the file.
  H5Aiterate2(root, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, add, &names);
  for (const std::string& name : names) {
    try {
      const auto text = text_attribute(root, name.c_str());
      if (text) emit(Kind::attribute, encode(TextPair{name, *text}));
    } catch (const Error& error) {
      if (!concerns_one_tensor(error)) throw;
    }
  }
}

}  // namespace

void list_contents(hid_t file, const Emit& emit) {
  const Handle root(H5Gopen2(file, "/", H5P_DEFAULT));
  list_attributes(root, emit);
  Lister(emit).group(root, "", 0);
}

}  // namespace tensord::hdf5
