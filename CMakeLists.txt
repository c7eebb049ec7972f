cmake_minimum_required(VERSION 3.18)
project(foredraft LANGUAGES NONE)

# Without a compiler the package still installs, and runs on the transformers backend.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "No GCC or Clang for Linux or macOS: Foredraft's native backend is not built.")
  return()
endif()

set(src foredraft/kernels/native/src)
add_library(foredraft MODULE ${src}/api.cpp ${src}/cache.cpp ${src}/isas.cpp ${src}/linear.cpp ${src}/memory.cpp
                             ${src}/model.cpp ${src}/pack.cpp ${src}/plan.cpp ${src}/isa_portable.cpp)
set_target_properties(foredraft PROPERTIES PREFIX lib SUFFIX .so CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
# Row invariance needs every rounding to be the one that the source spells out.
target_compile_options(foredraft PRIVATE -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512vnni ${avx512} -mavx512vnni)
  foreach(isa avx2 avx512 avx512vnni)
    target_sources(foredraft PRIVATE ${src}/isa_${isa}.cpp)
    set_source_files_properties(${src}/isa_${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}}")
  endforeach()
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(foredraft PRIVATE OpenMP::OpenMP_CXX)
else()
  target_compile_options(foredraft PRIVATE -Wno-unknown-pragmas)
  message(WARNING "No OpenMP: Foredraft's native backend will use one thread.")
endif()

option(FOREDRAFT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(FOREDRAFT_SANITIZE)
  target_compile_options(foredraft PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  target_compile_definitions(foredraft PRIVATE FOREDRAFT_SANITIZE)
  target_link_options(foredraft PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS foredraft DESTINATION foredraft/kernels/native)
