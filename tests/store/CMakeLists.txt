find_package(hwy REQUIRED)
find_package(rapidcheck REQUIRED)

tensord_test(store
  ../format/checkpoint.cc
  cache_test.cc
  catalog_test.cc
  depth_test.cc
  derive_test.cc
  fill_test.cc
  kernel_test.cc
  ledger_test.cc
  machine_test.cc
  pool_test.cc
  safetensors_test.cc)
target_link_libraries(store_test PRIVATE harness hwy::hwy rapidcheck)
set_tests_properties(store PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1 max_success=1500")
