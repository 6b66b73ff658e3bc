file(GLOB sources CONFIGURE_DEPENDS *.cpp)
snell_test(compiler ${sources})
target_link_libraries(compiler_test PRIVATE test_support snell::nn snell::quant)
add_dependencies(compiler_test snell-worker)

add_test(NAME OnAGpu.Cases COMMAND compiler_test --gtest_brief=1 --gtest_filter=${SNELL_GPU_CASES})
set_tests_properties(OnAGpu.Cases PROPERTIES
  TIMEOUT 7200 SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests.[^F]*$")

# The same tests on Vulkan, a few to a process, since opening a driver takes a while.
function(snell_on_vulkan name seeds filter)
  add_test(NAME OnVulkan.${name} COMMAND compiler_test --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(OnVulkan.${name} PROPERTIES
    SKIP_RETURN_CODE 77
    ENVIRONMENT "SNELL_TEST_DEVICE=vulkan;SNELL_TEST_SEEDS=${seeds};GALLIVM_PERF=nopt")
endfunction()
snell_on_vulkan(EveryFunction 0:1 "*/Prelude.*:Codegen.*")
snell_on_vulkan(RandomGraphs 0:6 "RandomGraph/*/gpu_*")
snell_on_vulkan(RealisticGraphs 1:1 "*/Scheduling.*_gpu_*:SerialAxes.*")
snell_on_vulkan(Staging 0:1 "*/StagedProgram.*_gpu_*")
snell_on_vulkan(Dots 0:1 "*/Bytes.*signed_bytes_gpu_*:*/Bytes.*looked_up_gpu_*:*/Bytes.*minimum_gpu_*")
snell_on_vulkan(Search 0:1 "Search.LeavesTheStateAsItWas*")
snell_on_vulkan(Checks 0:1 "On/Checked.*")
snell_on_vulkan(Programs 0:1 "On/Running.*:Devices.OutOfMemory*:LargeIndex.*")
