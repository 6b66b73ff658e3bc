# Third-party packages. When one is added here, add it to ./dev and environment.yml too, and to
# snellConfig.cmake.in if an installed library links it.

set(missing_from_apt "")
set(missing_from_conda "")

# Notes a package's names if the search before it failed, so that one message can list them all.
macro(snell_require found apt conda)
  if(NOT ${found})
    string(APPEND missing_from_apt " ${apt}")
    string(APPEND missing_from_conda " ${conda}")
  endif()
endmacro()

macro(snell_cmake_package name apt conda)
  find_package(${name} QUIET)
  snell_require(${name}_FOUND "${apt}" "${conda}")
endmacro()

# Makes the target PkgConfig::NAME.
macro(snell_pkg_config_package name module apt conda)
  if(PkgConfig_FOUND)
    pkg_check_modules(${name} QUIET IMPORTED_TARGET ${module})
  endif()
  snell_require(${name}_FOUND "${apt}" "${conda}")
endmacro()

find_package(Threads REQUIRED)
snell_cmake_package(PkgConfig pkg-config pkg-config)
snell_cmake_package(fmt libfmt-dev fmt)
snell_cmake_package(nlohmann_json nlohmann-json3-dev nlohmann_json)
snell_cmake_package(CLI11 libcli11-dev cli11)
snell_cmake_package(SQLite3 libsqlite3-dev libsqlite)
snell_cmake_package(CURL libcurl4-openssl-dev libcurl)
snell_cmake_package(OpenSSL libssl-dev openssl)
snell_cmake_package(ZLIB zlib1g-dev zlib)
snell_pkg_config_package(xxhash libxxhash libxxhash-dev xxhash)
snell_pkg_config_package(pcre2 libpcre2-8 libpcre2-dev pcre2)
snell_pkg_config_package(utf8proc libutf8proc libutf8proc-dev libutf8proc)
# Only the headers are used, and conda-forge ships them without a CMake package.
find_path(SNELL_BOOST_HEADERS boost/beast/http/parser.hpp)
snell_require(SNELL_BOOST_HEADERS libboost-dev libboost-headers)

# Optional. Only the headers are used: the loader is opened at run time.
function(snell_check_vulkan result folder)
  file(STRINGS ${folder}/vulkan/vulkan_core.h recent REGEX "define VK_KHR_portability_enumeration")
  if(NOT recent)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_path(SNELL_VULKAN_HEADERS vulkan/vulkan_core.h VALIDATOR snell_check_vulkan)
if(NOT SNELL_VULKAN_HEADERS)
  message(STATUS "No Vulkan backend: it needs the headers of Vulkan 1.3.208 (libvulkan-dev)")
endif()

if(SNELL_BUILD_TESTS)
  find_package(GTest QUIET)
  snell_require("TARGET;GTest::gmock" "libgtest-dev libgmock-dev" "gtest gmock")
  include(GoogleTest)
  # For the mock of the Hub. conda-forge has a CMake package for it, and Debian a pkg-config file.
  find_package(httplib QUIET)
  if(NOT TARGET httplib::httplib)
    snell_pkg_config_package(httplib cpp-httplib libcpp-httplib-dev cpp-httplib)
    if(httplib_FOUND)
      add_library(httplib::httplib ALIAS PkgConfig::httplib)
    endif()
  endif()
endif()

if(missing_from_apt)
  message(FATAL_ERROR
    "Snell needs packages that are not installed. Install them with one of:\n"
    "  sudo apt-get install${missing_from_apt}\n"
    "  conda install -c conda-forge${missing_from_conda}\n")
endif()
