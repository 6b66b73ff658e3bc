// The command on several ranks, and on a cluster that is only described.
#pragma once

#include "commands.hpp"
#include "json.hpp"
#include "snell/distributed.hpp"

namespace snell::cli {

/// Throws if mpirun started several, and they cannot reach each other.
inline void join_ranks() { distributed::World().size(); }

/// Null for one rank with no limit on its memory.
std::shared_ptr<distributed::Shards> shards_for(const ModelArguments& arguments);
/// For `what` cannot be split.
void require_one_rank(const ModelArguments& arguments, std::string_view what);

/// The cluster, the chosen split and its rivals.
std::string splits_text(distributed::Shards& shards);
Json splits_json(const distributed::Shards& shards);

/// `snell explain --cluster FILE`
void plan_for_cluster(ModelArguments arguments, const std::string& file, bool json);

}  // namespace snell::cli
