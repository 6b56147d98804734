//! A language model by name: its files, its plan and its tokenizer, ready for requests.

mod chat;
mod gguf;
mod preprocessor;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crynux_protocol::description::{DType, Vision};
use crynux_protocol::plan::Transformers;
use crynux_protocol::weights::Weights;

pub use self::chat::{ChatEncoder, ContentPart};
pub use self::gguf::fetch_gguf;
pub use self::preprocessor::{LoadError, Preprocessor};
use crate::devices::Machine;
use crate::engine::{Model, OpenError};
use crate::models::hub::{self, FetchScope, GgufFiles, HubOptions};
use crate::models::{FamilyCompat, FileSet, MissingVisionTower, ModelConfig};
use crate::planner::{self, PlanError, PlanOptions};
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

/// Reads a model's configuration, and fetches no more than `scope` says. Of a GGUF model it reads
/// only the headers.
pub fn describe(
    name: &str,
    scope: FetchScope,
    hub: &HubOptions,
) -> Result<(PathBuf, ModelConfig), OpenError> {
    if let Some(files) = GgufFiles::find(name, hub)? {
        return Ok((files.paths()[0].clone(), files.describe()?.config));
    }
    let folder = hub::fetch(name, scope, hub)?;
    let config = ModelConfig::load(&folder)?;
    Ok((folder, config))
}

/// Plans a model whose weights may not be here yet.
fn check_fit(
    config: ModelConfig,
    dtype: Option<DType>,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<(), PlanError> {
    let likely_dtype = config.dtype.unwrap_or(DType::Float16);
    let (model, likely_dtype) =
        planner::apply_precision(config.description, dtype, likely_dtype, machine, options)?;
    planner::plan(&model, likely_dtype, machine, options).map(drop)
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
    folder: PathBuf,
    preprocessor: Preprocessor,
    /// It is detected on first use.
    pub(super) chat_format: OnceLock<ChatFormat>,
    grammar_vocabulary: OnceLock<Result<GrammarVocabulary, GrammarError>>,
}

impl Llm {
    /// Plans the model and checks its files. `None` is the checkpoint's own dtype.
    pub fn open(
        name: &str,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<Self, OpenError> {
        match GgufFiles::find(name, hub)? {
            Some(files) => Self::open_gguf(files, dtype, machine, options),
            None => Self::open_safetensors(name, dtype, machine, options, hub, |config| config),
        }
    }

    /// The same, but only for a model that transformers would load by this name, and with `adapt`
    /// applied to its configuration.
    pub fn open_safetensors(
        name: &str,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
        adapt: impl Fn(ModelConfig) -> ModelConfig,
    ) -> Result<Self, OpenError> {
        // What is not supported or cannot fit is refused before any weights are downloaded.
        let config = adapt(ModelConfig::load(&hub::fetch(name, FetchScope::Config, hub)?)?);
        check_fit(config, dtype, machine, options)?;

        let folder = hub::fetch(name, FetchScope::Model, hub)?;
        let listed = folder.clone();
        let files = FileSet::of_settings(move || hub::settings_files(&listed));
        // Read it again, since the download may have brought another revision.
        let config = adapt(ModelConfig::load(&folder)?);
        let weights = Weights::Checkpoint(config.checkpoint(&folder)?);
        Self::new(folder, files, config, weights, dtype, machine, options)
    }

    pub(crate) fn new(
        folder: PathBuf,
        settings: FileSet,
        config: ModelConfig,
        weights: Weights,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Self, OpenError> {
        let is_quantized = config.is_quantized();
        let (auto_dtype, compat) = (config.auto_dtype(&folder), config.compat());
        let (model, dtype) =
            planner::apply_precision(config.description, dtype, auto_dtype, machine, options)?;
        Ok(Self {
            is_quantized,
            files: settings.with_weights(&weights),
            auto_dtype,
            folder,
            has_remote_code: config.has_remote_code,
            compat,
            missing_tower: config.missing_tower,
            model: Model::new(model, weights, dtype, machine, options)?,
            is_on_gpus: machine.is_cuda(),
            transformers: options.transformers,
            preprocessor: Preprocessor::new(TokenizerMode::TokenizerJson),
            chat_format: OnceLock::new(),
            grammar_vocabulary: OnceLock::new(),
        })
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
