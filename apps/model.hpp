// Loading and compiling a model, with progress on stderr.
#pragma once

#include "commands.hpp"
#include "terminal.hpp"

namespace snell::cli {

/// A callback for downloads. `status` must outlive it.
std::function<void(const DownloadProgress&)> show_downloads(StatusLine& status);

/// The options, with downloads and warnings shown on `status`, which must outlive them.
ModelOptions showing_progress(ModelOptions options, StatusLine& status);

LanguageModel load_model(const ModelArguments& arguments);
BatchedModel load_batched_model(const ModelArguments& arguments, const BatchOptions& batch);

/// Searches if the arguments ask for it. Ctrl-C ends the search, and then the process.
ModelReport compile_model(LanguageModel& model, const ModelArguments& arguments,
                          int64_t position = ModelSearch().position, bool measure = false);
ModelReport compile_model(BatchedModel& model, const ModelArguments& arguments,
                          int64_t position = ModelSearch().position);

/// Points to `snell tune`, unless a search was asked for or an earlier one has left results.
void hint_if_untuned(const ModelReport& report, const ModelArguments& arguments);

/// `kind` is "graph" or "compiled".
bool is_snell_file(const std::string& name, std::string_view kind);
Program compile_showing_progress(std::string_view name, const Graph& graph, CompileOptions options,
                                 distributed::Shards* shards = nullptr);
/// For arguments that name a graph file in place of a model.
Program compile_graph_file(const ModelArguments& arguments);

}  // namespace snell::cli
