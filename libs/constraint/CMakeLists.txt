snell_library(constraint
  characters.cpp
  constraint.cpp
  dfa.cpp
  gbnf.cpp
  grammar.cpp
  json_layout.cpp
  json_numbers.cpp
  json_schema.cpp
  matcher.cpp
  nfa.cpp
  recognizer.cpp
  regex.cpp
  schema_document.cpp
  schema_objects.cpp
  schema_scalars.cpp
  speller.cpp
  vocabulary.cpp)
target_link_libraries(snell_constraint
  PUBLIC snell::text
  PRIVATE snell::formats $<BUILD_INTERFACE:snell_json> fmt::fmt PkgConfig::utf8proc)
