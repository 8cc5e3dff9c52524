#include "store/format/hdf5/program/element.h"

#include <algorithm>
#include <array>
#include <bit>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/hdf5/program/file.h"

namespace tensord::hdf5 {
namespace {

using enum DType;

[[noreturn]] void refuse(std::string_view what) {
  fail(ErrorCode::unsupported, "it holds {}", what);
}

Element as_stored(DType dtype, hid_t type) {
  return {dtype, H5Tget_order(type) == H5T_ORDER_BE, false, Handle(H5Tcopy(type))};
}

Element converted(DType dtype, hid_t native) {
  return {dtype, false, true, Handle(H5Tcopy(native))};
}

/// Whether it uses all of its bits, in one of the two usual byte orders.
bool is_plain(hid_t type) {
  return H5Tget_precision(type) == 8 * H5Tget_size(type) && H5Tget_order(type) != H5T_ORDER_VAX;
}

std::string member_name(hid_t type, unsigned member) {
  const std::unique_ptr<char, decltype(&H5free_memory)> name(H5Tget_member_name(type, member),
                                                             H5free_memory);
  return name ? lower_case(name.get()) : "";
}

Element integer(hid_t type) {
  const std::size_t size = H5Tget_size(type);
  if (size == 0 || size > 8) refuse("integers of more than 64 bits");
  const bool is_bits = H5Tget_class(type) == H5T_BITFIELD;
  const bool is_signed = !is_bits && H5Tget_sign(type) == H5T_SGN_2;
  const int width = std::bit_width(size - 1);
  const DType dtype = is_signed ? std::array{i8, i16, i32, i64}[width]  //
                                : std::array{u8, u16, u32, u64}[width];
  if (std::has_single_bit(size) && is_plain(type)) return as_stored(dtype, type);
  Element element = converted(dtype, is_bits     ? H5T_STD_B8LE
                                     : is_signed ? H5T_STD_I8LE
                                                 : H5T_STD_U8LE);
  checked(H5Tset_precision(element.type, 8 << width));
  return element;
}

Element floating(hid_t type) {
  struct Format {
    DType dtype;
    std::size_t exponent_bits;
    std::size_t mantissa_bits;
  };
  constexpr auto kFormats = std::to_array<Format>(
      {{f32, 8, 23}, {f64, 11, 52}, {f16, 5, 10}, {bf16, 8, 7}, {f8_e5m2, 5, 2}, {f8_e4m3, 4, 3}});
  std::size_t sign_at = 0, exponent_at = 0, exponent_bits = 0, mantissa_at = 0, mantissa_bits = 0;
  checked(
      H5Tget_fields(type, &sign_at, &exponent_at, &exponent_bits, &mantissa_at, &mantissa_bits));
  if (exponent_bits == 0 || exponent_bits > 11 || mantissa_bits > 52) {
    refuse("floats that are wider than f64");
  }
  const bool is_ieee = is_plain(type) && mantissa_at == 0 && exponent_at == mantissa_bits &&
                       sign_at == exponent_at + exponent_bits &&
                       sign_at + 1 == H5Tget_precision(type) &&
                       H5Tget_ebias(type) == (std::size_t{1} << (exponent_bits - 1)) - 1 &&
                       H5Tget_norm(type) == H5T_NORM_IMPLIED;
  for (const Format& format : kFormats) {
    if (is_ieee && format.exponent_bits == exponent_bits && format.mantissa_bits == mantissa_bits) {
      return as_stored(format.dtype, type);
    }
  }
  return exponent_bits < 8 && mantissa_bits <= 23 ? converted(f32, H5T_IEEE_F32LE)
                                                  : converted(f64, H5T_IEEE_F64LE);
}

/// `type` is two of `part_type`, with nothing between them.
Element complex(hid_t type, hid_t part_type) {
  Element element = floating(part_type);
  if (element.is_converted ||
      (element.dtype != f16 && element.dtype != f32 && element.dtype != f64)) {
    refuse("complex numbers of an unusual float");
  }
  element.dtype = element.dtype == f16 ? c32 : element.dtype == f32 ? c64 : c128;
  element.type = Handle(H5Tcopy(type));
  return element;
}

/// h5py writes a complex number as the fields r and i, and MATLAB as real and imag.
Element compound(hid_t type) {
  if (H5Tget_nmembers(type) == 2 && H5Tget_member_class(type, 0) == H5T_FLOAT) {
    const Handle real(H5Tget_member_type(type, 0));
    const Handle imaginary(H5Tget_member_type(type, 1));
    const std::string names = member_name(type, 0) + " " + member_name(type, 1);
    if ((names == "r i" || names == "real imag") && H5Tequal(real, imaginary) > 0 &&
        H5Tget_member_offset(type, 0) == 0 && H5Tget_size(type) == 2 * H5Tget_size(real)) {
      return complex(type, real);
    }
  }
  refuse("compound records");
}

/// h5py writes a bool as the enumeration of FALSE and TRUE.
Element enumeration(hid_t type) {
  Element element = integer(Handle(H5Tget_super(type)));
  if (element.is_converted) return element;
  if (H5Tget_size(type) == 1 && H5Tget_nmembers(type) == 2 && member_name(type, 0) == "false" &&
      member_name(type, 1) == "true") {
    element.dtype = boolean;
  }
  element.type = Handle(H5Tcopy(type));
  return element;
}

/// Keras writes a dtype that NumPy lacks as opaque bytes, and names it in an attribute.
Element opaque(hid_t type, hid_t dataset) {
  if (H5Tget_size(type) != 2 || text_attribute(dataset, "dtype") != "bfloat16") {
    refuse("opaque bytes");
  }
  return {bf16, false, false, Handle(H5Tcopy(type))};
}

Element describe(hid_t type, hid_t dataset);

Element array(hid_t type, hid_t dataset) {
  std::array<hsize_t, H5S_MAX_RANK> sizes{};
  const int rank = checked(H5Tget_array_ndims(type));
  if (rank > H5S_MAX_RANK) refuse("arrays of too many dimensions");
  checked(H5Tget_array_dims2(type, sizes.data()));
  Element element = describe(Handle(H5Tget_super(type)), dataset);
  element.type = Handle(H5Tarray_create2(element.type, rank, sizes.data()));
  element.inner.insert(element.inner.begin(), sizes.begin(), sizes.begin() + rank);
  return element;
}

Element describe(hid_t type, hid_t dataset) {
  switch (H5Tget_class(type)) {
    case H5T_INTEGER:
    case H5T_BITFIELD: return integer(type);
    case H5T_FLOAT: return floating(type);
    case H5T_ENUM: return enumeration(type);
    case H5T_COMPOUND: return compound(type);
    case H5T_OPAQUE: return opaque(type, dataset);
    case H5T_ARRAY: return array(type, dataset);
#if H5_VERSION_GE(2, 0, 0)
    case H5T_COMPLEX: return complex(type, Handle(H5Tget_super(type)));
#endif
    case H5T_STRING: refuse("strings");
    case H5T_VLEN: refuse("sequences of varying length");
    case H5T_REFERENCE: refuse("references");
    default: refuse("no numbers");
  }
}

}  // namespace

Element element_of(hid_t dataset) { return describe(Handle(H5Dget_type(dataset)), dataset); }

}  // namespace tensord::hdf5
