# The headers, and the package that find_package(snell) loads. Each target installs itself.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/snell)
configure_package_config_file(cmake/snellConfig.cmake.in package/snellConfig.cmake
  INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(package/snellConfigVersion.cmake COMPATIBILITY SameMajorVersion)

install(DIRECTORY include/snell TYPE INCLUDE)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})
install(EXPORT snell NAMESPACE snell:: FILE snellTargets.cmake DESTINATION ${package_folder})
install(FILES LICENSE-APACHE LICENSE-MIT TYPE DOC)
