//! Reads `tokenizer_config.json` and the files beside it: added tokens, special tokens and chat
//! templates.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crynux_protocol::job::Token;
use crynux_protocol::plan::Transformers;
use serde_json::Value;
use tokenizers::AddedToken;

use super::TokenizerError;
use super::class::{self, TokenizerClass, TokenizerMode};
use super::files::{read_json, read_text, unreadable};
use crate::text::prompt::{ChatTemplates, JsonObject};
use crate::util::text_file::{self, Bom};

const CONFIG: &str = "tokenizer_config.json";
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const EXTRA: &str = "extra_special_tokens";
/// The older name of [`EXTRA`].
const ADDITIONAL: &str = "additional_special_tokens";

pub struct TokenizerConfig {
    pub class: TokenizerClass,
    /// The added tokens that the configuration lists.
    pub added: BTreeMap<Token, AddedToken>,
    /// Without a list in the configuration, the added tokens of `tokenizer.json` count too.
    pub is_legacy: bool,
    /// Special tokens with a name, such as `eos_token`.
    pub named: Vec<(String, AddedToken)>,
    pub extra: Vec<AddedToken>,
    pub patches_regex: bool,
    /// The special tokens of a class that is not used, for a vocabulary that has them.
    fallback_tokens: &'static [(&'static str, &'static str)],
    config: JsonObject,
}

impl TokenizerConfig {
    pub fn load(folder: &Path, mode: TokenizerMode) -> Result<Self, TokenizerError> {
        let model: JsonObject = read_json(&folder.join("config.json"))?;
        let mut config: JsonObject = read_json(&folder.join(CONFIG))?;
        let choose = |transformers| TokenizerClass::choose(folder, &model, &config, transformers);
        let (class, fallback_tokens) = match mode {
            TokenizerMode::AutoTokenizer(transformers) => (choose(transformers)?, &[][..]),
            TokenizerMode::TokenizerJson => {
                let class = choose(Transformers::default());
                (TokenizerClass::AsSaved, class.map_or(&[][..], TokenizerClass::default_tokens))
            }
        };
        if let Some(tokens) = config.shift_remove(ADDITIONAL) {
            config.entry(EXTRA).or_insert(tokens);
        }
        lift_named_extras(&mut config);
        let listed = config.shift_remove("added_tokens_decoder");
        let added = match &listed {
            Some(listed) => listed_tokens(listed).ok_or_else(|| {
                unreadable(&folder.join(CONFIG), "added_tokens_decoder is malformed")
            })?,
            None => read_legacy_files(folder, &mut config)?,
        };
        if let Some(tokens) = config.shift_remove(ADDITIONAL) {
            config.entry(EXTRA).or_insert(tokens);
        }
        for &(role, token) in class.default_tokens() {
            config.entry(role).or_insert(token.into());
        }
        Ok(Self {
            class,
            added,
            is_legacy: listed.is_none(),
            named: named_tokens(&config),
            extra: extra_tokens(&config),
            patches_regex: config.get("fix_mistral_regex") == Some(&Value::Bool(true))
                && class::may_patch_regex(&model),
            fallback_tokens,
            config,
        })
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.config.get(key).and_then(Value::as_bool)
    }

    /// The padding that `tokenizer.json` saves is never applied, but it can name the pad token.
    pub fn default_pad_token(&mut self, token: &str) {
        if matches!(self.class, TokenizerClass::AsSaved | TokenizerClass::Llama) {
            self.config.entry("pad_token").or_insert(token.into());
            self.named = named_tokens(&self.config);
        }
    }

    pub fn apply_fallback_tokens(&mut self, is_known: impl Fn(&str) -> bool) {
        for &(role, token) in self.fallback_tokens.iter().filter(|(_, token)| is_known(token)) {
            self.config.entry(role).or_insert(token.into());
        }
        self.named = named_tokens(&self.config);
    }

    /// Template files take precedence over the configuration.
    pub fn chat_templates(&self, folder: &Path) -> Result<Option<ChatTemplates>, TokenizerError> {
        let mut sources = template_files(folder)?;
        let mut named = sources.keys().any(|name| name != "default");
        if sources.is_empty() {
            let configured = self.config.get("chat_template").unwrap_or(&Value::Null);
            if configured.is_null() {
                return Ok(None);
            }
            named = !configured.is_string();
            sources = configured_templates(configured)
                .ok_or_else(|| unreadable(&folder.join(CONFIG), "chat_template is malformed"))?;
        }
        Ok(Some(ChatTemplates::new(sources, named, self.named_texts())))
    }

    /// The named tokens, as templates see them.
    pub fn named_texts(&self) -> JsonObject {
        self.named
            .iter()
            .map(|(name, token)| (name.clone(), token.content.as_str().into()))
            .collect()
    }
}

