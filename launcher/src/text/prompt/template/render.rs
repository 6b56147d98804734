//! Compiles and renders one template, with limits on its steps and output.

use std::error::Error as _;
use std::io;

use chrono::NaiveDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde::Serialize;

use super::builtins::{self, Raised};
use super::rewrite::rewrite;

/// About two million tokens.
pub const MAX_PROMPT_BYTES: usize = 8 << 20;
/// minijinja's step budget. One unit is an instruction or 64 bytes of text produced. Real templates
/// spend a few hundred on a message.
const FUEL: u64 = 20_000_000;
const NAME: &str = "chat";

/// No variant quotes the conversation, as minijinja's own messages may.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TemplateError {
    #[error("the chat template has a syntax error on line {line}")]
    Syntax { line: usize },
    /// `message` is kept only if it is a literal in the template.
    #[error("the chat template refuses the conversation on line {line}{}", after_colon(.message))]
    Raised { line: usize, message: Option<String> },
    /// What Python calls a `TypeError`.
    #[error("the chat template got a value of the wrong type on line {line}, such as null content")]
    Type { line: usize },
    #[error("the chat template failed on line {line}: {kind}")]
    Failed { line: usize, kind: ErrorKind },
    #[error("the chat template is too long, or ran past {FUEL} steps or {} MiB of text", MAX_PROMPT_BYTES >> 20)]
    Limit,
}

fn after_colon(message: &Option<String>) -> String {
    message.as_ref().map(|message| format!(": {message}")).unwrap_or_default()
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
}

impl ChatTemplate {
    pub fn compile(source: &str) -> Result<Self, TemplateError> {
        let syntax_error = |error: Error| TemplateError::Syntax { line: error.line().unwrap_or(1) };
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(syntax_error)?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment.set_fuel(Some(FUEL));
        builtins::install(&mut environment);
        environment.add_template_owned(NAME, rewrite(source)).map_err(syntax_error)?;
        Ok(Self { environment, source: source.into() })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// `now` is the local time that `strftime_now` prints.
    pub fn render<'a, V: Serialize + 'a>(
        &self,
        variables: impl IntoIterator<Item = (&'a String, &'a V)>,
        now: NaiveDateTime,
    ) -> Result<String, TemplateError> {
        let clock = Value::from_function(move |format: &str| builtins::strftime(now, format));
        let variables =
            variables.into_iter().map(|(name, value)| (name.as_str(), Serde(value).into()));
        let context = Value::from_pairs([("strftime_now", clock)].into_iter().chain(variables));
        let mut text = LimitedText::default();
        let template = self.environment.get_template(NAME);
        template
            .and_then(|template| template.render_captured_to(context, &mut text).map(drop))
            .map_err(|error| self.classify_error(&error))?;
        Ok(String::from_utf8_lossy(&text.0).into_owned())
    }

    fn classify_error(&self, error: &Error) -> TemplateError {
        let line = error.line().unwrap_or(1);
        if let Some(Raised(message)) = error.source().and_then(|source| source.downcast_ref()) {
            let message = self.source.contains(message).then(|| message.clone());
            return TemplateError::Raised { line, message };
        }
        // Python raises `UndefinedError`, not `TypeError`, when an operand is undefined.
        let on_undefined = error.detail().is_some_and(|detail| detail.contains("undefined"));
        match error.kind() {
            ErrorKind::OutOfFuel | ErrorKind::WriteFailure => TemplateError::Limit,
            ErrorKind::InvalidOperation if on_undefined => {
                TemplateError::Failed { line, kind: ErrorKind::UndefinedError }
            }
            ErrorKind::InvalidOperation
            | ErrorKind::TooManyArguments
            | ErrorKind::MissingArgument => TemplateError::Type { line },
            kind => TemplateError::Failed { line, kind },
        }
    }
}

#[derive(Default)]
struct LimitedText(Vec<u8>);

impl io::Write for LimitedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
