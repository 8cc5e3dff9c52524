// An object that two paths lead to is listed under both, as state_dict() lists a tied module. But
// one that holds no tensor, or that leads back to where it was reached from, is entered only once:
// the paths through a graph with cycles are too many to list.
#include "store/format/pytorch/walk.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "store/tensor/fail.h"

namespace tensord::pickle {
namespace {

using Kind = Value::Kind;

constexpr int kMaxDepth = 256;

/// Calls that give their first argument, or a container with just its items.
constexpr auto kTransparent = std::to_array<std::string_view>(
    {"_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_numpy",
     "_rebuild_device_tensor_from_cpu_tensor", "_rebuild_xla_tensor", "Parameter",
     "restore_type_tag", "build_tensorlist", "set", "frozenset", "deque", "list", "tuple"});

/// The attributes of a torch.nn.Module that state_dict() leaves out of a name.
bool is_module_table(std::string_view key) {
  return key == "_parameters" || key == "_buffers" || key == "_modules";
}

/// Python's str(), for the keys that have a plain one.
std::optional<std::string> key_text(Value key) {
  switch (key.kind()) {
    case Kind::text:
    case Kind::bytes: return std::string(key.text().substr(0, kMaxNameBytes + 1));
    case Kind::integer: return std::to_string(key.integer());
    case Kind::boolean: return key.integer() != 0 ? "True" : "False";
    case Kind::none: return "None";
    case Kind::real: {
      const std::string text = fmt::format("{}", key.real());
      return text.find_first_of(".ein") == std::string::npos ? text + ".0" : text;
    }
    default: return std::nullopt;
  }
}

class Walk {
 public:
  Walk(const Pickle& pickle, const std::string& prefix, const Storages& storages, Budget& budget,
       Contents& contents)
      : pickle_(pickle),
        storages_(storages),
        budget_(budget),
        contents_(contents),
        marks_(pickle.object_count()) {
    if (!prefix.empty()) path_.push_back({Value(Kind::text, prefix), 0});
  }

  void visit(Value value) {
    budget_.steps.spend();
    if (value.kind() < Kind::tuple) return;
    check_limit(++depth_, kMaxDepth, "levels of nested objects");
    if (is_tensor(value)) {
      tensor(value);
    } else if (value.kind() == Kind::tuple) {
      items(value.items());
    } else if (const Object* object = value.object()) {
      enter(*object);
    }
    --depth_;
  }

 private:
  enum class Mark : std::uint8_t { open, on_path, closed };

  /// A key that has no plain text, such as an object, goes by its position.
  struct Step {
    Value key;
    std::size_t position;
  };

  std::size_t found() const { return contents_.entries.size() + contents_.skipped.size(); }

  std::string name() const {
    std::string name;
    for (const Step& step : path_) {
      if (&step != path_.data()) name += '.';
      name += key_text(step.key).value_or(std::to_string(step.position));
      check_limit(name.size(), kMaxNameBytes, "bytes in a name");
    }
    return path_.empty() ? std::string(kBareTensorName) : name;
  }

  void tensor(Value value) {
    const Object* object = value.object();
    if (object != nullptr && enter_object_array(*object)) return;
    std::string name = this->name();
    // Twice the entry, because a growing vector has two copies.
    budget_.listing.spend(name.size() + 2 * sizeof(Entry));
    const bool served = skip_on_failure(contents_, name, [&] {
      const auto known = built_.find(object);
      Entry entry = known != built_.end() ? contents_.entries[known->second]
                                          : rebuild(value, pickle_, storages_, budget_);
      budget_.listing.spend(2 * entry.shape.size() * sizeof(std::int64_t));
      entry.name = name;
      if (object != nullptr && (entry.affine || entry.unpacker)) {
        built_.emplace(object, contents_.entries.size());
      }
      contents_.entries.push_back(std::move(entry));
    });
    // Failing is slow, so it counts for more.
    if (!served) budget_.steps.spend(150);
  }

