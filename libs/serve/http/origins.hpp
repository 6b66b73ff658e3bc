// Which web pages may call the server, and the headers of CORS that tell a browser so.
#pragma once

#include "serve/http/http.hpp"

namespace snell::serve {

/// Whether the page came from this server, under a name that can only mean this machine. Any other
/// name may be a stranger's, which their DNS has pointed here.
bool is_from_own_page(const Request& request);
bool is_from_allowed_origin(const Request& request, const HttpOptions& options);

/// A browser's question before it sends a page's request. Throws HttpError if the page may not
/// call.
Response answer_preflight(const Request& request, const HttpOptions& options);
/// Lets an allowed page read the response.
void allow_reading(Response& response, const Request& request, const HttpOptions& options);

}  // namespace snell::serve
