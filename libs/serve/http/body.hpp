// Reads a request's body: whole or in chunks, plain or compressed.
#pragma once

#include <functional>

#include "serve/http/head.hpp"
#include "serve/http/socket.hpp"

namespace snell::serve {

inline constexpr size_t max_head_bytes = 64 << 10;

/// Hands the decompressed body to `take`, piece by piece. Throws HttpError if it is cut off,
/// damaged, or longer than `limit`.
void receive_body(Socket& socket, const Head& head, size_t limit,
                  const std::function<void(std::string_view)>& take);

}  // namespace snell::serve
