tensord_folder(os
  SOURCES depot.cc fault_guard.cc fd.cc file_system.cc frame.cc heap_meter.cc holds.cc ledger.cc
          ledger_messages.cc machine.cc mapping.cc pool.cc watcher.cc
  USES tensord_base
  PRIVATE Boost::headers)
