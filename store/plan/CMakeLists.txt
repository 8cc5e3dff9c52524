tensord_folder(plan
  SOURCES fill.cc pieces.cc plan.cc
  USES tensord_format)
