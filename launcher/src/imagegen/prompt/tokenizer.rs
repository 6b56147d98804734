//! CLIP's tokenizer. transformers takes the vocabulary from the files, and hard-codes the rest.

use std::path::Path;

use crynux_protocol::job::Token;
use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use crate::imagegen::files::{self, FileError, Object};

const BOS: &str = "<|startoftext|>";
const EOS: &str = "<|endoftext|>";
const WORD_PATTERN: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";
const WORD_END: &str = "</w>";
const DEFAULT_POSITIONS: u64 = 77;
const MAX_POSITIONS: u64 = 512;

pub struct ClipTokenizer {
    tokenizer: Tokenizer,
    pub bos: Token,
    pub eos: Token,
    pub pad: Token,
    pub positions: usize,
}

/// How good a place the end of a token is for splitting a long prompt, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Boundary {
    None,
    Word,
    Phrase,
    Sentence,
}

impl ClipTokenizer {
    pub fn load(folder: &Path) -> Result<Self, FileError> {
        let tokenizer_json = files::object_or_empty(&folder.join("tokenizer.json"))?;
        let mut config = files::object_or_empty(&folder.join("tokenizer_config.json"))?;
        let mut added = match config.get("added_tokens_decoder").and_then(Value::as_object) {
            Some(tokens) => {
                tokens.iter().map(|(id, token)| (id.parse().ok(), token.clone())).collect()
            }
            None => {
                config.extend(files::object_or_empty(&folder.join("special_tokens_map.json"))?);
                legacy_added_tokens(folder, &tokenizer_json)?
            }
        };
        added.sort_by_key(|&(id, _)| id);
        let mut added: Vec<_> = added.iter().filter_map(|(_, token)| added_token(token)).collect();

        let roles =
            [("bos_token", BOS), ("eos_token", EOS), ("unk_token", EOS), ("pad_token", EOS)];
        let special = roles.map(|(role, default)| {
            config
                .get(role)
                .and_then(added_token)
                .unwrap_or_else(|| AddedToken::from(default, true))
        });
        let [bos, eos, unknown, pad] = special.each_ref().map(|token| token.content.clone());
        for token in special {
            if added.iter().all(|other| other.content != token.content) {
                added.push(token);
            }
        }

        let (vocabulary, merges) = vocabulary(folder, &tokenizer_json)?;
        let mut tokenizer: Tokenizer =
            (description(vocabulary, merges, &unknown).to_string().parse())
                .map_err(|error| FileError::new(folder, error))?;
        let id = |token: &str| {
            let missing = || FileError::new(folder, format!("its vocabulary lacks {token:?}"));
            tokenizer.token_to_id(token).ok_or_else(missing)
        };
        let (bos, eos, pad, _) = (id(&bos)?, id(&eos)?, id(&pad)?, id(&unknown)?);
        tokenizer.add_tokens(&added);

        let positions =
            config.get("model_max_length").map_or(Some(DEFAULT_POSITIONS), Value::as_u64);
        let Some(positions @ 3..=MAX_POSITIONS) = positions else {
            let cause = format!("its model_max_length must be from 3 to {MAX_POSITIONS}");
            return Err(FileError::new(folder, cause));
        };
        Ok(Self { tokenizer, bos, eos, pad, positions: positions as usize })
    }

    /// Encodes the text without BOS or EOS.
    pub fn encode(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        Ok(self.tokenizer.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// How many tokens fit between BOS and EOS.
    pub fn capacity(&self) -> usize {
        self.positions - 2
    }

    /// As many of the tokens as fit, with BOS, EOS and padding.
    pub fn pad_with_bos_eos(&self, tokens: &[Token]) -> Vec<Token> {
        let mut padded =
            [&[self.bos], &tokens[..tokens.len().min(self.capacity())], &[self.eos]].concat();
        padded.resize(self.positions, self.pad);
        padded
    }

    pub fn boundary_after(&self, token: Token) -> Boundary {
        match self.tokenizer.id_to_token(token).unwrap_or_default().strip_suffix(WORD_END) {
            Some(".") => Boundary::Sentence,
            Some("," | ";" | ":") => Boundary::Phrase,
            Some(_) => Boundary::Word,
            None => Boundary::None,
        }
    }
}

/// The added tokens and their ids, from the files that held them before the config did.
fn legacy_added_tokens(
    folder: &Path,
    tokenizer_json: &Object,
) -> Result<Vec<(Option<u64>, Value)>, FileError> {
    if let Some(tokens) = tokenizer_json.get("added_tokens").and_then(Value::as_array) {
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
fn vocabulary(folder: &Path, tokenizer_json: &Object) -> Result<(Value, Value), FileError> {
    if let Some(model) = tokenizer_json.get("model") {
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
            {"type": "Split", "pattern": {"Regex": WORD_PATTERN}, "behavior": "Removed", "invert": true},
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
