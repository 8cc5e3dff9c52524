#include "store/format/hdf5/program/file.h"

#include <algorithm>
#include <cstring>
#include <exception>

#include "store/base/fail.h"

#if H5_VERSION_GE(1, 14, 0)
#include <H5FDdevelop.h>
#endif

namespace tensord::hdf5 {
namespace {

constexpr std::size_t kMaxAttributeBytes = 1 << 20;

/// Set only while open_file() runs, so no link in a file can make the driver open another.
const Region* region_to_open = nullptr;
/// The exception from the driver's last failed read, kept here because it cannot pass through
/// libhdf5.
std::exception_ptr driver_error;

struct DriverFile : H5FD_t {
  Region region;
  /// The end of the space that libhdf5 takes the file to have.
  haddr_t allocated = 0;
};

const DriverFile& own(const H5FD_t* file) { return *static_cast<const DriverFile*>(file); }

herr_t read_bytes(H5FD_t* file, H5FD_mem_t, hid_t, haddr_t address, std::size_t size, void* out) {
  try {
    // libhdf5 reads ahead on a guess, and expects zeros past the end.
    const Region& region = own(file).region;
    const std::uint64_t start = std::min<std::uint64_t>(address, region.size());
    const std::uint64_t present = std::min<std::uint64_t>(size, region.size() - start);
    region.copy(start, {static_cast<std::byte*>(out), present});
    std::memset(static_cast<std::byte*>(out) + present, 0, size - present);
    return 0;
  } catch (...) {
    driver_error = std::current_exception();
    return -1;
  }
}

hid_t register_driver() {
  H5FD_class_t driver{};
#if H5_VERSION_GE(1, 14, 0)
  driver.version = H5FD_CLASS_VERSION;
  driver.value = 511;  // The last of the numbers that are left for private use.
#endif
  driver.name = "tensord";
  driver.maxaddr = HADDR_MAX >> 1;
  driver.fc_degree = H5F_CLOSE_WEAK;
  driver.open = [](const char*, unsigned, hid_t, haddr_t) -> H5FD_t* {
    return region_to_open == nullptr ? nullptr : new DriverFile{{}, *region_to_open};
  };
  driver.close = [](H5FD_t* file) {
    delete &own(file);
    return 0;
  };
  driver.get_eoa = [](const H5FD_t* file, H5FD_mem_t) { return own(file).allocated; };
  driver.set_eoa = [](H5FD_t* file, H5FD_mem_t, haddr_t end) {
    static_cast<DriverFile*>(file)->allocated = end;
    return 0;
  };
  driver.get_eof = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t {
    return own(file).region.size();
  };
  driver.read = read_bytes;
  driver.write = [](H5FD_t*, H5FD_mem_t, hid_t, haddr_t, std::size_t, const void*) { return -1; };
  return checked(H5FDregister(&driver));
}

}  // namespace

void fail_library() {
  if (driver_error) std::rethrow_exception(std::exchange(driver_error, nullptr));
  std::string cause;
  const auto keep_first = [](unsigned, const H5E_error2_t* error, void* out) {
    auto& text = *static_cast<std::string*>(out);
    if (text.empty() && error->desc != nullptr) text = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_first, &cause);
  if (cause.starts_with("bad version number")) {
    cause += ". If it was written with libver='latest', write it without, or use a newer libhdf5";
  }
  fail(ErrorCode::bad_checkpoint, "libhdf5 {}.{} cannot read it: {}", H5_VERS_MAJOR, H5_VERS_MINOR,
       cause.empty() ? "it gives no cause" : cause);
}

Handle open_file(const Region& region) {
  static const hid_t driver = register_driver();
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  checked(H5Pset_driver(access, driver, nullptr));
  region_to_open = &region;
  // libhdf5 wants a name, which only the driver sees.
  const hid_t file = H5Fopen("checkpoint", H5F_ACC_RDONLY, access);
  region_to_open = nullptr;
  try {
    return Handle(file);
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    const bool is_short = cause.find("truncated file") != cause.npos && region.offset() == 0;
    fail(error.code(), "{}{}", cause, is_short ? ". Is the download incomplete?" : "");
  }
}

std::optional<std::string> text_attribute(hid_t object, const char* name) {
  if (H5Aexists(object, name) <= 0) return std::nullopt;
  const Handle attribute(H5Aopen(object, name, H5P_DEFAULT));
  const Handle type(H5Aget_type(attribute));
  const Handle space(H5Aget_space(attribute));
  if (H5Tget_class(type) != H5T_STRING || H5Sget_simple_extent_npoints(space) != 1 ||
      H5Tget_size(type) > kMaxAttributeBytes) {
    return std::nullopt;
  }
  if (H5Tis_variable_str(type) <= 0) {
    std::string text(H5Tget_size(type), '\0');
    checked(H5Aread(attribute, type, text.data()));
    return text.substr(0, text.find('\0'));
  }
  char* characters = nullptr;
  checked(H5Aread(attribute, type, static_cast<void*>(&characters)));
  const std::unique_ptr<char, decltype(&H5free_memory)> owner(characters, H5free_memory);
  const std::string_view text = characters != nullptr ? characters : "";
  return text.size() > kMaxAttributeBytes ? std::nullopt : std::optional<std::string>(text);
}

}  // namespace tensord::hdf5
