// Reads a request's body, plain or compressed, within a limit.
#pragma once

#include <functional>

#include "serve/http/parser.hpp"
#include "serve/http/socket.hpp"

namespace snell::serve {

/// Hands the decompressed body to `take`, piece by piece. Throws HttpError if it is cut off,
/// damaged, or longer than `limit`.
void receive_body(Socket& socket, RequestParser& parser, size_t limit,
                  const std::function<void(std::string_view)>& take);

}  // namespace snell::serve
