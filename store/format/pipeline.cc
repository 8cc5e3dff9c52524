#include "store/format/pipeline.h"

#include <simdjson.h>

#include <set>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/region.h"

namespace tensord {
namespace {

namespace json = simdjson::ondemand;

constexpr std::size_t kMaxIndexBytes = 1 << 20;
constexpr std::size_t kMaxComponents = 256;

/// One component's folder, as its own reader sees it.
class Subfolder final : public Siblings {
 public:
  Subfolder(Siblings& outer, std::string name) : outer_(outer), name_(std::move(name)) {}

  Input open(const std::string& name) override { return named(outer_.open(path_of(name)), name); }

  void open_each(std::span<const std::string> names, const ReadSibling& read) override {
    Names paths;
    for (const std::string& name : names) paths.push_back(path_of(name));
    outer_.open_each(paths,
                     [&](const Input& input, std::size_t i) { read(named(input, names[i]), i); });
  }

  QuantisationSettings quantisation(const std::string& /*subfolder*/) override {
    return outer_.quantisation(name_);
  }

  Component component(const std::string& /*subfolder*/) override {
    fail(ErrorCode::bad_checkpoint, "it is a pipeline inside another. Open it by itself.");
  }

  std::vector<Bytes> opened() const override { return outer_.opened(); }

 private:
  std::string path_of(const std::string& name) const { return name_ + "/" + name; }

  static Input named(Input input, const std::string& name) {
    input.name = name;
    return input;
  }

  Siblings& outer_;
  const std::string name_;
};

/// A component is a list that starts with its library and its class. Null ones are switched off.
bool is_component(json::value value) {
  // This also passes over Infinity and NaN, which Python writes and JSON lacks.
  json::array items;
  if (value.get_array().get(items) != simdjson::SUCCESS) return false;
  int words = 0;
  for (json::value item : items) {
    if (item.get_string().error() != simdjson::SUCCESS || ++words == 2) break;
  }
  return words == 2;
}

std::set<std::string> components_in(const Region& file) try {
  check_limit(file.size(), kMaxIndexBytes, "bytes in a pipeline's index");
  const simdjson::padded_string text(trim(file.text(0, file.size())));
  json::parser parser;
  json::document document = parser.iterate(text);
  std::set<std::string> names;
  for (json::field field : document.get_object()) {
    const std::string name(field.unescaped_key().value());
    if (name.starts_with('_') || !is_component(field.value())) continue;
    if (name.empty() || name.find_first_of("./") != std::string::npos) {
      fail(ErrorCode::bad_checkpoint, "{} is no name for a component", quote(name));
    }
    names.insert(name);
    check_limit(names.size(), kMaxComponents, "components");
  }
  return names;
} catch (const simdjson::simdjson_error& error) {
  fail(ErrorCode::bad_checkpoint, "the pipeline's index is malformed ({})", error.what());
}

void add_component(const std::string& name, Siblings& siblings, Contents& all) try {
  const auto [main_file, absence] = siblings.component(name);
  if (!absence.empty()) all.skipped.push_back({name, "it is a component, but " + absence});
  if (main_file.empty()) return;
  Subfolder folder(siblings, name);
  Contents model = read_model(folder.open(main_file), folder);
  model.nest_in(name);
  all.append(std::move(model));
} catch (const Error& error) {
  fail(error.code(), "the component {}: {}", quote(name), error.what());
}

}  // namespace

Contents read_pipeline(const Input& input, Siblings& siblings) {
  Contents all;
  for (const std::string& name : components_in(Region(input))) add_component(name, siblings, all);
  all.format = {};
  return all;
}

}  // namespace tensord
