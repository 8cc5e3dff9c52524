// Finds the tensors in a pickle by walking its objects, and names each by the path that leads to
// it.
//
// An object that two paths lead to is listed under both, as state_dict() lists a tied module. But
// one that holds no tensor, or that is part of a cycle, is entered only once, because a graph with
// cycles has too many paths to list.
//
// Nothing is left out: every object and storage is reached by a path, belongs to an entry, or is
// listed at the end as detached, as a dict's key or a closure's variable is.
#include "store/format/pytorch/walk.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "store/base/fail.h"

namespace tensord::pickle {
namespace {

using Kind = Value::Kind;

constexpr int kMaxDepth = 256;

/// Calls that give their first argument, or a container with just its items.
constexpr auto kTransparent = std::to_array<std::string_view>(
    {"_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_numpy",
     "_rebuild_device_tensor_from_cpu_tensor", "_rebuild_xla_tensor", "Parameter",
     "restore_type_tag", "build_tensorlist", "set", "frozenset", "deque", "list", "tuple",
     "bytearray"});

bool is_transparent(std::string_view function) {
  return std::ranges::find(kTransparent, function) != kTransparent.end();
}

bool is_mapping(std::string_view function) {
  return function == "Counter" || function == "OrderedDict" || function == "dict";
}

/// Whether it makes one of Python's own containers, or bytes.
bool is_plain(std::string_view function) {
  return is_transparent(function) || is_mapping(function) || function == "encode";
}

/// The attributes of a torch.nn.Module that state_dict() leaves out of a name.
bool is_module_table(std::string_view key) {
  return key == "_parameters" || key == "_buffers" || key == "_modules";
}

/// Binary data this long may be a tensor. In plain containers that is anything longer than a
/// digest, and in an object of some class, anything longer than a datetime.
constexpr std::size_t kLeastLooseBytes = 65;
constexpr std::size_t kLeastHeldBytes = 11;

/// Whether `data` is no text, and at least `least` bytes. Encoded, a byte past ASCII takes two.
bool is_binary(std::string_view data, std::size_t least, bool is_encoded) {
  const std::string_view head = data.substr(0, 256);
  const auto pairs = std::ranges::count_if(head, [](unsigned char c) { return c >= 0xc0; });
  return head.size() - (is_encoded ? pairs : 0) >= least &&
         std::ranges::any_of(head, [](unsigned char c) { return c < '\t' || c > '~'; });
}

/// Whether it is a NumPy scalar, or Python code as dill or cloudpickle saves it.
bool is_scalar_or_code(const Object& call) {
  const Object* type = call.callable.object();
  return call.callable.name() == "scalar" || call.callable.name() == "_create_code" ||
         (type != nullptr && type->arguments[0].text() == "CodeType");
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
  Walk(const Pickle& pickle, const Storages& storages, Budget& budget, Contents& contents)
      : pickle_(pickle),
        storages_(storages),
        budget_(budget),
        contents_(contents),
        marks_(pickle.objects().size()) {}

  void list(const Named& root) {
    root.name.empty() ? visit(root.value) : child({Value(Kind::text, root.name), 0}, root.value);
  }

  /// Lists what no root has led to.
  void sweep() {
    is_sweeping_ = true;
    path_.push_back({Value(Kind::text, "<detached>"), 0});
    std::size_t count = 0;
    for (Object* object : pickle_.objects()) {
      if (marks_[object->number] != Mark::unseen) continue;
      const std::size_t before = found();
      child({Value(Kind::opaque), count}, Value(*object));
      count += found() > before;
    }
    for (const std::string_view key : storages_.keys) {
      if (reached_.contains(key)) continue;
      path_.push_back({Value(Kind::opaque), count++});
      skip("it is a storage that no tensor uses");
      path_.pop_back();
    }
  }

 private:
  /// What is `listed` may be listed again under another name, and what is `closed` may not.
  enum class Mark : std::uint8_t { unseen, listed, on_path, closed };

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

  void visit(Value value) {
    budget_.steps.spend();
    if (value.kind() == Kind::bytes) return bytes(value.text(), /*is_encoded=*/false);
    if (value.kind() < Kind::tuple) return;
    const Object* object = value.object();
    if (is_sweeping_ && object != nullptr && marks_[object->number] != Mark::unseen) return;
    check_limit(++depth_, kMaxDepth, "levels of nested objects");
    if (is_tensor(value)) {
      tensor(value);
    } else if (value.kind() == Kind::tuple) {
      items(value.items());
    } else if (object != nullptr) {
      enter(*object);
    } else if (value[0].text() != "module") {  // A class's source, in the legacy stream.
      skip("it refers to data outside the pickle, which only its writer can find");
    }
    --depth_;
  }

  /// Returns whether this is the first that is seen of `object`.
  bool see(const Object& object) {
    if (marks_[object.number] != Mark::unseen) return false;
    marks_[object.number] = Mark::listed;
    return true;
  }

  /// Marks all that `value` leads to as accounted for, so that it is not listed as detached.
  void cover(Value value) {
    budget_.steps.spend();
    if (value.kind() < Kind::tuple) return;
    if (const auto storage = StorageId::parse(value)) {
      reached_.insert(storage->key);
      return;
    }
    const Object* object = value.object();
    if (object != nullptr && !see(*object)) return;
    check_limit(++depth_, kMaxDepth, "levels of nested objects");
    for (const Value& item : value.items()) cover(item);
    if (object != nullptr) cover_call(*object);
    --depth_;
  }

  void cover_call(const Object& call) {
    for (const Value& item : call.pairs) cover(item);
    cover(call.arguments);
    cover(call.state);
  }

  void skip(std::string_view reason) {
    contents_.skipped.push_back({name(), std::string(reason)});
    budget_.listing.spend(contents_.skipped.back().name.size() + 2 * sizeof(Entry));
  }

  void bytes(std::string_view data, bool is_encoded) {
    if (is_binary(data, classes_ > 0 ? kLeastHeldBytes : kLeastLooseBytes, is_encoded)) {
      skip("it is binary data with no dtype or shape. If it holds tensors, save them as tensors.");
    }
  }

  void tensor(Value value) {
    const Object* object = value.object();
    if (object != nullptr) see(*object);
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
    // Skipping an entry throws an exception, which is slow, so it uses more of the budget.
    if (!served) budget_.steps.spend(150);
    object != nullptr ? cover_call(*object) : cover(value);
  }

  /// A call of (function, ...) that calls the function in its turn, as `inner` describes.
  void forwarded(Object inner) {
    if (is_tensor(Value(inner))) {
      tensor(Value(inner));
      built_.erase(&inner);
    } else {
      visit(inner.arguments);
      visit(inner.state);
    }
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
    if (mark > Mark::listed) return;
    mark = Mark::on_path;
    const std::size_t found_before = found();
    const std::size_t cycles_before = cycles_;
    const bool has_class =
        object.callable.kind() != Kind::none && !is_plain(object.callable.name());
    classes_ += has_class;
    arguments(object);
    items(object.items);
    pairs(object.pairs, false);
    state(object.state);
    classes_ -= has_class;
    mark = found() > found_before && cycles_ == cycles_before ? Mark::listed : Mark::closed;
  }

  void arguments(const Object& call) {
    const std::string_view function = call.callable.name();
    const Value arguments = call.arguments;
    if (is_transparent(function)) {
      visit(arguments[0]);
      if (function == "_rebuild_parameter_with_state") state(arguments[3]);
    } else if (function.starts_with("_rebuild_from_type")) {  // (function, type, arguments, state)
      forwarded({call.number, {}, {}, arguments[0], arguments[2]});
      state(arguments[3]);
    } else if (arguments[0].name() == "_reconstruct") {
      // dill and JAX: (NumPy's function, its arguments, the array's state, attributes)
      forwarded({call.number, {}, {}, arguments[0], arguments[1], arguments[2]});
      state(arguments[3]);
    } else if (function == "encode") {  // Bytes, before protocol 3.
      bytes(arguments[0].text(), /*is_encoded=*/true);
    } else if (is_scalar_or_code(call)) {
      cover(arguments);
    } else if (function == "_reconstructor") {  // (class, base class, the base's value)
      visit(arguments[2]);
    } else if (function == "OrderedDict" && !arguments[0].items().empty()) {  // Python 2's form.
      const Value pairs = arguments[0];
      for (const Value& pair : pairs.items()) child({pair[0], 0}, pair[1]);
    } else if (is_mapping(function)) {
      visit(arguments[0]);
    } else {
      items(arguments.items());
    }
  }

  void state(Value state) {
    const Object* attributes = state.object();
    if (attributes != nullptr && state.find("_modules").kind() == Kind::object) {
      see(*attributes);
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
  /// The keys of the storages that an entry accounts for.
  std::unordered_set<std::string_view> reached_;
  bool is_sweeping_ = false;
  /// How many objects on the path are of some class, and no plain containers.
  int classes_ = 0;
  std::size_t cycles_ = 0;
  int depth_ = 0;
};

}  // namespace

void list_tensors(const Pickle& pickle, const std::vector<Named>& roots, const Storages& storages,
                  Budget& budget, Contents& contents) {
  Walk walk(pickle, storages, budget, contents);
  for (const Named& root : roots) walk.list(root);
  walk.sweep();
}

}  // namespace tensord::pickle
