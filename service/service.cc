#include "service/service.h"

#include <google/protobuf/io/coded_stream.h>

#include "service/calls.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/unique_id.h"
#include "store/cache/share.h"

namespace tensord {
namespace {

constexpr std::chrono::milliseconds kCensusPatience{200};

/// Counts the items of all the lists in a serialised message, however deep, and the fields that are
/// unknown. It stops where the bytes are malformed, as the parser will.
std::size_t count_items(std::string_view bytes, const google::protobuf::Descriptor& type) {
  enum WireType { varint = 0, fixed64 = 1, delimited = 2, fixed32 = 5 };
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const std::uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  std::size_t count = 0;
  for (std::uint32_t tag = 0; (tag = input.ReadTag()) != 0;) {
    poll_sometimes();
    const std::uint32_t wire = tag & 7;
    int size = wire == fixed64 ? 8 : wire == fixed32 ? 4 : 0;
    if (std::uint64_t value = 0; wire == varint && !input.ReadVarint64(&value)) break;
    if ((wire == delimited && !input.ReadVarintSizeAsInt(&size)) || !input.Skip(size)) break;
    const auto* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
    if (field == nullptr || (field->is_repeated() && !field->is_packable())) ++count;
    if (field != nullptr && field->message_type() != nullptr) {
      count +=
          count_items(bytes.substr(input.CurrentPosition() - size, size), *field->message_type());
    }
  }
  return count;
}

template <typename Request>
void run(void (*handler)(Call&, const Request&), Call& call, std::string_view bytes) {
  // An item of two bytes takes fifty times that once parsed, so the items are counted first.
  constexpr std::size_t kMaxItems = kMaxTensors + 16;
  if (bytes.size() > kMaxItems && count_items(bytes, *Request::descriptor()) > kMaxItems) {
    fail(ErrorCode::limit,
         "a batch can ask for {} tensors, with the steps of derived ones counted in",
         with_commas(kMaxTensors));
  }
  Request request;
  call.memory.run([&] { parse(bytes, request); });
  handler(call, request);
}

void dispatch(Method method, Call& call, std::string_view request) {
  const auto as_admin = [&]() -> Call& {
    if (call.caller.is_admin) return call;
    fail(ErrorCode::permission_denied,
         "{} is for administrators: call it as the daemon's user over the local socket, or with "
         "the token of --admin-token-file",
         to_string(method));
  };
  switch (method) {
    case Method::get: return run(get, call, request);
    case Method::fetch: return run(fetch, call, request);
    case Method::open: return run<v1::OpenRequest>(open, call, request);
    case Method::list_tensors: return run(list_tensors, call, request);
    case Method::get_metadata: return run(get_metadata, call, request);
    case Method::warm: return run<v1::FetchRequest>(warm, call, request);
    case Method::digest: return run(digest, call, request);
    case Method::share: return run<v1::ShareRequest>(share, call, request);
    case Method::verify: return run(verify, call, request);
    case Method::list_checkpoints: return run(list_checkpoints, call, request);
    case Method::list_files: return run(list_files, call, request);
    case Method::get_stats: return run(get_stats, call, request);
    case Method::ping: return call.finish(v1::Empty());
    case Method::load: return run(load, as_admin(), request);
    case Method::unload: return run(unload, as_admin(), request);
    case Method::evict: return run(evict, as_admin(), request);
    case Method::pin: return run(pin, as_admin(), request);
    case Method::unpin: return run(unpin, as_admin(), request);
    case Method::reload: return run(reload, as_admin(), request);
    case Method::list_clients: return run(list_clients, as_admin(), request);
  }
}

void add_ledger(std::vector<Stat>& all) {
  const LedgerState state = ledger().state();
  std::vector<std::pair<std::string_view, Amount>> lines;
  Amount total = state.other;
  for (std::size_t i = 0; i < kExpenseNames.size(); ++i) {
    total += lines.emplace_back(kExpenseNames[i], state.by_kind[i]).second;
  }
  lines.emplace_back("other", state.other);
  lines.emplace_back("total", total);
  for (const auto& [kind, amount] : lines) {
    all.push_back({fmt::format("ledger_{}_bytes", kind), "Memory in this line of the ledger",
                   static_cast<std::uint64_t>(amount.bytes)});
  }
  for (const auto& [kind, amount] : lines) {
    all.push_back({fmt::format("ledger_{}_descriptors", kind),
                   "Descriptors in this line of the ledger",
                   static_cast<std::uint64_t>(amount.descriptors)});
  }
  all.push_back({"descriptor_limit", "The most descriptors that the daemon may have",
                 state.descriptor_limit});
  all.push_back({"ledger_waiting", "Needs that wait for memory or descriptors", state.waiting});
  all.push_back({"ledger_refusals_total", "Needs that could not be met", state.refusals});
}

void add_gpu(const Cache& cache, GpuMemory& memory, std::vector<Stat>& all) {
  const CacheCounts usage = cache.counts(&memory);
  const Census census = cache.census(kCensusPatience, &memory);
  const auto add = [&](const char* name, std::string_view help, std::uint64_t value) {
    all.push_back({name, help, value, &memory.gpu()});
  };
  try {
    add("budget_bytes", "The most of this GPU's memory that the cache may take",
        memory.ledger().budget());
  } catch (const GpuError&) {
    // A GPU that has failed must not take the other figures with it.
  }
  add("cached_bytes", "This GPU's memory in segments", usage.bytes);
  add("held_bytes", "This GPU's memory that workers hold", census.held_bytes);
  add("saved_bytes", "What a private copy for each holder would add on this GPU",
      census.saved_bytes);
  add("segments", "Segments on this GPU", usage.segments);
  add("evictions_total", "Segments evicted from this GPU", usage.evictions);
}

}  // namespace

Service::Service(StoreOptions options, Observer observer)
    : id_(unique_id()),
      observer_(std::move(observer)),
      store_(std::move(options), [this](HolderId id) { return clients_.describe(id); }) {}

void Service::call(Method method, std::string_view request, const Caller& caller,
                   Exchange& exchange) {
  const auto start = std::chrono::steady_clock::now();
  Call call{*this, caller, exchange};
  Outcome outcome{method, caller};
  count_start(method, caller);
  try {
    const PollScope scope(call.poll);
    dispatch(method, call, request);
  } catch (const std::exception&) {
    outcome.error = current_error();
  }
  clients_.count_request(caller.id, call.served);
  outcome.bytes = call.served;
  outcome.time = std::chrono::steady_clock::now() - start;
  record(outcome);
  if (outcome.error) throw Error(*outcome.error);
}

void Service::refuse(Method method, const Caller& caller, const Error& error) {
  count_start(method, caller);
  record({method, caller, error});
  throw Error(error);
}

void Service::count_start(Method method, const Caller& caller) {
  const std::lock_guard lock(counts_mutex_);
  ++counts_[caller.transport].methods[method].started;
}

void Service::record(const Outcome& outcome) {
  if (observer_) observer_(outcome);
  const std::lock_guard lock(counts_mutex_);
  CallCounts& counts = counts_[outcome.caller.transport];
  counts.served_bytes += outcome.bytes;
  if (outcome.error && outcome.error->code() == ErrorCode::cancelled) return;
  if (outcome.error) ++counts.errors[outcome.error->code()];
  CallCounts::OfMethod& method = counts.methods[outcome.method];
  const double seconds = std::chrono::duration<double>(outcome.time).count();
  method.seconds += seconds;
  for (std::size_t i = 0; i < kLatencyBounds.size(); ++i) {
    if (seconds <= kLatencyBounds[i]) ++method.ended_within[i];
  }
}

std::map<std::string_view, CallCounts> Service::call_counts() const {
  const std::lock_guard lock(counts_mutex_);
  return counts_;
}

std::vector<Stock> Service::inventory() const {
  return take_inventory(store_.catalog, pins_, store_.cache.census(kCensusPatience));
}

std::vector<Stat> Service::stats() const {
  const CacheCounts usage = store_.cache.counts();
  const Census census = store_.cache.census(kCensusPatience, nullptr);
  std::uint64_t calls = 0;
  std::uint64_t errors = 0;
  std::uint64_t served = 0;
  for (const auto& [transport, counts] : call_counts()) {
    for (const auto& [method, of_method] : counts.methods) calls += of_method.started;
    for (const auto& [code, count] : counts.errors) errors += count;
    served += counts.served_bytes;
  }
  std::vector<Stat> all{
      {"budget_bytes", "The most shared memory that the cache may take", ledger().budget()},
      {"cached_bytes", "Shared memory in segments", usage.bytes},
      {"held_bytes", "Shared memory that workers hold", census.held_bytes},
      {"pinned_bytes", "Shared memory that pins keep", usage.pinned_bytes},
      {"huge_page_bytes", "Shared memory in huge pages", census.huge_bytes},
      {"saved_bytes", "What a private copy for each holder would add", census.saved_bytes},
      {"segments", "Segments in the cache", usage.segments},
      {"checkpoints", "Checkpoint versions that are open", store_.catalog.size()},
      {"clients", "Clients that are connected", clients_.all().size()},
      {"calls_total", "Calls over all transports", calls},
      {"failed_calls_total", "Calls that failed, other than by cancellation", errors},
      {"delivered_bytes_total", "Bytes of tensors delivered over all transports", served},
      {"decoded_bytes_total", "Bytes of tensors built in the cache", usage.decoded_bytes},
      {"hits_total", "Results that were found in the cache", usage.hits},
      {"misses_total", "Results that had to be built", usage.misses},
      {"evictions_total", "Segments evicted", usage.evictions},
      {"adoptions_total", "Segments taken over from an earlier daemon", usage.adoptions},
      {"keeper_connected", "1 if the cache would outlive the daemon now",
       store_.depot && store_.depot->is_reachable() ? 1U : 0U},
  };
  add_ledger(all);
  if (!store_.cache.gpus().empty()) {
    all.push_back(
        {"gpu_refusals_total", "Requests to share on a GPU that were declined", gpu_refusals_});
  }
  for (const auto& gpu : store_.cache.gpus()) add_gpu(store_.cache, *gpu, all);
  return all;
}

}  // namespace tensord
