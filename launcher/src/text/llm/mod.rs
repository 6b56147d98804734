//! A language model by name: its files, its plan and its tokenizer, ready for requests.

mod chat;
mod drafter;
mod outline;
mod preprocessor;
mod same_tokens;
mod stored;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crynux_protocol::description::{DType, Vision};
use crynux_protocol::plan::Transformers;

pub use self::chat::{ChatEncoder, ContentPart};
pub use self::drafter::describe_drafter;
use self::drafter::{DraftModel, StoredDrafter};
pub use self::outline::Outline;
use self::outline::check_fit;
pub use self::preprocessor::{LoadError, Preprocessor};
use self::stored::StoredModel;
pub use self::stored::fetch_gguf;
use crate::devices::Machine;
use crate::engine::{Model, OpenError};
use crate::models::hub::HubOptions;
use crate::models::{FamilyCompat, FileSet, MissingVisionTower, ModelConfig};
use crate::planner::{self, PlanOptions};
use crate::text::chat::{ChatFormat, Conversation, ConversationError};
use crate::text::generation::{
    GenerationDefaults, GenerationError, PreparedJob, SamplingParams, StopCriteria, TokenizedPrompt,
};
use crate::text::grammar::{GrammarError, GrammarVocabulary};
use crate::text::prompt::{ChatError, Tokenizer, TokenizerError, TokenizerMode};
use crate::text::vision_input::{ImageFile, PromptError};

