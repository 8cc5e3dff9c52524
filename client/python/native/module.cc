// tensord._native: the C++ client, call for call. The package adds defaults, types and docstrings.
#include <malloc.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "client/python/native/call.h"
#include "client/python/native/framework.h"
#include "store/tensor/convert.h"
#include "tensord/client.h"

namespace tensord::python {
namespace {

namespace nb = nanobind;

using Names = std::vector<std::string>;
using DTypeName = std::optional<std::string_view>;
/// tensord.Shard, which is a named tuple.
using ShardTuple = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t, Shape>;

/// Python makes private copies on a GPU itself, so that they are in PyTorch's own allocator.
struct NotShared : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A GPU's name, and Device::only_if_there.
using GpuTuple = std::optional<std::pair<std::string, bool>>;

Device to_device(const GpuTuple& gpu) {
  if (!gpu) return {};
  return {gpu->first, gpu->second, [](const std::string& reason) { throw NotShared(reason); }};
}

std::optional<DType> to_dtype(DTypeName name) {
  return name ? std::optional(parse_dtype(*name)) : std::nullopt;
}

Shard to_shard(const ShardTuple& shard) {
  const auto& [dim, rank, world_size, unit, sections] = shard;
  return {dim, rank, world_size, unit, sections};
}

std::optional<Shard> to_shard(const std::optional<ShardTuple>& shard) {
  return shard ? std::optional(to_shard(*shard)) : std::nullopt;
}

/// A stored tensor's name, or the steps of a derived one: each an operation and its argument.
using Wanted = std::variant<std::string,
                            std::vector<std::pair<std::string, std::variant<std::string, Shape>>>>;

Derived::Step to_step(const std::string& operation,
                      const std::variant<std::string, Shape>& argument) {
  if (const auto* text = std::get_if<std::string>(&argument)) {
    if (operation == "stored") return Derived::Stored{*text};
    return operation == "cast" ? Derived::Step(parse_dtype(*text)) : parse_slice(*text);
  }
  const auto& numbers = std::get<Shape>(argument);
  if (operation == "permute") return Derived::Permute{numbers};
  if (operation == "reshape") return Derived::Reshape{numbers};
  if (operation == "transpose") return Derived::Transpose{numbers.at(0), numbers.at(1)};
  return Derived::Join{numbers.at(0), numbers.at(1), operation == "stack"};
}

Request to_request(const Wanted& wanted) {
  if (const auto* name = std::get_if<std::string>(&wanted)) return {*name};
  std::vector<Derived::Step> steps;
  for (const auto& [operation, argument] : std::get<1>(wanted)) {
    steps.push_back(to_step(operation, argument));
  }
  return {.derived = Derived(std::move(steps))};
}

/// Paths come as bytes, because they need not be UTF-8.
std::string to_path(const nb::bytes& path) { return {path.c_str(), path.size()}; }

nb::tuple describe(const TensorInfo& tensor) {
  return nb::make_tuple(tensor.name, to_string(tensor.dtype), to_tuple(tensor.shape),
                        tensor.alias_of.empty() ? nb::none() : nb::cast(tensor.alias_of));
}

/// A list of each item, made a tuple by `convert`.
template <typename Item, typename Convert>
nb::list tuples(const std::vector<Item>& items, const Convert& convert) {
  nb::list list;
  for (const Item& item : items) list.append(convert(item));
  return list;
}

/// Calls a method whose last parameter is its CallOptions.
template <auto method, typename Self, typename... Arguments>
decltype(auto) ask(const Self& self, Timeout timeout, const Arguments&... arguments) {
  const Call released(timeout);
  return (self.*method)(arguments..., released.options());
}

Filter make_filter(DTypeName dtype, Names include, Names exclude,
                   const std::vector<std::pair<std::string, ShardTuple>>& shards,
                   bool cast_integers, bool drop_onnx_helpers, bool scaled) {
  Filter filter{
      to_dtype(dtype), std::move(include), std::move(exclude), {}, cast_integers, drop_onnx_helpers,
      scaled};
  for (const auto& [glob, shard] : shards) filter.shards.push_back({glob, to_shard(shard)});
  return filter;
}

Client connect(Timeout timeout, const nb::bytes& endpoint, Timeout wait,
               const nb::bytes& token_file, const nb::bytes& tls_ca, const nb::bytes& tls_cert,
               const nb::bytes& tls_key) {
  const ConnectOptions options{
      to_path(endpoint),
      wait ? std::optional(std::chrono::ceil<std::chrono::milliseconds>(to_duration(*wait)))
           : std::nullopt,
      to_path(token_file),
      to_path(tls_ca),
      to_path(tls_cert),
      to_path(tls_key)};
  const Call released(timeout);
  return Client::connect(options, released.options());
}

nb::tuple options_of(const Client& client) {
  const ConnectOptions& options = client.options();
  const auto path = [](const std::string& text) { return nb::bytes(text.data(), text.size()); };
  return nb::make_tuple(
      path(options.endpoint),
      options.wait ? Timeout(std::chrono::duration<double>(*options.wait).count()) : std::nullopt,
      path(options.token_file), path(options.tls_ca), path(options.tls_cert),
      path(options.tls_key));
}

Checkpoint open(const Client& client, Timeout timeout, const nb::bytes& checkpoint,
                const std::string& version, const std::string& variant) {
  const std::string path = to_path(checkpoint);
  const Call released(timeout);
  return client.open(path, {version, released.options(), variant});
}

nb::object get(const Checkpoint& checkpoint, Timeout timeout, const Framework& framework,
               const Wanted& wanted, DTypeName dtype, std::string_view slice,
               const std::optional<ShardTuple>& shard, bool read_only, const std::string& version,
               bool scaled, const GpuTuple& gpu) {
  return framework.array(call(timeout, [&](const CallOptions& options) {
    const Request request = to_request(wanted);
    const GetOptions how{
        to_dtype(dtype), parse_slice(slice), to_shard(shard), read_only, version, options,
        scaled,          to_device(gpu)};
    return request.derived ? checkpoint.get(*request.derived, how)
                           : checkpoint.get(request.name, how);
  }));
}

nb::list get_many(const Checkpoint& checkpoint, Timeout timeout, const Framework& framework,
                  const std::vector<std::tuple<Wanted, std::optional<std::string>, std::string,
                                               std::optional<ShardTuple>, bool>>& wanted,
                  bool read_only, const GpuTuple& gpu) {
  std::vector<Request> requests;
  requests.reserve(wanted.size());
  for (const auto& [tensor, dtype, slice, shard, scaled] : wanted) {
    Request& request = requests.emplace_back(to_request(tensor));
    request.dtype = to_dtype(dtype);
    request.slice = parse_slice(slice);
    request.shard = to_shard(shard);
    request.scaled = scaled;
  }
  return framework.list(call(timeout, [&](const CallOptions& options) {
    return checkpoint.get_many(requests, {read_only, options, {}, to_device(gpu)});
  }));
}

/// Gets `names` in one batch, stopping before the first tensor that would pass either limit. As in
/// load, `dtype` applies only to floating and quantised tensors.
nb::dict get_small(const Checkpoint& checkpoint, Timeout timeout, const Framework& framework,
                   const Names& names, DTypeName dtype, std::uint64_t bytes_each,
                   std::uint64_t bytes_in_all) {
  const std::optional<DType> cast = to_dtype(dtype);
  return framework.dict(call(timeout, [&](const CallOptions& options) {
    std::vector<Request> requests;
    for (const std::string& name : names) {
      const TensorInfo& stored = checkpoint.info(name, options);
      const std::optional<DType> wanted = is_weight(stored.dtype) ? cast : std::nullopt;
      const std::uint64_t bytes = byte_size(wanted.value_or(stored.dtype), stored.shape);
      if (bytes > std::min(bytes_each, bytes_in_all)) break;
      bytes_in_all -= bytes;
      requests.push_back({name, wanted});
    }
    return checkpoint.get_many(requests, {.call = options});
  }));
}

/// The arrays, and a sentence about what was left out, which is empty if nothing was.
nb::tuple load(const Checkpoint& checkpoint, Timeout timeout, const Framework& framework,
               const Filter& filter, bool read_only, const GpuTuple& gpu) {
  std::string left_out;
  const auto note = [&](const std::vector<Skipped>& skipped) {
    left_out = describe_skipped(checkpoint.path(), skipped);
  };
  const nb::dict arrays = framework.dict(call(timeout, [&](const CallOptions& options) {
    return checkpoint.load(filter, {read_only, options, note, to_device(gpu)});
  }));
  return nb::make_tuple(arrays, left_out);
}

std::uint64_t warm(const Checkpoint& checkpoint, Timeout timeout, const Filter& filter,
                   const std::optional<nb::callable>& progress) {
  Call released(timeout);
  const auto report = [&](std::uint64_t done, std::uint64_t total) {
    if (progress) released.with_gil([&] { (*progress)(done, total); });
  };
  return checkpoint.warm(filter, report, released.options());
}

/// An address and a size. The caller keeps the memory alive.
using Block = std::pair<std::uintptr_t, std::int64_t>;

Tensor borrow(const Block& block) {
  return {"",
          DType::u8,
          {block.second},
          {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(block.first)}};
}

/// A vector of u8 in shared memory for each block.
nb::list share(const Client& client, Timeout timeout, const Framework& framework,
               const std::vector<Block>& blocks, bool read_only) {
  std::vector<Tensor> tensors;
  std::ranges::transform(blocks, std::back_inserter(tensors), borrow);
  return framework.list(call(timeout, [&](const CallOptions& options) {
    return client.share(tensors, {read_only, options});
  }));
}

void bind_client(nb::module_& module) {
  module.def("connect", connect);
  nb::class_<Client>(module, "Client")
      .def("options", options_of)
      .def("open", open)
      .def("share", share)
      .def("checkpoints", ask<&Client::checkpoints, Client>)
      .def("files",
           [](const Client& client, Timeout timeout) {
             return tuples(ask<&Client::files>(client, timeout), [](const LoadedFile& file) {
               return nb::make_tuple(file.path, file.version, file.format, file.aliases, file.size,
                                     file.tensors, file.resident_bytes, file.decoded_bytes,
                                     file.clients, file.hub_id, file.outdated, file.pins);
             });
           })
      .def("stats",
           [](const Client& client, Timeout timeout) {
             return tuples(ask<&Client::stats>(client, timeout), [](const Statistic& statistic) {
               return nb::make_tuple(statistic.name, statistic.value);
             });
           })
      .def("load",
           [](const Client& client, Timeout timeout, const nb::bytes& path,
              const std::string& alias) {
             return ask<&Client::load>(client, timeout, to_path(path), alias);
           })
      .def("unload",
           [](const Client& client, Timeout timeout, const nb::bytes& path) {
             return ask<&Client::unload>(client, timeout, to_path(path));
           })
      .def("pin",
           [](const Client& client, Timeout timeout, const nb::bytes& path, DTypeName dtype) {
             return ask<&Client::pin>(client, timeout, to_path(path), to_dtype(dtype));
           })
      .def("unpin",
           [](const Client& client, Timeout timeout, const nb::bytes& path) {
             ask<&Client::unpin>(client, timeout, to_path(path));
           })
      .def("reload", ask<&Client::reload, Client>)
      .def("evict", [](const Client& client, Timeout timeout, const nb::bytes& path) {
        return ask<&Client::evict>(client, timeout, to_path(path));
      });
}

void bind_checkpoint(nb::module_& module) {
  const nb::class_<Filter> filter(module, "Filter");
  module.def("make_filter", make_filter);
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("path", &Checkpoint::path)
      .def("version", &Checkpoint::version)
      .def("has_gpus", &Checkpoint::has_gpus)
      .def("format", &Checkpoint::format)
      .def("files",
           [](const Checkpoint& checkpoint) {
             return tuples(checkpoint.files(), [](const SourceFile& file) {
               return nb::make_tuple(file.path, file.size, file.modified_ns);
             });
           })
      .def("names", ask<&Checkpoint::names, Checkpoint>)
      .def("metadata", ask<&Checkpoint::metadata, Checkpoint>)
      .def("contains", ask<&Checkpoint::contains, Checkpoint, std::string>)
      .def("verify", ask<&Checkpoint::verify, Checkpoint>)
      .def("info",
           [](const Checkpoint& checkpoint, Timeout timeout, const std::string& name) {
             return describe(ask<&Checkpoint::info>(checkpoint, timeout, name));
           })
      .def("tensors",
           [](const Checkpoint& checkpoint, Timeout timeout) {
             return tuples(ask<&Checkpoint::tensors>(checkpoint, timeout), describe);
           })
      .def("quantised",
           [](const Checkpoint& checkpoint, Timeout timeout) {
             return tuples(ask<&Checkpoint::quantised>(checkpoint, timeout),
                           [](const QuantisedWeight& weight) {
                             return nb::make_tuple(
                                 weight.name, to_tuple(weight.shape), weight.scheme, weight.parts,
                                 weight.refusal.empty() ? nb::none() : nb::cast(weight.refusal));
                           });
           })
      .def("skipped",
           [](const Checkpoint& checkpoint, Timeout timeout) {
             return tuples(
                 ask<&Checkpoint::skipped>(checkpoint, timeout),
                 [](const Skipped& entry) { return nb::make_tuple(entry.name, entry.reason); });
           })
      .def("describe_skipped",
           [](const Checkpoint& checkpoint, Timeout timeout) {
             const auto& skipped = ask<&Checkpoint::skipped>(checkpoint, timeout);
             return skipped.empty() ? "" : describe_skipped(checkpoint.path(), skipped);
           })
      .def("get", get)
      .def("get_many", get_many)
      .def("get_small", get_small)
      .def("load", load)
      .def("warm", warm);
}

}  // namespace
}  // namespace tensord::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tensord::python;
  // Arrays that are still alive at exit are no leak.
  nanobind::set_leak_warnings(false);
  translate_errors();
  const nanobind::exception<NotShared> not_shared(module, "NotShared");
  module.attr("VERSION") = TENSORD_VERSION;
  module.def("is_weight", [](std::string_view dtype) {
    return tensord::is_weight(tensord::parse_dtype(dtype));
  });
  module.def("shared_bytes",
             [](const Block& block) { return tensord::shared_bytes(borrow(block).bytes()); });
  module.def("trim_heap", [] { malloc_trim(0); });
  Framework::bind(module);
  bind_checkpoint(module);
  bind_client(module);
}
