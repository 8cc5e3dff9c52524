// Python's pickle, protocols 1 to 5, read as data. Where Python would import a name or call it,
// this records the name and the arguments.
#pragma once

#include <cstdint>
#include <memory>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "store/format/cursor.h"
#include "store/format/region.h"

namespace tensord::pickle {

/// What all the pickles of one file may cost together.
struct Budget {
  Allowance opcodes{20'000'000, "pickle opcodes"};
  Allowance memory{128 << 20, "bytes of pickled objects"};
  Allowance inflated{64 << 20, "bytes of compressed pickle"};
  Allowance steps{10'000'000, "paths through its pickled objects"};
  Allowance listing{64 << 20, "bytes of names and shapes"};
};

struct Object;

/// A scalar, or a reference into a Pickle, which must outlive it.
class Value {
 public:
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    real,
    /// An integer past 64 bits, or anything else that can matter to no tensor.
    opaque,
    text,
    /// Also Python 2's strings.
    bytes,
    /// A class or a function: its module and its name, as items.
    global,
    tuple,
    /// A reference to something outside the pickle: a tuple's items, or none.
    persistent,
    object,
  };

  Value() = default;
  explicit Value(Kind kind, std::int64_t integer = 0) : kind_(kind), integer_(integer) {}
  explicit Value(double real) : kind_(Kind::real), real_(real) {}
  Value(Kind kind, std::string_view text) : kind_(kind), size_(text.size()), text_(text.data()) {}
  Value(Kind kind, std::span<const Value> items)
      : kind_(kind), size_(items.size()), items_(items.data()) {}
  explicit Value(Object& object) : kind_(Kind::object), object_(&object) {}

  Kind kind() const { return kind_; }
  bool is_text() const { return kind_ == Kind::text || kind_ == Kind::bytes; }

  /// These two throw if the value is of another kind. A bool is an integer, and that is a real.
  std::int64_t integer() const;
  double real() const;

  /// These are empty, or null, if the value is of another kind.
  std::string_view text() const { return is_text() ? std::string_view(text_, size_) : ""; }
  /// Of a tuple or a list.
  std::span<const Value> items() const;
  Object* object() const { return kind_ == Kind::object ? object_ : nullptr; }
  std::string_view module() const { return kind_ == Kind::global ? items_[0].text() : ""; }
  std::string_view name() const { return kind_ == Kind::global ? items_[1].text() : ""; }

  /// items()[index], or None.
  Value operator[](std::size_t index) const;
  /// What a dict has under the text `key`, or None.
  Value find(std::string_view key) const;

 private:
  Kind kind_ : 8 = Kind::none;
  std::uint64_t size_ : 56 = 0;
  union {
    std::int64_t integer_ = 0;
    double real_;
    const char* text_;
    const Value* items_;
    Object* object_;
  };
};

/// A list, a set, a dict, or the result of a call, which may be used as any of them.
struct Object {
  /// Counts from zero within a pickle.
  std::size_t number;
  std::pmr::vector<Value> items;
  /// Keys and values in turn.
  std::pmr::vector<Value> pairs;
  Value callable{};
  Value arguments{};
  Value state{};
};

/// The objects of one pickle. They may form cycles.
class Pickle {
 public:
  /// Reads the pickle at the start of `source`.
  Pickle(Region source, Budget& budget);
  ~Pickle();

  const Region& source() const { return source_; }
  Value root() const { return root_; }
  /// The number of bytes that it takes up.
  std::uint64_t length() const { return length_; }
  /// By number, whether or not the root leads to them.
  std::span<Object* const> objects() const { return objects_; }
  std::span<const Value> persistent_ids() const { return persistent_ids_; }

  /// Where the characters of one of its texts lie.
  Region region_of(Value text) const;

 private:
  class Arena;
  class Machine;

  Region source_;
  std::string inflated_;
  Bytes bytes_;
  std::unique_ptr<std::pmr::memory_resource> arena_;
  std::pmr::vector<Value> persistent_ids_;
  std::pmr::vector<Object*> objects_;
  Value root_;
  std::uint64_t length_ = 0;
};

}  // namespace tensord::pickle
