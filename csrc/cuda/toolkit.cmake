# Finds nvcc and asks what it can compile for. Sets `nvcc` and `nvcc_architectures`, such as
# "75;80;90" in rising order, or else `cuda_problem`.
include_guard()

if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")  # it may carry options
else()
  # In torch's order: CUDA_HOME, CUDA_PATH, the PATH, the toolkit's usual folder.
  find_program(nvcc nvcc NO_CACHE
    HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
  if(NOT nvcc)
    string(CONCAT cuda_problem "nvcc was not found in CUDA_HOME, on the PATH or in "
      "/usr/local/cuda; set CUDA_HOME to a CUDA toolkit and reinstall")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()
message(STATUS "nvcc: ${nvcc}")

# Sets `output`, and `cuda_problem` if nvcc fails. CMake's own check would hide what nvcc said.
function(run_nvcc)
  execute_process(COMMAND ${nvcc} ${ARGN}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE errors)
  set(output "${output}" PARENT_SCOPE)
  if(NOT status EQUAL 0)
    string(REGEX MATCH "[^\r\n]*(error|fatal)[^\r\n]*" said "${errors}")
    if(said STREQUAL "")
      string(REGEX MATCH "[^\r\n]+" said "${errors}\n${output}\nstatus: ${status}")
    endif()
    string(CONCAT problem "${nvcc} failed (${said}); set CUDA_HOME to another toolkit or "
      "CUDAHOSTCXX to another host compiler, and reinstall")
    set(cuda_problem "${problem}" PARENT_SCOPE)
  endif()
endfunction()

# Preprocessing is enough to show whether nvcc accepts the host compiler.
separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  list(APPEND flags "-ccbin=$ENV{CUDAHOSTCXX}")
elseif(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND flags "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
endif()
run_nvcc(${flags} -E -x cu /dev/null)
if(NOT cuda_problem)
  run_nvcc(--list-gpu-code)
  string(REGEX MATCHALL "sm_[0-9]+" nvcc_architectures "${output}")
  list(TRANSFORM nvcc_architectures REPLACE "sm_" "")
  list(SORT nvcc_architectures COMPARE NATURAL)
endif()
if(NOT cuda_problem AND NOT nvcc_architectures)
  set(cuda_problem "${nvcc} lists no GPU; set CUDA_HOME to another toolkit and reinstall")
endif()
