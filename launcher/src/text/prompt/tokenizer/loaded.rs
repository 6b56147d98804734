//! The loaded tokenizer: text to tokens and back.

use std::path::Path;
use std::sync::Arc;

use crynux_protocol::job::Token;
use serde_json::json;
use tokenizers::{DecoderWrapper, ModelWrapper};

use super::build::build;
use super::config::{TokenizerConfig, processor_template};
use super::files::{read_text, unreadable};
use super::{TokenByteDecoder, TokenizerError, TokenizerMode, gguf, stages};
use crate::models::gguf::Vocabulary;
use crate::text::prompt::{ChatTemplates, JsonObject};

/// `fix_mistral_regex` only applies to vocabularies larger than this.
const REGEX_FIX_MIN_VOCAB: usize = 100_000;
const FORCE_CLEAN_UP: &str =
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
/// Text that loses its spaces in transformers' clean-up, in the order it is applied.
const CLEANED_UP: [&str; 10] =
    [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];
/// Encoding needs hundreds of bytes of memory per byte of text, so a long text is first counted in
/// chunks.
const CHUNK_BYTES: usize = 64 << 10;
/// Far more tokens than splitting a text at one place adds.
const TOKENS_PER_CHUNK_BOUNDARY: usize = 64;

/// Clones share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer {
    backend: Arc<tokenizers::Tokenizer>,
    templates: Option<Arc<ChatTemplates>>,
    named_tokens: Arc<JsonObject>,
    eos_token: Option<Token>,
    cleans_up: bool,
    decoder_kind: DecoderKind,
    context: usize,
}

/// The kind of the tokenizer's decoder, which decides how early streamed text is final.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecoderKind {
    /// Each character of a token stands for one byte.
    ByteLevel,
    /// Tokens are text with `▁` for a space, or one byte as `<0x0A>`.
    SentencePiece,
    /// Later tokens may change earlier text.
    Other,
}

pub struct Encoded {
    pub plain: Vec<Token>,
    /// With the tokens that the tokenizer puts around any text, such as BOS.
    pub with_special: Vec<Token>,
}

impl Tokenizer {
    pub fn load(folder: &Path, mode: TokenizerMode) -> Result<Self, TokenizerError> {
        let mut settings = TokenizerConfig::load(folder, mode)?;
        let path = folder.join("tokenizer.json");
        let json = read_text(&path)?.ok_or_else(|| match folder.join("tekken.json").exists() {
            true => TokenizerError::OnlyTekken(folder.into()),
            false => TokenizerError::Missing(path.clone()),
        })?;
        let mut backend = build(&json, &mut settings).map_err(|error| unreadable(&path, error))?;
        if settings.patches_regex
            && backend.get_vocab_size(true) > REGEX_FIX_MIN_VOCAB
            && !stages::fix_mistral_regex(&mut backend).map_err(|error| unreadable(&path, error))?
        {
            return Err(TokenizerError::Unsupported(
                "fix_mistral_regex with this pre-tokenizer".into(),
            ));
        }
        let eos = settings.named.iter().find(|(name, _)| name == "eos_token");
        let is_bpe = matches!(backend.get_model(), ModelWrapper::BPE(_));
        let cleans_up = !is_bpe || settings.flag(FORCE_CLEAN_UP) == Some(true);
        Ok(Self {
            templates: settings.chat_templates(folder)?.map(Arc::new),
            named_tokens: Arc::new(settings.named_texts()),
            eos_token: eos.and_then(|(_, token)| backend.token_to_id(&token.content)),
            cleans_up,
            decoder_kind: backend
                .get_decoder()
                .filter(|_| !cleans_up)
                .map_or(DecoderKind::Other, classify_decoder),
            backend: Arc::new(backend),
            context: usize::MAX,
        })
    }

    /// `path` is the file's, for messages.
    pub fn of_gguf(vocabulary: &Vocabulary, path: &Path) -> Result<Self, TokenizerError> {
        let backend = gguf::build(vocabulary).map_err(|error| unreadable(path, error))?;
        let Vocabulary { tokens, named, templates, .. } = vocabulary;
        let text = |(&role, &id): (&&str, &Token)| (role.into(), json!(tokens[id as usize].0));
        let named_tokens: JsonObject = named.iter().map(text).collect();
        let is_named = templates.keys().any(|name| name != "default");
        let compile = || ChatTemplates::new(templates.clone(), is_named, named_tokens.clone());
        Ok(Self {
            templates: (!templates.is_empty()).then(compile).map(Arc::new),
            named_tokens: Arc::new(named_tokens),
            eos_token: named.get("eos_token").copied(),
            cleans_up: false,
            decoder_kind: backend.get_decoder().map_or(DecoderKind::Other, classify_decoder),
            backend: Arc::new(backend),
            context: usize::MAX,
        })
    }

    /// Makes `encode` reject, cheaply, a text that is certainly longer than this many tokens.
    pub fn with_context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    pub fn chat_templates(&self) -> Option<&ChatTemplates> {
        self.templates.as_deref()
    }

