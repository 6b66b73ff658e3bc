# What ./dev installs into .env/ where it cannot use apt.
name: snell
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gcc
  - gxx
  - cmake>=3.25
  - ninja
  - pkg-config
  - cli11
  - fmt
  - libboost-headers
  - libcurl
  - libsqlite
  - libutf8proc
  - libvulkan-headers
  - nlohmann_json
  - openssl
  - pcre2
  - shaderc
  - xxhash
  - zlib
  # For the tests.
  - cpp-httplib
  - gmock
  - gtest
  - openmpi
  - python>=3.11,<3.14
