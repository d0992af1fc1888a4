cmake_minimum_required(VERSION 3.18)
project(tokensampler LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "tokensampler needs GCC or Clang, for their vector extensions")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(CPU ${CMAKE_CURRENT_SOURCE_DIR}/tokensampler/backends/cpu)
file(GLOB PORTABLE CONFIGURE_DEPENDS ${CPU}/binding/*.cpp ${CPU}/core/*.cpp)
file(GLOB KERNELS CONFIGURE_DEPENDS ${CPU}/core/kernels/*.cpp)

# A fused multiply-add would change the weights' bits.
set(OPTIONS -ffp-contract=off -fno-fast-math -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND OPTIONS -fno-schedule-insns)  # on arm64 it hoists loads until the registers spill
endif()

nanobind_add_module(_core NOMINSIZE FREE_THREADED ${PORTABLE} ${KERNELS})
target_compile_options(_core PRIVATE ${OPTIONS})
target_include_directories(_core PRIVATE ${CPU})
target_link_libraries(_core PRIVATE Python::NumPy Threads::Threads)

set(ARCHITECTURE ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(ARCHITECTURE ${CMAKE_OSX_ARCHITECTURES})
endif()
if(ARCHITECTURE MATCHES "^(x86_64|AMD64|amd64)$")
  # The kernels again, for AVX2. As a library they are linked last, so that of the standard
  # library's inline functions, which both builds hold, the linker keeps the baseline's copy.
  add_library(avx2 STATIC ${KERNELS})
  target_compile_options(avx2 PRIVATE ${OPTIONS} -mavx2 -mfma -mf16c -mbmi -DTS_ISA=avx2)
  target_include_directories(avx2 PRIVATE ${CPU})
  target_compile_definitions(_core PRIVATE TS_WITH_AVX2)
  target_link_libraries(_core PRIVATE avx2)
endif()

install(TARGETS _core LIBRARY DESTINATION tokensampler)
