tensord_folder(gpu
  SOURCES driver.cc gpu.cc gpu_mapping.cc uploader.cc
  USES tensord_os
  PRIVATE ${CMAKE_DL_LIBS})
