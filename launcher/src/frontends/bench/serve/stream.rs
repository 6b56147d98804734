//! Reads a chat's server-sent events, and notes when each piece of text arrives.

use std::io::{self, BufRead};
use std::time::Duration;

use serde_json::Value;

use super::error::{RequestError, printable, server_message};

/// Servers differ in what they call reasoning, and some send it under both names.
const TEXT_KEYS: [&[&str]; 2] = [&["reasoning_content", "reasoning"], &["content"]];

pub struct Reply {
    /// The reasoning too, since a short answer may be nothing else.
    pub text: String,
    pub measured: Measured,
}

/// Times count from when the request was sent.
#[derive(Debug, Default, PartialEq)]
pub struct Measured {
    /// One for each chunk that has text.
    pub arrivals: Vec<Duration>,
    pub end: Duration,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub completion_tokens: Option<u64>,
}

impl Measured {
    /// An answer with no text, such as a lone special token, is first seen at its end.
    pub fn first_token(&self) -> Duration {
        self.arrivals.first().copied().unwrap_or(self.end)
    }

    pub fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.arrivals.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// Without the server's count, a chunk is taken for a token.
    pub fn output_tokens(&self) -> u64 {
        self.completion_tokens.unwrap_or(self.arrivals.len() as u64)
    }
}

#[derive(Debug)]
pub enum StreamError {
    Io(io::Error),
    Content(RequestError),
}

pub fn read(
    events: impl BufRead,
    mut elapsed: impl FnMut() -> Duration,
) -> Result<Reply, StreamError> {
    let (mut text, mut measured) = (String::new(), Measured::default());
    let (mut has_choice, mut has_ended) = (false, false);
    let broken = |why: String| StreamError::Content(RequestError::Broken(why));
    for line in events.split(b'\n') {
        let line = line.map_err(StreamError::Io)?;
        let line = String::from_utf8_lossy(&line);
        // llama.cpp has sent errors in a field of their own.
        let Some((field @ ("data" | "error"), data)) = line.split_once(':') else { continue };
        match data.trim() {
            "" => continue,
            "[DONE]" => {
                has_ended = true;
                break;
            }
            _ => {}
        }
        let now = elapsed();
        let chunk: Value = serde_json::from_str(data)
            .map_err(|_| broken(format!("an event is not JSON: {}", printable(data.trim()))))?;
        if field == "error" || !chunk["error"].is_null() || chunk["object"] == "error" {
            return Err(StreamError::Content(RequestError::Reported(server_message(data))));
        }

        let (choice, usage, length) = (&chunk["choices"][0], &chunk["usage"], text.len());
        let piece = |key: &&str| choice["delta"][key].as_str().filter(|it| !it.is_empty());
        text.extend(TEXT_KEYS.iter().filter_map(|keys| keys.iter().find_map(piece)));
        if text.len() > length {
            measured.arrivals.push(now);
        }
        has_choice |= choice.is_object();
        // Not every server sends `[DONE]`.
        has_ended |= choice["finish_reason"].is_string();
        if usage.is_object() {
            measured.prompt_tokens = usage["prompt_tokens"].as_u64();
            measured.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64();
            measured.completion_tokens = usage["completion_tokens"].as_u64();
        }
    }
    if !(has_choice && has_ended) {
        return Err(broken("it ended before the answer did".into()));
    }
    measured.end = elapsed();
    Ok(Reply { text, measured })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each event takes a second.
    fn read_lines(lines: &[&str]) -> Result<Reply, StreamError> {
        let mut seconds = 1..;
        read(lines.join("\r\n\r\n").as_bytes(), || Duration::from_secs(seconds.next().unwrap()))
    }

    const WORD: &str = r#"data: {"choices": [{"delta": {"content": "b"}}], "usage": null}"#;
    const FINISH: &str = r#"data:{"choices": [{"delta": {}, "finish_reason": "length"}]}"#;

    #[test]
    fn only_chunks_with_text_are_timed() {
        let reply = read_lines(&[
            r#"data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}"#,
            ": keep-alive",
            r#"data: {"choices": [{"delta": {"reasoning_content": "a", "reasoning": "a"}}]}"#,
            WORD,
            FINISH,
            r#"data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}}"#,
            "data: [DONE]",
        ]);
        let Reply { text, measured } = reply.unwrap();
        let expected = Measured {
            arrivals: [2, 3].map(Duration::from_secs).into(),
            end: Duration::from_secs(6),
            prompt_tokens: Some(9),
            cached_tokens: Some(8),
            completion_tokens: Some(3),
        };
        assert_eq!((&*text, measured), ("ab", expected));
    }

    #[test]
    fn either_a_finish_reason_or_done_ends_an_answer() {
        for end in [FINISH, "data: [DONE]"] {
            assert_eq!(read_lines(&[WORD, WORD, end]).unwrap().measured.output_tokens(), 2);
        }
    }

    #[test]
    fn a_stream_that_is_cut_short_or_reports_an_error_fails() {
        for (lines, cause) in [
            (&[WORD][..], "ended before the answer"),
            (&["data: [DONE]"], "ended before the answer"),
            (&[WORD, r#"data: {"choi"#], "not JSON"),
            (&[WORD, r#"data: {"error": {"message": "no memory"}}"#, FINISH], "error: no memory"),
            (&[r#"error: {"message": "no slot"}"#, "data: [DONE]"], "error: no slot"),
        ] {
            let Err(StreamError::Content(error)) = read_lines(lines) else { panic!("{lines:?}") };
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
