#include "server/upstream/receipts.h"

namespace tensord {

std::string Receipt::digest_at(Link& link, const v1::OpenReply& opened, const Poll& poll) const {
  v1::DigestRequest question;
  parse(request, *question.mutable_fetch());
  question.mutable_fetch()->MergeFrom(about<v1::FetchRequest>(opened));
  question.set_bytes(bytes);
  return link.ask<v1::DigestReply>(Method::digest, question, {.on_wait = poll}).digest();
}

void Receipts::add(Receipt receipt) {
  constexpr std::uint64_t kOverheadBytes = 192;
  if (!is_complete()) return;
  const auto [added, is_new] = receipts_.insert(std::move(receipt));
  if (!is_new) return;
  in_order_.push_back(&*added);
  bytes_ += added->request.size() + kOverheadBytes;
}

}  // namespace tensord
