snell_library(distributed
  analysis.cpp
  collectives.cpp
  cost.cpp
  links.cpp
  mpi.cpp
  nccl.cpp
  placement.cpp
  rank_graph.cpp
  search.cpp
  shards.cpp
  stages.cpp
  store.cpp
  workload.cpp)
target_link_libraries(snell_distributed PUBLIC snell::core PRIVATE fmt::fmt ${CMAKE_DL_LIBS})
