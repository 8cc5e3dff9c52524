tensord_folder(upstream
  SOURCES content.cc origin.cc receipts.cc snapshot.cc upstream.cc
  USES tensord_client)
