// The methods of Checkpoint that describe it: names, shapes and metadata. Those that deliver
// tensors are in fetch.cc.
#include "tensord/checkpoint.h"

#include "client/checkpoint_state.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/index.h"

namespace tensord {

Checkpoint::State::State(std::shared_ptr<Link> to, std::shared_ptr<Hold> held)
    : link(std::move(to)), hold(std::move(held)), opened(hold->opened()) {
  for (const auto& file : opened.files()) {
    files.push_back({file.path(), file.size(), file.inode(), file.modified_ns()});
  }
}

const Listing& Checkpoint::State::list(const CallOptions& call) {
  return listing.get([&](Listing& all) { all = link->list_tensors(opened, call); });
}

std::optional<std::size_t> Checkpoint::State::find(const std::string& name,
                                                   const CallOptions& call) {
  const auto& all = places.get([&](auto& made) {
    const std::vector<TensorInfo>& tensors = list(call).tensors;
    made.reserve(tensors.size());
    for (const TensorInfo& tensor : tensors) made.emplace(tensor.name, made.size());
  });
  const auto found = all.find(name);
  return found == all.end() ? std::nullopt : std::optional(found->second);
}

const std::string& Checkpoint::path() const { return state_->opened.checkpoint(); }
const std::string& Checkpoint::version() const { return state_->opened.version(); }
const std::string& Checkpoint::format() const { return state_->opened.format(); }
const std::vector<SourceFile>& Checkpoint::files() const { return state_->files; }

bool Checkpoint::has_gpus() const { return state_->opened.has_gpus(); }

const std::vector<std::string>& Checkpoint::names(const CallOptions& call) const {
  return state_->names.get([&](std::vector<std::string>& all) {
    auto request = about<v1::ListTensorsRequest>(state_->opened);
    request.set_names_only(true);
    all.reserve(std::min<std::size_t>(state_->opened.tensors(), kMaxTensors));
    state_->link->call<v1::ListTensorsReply>(
        Method::list_tensors, request, call,
        [&](auto& reply) {
          for (std::string& name : *reply.mutable_names()) all.push_back(std::move(name));
        },
        [&] { all.clear(); });
  });
}

const std::vector<TensorInfo>& Checkpoint::tensors(const CallOptions& call) const {
  return state_->list(call).tensors;
}

const std::vector<QuantisedWeight>& Checkpoint::quantised(const CallOptions& call) const {
  return state_->list(call).quantised;
}

const std::vector<Skipped>& Checkpoint::skipped(const CallOptions& call) const {
  static const std::vector<Skipped> none;
  if (state_->opened.has_skipped() && state_->opened.skipped() == 0) return none;
  return state_->list(call).skipped;
}

const std::map<std::string, std::string>& Checkpoint::metadata(const CallOptions& call) const {
  return state_->metadata.get(
      [&](auto& all) { all = state_->link->metadata(state_->opened, call); });
}

bool Checkpoint::contains(const std::string& name, const CallOptions& call) const {
  return state_->find(name, call).has_value();
}

const TensorInfo& Checkpoint::info(const std::string& name, const CallOptions& call) const {
  if (const auto place = state_->find(name, call)) return tensors()[*place];
  get(name, {.call = call});  // The daemon's error has the nearest names.
  fail(ErrorCode::internal, "{} can be had, but is not listed", quote(name));
}

const QuantisedWeight* Checkpoint::find_quantised(const std::string& name,
                                                  const CallOptions& call) const {
  const auto& all = state_->weights.get([&](auto& made) {
    for (const QuantisedWeight& weight : quantised(call)) made.emplace(weight.name, &weight);
  });
  const auto found = all.find(name);
  return found == all.end() ? nullptr : found->second;
}

void Checkpoint::verify(const CallOptions& call) const {
  state_->link->verify(state_->opened, call);
}

}  // namespace tensord