/// A processor's chat template. It reads its own files, never the tokenizer's config, and uses only
/// the default template.
pub fn processor_template(folder: &Path) -> Result<Option<String>, TokenizerError> {
    for name in ["processor_config.json", "chat_template.json"] {
        let path = folder.join(name);
        match read_json::<JsonObject>(&path)?.shift_remove("chat_template") {
            None | Some(Value::Null) => {}
            Some(Value::String(source)) => return Ok(Some(source)),
            Some(_) => return Err(unreadable(&path, "chat_template is malformed")),
        }
    }
    Ok(template_files(folder)?.remove("default"))
}

/// Extra tokens that come as an object are named tokens.
fn lift_named_extras(config: &mut JsonObject) {
    if config.get(EXTRA).is_some_and(Value::is_object)
        && let Some(Value::Object(named)) = config.shift_remove(EXTRA)
    {
        config.extend(named);
    }
}

fn read_legacy_files(
    folder: &Path,
    config: &mut JsonObject,
) -> Result<BTreeMap<Token, AddedToken>, TokenizerError> {
    for (key, value) in read_json::<JsonObject>(&folder.join("special_tokens_map.json"))? {
        match (config.get_mut(&key), value) {
            (Some(Value::Array(known)), Value::Array(more)) if key == EXTRA => known.extend(more),
            (_, value) => drop(config.insert(key, value)),
        }
    }
    lift_named_extras(config);
    let roles = ROLES.iter().filter_map(|role| special_token(config.get(*role)?));
    let special: Vec<String> =
        roles.chain(extra_tokens(config)).map(|token| token.content).collect();
    let ids: BTreeMap<String, Token> = read_json(&folder.join("added_tokens.json"))?;
    let entry =
        |(text, id): (String, Token)| (id, AddedToken::from(&text, special.contains(&text)));
    Ok(ids.into_iter().map(entry).collect())
}

fn listed_tokens(listed: &Value) -> Option<BTreeMap<Token, AddedToken>> {
    let entry = |(id, token): (&String, &Value)| {
        Some((id.parse().ok()?, added_token(token, token["special"] == true)?))
    };
    listed.as_object()?.iter().map(entry).collect()
}

fn named_tokens(config: &JsonObject) -> Vec<(String, AddedToken)> {
    let others = config
        .keys()
        .map(String::as_str)
        .filter(|key| key.ends_with("_token") && !ROLES.contains(key));
    let entry = |name: &str| Some((name.into(), special_token(config.get(name)?)?));
    ROLES.into_iter().chain(others).filter_map(entry).collect()
}

fn extra_tokens(config: &JsonObject) -> Vec<AddedToken> {
    config
        .get(EXTRA)
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
        .filter_map(special_token)
        .collect()
}

fn special_token(value: &Value) -> Option<AddedToken> {
    value.as_str().map(|text| AddedToken::from(text, true)).or_else(|| added_token(value, true))
}

fn added_token(fields: &Value, special: bool) -> Option<AddedToken> {
    Some(AddedToken {
        content: fields["content"].as_str()?.into(),
        single_word: fields["single_word"] == true,
        lstrip: fields["lstrip"] == true,
        rstrip: fields["rstrip"] == true,
        normalized: fields["normalized"].as_bool().unwrap_or(!special),
        special,
    })
}

fn template_files(folder: &Path) -> Result<BTreeMap<String, String>, TokenizerError> {
    let mut files = vec![("default".to_owned(), folder.join("chat_template.jinja"))];
    for entry in
        fs::read_dir(folder.join("additional_chat_templates")).into_iter().flatten().flatten()
    {
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".jinja") {
            files.push((name.into(), entry.path()));
        }
    }
    let mut sources = BTreeMap::new();
    for (name, path) in files {
        let Some(mut source) = read_text(&path)? else { continue };
        // transformers treats a byte order mark as the template's first character, so it reaches
        // the prompt.
        if text_file::bom(&path) == Some(Bom::Utf8) {
            source.insert(0, '\u{feff}');
        }
        sources.insert(name, source);
    }
    Ok(sources)
}

fn configured_templates(configured: &Value) -> Option<BTreeMap<String, String>> {
    let entry = |name: &str, source: &Value| Some((name.to_owned(), source.as_str()?.to_owned()));
    match configured {
        Value::Array(list) => {
            list.iter().map(|item| entry(item["name"].as_str()?, &item["template"])).collect()
        }
        Value::Object(named) => named.iter().map(|(name, source)| entry(name, source)).collect(),
        source => Some([entry("default", source)?].into()),
    }
}
