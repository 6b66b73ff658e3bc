# Installs Snell, then builds and runs consumer/ as a user's own project would be.

macro(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${SCRATCH} COMMAND_ERROR_IS_FATAL ANY)
endmacro()

file(REMOVE_RECURSE ${SCRATCH})
file(MAKE_DIRECTORY ${SCRATCH})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${SCRATCH}/staging)
# Moving the installed tree shows that it does not depend on where it was put.
file(RENAME ${SCRATCH}/staging "${SCRATCH}/a prefix")

cmake_path(CONVERT "${DEPENDENCY_PREFIXES}" TO_NATIVE_PATH_LIST dependency_prefixes)
set(ENV{CMAKE_PREFIX_PATH} "${SCRATCH}/a prefix:${dependency_prefixes}:$ENV{CMAKE_PREFIX_PATH}")
set(ENV{SNELL_CACHE_DIR} ${SCRATCH}/cache)
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B build -G ${GENERATOR}
  -D CMAKE_CXX_COMPILER=${COMPILER} -D CMAKE_CXX_FLAGS=${FLAGS})
run(${CMAKE_COMMAND} --build build)
# It searches, and must find the worker with no help from PATH.
run(${SCRATCH}/build/consumer)
set(ENV{PATH} "${SCRATCH}/a prefix/bin:$ENV{PATH}")
run(snell --version)

# The consumer has left y = x + 1 in a graph file.
run(snell compile add.snell --device cpu -o add.compiled)
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/../../examples/deploy -B deploy -G ${GENERATOR}
  -D CMAKE_CXX_COMPILER=${COMPILER} -D CMAKE_CXX_FLAGS=${FLAGS})
run(${CMAKE_COMMAND} --build deploy)
file(REMOVE_RECURSE "${SCRATCH}/a prefix" ${SCRATCH}/cache)
set(ENV{PATH} ${SCRATCH}/nothing)
execute_process(COMMAND ${SCRATCH}/deploy/run_compiled ${SCRATCH}/add.compiled
  OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
if(NOT printed STREQUAL "y: 1 2\n")
  message(FATAL_ERROR "the compiled file gave: ${printed}")
endif()
file(REMOVE_RECURSE ${SCRATCH})
