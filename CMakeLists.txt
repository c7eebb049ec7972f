cmake_minimum_required(VERSION 3.18)
project(foredraft LANGUAGES NONE)

# Without a compiler the package still installs, and runs on the transformers backend.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR (WIN32 AND NOT MINGW))
  message(WARNING "No GCC or Clang (on Windows, MinGW-w64's): Foredraft's native backend is not built.")
  return()
endif()

set(src foredraft/kernels/native/src)
add_library(foredraft MODULE ${src}/isa/portable.cpp)
foreach(name api cache cell pointer isas linear low_bit memory model pack plan threads)
  target_sources(foredraft PRIVATE ${src}/${name}.cpp)
endforeach()
# ctypes loads the library by its path, so it has one name on every system.
set_target_properties(foredraft PROPERTIES PREFIX lib SUFFIX .so CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
# Row invariance needs every rounding to be the one that the source spells out.
target_compile_options(foredraft PRIVATE -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra)

# The arguments after `isa` are its unit's flags.
function(add_isa isa)
  target_sources(foredraft PRIVATE ${src}/isa/${isa}.cpp)
  set_source_files_properties(${src}/isa/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

# Adds a unit only if the compiler and its assembler know `call`, and then defines FOREDRAFT_<ISA> for isas.cpp.
include(CheckCXXSourceCompiles)
function(add_isa_if_known isa header type call)
  string(TOUPPER FOREDRAFT_${isa} known)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("#include <${header}>\n${type} probe(${type} v) { return ${call}; }\nint main() {}" ${known})
  if(${known})
    add_isa(${isa} ${ARGN})
    set_property(SOURCE ${src}/isas.cpp APPEND PROPERTY COMPILE_DEFINITIONS ${known})
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx2 ${avx2})
  add_isa_if_known(avxvnni immintrin.h __m256i "_mm256_dpbusd_avx_epi32(v, v, v)" ${avx2} -mavxvnni)
  add_isa(avx512 ${avx512})
  add_isa(avx512vnni ${avx512} -mavx512vnni)
  add_isa_if_known(avx512bf16 immintrin.h __m512 "_mm512_dpbf16_ps(v, (__m512bh)v, (__m512bh)v)" ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set(neon -fno-schedule-insns)  # or GCC loads all of a tile's inputs at once, and its sums go to the stack
  endif()
  add_isa_if_known(neon arm_neon.h int16x8_t "vpaddq_s16(v, v)" ${neon})  # a 64-bit kernel may have a 32-bit compiler
  add_isa_if_known(neondot arm_neon.h int32x4_t "vdotq_s32(v, int8x16_t(v), int8x16_t(v))" ${neon} -march=armv8.2-a+dotprod)
  add_isa_if_known(neonbf16 arm_neon.h float32x4_t "vbfdotq_f32(v, vreinterpretq_bf16_f32(v), vreinterpretq_bf16_f32(v))"
                   ${neon} -march=armv8.2-a+dotprod+bf16)
endif()

find_package(Threads REQUIRED)
target_link_libraries(foredraft PRIVATE Threads::Threads)

if(MINGW)
  target_link_options(foredraft PRIVATE -static)  # Windows has none of MinGW's runtime libraries
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # On Windows, GCC aligns the stack to 16 bytes, yet moves wider vectors to it as if they were aligned (its bug 54412).
    target_compile_options(foredraft PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
endif()

option(FOREDRAFT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(FOREDRAFT_SANITIZE)
  target_compile_options(foredraft PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  target_compile_definitions(foredraft PRIVATE FOREDRAFT_SANITIZE)
  target_link_options(foredraft PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS foredraft DESTINATION foredraft/kernels/native)
