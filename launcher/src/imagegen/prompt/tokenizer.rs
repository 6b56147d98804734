//! CLIP's tokenizer. transformers takes the vocabulary from the files, and fixes all the rest.

use std::path::Path;

use crynux_protocol::job::Token;
use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use crate::imagegen::files::{self, FileError, Object};

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";
const WORD: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";
const WORD_END: &str = "</w>";
const USUAL_POSITIONS: u64 = 77;
const MAX_POSITIONS: u64 = 512;

pub struct Clip {
    tokenizer: Tokenizer,
    pub start: Token,
    pub end: Token,
    pub pad: Token,
    pub positions: usize,
}

/// How good a place the end of a token is for cutting a long prompt, from the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pause {
    None,
    Word,
    Phrase,
    Sentence,
}

impl Clip {
    pub fn load(folder: &Path) -> Result<Self, FileError> {
        let whole = files::object_or_empty(&folder.join("tokenizer.json"))?;
        let mut config = files::object_or_empty(&folder.join("tokenizer_config.json"))?;
        let mut added = match config.get("added_tokens_decoder").and_then(Value::as_object) {
            Some(tokens) => {
                tokens.iter().map(|(id, token)| (id.parse().ok(), token.clone())).collect()
            }
            None => {
                config.extend(files::object_or_empty(&folder.join("special_tokens_map.json"))?);
                older_added_tokens(folder, &whole)?
            }
        };
        added.sort_by_key(|&(id, _)| id);
        let mut added: Vec<_> = added.iter().filter_map(|(_, token)| added_token(token)).collect();

        let roles =
            [("bos_token", START), ("eos_token", END), ("unk_token", END), ("pad_token", END)];
        let special = roles.map(|(role, usual)| {
            config.get(role).and_then(added_token).unwrap_or_else(|| AddedToken::from(usual, true))
        });
        let [start, end, unknown, pad] = special.each_ref().map(|token| token.content.clone());
        for token in special {
            if added.iter().all(|other| other.content != token.content) {
                added.push(token);
            }
        }

        let (vocabulary, merges) = vocabulary(folder, &whole)?;
        let mut tokenizer: Tokenizer =
            (description(vocabulary, merges, &unknown).to_string().parse())
                .map_err(|error| FileError::new(folder, error))?;
        let id = |token: &str| {
            let lack = || FileError::new(folder, format!("its vocabulary lacks {token:?}"));
            tokenizer.token_to_id(token).ok_or_else(lack)
        };
        let (start, end, pad, _) = (id(&start)?, id(&end)?, id(&pad)?, id(&unknown)?);
        tokenizer.add_tokens(&added);

        let positions = config.get("model_max_length").map_or(Some(USUAL_POSITIONS), Value::as_u64);
        let Some(positions @ 3..=MAX_POSITIONS) = positions else {
            let cause = format!("its model_max_length must be from 3 to {MAX_POSITIONS}");
            return Err(FileError::new(folder, cause));
        };
        Ok(Self { tokenizer, start, end, pad, positions: positions as usize })
    }

    /// With no start or end.
    pub fn encode(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        Ok(self.tokenizer.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// How many tokens fit between the start and the end.
    pub fn room(&self) -> usize {
        self.positions - 2
    }

    /// As many of the tokens as fit, with a start, an end and padding.
    pub fn frame(&self, tokens: &[Token]) -> Vec<Token> {
        let mut framed =
            [&[self.start], &tokens[..tokens.len().min(self.room())], &[self.end]].concat();
        framed.resize(self.positions, self.pad);
        framed
    }

    pub fn pause_after(&self, token: Token) -> Pause {
        match self.tokenizer.id_to_token(token).unwrap_or_default().strip_suffix(WORD_END) {
            Some(".") => Pause::Sentence,
            Some("," | ";" | ":") => Pause::Phrase,
            Some(_) => Pause::Word,
            None => Pause::None,
        }
    }
}

/// With their ids, from where they were kept before the config listed them.
fn older_added_tokens(
    folder: &Path,
    whole: &Object,
) -> Result<Vec<(Option<u64>, Value)>, FileError> {
    if let Some(tokens) = whole.get("added_tokens").and_then(Value::as_array) {
        return Ok(tokens.iter().map(|token| (token["id"].as_u64(), token.clone())).collect());
    }
    let tokens = files::object_or_empty(&folder.join("added_tokens.json"))?.into_iter();
    Ok(tokens
        .map(|(text, id)| (id.as_u64(), json!({"content": text, "normalized": true})))
        .collect())
}

fn added_token(token: &Value) -> Option<AddedToken> {
    let flag = |name: &str| token[name] == true;
    let added = AddedToken::from(token.as_str().or(token["content"].as_str())?, false);
    let added = added.lstrip(flag("lstrip")).rstrip(flag("rstrip"));
    Some(added.single_word(flag("single_word")).normalized(flag("normalized")))
}

/// The tokens and the merges.
fn vocabulary(folder: &Path, whole: &Object) -> Result<(Value, Value), FileError> {
    if let Some(model) = whole.get("model") {
        return Ok((model["vocab"].clone(), model["merges"].clone()));
    }
    let tokens = files::object(&folder.join("vocab.json"))?;
    let merges = files::text(&folder.join("merges.txt"))?;
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    Ok((tokens.into(), merges.collect()))
}

fn description(vocabulary: Value, merges: Value, unknown: &str) -> Value {
    json!({
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "NFC"},
            {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "},
            {"type": "Lowercase"},
        ]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": WORD}, "behavior": "Removed", "invert": true},
            {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
        ]},
        "model": {
            "type": "BPE",
            "unk_token": unknown,
            "end_of_word_suffix": WORD_END,
            "vocab": vocabulary,
            "merges": merges,
        },
    })
}
