#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tensord {

/// What a config.json says of how its model is quantised.
struct QuantisationSettings {
  QuantisationSettings() = default;
  /// Finds quantization_config, at the top or in text_config. It does not throw for a bad file.
  explicit QuantisationSettings(std::string_view config);

  /// That object with no white space, or empty if there is none.
  std::string text;
  /// In lower case.
  std::string method;
  /// Why no weight of this model can be decoded, if that is so.
  std::string obstacle;
  /// Whether GPTQ's zeros are stored less one.
  bool has_lowered_zeros = false;
  /// Every size that it names. A tensor's shapes say which applies to it.
  std::vector<std::int64_t> bits;
  std::vector<std::int64_t> block_rows;
  std::vector<std::int64_t> block_columns;
};

}  // namespace tensord
