# Each may include only those before it.
add_subdirectory(base)
add_subdirectory(os)
add_subdirectory(gpu)
add_subdirectory(tensor)
add_subdirectory(format)
add_subdirectory(plan)
add_subdirectory(source)
add_subdirectory(cache)
