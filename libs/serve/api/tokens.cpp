// /tokenize and /detokenize, with the members of both vLLM's and llama.cpp's.
#include "serve/api/protocols.hpp"

namespace snell::serve {

Response tokenize(ServedModel& served, Parameters& body, Request& /*request*/) {
  Task task;
  if (body.find("messages")) {
    body.only("add_special_tokens", "false");
    set_chat(body, "messages", read_openai_chat(body), served, task);
  } else if (const auto content = body.text("content")) {
    body.only("parse_special", "true");
    task.prompts = {served.tokenizer_for(body, "content")
                        .encode(*content, body.flag("add_special").value_or(false))};
  } else {
    task.prompts = {
        served.tokenizer_for(body, "prompt")
            .encode(body.required_text("prompt"), body.flag("add_special_tokens").value_or(true))};
  }
  const Prompt& ids = task.prompts[0];
  OrderedJson result = {
      {"count", ids.size()}, {"max_model_len", served.model.context()}, {"tokens", ids}};
  if (body.flag("return_token_strs") == true) {
    OrderedJson& pieces = result["token_strs"] = OrderedJson::array();
    for (const int32_t id : ids) pieces.push_back(served.model.tokenizer()->token_bytes(id));
  }
  body.only("with_pieces", "false");
  body.refuse_the_rest();
  return {.body = json_text(result)};
}

Response detokenize(ServedModel& served, Parameters& body, Request& /*request*/) {
  const Tokenizer& tokenizer = served.tokenizer_for(body, "tokens");
  const Prompt ids = read_ids(body, "tokens", served.model.vocabulary_size());
  body.refuse_the_rest();
  const std::string text = tokenizer.decode(ids, /*skip_special_tokens=*/false);
  return {.body = json_text({{"prompt", text}, {"content", text}})};
}

}  // namespace snell::serve
