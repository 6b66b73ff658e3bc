snell_library(models
  adapter.cpp
  answer_rules.cpp
  batch_engine.cpp
  batch_sampler.cpp
  batched_model.cpp
  config.cpp
  decoder.cpp
  device_weight.cpp
  engine.cpp
  families.cpp
  find_weight.cpp
  format_choice.cpp
  generation_config.cpp
  gguf_config.cpp
  language_model.cpp
  loaded_model.cpp
  mask_maker.cpp
  matrix_maker.cpp
  matrix_values.cpp
  orders.cpp
  page_pool.cpp
  panels.cpp
  quantization_config.cpp
  rotary.cpp
  routing.cpp
  sampling.cpp
  scheduler.cpp
  settings.cpp
  stored_integers.cpp
  stored_weight.cpp
  weights.cpp)
target_link_libraries(snell_models
  PUBLIC snell::constraint snell::core snell::distributed snell::formats snell::quant snell::text
  PRIVATE snell::nn fmt::fmt Threads::Threads $<BUILD_INTERFACE:snell_json>)
target_include_directories(snell_models SYSTEM PRIVATE ${SNELL_BOOST_HEADERS})
