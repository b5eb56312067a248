cmake_minimum_required(VERSION 3.18)
project(jaxops LANGUAGES CXX)

option(JAXOPS_WERROR "Treat compiler warnings as errors" OFF)
option(JAXOPS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# The build's own jaxlib has the FFI headers. pyproject.toml pins it to the oldest supported.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
                OUTPUT_VARIABLE jaxlib_folder)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cc)
add_library(jaxops MODULE ${sources})
set_target_properties(jaxops PROPERTIES CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON
                                        CXX_VISIBILITY_PRESET hidden PREFIX lib SUFFIX .so)
target_include_directories(jaxops PRIVATE csrc)
target_include_directories(jaxops SYSTEM PRIVATE "${jaxlib_folder}/include")
# Without contraction every CPU gives the same bits. The other two let loops use vectors.
target_compile_options(jaxops PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math
                                      -Wall -Wextra)

# A digest of the sources, by which library.py tells that a clone's C++ has changed since the build.
file(GLOB_RECURSE digested CONFIGURE_DEPENDS csrc/*.cc csrc/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${digested})
foreach(source IN LISTS digested)
  file(SHA256 "${source}" digest)
  list(APPEND digests "${digest}")
endforeach()
list(SORT digests)
string(SHA256 digest "${digests}")
set_source_files_properties(csrc/handlers.cc PROPERTIES COMPILE_DEFINITIONS JAXOPS_DIGEST="${digest}")

find_package(Threads REQUIRED)
target_link_libraries(jaxops PRIVATE Threads::Threads)

if(JAXOPS_WERROR)
  target_compile_options(jaxops PRIVATE -Werror)
endif()
if(JAXOPS_SANITIZE)
  target_compile_options(jaxops PRIVATE -O2 -g1 -fsanitize=address,undefined
                                        -fno-sanitize-recover=all)
  target_link_options(jaxops PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS jaxops DESTINATION jaxops/backends/cpu)