/// Why a request makes no job.
#[derive(Debug, thiserror::Error)]
pub enum PrepareError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Generation(#[from] GenerationError),
    #[error(transparent)]
    Template(#[from] ChatError),
    #[error(transparent)]
    Conversation(#[from] ConversationError),
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
    #[error(transparent)]
    Images(#[from] PromptError),
    #[error(transparent)]
    MissingVisionTower(#[from] Box<MissingVisionTower>),
    #[error("this model reads only text, and takes no image")]
    TextOnly,
    #[error("the model's processor has no chat template")]
    NoProcessorTemplate,
    #[error("the prompt is empty")]
    EmptyPrompt,
}

pub struct Llm {
    pub model: Arc<Model>,
    pub files: FileSet,
    /// The checkpoint's own dtype, which `auto` stands for.
    pub auto_dtype: DType,
    pub missing_tower: Option<MissingVisionTower>,
    /// Whether the configuration names Python code of the model's own, which we never run.
    pub has_remote_code: bool,
    /// Whether the checkpoint is quantised, even if no matrix stays packed.
    pub is_quantized: bool,
    pub compat: FamilyCompat,
    pub is_on_gpus: bool,
    /// The release of transformers that it was opened to match.
    pub transformers: Transformers,
    /// Like [`Self::folder`], for the model that `--draft` names.
    pub draft_folder: Option<PathBuf>,
    folder: PathBuf,
    preprocessor: Preprocessor,
    /// It is detected on first use.
    pub(super) chat_format: OnceLock<ChatFormat>,
    grammar_vocabulary: OnceLock<Result<GrammarVocabulary, GrammarError>>,
}

impl Llm {
    /// Plans the model with its drafter, and checks their files. `None` is the checkpoint's own dtype.
    pub fn open(
        name: &str,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<Self, OpenError> {
        let draft = DraftModel::check(name, dtype, machine, options, hub)?;
        let check = |config| check_fit(config, None, dtype, machine, options);
        let mut stored = StoredModel::fetch(name, hub, check)?;
        let drafter = match draft {
            Some(draft) => Some(draft.fetch()?),
            None => StoredDrafter::head_of(&mut stored, options),
        };
        Self::with_drafter(stored, drafter, dtype, machine, options)
    }

    /// The same, but only for a model that transformers would load by this name, with `adapt`
    /// applied to its configuration, and with no drafter.
    pub fn open_safetensors(
        name: &str,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
        adapt: impl Fn(ModelConfig) -> ModelConfig,
    ) -> Result<Self, OpenError> {
        let check = |config| check_fit(config, None, dtype, machine, options);
        let stored = StoredModel::fetch_safetensors(name, hub, check, adapt)?;
        Self::with_drafter(stored, None, dtype, machine, options)
    }

    #[cfg(test)]
    pub(crate) fn new(
        folder: PathBuf,
        settings: FileSet,
        config: ModelConfig,
        weights: crynux_protocol::weights::Weights,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Self, OpenError> {
        let stored = StoredModel { folder, settings, config, weights, gguf: None };
        Self::with_drafter(stored, None, dtype, machine, options)
    }

    fn with_drafter(
        StoredModel { folder, settings, config, weights, gguf }: StoredModel,
        drafter: Option<StoredDrafter>,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Self, OpenError> {
        let is_quantized = config.is_quantized();
        let (auto_dtype, compat) = (config.auto_dtype(&folder), config.compat());
        let (model, dtype) =
            planner::apply_precision(config.description, dtype, auto_dtype, machine, options)?;
        let (mut files, mut draft_folder) = (settings.with_weights(&weights), None);
        if let Some(drafter) = &drafter {
            files = files.with_drafter(drafter.files.clone());
            draft_folder.clone_from(&drafter.folder);
        }
        let drafter = drafter.map(|it| it.into_drafter(options));
        Ok(Self {
            is_quantized,
            files,
            auto_dtype,
            folder,
            draft_folder,
            has_remote_code: config.has_remote_code,
            compat,
            missing_tower: config.missing_tower,
            model: Model::with_drafter(model, weights, drafter, dtype, machine, options)?,
            is_on_gpus: machine.is_cuda(),
            transformers: options.transformers,
            preprocessor: match gguf {
                Some(gguf) => Preprocessor::of_gguf(gguf.vocabulary),
                None => Preprocessor::new(TokenizerMode::TokenizerJson),
            },
            chat_format: OnceLock::new(),
            grammar_vocabulary: OnceLock::new(),
        })
    }

    pub fn is_gguf(&self) -> bool {
        self.preprocessor.is_of_gguf()
    }

    /// For a GGUF model, its first file.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The vision tower that the configuration describes, whether or not the checkpoint has it.
    pub fn vision(&self) -> Option<&Vision> {
        let absent = self.missing_tower.as_ref().map(|tower| &tower.vision);
        self.model.description().vision.as_ref().or(absent)
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer, LoadError> {
        self.preprocessor.tokenizer(self)
    }

    pub fn generation_defaults(&self) -> Result<&GenerationDefaults, LoadError> {
        self.preprocessor.generation_defaults(self)
    }

    /// It is built on first use.
    pub fn grammar_vocabulary(&self) -> Result<&GrammarVocabulary, GrammarError> {
        let build = || {
            let unreadable = |error: LoadError| GrammarError::Model(error.to_string());
            let tokenizer = self.tokenizer().map_err(unreadable)?;
            let listed = self.generation_defaults().and_then(|it| Ok(it.tokens("eos_token_id")?));
            let mut eos_tokens = listed.map_err(unreadable)?;
            eos_tokens.extend(tokenizer.eos_token());
            GrammarVocabulary::new(tokenizer, self.model.description().vocab, &eos_tokens)
        };
        self.grammar_vocabulary.get_or_init(build).as_ref().map_err(Clone::clone)
    }

    /// Makes the job for a prompt that has been tokenised.
    pub fn prepare(
        &self,
        prompt: TokenizedPrompt,
        params: &SamplingParams,
    ) -> Result<PreparedJob, PrepareError> {
        let eos = self.tokenizer()?.eos_token();
        let mut prepared = PreparedJob::new(prompt, params, self.generation_defaults()?, eos)?;
        // A chat template ends a turn with the tokenizer's EOS, whatever the generation config
        // lists.
        let eos_tokens = &mut prepared.job.eos_tokens;
        eos_tokens.extend(eos.filter(|token| !eos_tokens.contains(token)));
        Ok(prepared)
    }

    /// Makes the job for one user message after `opening`, with the images before the text. It
    /// obeys the model's own stop strings, and its images are decoded.
    pub fn prepare_message(
        &self,
        opening: Conversation,
        text: &str,
        images: Vec<ImageFile>,
        params: &SamplingParams,
    ) -> Result<PreparedJob, PrepareError> {
        let prompt = self.encode_message(opening, text, images)?;
        let (tokenizer, defaults) = (self.tokenizer()?, self.generation_defaults()?);
        let stop_criteria = StopCriteria::new(None, params, defaults, tokenizer, &prompt.tokens)?;
        let mut prepared = self.prepare(prompt, params)?;
        prepared.stop_criteria = stop_criteria;
        prepared.decode_images()?;
        Ok(prepared)
    }
}
