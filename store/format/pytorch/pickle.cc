#include "store/format/pytorch/pickle.h"

#include <algorithm>
#include <charconv>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord::pickle {
namespace {

using Kind = Value::Kind;

constexpr int kHighestProtocol = 5;
constexpr std::size_t kMaxLineBytes = 4096;

/// Named as in Python's pickletools.
enum class Op : std::uint8_t {
  // clang-format off
  MARK = '(', STOP = '.', POP = '0', POP_MARK = '1', DUP = '2', PROTO = 0x80, FRAME = 0x95,
  NONE = 'N', NEWTRUE = 0x88, NEWFALSE = 0x89, BINFLOAT = 'G',
  INT = 'I', LONG = 'L', BININT = 'J', BININT1 = 'K', BININT2 = 'M', LONG1 = 0x8a, LONG4 = 0x8b,
  SHORT_BINUNICODE = 0x8c, BINUNICODE = 'X', BINUNICODE8 = 0x8d,
  SHORT_BINSTRING = 'U', BINSTRING = 'T', SHORT_BINBYTES = 'C', BINBYTES = 'B', BINBYTES8 = 0x8e,
  BYTEARRAY8 = 0x96, NEXT_BUFFER = 0x97, READONLY_BUFFER = 0x98,
  EMPTY_TUPLE = ')', TUPLE = 't', TUPLE1 = 0x85, TUPLE2 = 0x86, TUPLE3 = 0x87,
  EMPTY_LIST = ']', LIST = 'l', APPEND = 'a', APPENDS = 'e',
  EMPTY_DICT = '}', DICT = 'd', SETITEM = 's', SETITEMS = 'u',
  EMPTY_SET = 0x8f, ADDITEMS = 0x90, FROZENSET = 0x91,
  BINGET = 'h', LONG_BINGET = 'j', BINPUT = 'q', LONG_BINPUT = 'r', MEMOIZE = 0x94,
  GLOBAL = 'c', STACK_GLOBAL = 0x93, EXT1 = 0x82, EXT2 = 0x83, EXT4 = 0x84, BINPERSID = 'Q',
  REDUCE = 'R', NEWOBJ = 0x81, NEWOBJ_EX = 0x92, INST = 'i', OBJ = 'o', BUILD = 'b',
  // clang-format on
};

Value from_decimal(std::string_view digits) {
  // Before protocol 2, these are False and True.
  if (digits == "00" || digits == "01") return Value(Kind::boolean, digits == "01");
  std::int64_t value = 0;
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return result.ec == std::errc() ? Value(Kind::integer, value) : Value(Kind::opaque);
}

Value from_twos_complement(std::string_view bytes) {
  if (bytes.size() > sizeof(std::int64_t)) return Value(Kind::opaque);
  std::int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
  bytes.copy(reinterpret_cast<char*>(&value), bytes.size());
  return Value(Kind::integer, value);
}

}  // namespace

std::int64_t Value::integer() const {
  if (kind_ != Kind::integer && kind_ != Kind::boolean) {
    fail(ErrorCode::bad_checkpoint, "the pickle has something else where a number belongs");
  }
  return integer_;
}

double Value::real() const { return kind_ == Kind::real ? real_ : static_cast<double>(integer()); }

std::span<const Value> Value::items() const {
  if (kind_ == Kind::tuple || kind_ == Kind::persistent) return {items_, size_};
  return kind_ == Kind::object ? object_->items : std::span<const Value>();
}

Value Value::operator[](std::size_t index) const {
  return index < items().size() ? items()[index] : Value();
}

Value Value::find(std::string_view key) const {
  // The keys that matter come early, and a bound keeps a huge dict from being searched often.
  constexpr std::size_t kSearched = 256;
  if (kind_ != Kind::object) return {};
  for (std::size_t i = 0; i < std::min(object_->pairs.size(), 2 * kSearched); i += 2) {
    if (object_->pairs[i].text() == key) return object_->pairs[i + 1];
  }
  return {};
}

/// Allocates all the objects of a pickle, charges them to the budget, and frees them all at once.
/// No destructor runs, so cycles cannot leak and deep nesting cannot overflow the stack.
class Pickle::Arena : public std::pmr::monotonic_buffer_resource {
 public:
  explicit Arena(Allowance& allowance) : allowance_(allowance) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    allowance_.spend(bytes);
    return monotonic_buffer_resource::do_allocate(bytes, alignment);
  }

  Allowance& allowance_;
};

class Pickle::Machine {
 public:
  explicit Machine(Pickle& pickle)
      : pickle_(pickle), in_(pickle.bytes_, "the pickle", pickle.source_.ends_file()) {}

