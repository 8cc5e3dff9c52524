#pragma once

namespace tensord::hdf5 {

/// Teaches libhdf5 to read what h5py writes for compression="lzf".
void register_lzf_filter();

}  // namespace tensord::hdf5
