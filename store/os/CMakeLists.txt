tensord_folder(os
  SOURCES fault_guard.cc fd.cc file_system.cc frame.cc holds.cc machine.cc mapping.cc
  USES tensord_base Threads::Threads
  PRIVATE Boost::headers)
