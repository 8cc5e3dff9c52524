tensord_folder(plan
  SOURCES derive.cc fill.cc fill_stored.cc formula.cc inputs.cc pieces.cc plan.cc
  USES tensord_format)
