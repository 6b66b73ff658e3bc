snell_library(embed
  batch.cpp
  batcher.cpp
  decoder_network.cpp
  embedding_model.cpp
  encoder_network.cpp
  encoder_weights.cpp
  model_folder.cpp
  pooling.cpp
  sentence_settings.cpp)
target_link_libraries(snell_embed
  PUBLIC snell::models
  PRIVATE snell::nn fmt::fmt Threads::Threads $<BUILD_INTERFACE:snell_json>)
