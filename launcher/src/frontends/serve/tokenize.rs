//! `/tokenize` and `/detokenize`, which take vLLM's parameters and llama.cpp's.

use std::sync::Arc;

use axum::Router;
use crynux_protocol::job::Token;
use serde_json::{Value, json};

use super::Limits;
use super::catalog::ServedLlm;
use super::generation::{encode_conversation, encode_text};
use super::openai::chat::messages;
use super::params::Params;
use super::prompt_limits::check_length;
use super::state::ServerState;
use super::without_job::route;
use crate::web::http::ApiError;

pub fn routes() -> Router<Arc<ServerState>> {
    Router::new().route("/tokenize", route(tokenize)).route("/detokenize", route(detokenize))
}

fn tokenize(mut params: Params, served: &ServedLlm, limits: &Limits) -> Result<Value, ApiError> {
    params.only("with_pieces", json!(false))?;
    params.only("parse_special", json!(true))?;
    params.only("return_token_strs", json!(false))?;
    let tokens = if params.peek("messages").is_some() {
        let conversation = messages::read(&mut params)?;
        params.only("add_special_tokens", json!(false))?;
        params.finish()?;
        encode_conversation(conversation, messages::NAMES, served, limits)?.prompt.tokens
    } else {
        // The two servers also differ in whether they add BOS unasked.
        let (text, special, is_default) = match params.peek("content") {
            Some(_) => ("content", "add_special", false),
            None => ("prompt", "add_special_tokens", true),
        };
        let text: String = params.required(text, "a string")?;
        let adds_special = params.flag(special)?.unwrap_or(is_default);
        params.finish()?;
        let encoded = encode_text(&text, served, limits)?;
        if adds_special { encoded.with_special } else { encoded.plain }
    };
    let context = served.llm.model.plan().context;
    Ok(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens}))
}

fn detokenize(mut params: Params, served: &ServedLlm, limits: &Limits) -> Result<Value, ApiError> {
    let tokens: Vec<Token> = params.required("tokens", "a list of token ids")?;
    params.finish()?;
    check_length(tokens.len(), served, limits).map_err(|error| error.about("tokens"))?;
    let tokenizer = served.llm.tokenizer().map_err(ApiError::internal)?;
    if let Some(token) = tokens.iter().find(|&&token| tokenizer.id_to_token(token).is_none()) {
        return Err(ApiError::invalid("tokens", format!("has {token}, which the tokenizer lacks")));
    }
    let text = tokenizer.decode_with_special(&tokens).map_err(ApiError::internal)?;
    Ok(json!({"prompt": text, "content": text}))
}
