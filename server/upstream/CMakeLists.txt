tensord_folder(upstream
  SOURCES content.cc origin.cc packed_parts.cc remote_index.cc receipts.cc snapshot.cc upstream.cc
  USES tensord_client)