    /// The chat templates of the vision model's processor in `folder`.
    pub fn processor_templates(
        &self,
        folder: &Path,
    ) -> Result<Option<ChatTemplates>, TokenizerError> {
        let single = |source| {
            ChatTemplates::new(
                [("default".into(), source)].into(),
                false,
                (*self.named_tokens).clone(),
            )
        };
        Ok(processor_template(folder)?.map(single))
    }

    /// The text of a special token that has a name, such as `bos_token`.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name)?.as_str()
    }

    /// The tokenizer's EOS token. A model's generation config may list others.
    pub fn eos_token(&self) -> Option<Token> {
        self.eos_token
    }

    pub fn decoder_kind(&self) -> DecoderKind {
        self.decoder_kind
    }

    pub fn byte_decoder(&self) -> TokenByteDecoder {
        TokenByteDecoder::new(self.backend.clone())
    }

    /// Encodes the text, and never truncates or pads.
    pub fn encode(&self, text: &str) -> Result<Encoded, TokenizerError> {
        let failed = |_| TokenizerError::Failed("encode");
        if text.len() > CHUNK_BYTES && text.len() / 2 > self.context {
            let (mut rest, mut at_least) = (text, 0);
            while !rest.is_empty() {
                let chunk;
                (chunk, rest) = rest.split_at(rest.floor_char_boundary(CHUNK_BYTES));
                let tokens = self.backend.encode_fast(chunk, false).map_err(failed)?.len();
                at_least += tokens.saturating_sub(TOKENS_PER_CHUNK_BOUNDARY);
                if at_least > self.context {
                    return Err(TokenizerError::TooLong(self.context));
                }
            }
        }
        let encoding = self.backend.encode_fast(text, false).map_err(failed)?;
        let plain = encoding.get_ids().to_vec();
        let encoding = self.backend.post_process(encoding, None, true).map_err(failed)?;
        Ok(Encoded { plain, with_special: encoding.get_ids().to_vec() })
    }

    /// Encodes with special tokens, unless the text already starts with BOS.
    pub fn encode_once(&self, text: &str) -> Result<Vec<Token>, TokenizerError> {
        let bos = self.named_token("bos_token");
        let Encoded { plain, with_special } = self.encode(text)?;
        Ok(if bos.is_some_and(|bos| text.starts_with(bos)) { plain } else { with_special })
    }

    /// Skips special tokens and unknown ids. Broken UTF-8 becomes U+FFFD.
    pub fn decode(&self, tokens: &[Token]) -> Result<String, TokenizerError> {
        let mut text =
            self.backend.decode(tokens, true).map_err(|_| TokenizerError::Failed("decode"))?;
        if self.cleans_up {
            for spaced in CLEANED_UP {
                text = text.replace(spaced, spaced.trim());
            }
        }
        Ok(text)
    }

    /// One more than the largest id.
    pub fn id_limit(&self) -> usize {
        self.backend.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// Keeps special tokens, so that the text encodes to the same tokens.
    pub fn decode_with_special(&self, tokens: &[Token]) -> Result<String, TokenizerError> {
        self.backend.decode(tokens, false).map_err(|_| TokenizerError::Failed("decode"))
    }

    pub fn id_to_token(&self, token: Token) -> Option<String> {
        self.backend.id_to_token(token)
    }

    pub fn token_to_id(&self, piece: &str) -> Option<Token> {
        self.backend.token_to_id(piece)
    }

    /// Whether it was added to the trained vocabulary, special or not.
    pub fn is_added(&self, token: Token) -> bool {
        self.backend.get_added_vocabulary().get_added_tokens_decoder().contains_key(&token)
    }

    /// The token of this name, if it is one that decoding skips.
    pub fn special_token(&self, name: &str) -> Option<Token> {
        self.token_to_id(name).filter(|&token| self.non_special_piece(token).is_none())
    }

    /// A token's entry in the vocabulary, unless decoding skips it.
    pub fn non_special_piece(&self, token: Token) -> Option<String> {
        let added = self.backend.get_added_vocabulary();
        self.id_to_token(token).filter(|piece| !added.is_special_token(piece))
    }
}

fn classify_decoder(decoder: &DecoderWrapper) -> DecoderKind {
    if matches!(decoder, DecoderWrapper::ByteLevel(_)) {
        return DecoderKind::ByteLevel;
    }
    let description = serde_json::to_value(decoder).unwrap_or_default();
    let sentencepiece = [
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    match description["decoders"].as_array().and_then(|stages| stages.strip_prefix(&sentencepiece))
    {
        Some([]) => DecoderKind::SentencePiece,
        // Results are stripped anyway, so dropping leading spaces changes nothing.
        Some([last]) if last["type"] == "Strip" && last["content"] == " " && last["stop"] == 0 => {
            DecoderKind::SentencePiece
        }
        _ => DecoderKind::Other,
    }
}
