#pragma once

#include "store/format/hdf5/program/handle.h"
#include "tensord/dtype.h"

namespace tensord::hdf5 {

/// How a dataset's elements are served.
struct Element {
  DType dtype = DType::f32;
  bool big_endian = false;
  /// Whether libhdf5 has to convert them, as it does an integer of 12 bits.
  bool is_converted = false;
  /// The type to read them as.
  Handle type{};
  /// If each is an array, its dimensions, which follow those of the dataset.
  Shape inner{};
};

/// Throws, with a reason for `skipped`, if the elements are not numbers of a dtype that is served.
Element element_of(hid_t dataset);

}  // namespace tensord::hdf5
