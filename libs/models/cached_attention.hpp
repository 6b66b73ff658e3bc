// Writes keys and values to a cache that may be paged, and attends over it.
#pragma once

#include "decoder.hpp"
#include "part_ops.hpp"
#include "snell/nn/transformer.hpp"

namespace snell::models {

/// Where the tokens of one graph stand.
struct Placement {
  Tensor positions;  ///< i32 [tokens]
  Dim reach;         ///< How many places of each sequence are looked at.
  std::optional<Paging> paging;
  bool has_cache = true;  ///< Otherwise the tokens are those of whole texts, `reach` of each.

  /// Whether they are one token each of some sequences, and then a run of another's.
  bool is_mixed() const { return paging && paging->run_table.defined(); }
};

class CachedAttention {
 public:
  CachedAttention(PartOps& parts, const ContextMemory& memory, Placement placement)
      : parts_(parts), memory_(memory), at_(std::move(placement)) {}

  /// For the layer that `parts` is at when it is used.
  nn::CustomCache cache();
  /// For each token that has gone into pages, whether any of its keys or values was clamped.
  Tensor clamped() const;

 private:
  /// Tokens that attend in one way: a run of one sequence's, or one of each of several.
  struct Group {
    Tensor positions;
    Dim reach;
    Tensor tables;  ///< In a paged cache.

    bool is_batch() const { return tables.defined() && tables.size(0) != 1; }
  };

  Tensor add_keys(const Tensor& rows);
  Tensor add_values(const Tensor& rows);
  /// Writes `rows` at the tokens' positions, and returns the cache within reach.
  Tensor append(const char* name, const Buffer& cache, const Tensor& rows);
  /// Returns all the pages: [kv_heads, pages, page size, head_dim].
  Tensor append_to_pages(const std::string& name, const Buffer& cache, const Tensor& rows);
  /// [tokens, reach]
  Tensor seen(const Group& group) const;
  /// [kv_heads, sequences * reach, head_dim]
  Tensor within_reach(const Tensor& cached, const Group& group) const;
  /// `queries` is [heads, tokens, head_dim].
  Tensor grown(const Tensor& queries) const;
  Tensor attend(const Tensor& heads, const nn::KeysValues& cached);
  Tensor attend_group(const Tensor& heads, const nn::KeysValues& cached, const Group& group);

  PartOps& parts_;
  const ContextMemory& memory_;
  Placement at_;
  std::map<int64_t, nn::KeysValues> by_layer_;
  /// The greatest magnitude in any layer's keys and values, [kv_heads, targets, run, head_dim], for
  /// each kv_heads and head_dim.
  std::map<std::pair<int64_t, int64_t>, Tensor> largest_stored_;
};

}  // namespace snell::models