  void run(Allowance& opcodes) {
    for (Op op; (op = in_.read<Op>()) != Op::STOP; opcodes.spend()) step(op);
    pickle_.root_ = pop();
    pickle_.length_ = in_.position();
  }

 private:
  using Values = std::pmr::vector<Value>;

  [[noreturn]] void malformed(std::string_view cause) const {
    fail(ErrorCode::bad_checkpoint, "the pickle is damaged at byte {}: {}",
         with_commas(in_.position()), cause);
  }

  std::string_view line() {
    const std::string_view ahead = as_text(in_.rest()).substr(0, kMaxLineBytes);
    const std::size_t length = std::min(ahead.find('\n'), ahead.size());
    if (length == kMaxLineBytes) malformed("a line has no end");
    in_.take(length + 1);
    return ahead.substr(0, length);
  }

  void push(Value value) { stack_.push_back(value); }

  /// Where the top `count` values start. They must lie above the last mark.
  std::size_t top(std::size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) {
      malformed("an opcode lacks its operands");
    }
    return stack_.size() - count;
  }

  Value pop() {
    const Value value = stack_[top(1)];
    stack_.pop_back();
    return value;
  }

  std::size_t pop_mark() {
    if (marks_.empty()) malformed("a mark is missing");
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return mark;
  }

  /// Replaces the values from `first` on with one that holds them.
  void pack(Kind kind, std::size_t first) {
    const std::size_t count = stack_.size() - first;
    Value* items = count == 0 ? nullptr : allocator_.allocate_object<Value>(count);
    std::uninitialized_copy_n(stack_.begin() + first, count, items);
    stack_.resize(first);
    push(Value(kind, std::span<const Value>(items, count)));
  }

  Object& new_object() {
    return *pickle_.objects_.emplace_back(allocator_.new_object<Object>(
        Object{pickle_.objects_.size(), Values(allocator_), Values(allocator_)}));
  }

  Object& object_below(std::size_t first) {
    Object* object = first == 0 ? nullptr : stack_[first - 1].object();
    if (object == nullptr) malformed("it adds to something that is no container");
    return *object;
  }

  /// Moves the values from `first` on to the items or the pairs of the object below them.
  void extend(Values Object::*member, std::size_t first) {
    if (member == &Object::pairs && (stack_.size() - first) % 2 != 0) {
      malformed("a key has no value");
    }
    Values& values = object_below(first).*member;
    values.insert(values.end(), stack_.begin() + first, stack_.end());
    stack_.resize(first);
  }

  void collect(Values Object::*member, std::size_t first) {
    stack_.insert(stack_.begin() + first, Value(new_object()));
    extend(member, first + 1);
  }

  void global() {
    push(Value(Kind::text, line()));
    push(Value(Kind::text, line()));
    pack(Kind::global, top(2));
  }

  /// Takes a callable and its arguments.
  void call() {
    Object& object = new_object();
    object.arguments = pop();
    object.callable = pop();
    push(Value(object));
  }

  /// Takes a class and the loose arguments that follow it.
  void instantiate(std::size_t first) {
    if (first == stack_.size()) malformed("an instance has no class");
    pack(Kind::tuple, first + 1);
    call();
  }

  void persistent_id() {
    const Value id = pop();
    push(Value(Kind::persistent, id.kind() == Kind::tuple ? id.items() : std::span<const Value>()));
    pickle_.persistent_ids_.push_back(stack_.back());
  }

  void put(std::size_t index) {
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = stack_[top(1)];
  }

  void get(std::size_t index) {
    if (index >= memo_.size()) malformed("it refers to an object that it has not made");
    push(memo_[index]);
  }

  void step(Op op) {
    using enum Op;
    using std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t;
    switch (op) {
      case PROTO:
        if (const int protocol = in_.read<uint8_t>(); protocol > kHighestProtocol) {
          fail(ErrorCode::unsupported, "it uses pickle protocol {}, and 1 to 5 are read", protocol);
        }
        return;
      case FRAME: in_.take(sizeof(uint64_t)); return;
      case READONLY_BUFFER: return;
      case MARK: return marks_.push_back(stack_.size());
      case POP_MARK: return stack_.resize(pop_mark());
      case POP:
        return stack_.resize(!marks_.empty() && marks_.back() == stack_.size() ? pop_mark()
                                                                               : top(1));
      case DUP: return push(stack_[top(1)]);

      case NONE: return push(Value());
      case NEWTRUE:
      case NEWFALSE: return push(Value(Kind::boolean, op == NEWTRUE));
      case INT:
      case LONG: return push(from_decimal(line()));
      case BININT: return push(Value(Kind::integer, in_.read<std::int32_t>()));
      case BININT1: return push(Value(Kind::integer, in_.read<uint8_t>()));
      case BININT2: return push(Value(Kind::integer, in_.read<uint16_t>()));
      case LONG1: return push(from_twos_complement(in_.text<uint8_t>()));
      case LONG4: return push(from_twos_complement(in_.text<uint32_t>()));
      case BINFLOAT:
        return push(Value(std::bit_cast<double>(__builtin_bswap64(in_.read<uint64_t>()))));

      case SHORT_BINUNICODE: return push(Value(Kind::text, in_.text<uint8_t>()));
      case BINUNICODE: return push(Value(Kind::text, in_.text<uint32_t>()));
      case BINUNICODE8: return push(Value(Kind::text, in_.text<uint64_t>()));
      case SHORT_BINSTRING:
      case SHORT_BINBYTES: return push(Value(Kind::bytes, in_.text<uint8_t>()));
      case BINSTRING:
      case BINBYTES: return push(Value(Kind::bytes, in_.text<uint32_t>()));
      case BINBYTES8:
      case BYTEARRAY8: return push(Value(Kind::bytes, in_.text<uint64_t>()));

      case EXT1:
      case EXT2:
      case EXT4: in_.take(op == EXT1 ? 1 : op == EXT2 ? 2 : 4); return push(Value(Kind::opaque));
      case NEXT_BUFFER: return push(Value(Kind::persistent, std::span<const Value>()));

      case EMPTY_TUPLE: return pack(Kind::tuple, top(0));
      case TUPLE1: return pack(Kind::tuple, top(1));
      case TUPLE2: return pack(Kind::tuple, top(2));
      case TUPLE3: return pack(Kind::tuple, top(3));
      case TUPLE: return pack(Kind::tuple, pop_mark());
      case EMPTY_LIST:
      case EMPTY_SET:
      case EMPTY_DICT: return push(Value(new_object()));
      case LIST:
      case FROZENSET: return collect(&Object::items, pop_mark());
      case DICT: return collect(&Object::pairs, pop_mark());
      case APPEND: return extend(&Object::items, top(1));
      case APPENDS:
      case ADDITEMS: return extend(&Object::items, pop_mark());
      case SETITEM: return extend(&Object::pairs, top(2));
      case SETITEMS: return extend(&Object::pairs, pop_mark());

      case BINGET: return get(in_.read<uint8_t>());
      case LONG_BINGET: return get(in_.read<uint32_t>());
      case BINPUT: return put(in_.read<uint8_t>());
      case LONG_BINPUT: return put(in_.read<uint32_t>());
      case MEMOIZE: return put(memo_.size());

      case GLOBAL: return global();
      case STACK_GLOBAL: return pack(Kind::global, top(2));
      case BINPERSID: return persistent_id();
      case NEWOBJ_EX: pop(); [[fallthrough]];  // The keyword arguments.
      case NEWOBJ:
      case REDUCE: return call();
      case OBJ: return instantiate(pop_mark());
      case INST: {
        const std::size_t first = pop_mark();
        global();
        std::rotate(stack_.begin() + first, stack_.end() - 1, stack_.end());
        return instantiate(first);
      }
      case BUILD: {
        const Value state = pop();
        object_below(stack_.size()).state = state;
        return;
      }
      default:
        malformed(fmt::format("0x{:02x} is no opcode of protocols 1 to 5", static_cast<int>(op)));
    }
  }

  Pickle& pickle_;
  Cursor in_;
  std::pmr::polymorphic_allocator<> allocator_{pickle_.arena_.get()};
  Values stack_{allocator_};
  Values memo_{allocator_};
  /// Heights of the stack, ascending.
  std::pmr::vector<std::size_t> marks_{allocator_};
};

Pickle::Pickle(Region source, Budget& budget)
    : source_(std::move(source)),
      arena_(std::make_unique<Arena>(budget.memory)),
      persistent_ids_(arena_.get()),
      objects_(arena_.get()) {
  if (source_.is_decoded()) {
    budget.inflated.spend(source_.size());
    budget.memory.spend(source_.size());
    inflated_ = source_.text(0, source_.size());
  }
  bytes_ = source_.is_decoded() ? std::as_bytes(std::span(inflated_)) : source_.mapped();
  Machine(*this).run(budget.opcodes);
}

Pickle::~Pickle() = default;

Region Pickle::region_of(Value text) const {
  if (!text.is_text()) fail(ErrorCode::unsupported, "its data is not in the pickle");
  return source_.part(text.text().data() - as_text(bytes_).data(), text.text().size());
}

}  // namespace tensord::pickle