  /// A NumPy array of objects has a list of them in place of its data.
  bool enter_object_array(const Object& array) {
    const Value list = array.state[4];
    if (array.callable.name() != "_reconstruct" || list.items().empty()) return false;
    const std::size_t before = found();
    visit(array.state[1].items().empty() ? list[0] : list);
    return found() > before;
  }

  void enter(const Object& object) {
    Mark& mark = marks_[object.number];
    cycles_ += mark == Mark::on_path;
    if (mark != Mark::open) return;
    mark = Mark::on_path;
    const std::size_t found_before = found();
    const std::size_t cycles_before = cycles_;
    arguments(object);
    items(object.items);
    pairs(object.pairs, false);
    state(object.state);
    mark = found() > found_before && cycles_ == cycles_before ? Mark::open : Mark::closed;
  }

  void arguments(const Object& call) {
    const std::string_view function = call.callable.name();
    const Value arguments = call.arguments;
    if (std::ranges::find(kTransparent, function) != kTransparent.end()) {
      visit(arguments[0]);
      if (function == "_rebuild_parameter_with_state") state(arguments[3]);
    } else if (function.starts_with("_rebuild_from_type")) {  // (function, type, arguments, state)
      Object inner{0, {}, {}, arguments[0], arguments[2]};
      if (is_tensor(Value(inner))) {
        tensor(Value(inner));
        built_.erase(&inner);
      } else {
        visit(arguments[2]);
      }
      state(arguments[3]);
    } else if (function == "_reconstructor") {  // (class, base class, the base's value)
      visit(arguments[2]);
    } else if (function == "OrderedDict" && !arguments[0].items().empty()) {  // Python 2's form.
      const Value pairs = arguments[0];
      for (const Value& pair : pairs.items()) child({pair[0], 0}, pair[1]);
    } else if (function == "Counter" || function == "OrderedDict" || function == "dict") {
      visit(arguments[0]);
    } else {
      items(arguments.items());
    }
  }

  void state(Value state) {
    const Object* attributes = state.object();
    if (attributes != nullptr && state.find("_modules").kind() == Kind::object) {
      return pairs(attributes->pairs, true);
    }
    // A class with __slots__ has (its __dict__ or None, its slots).
    const auto is_dict = [](Value v) { return v.object() && !v.object()->pairs.empty(); };
    if (state.kind() == Kind::tuple && state.items().size() == 2 && is_dict(state[1]) &&
        (state[0].kind() == Kind::none || is_dict(state[0]))) {
      visit(state[0]);
      return visit(state[1]);
    }
    visit(state);
  }

  void items(std::span<const Value> items) {
    for (std::size_t i = 0; i < items.size(); ++i) child({Value(Kind::opaque), i}, items[i]);
  }

  void pairs(std::span<const Value> pairs, bool is_module) {
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      const bool is_hidden = is_module && is_module_table(pairs[i].text());
      is_hidden ? visit(pairs[i + 1]) : child({pairs[i], i / 2}, pairs[i + 1]);
    }
  }

  void child(Step step, Value value) {
    path_.push_back(step);
    visit(value);
    path_.pop_back();
  }

  const Pickle& pickle_;
  const Storages& storages_;
  Budget& budget_;
  Contents& contents_;
  std::vector<Mark> marks_;
  std::vector<Step> path_;
  /// The entries that must be copied, not rebuilt, for the index to see that they are aliases.
  std::unordered_map<const Object*, std::size_t> built_;
  std::size_t cycles_ = 0;
  int depth_ = 0;
};

}  // namespace

void list_tensors(const Pickle& pickle, Value value, const std::string& prefix,
                  const Storages& storages, Budget& budget, Contents& contents) {
  Walk(pickle, prefix, storages, budget, contents).visit(value);
}

}  // namespace tensord::pickle
