tensord_folder(plan
  SOURCES derive.cc field_reader.cc fill.cc fill_stored.cc fill_weight.cc formula.cc inputs.cc
          pieces.cc plan.cc
  USES tensord_format)
# Its loops have short bodies.
set_source_files_properties(field_reader.cc PROPERTIES COMPILE_OPTIONS "-O3;-funroll-loops")
