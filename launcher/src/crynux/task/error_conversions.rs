//! How the errors of `text`, `imagegen` and model loading are reported to a node.
//!
//! An error whose message may hold a name, a path or a task's text gets a fixed summary.

use super::TaskError;
use crate::engine::OpenError;
use crate::imagegen::ImageRequestError;
use crate::models::hub::HubError;
use crate::text::generation::GenerationError;
use crate::text::llm::{LoadError, PrepareError};
use crate::text::prompt::{ChatError, TemplateError, TokenizerError};
use crate::text::vision_input::PromptError;

const FILES_CHANGED: &str = "the model's files have changed";
const BAD_PROCESSOR: &str = "the model's processor cannot be used";
const BAD_TOKENIZER: &str = "the model's tokenizer cannot be used";

impl From<OpenError> for TaskError {
    fn from(error: OpenError) -> Self {
        let summary = match &error {
            OpenError::Hub(HubError::Damaged { .. }) => {
                return Self::damaged_model(error).summarised("its files are damaged");
            }
            OpenError::Hub(absent) if absent.is_not_found() => {
                return Self::model_not_downloaded(error).summarised("its files are not available");
            }
            OpenError::Hub(HubError::Unchecked(_)) => "the model's files are still being checked",
            OpenError::Hub(_) => "the model's files cannot be fetched",
            OpenError::Config(_) => "the model's configuration is unreadable or not supported",
            OpenError::Plan(_) | OpenError::Draft { .. } => {
                "the model cannot be placed on these devices"
            }
            OpenError::Checkpoint(_) => "the model's weights cannot be used",
            OpenError::Changed(_) => FILES_CHANGED,
        };
        Self::execution(error).summarised(summary)
    }
}

impl From<LoadError> for TaskError {
    fn from(error: LoadError) -> Self {
        let summary = match error {
            LoadError::Tokenizer(_) => BAD_TOKENIZER,
            LoadError::GenerationConfig(error) => return error.into(),
            LoadError::ImageProcessor(_) => BAD_PROCESSOR,
            LoadError::FilesChanged(_) => FILES_CHANGED,
        };
        Self::execution(error).summarised(summary)
    }
}

impl From<GenerationError> for TaskError {
    fn from(error: GenerationError) -> Self {
        match error {
            GenerationError::Unreadable { .. } => {
                Self::execution(error).summarised("the model's generation settings cannot be read")
            }
            _ => Self::execution(error),
        }
    }
}

impl From<ChatError> for TaskError {
    fn from(error: ChatError) -> Self {
        match error {
            ChatError::Template(TemplateError::Raised { .. }) => {
                Self::execution(error).summarised("the chat template refuses the conversation")
            }
            _ => Self::execution(error),
        }
    }
}

impl From<PromptError> for TaskError {
    fn from(error: PromptError) -> Self {
        let summary = match error {
            PromptError::Tokenizer(TokenizerError::TooLong(_)) => return Self::execution(error),
            PromptError::Settings(_) | PromptError::Tokenizer(_) => BAD_PROCESSOR,
            // A decoder may quote the file.
            PromptError::Image(..) => "an image cannot be used",
            _ => return Self::execution(error),
        };
        Self::execution(error).summarised(summary)
    }
}

impl From<PrepareError> for TaskError {
    fn from(error: PrepareError) -> Self {
        match error {
            PrepareError::Load(error) => error.into(),
            PrepareError::Generation(error) => error.into(),
            PrepareError::Template(error) => error.into(),
            PrepareError::Images(error) => error.into(),
            PrepareError::Tokenizer(_)
            | PrepareError::Conversation(_)
            | PrepareError::MissingVisionTower(_)
            | PrepareError::TextOnly
            | PrepareError::NoProcessorTemplate
            | PrepareError::EmptyPrompt => Self::execution(error),
        }
    }
}

impl From<ImageRequestError> for TaskError {
    fn from(error: ImageRequestError) -> Self {
        let summary = match error {
            ImageRequestError::Open(error) => return error.into(),
            ImageRequestError::Size { .. } => return Self::execution(error),
            ImageRequestError::Scheduler(_) => "the scheduler cannot run with these arguments",
            ImageRequestError::Tokenizer(_) => BAD_TOKENIZER,
            ImageRequestError::Prompt(_) => "a prompt cannot be used",
        };
        Self::execution(error).summarised(summary)
    }
}
