// The calls that open and describe checkpoints.
#include "service/calls.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/quantised/encoding.h"
#include "store/format/quantised/settings.h"

namespace tensord {
namespace {

v1::OpenReply describe(const Call& call, const Opened& opened) {
  const Snapshot& snapshot = *opened.snapshot;
  v1::OpenReply reply;
  reply.set_checkpoint(as_utf8(opened.name));
  reply.set_version(snapshot.version());
  reply.set_daemon(call.service.id());
  reply.set_format(snapshot.index().format());
  reply.set_tensors(snapshot.index().size());
  reply.set_skipped(snapshot.index().contents().skipped.size());
  reply.set_has_gpus(call.caller.shares_memory && !call.cache().gpus().empty());
  for (const auto& file : snapshot.files()) {
    auto& added = *reply.add_files();
    added.set_path(as_utf8(file->path()));
    added.set_size(file->stamp().size);
    added.set_inode(file->stamp().inode);
    added.set_modified_ns(file->stamp().modified_ns);
  }
  return reply;
}

template <typename Message>
Pages<Message> versioned_pages(const Call& call, const Opened& opened) {
  Message blank;
  blank.set_version(opened.snapshot->version());
  return Pages<Message>(call, std::move(blank));
}

/// The longest start of UTF-8 `text` that has at most `most` bytes and whole characters.
std::string_view head(std::string_view text, std::size_t most) {
  while (most < text.size() && (text[most] & 0xc0) == 0x80) --most;
  return text.substr(0, most);
}

v1::ListTensorsReply::Quantised describe(const Index& index, const Weight& weight) {
  v1::ListTensorsReply::Quantised message;
  message.set_name(weight.entry.name);
  message.mutable_shape()->Add(weight.shape.begin(), weight.shape.end());
  message.mutable_scheme()->assign(head(weight.scheme, kMaxNameBytes));
  for (const std::uint32_t part : weight.parts) message.add_parts(index[part].name);
  message.mutable_refusal()->assign(head(weight.refusal, kMaxNameBytes));
  if (!weight.encoding) return message;
  const QuantisationSettings& settings = *weight.encoding->settings;
  v1::ListTensorsReply::Recipe& recipe = *message.mutable_recipe();
  recipe.set_method(settings.method);
  recipe.set_has_lowered_zeros(settings.has_lowered_zeros);
  recipe.mutable_bits()->Add(settings.bits.begin(), settings.bits.end());
  recipe.mutable_block_rows()->Add(settings.block_rows.begin(), settings.block_rows.end());
  recipe.mutable_block_columns()->Add(settings.block_columns.begin(), settings.block_columns.end());
  recipe.set_note(weight.encoding->note);
  return message;
}

}  // namespace

std::size_t write(const SkippedEntry& entry, v1::ListTensorsReply::Skipped& message) {
  message.mutable_name()->assign(head(entry.name, kMaxNameBytes));
  message.mutable_reason()->assign(head(entry.reason, kMaxNameBytes));
  return message.name().size() + message.reason().size();
}

void open(Call& call, const v1::OpenRequest& request) {
  const Opened opened = call.catalog().open(
      request.checkpoint(), request.version(),
      {call.poll, {request.via().begin(), request.via().end()}, request.variant()});
  if (!request.version().empty() && !request.renewal()) opened.snapshot->keep_to_version();
  v1::OpenReply described = describe(call, opened);
  described.set_variant(request.variant());
  Reply reply{described.SerializeAsString()};
  reply.is_last = !request.hold() || call.caller.shares_memory;
  const Reservation for_hold(Expense::buffers, descriptors_amount(request.hold() ? 1 : 0));
  if (request.hold()) reply.descriptors.push_back(call.catalog().hold(opened, call.caller.id));
  call.exchange.send(std::move(reply));
}

void list_tensors(Call& call, const v1::ListTensorsRequest& request) {
  const Opened opened = call.open(request);
  const Index& index = opened.snapshot->index();
  auto pages = versioned_pages<v1::ListTensorsReply>(call, opened);
  for (std::uint32_t number = 0; number < index.size(); ++number) {
    const Entry& entry = index[number];
    if (request.names_only()) {
      pages.add(entry.name.size()).add_names(entry.name);
      continue;
    }
    const std::string& original = index[index.original(number)].name;
    auto& tensor =
        *pages.add(entry.name.size() + original.size() + 8 * entry.shape.size()).add_tensors();
    tensor.set_name(entry.name);
    tensor.mutable_dtype()->assign(to_string(entry.dtype));
    tensor.mutable_shape()->Add(entry.shape.begin(), entry.shape.end());
    if (index.original(number) != number) tensor.set_alias_of(original);
  }
  for (const SkippedEntry& entry : index.contents().skipped) {
    if (request.names_only()) break;
    write(entry, *pages.add(entry.name.size() + entry.reason.size()).add_skipped());
  }
  for (const Weight& weight : index.weights()) {
    if (request.names_only()) break;
    v1::ListTensorsReply::Quantised described = describe(index, weight);
    *pages.add(described.ByteSizeLong()).add_quantised() = std::move(described);
  }
  pages.finish();
}

void get_metadata(Call& call, const v1::CheckpointRef& request) {
  constexpr std::size_t kMaxValueBytes = 1 << 20;  // A longer value comes in several pairs.
  const Opened opened = call.open(request);
  auto pages = versioned_pages<v1::MetadataReply>(call, opened);
  for (const auto& [key, value] : opened.snapshot->index().contents().metadata) {
    std::string_view rest = value;
    do {
      const std::string_view text = head(rest, kMaxValueBytes);
      auto& pair = *pages.add(key.size() + text.size()).add_pairs();
      pair.set_key(key);
      pair.mutable_value()->assign(text);
      rest.remove_prefix(text.size());
    } while (!rest.empty());
  }
  pages.finish();
}

void verify(Call& call, const v1::CheckpointRef& request) {
  const Opened opened = call.open(request);
  try {
    opened.snapshot->verify(call.poll);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(opened.name), error.what());
  }
  call.finish(v1::Empty());
}

void list_checkpoints(Call& call, const v1::ListCheckpointsRequest& request) {
  Pages<v1::ListCheckpointsReply> pages(call);
  for (const std::string& name :
       call.catalog().list({call.poll, {request.via().begin(), request.via().end()}})) {
    pages.add(name.size()).add_checkpoints(as_utf8(name));
  }
  pages.finish();
}

void load(Call& call, const v1::LoadRequest& request) {
  // After Open, clients use the absolute path that it returned, so no alias may look like one.
  if (request.alias().starts_with('/') || request.alias().size() > kMaxNameBytes) {
    fail(ErrorCode::invalid_argument, "an alias cannot start with \"/\", or pass {} bytes",
         kMaxNameBytes);
  }
  const Opened opened = call.catalog().open(request.checkpoint(), "", {call.poll});
  if (!request.alias().empty()) call.catalog().add_alias(request.alias(), opened, {call.poll});
  call.catalog().load(opened);
  call.service.inheritance().record_names();
  call.finish(describe(call, opened));
}

}  // namespace tensord
