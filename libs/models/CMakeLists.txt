snell_library(models
  adapter.cpp
  answer_rules.cpp
  batch_engine.cpp
  batch_sampler.cpp
  batched_model.cpp
  config.cpp
  decoder.cpp
  engine.cpp
  families.cpp
  generation_config.cpp
  gguf_config.cpp
  language_model.cpp
  loaded_model.cpp
  matrix_maker.cpp
  page_pool.cpp
  panels.cpp
  quantization_config.cpp
  rotary.cpp
  routing.cpp
  sampling.cpp
  scheduler.cpp
  settings.cpp
  stored_weight.cpp
  weights.cpp)
target_link_libraries(snell_models
  PUBLIC snell::core snell::distributed snell::formats snell::quant snell::text
  PRIVATE fmt::fmt Threads::Threads $<BUILD_INTERFACE:snell_json>)
