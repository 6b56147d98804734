//! Rewrites a command line into our own spellings. clap cannot read `-tp`, and would say of most
//! other programs' options only that they are unknown.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, Command};

use super::DIALECTS;
use super::dialect::{Dialect, Value};

/// vLLM lets several values follow this option.
const NAMES_OPTION: &str = "--served-model-name";
const MODEL_IDS: [&str; 2] = ["model_argument", "models"];

#[derive(Default)]
pub struct Rewritten {
    pub words: Vec<OsString>,
    /// One for each option that was dropped.
    pub warnings: Vec<String>,
    /// Whether a `--` ended the options, which clap does not tell.
    pub has_separator: bool,
}

/// A program's own arguments pass unchanged, and no value is taken for an option. An error has a
/// line for each option that is refused, and quotes no value.
pub fn rewrite(
    root: &Command,
    words: impl IntoIterator<Item = OsString>,
) -> Result<Rewritten, String> {
    let mut words = words.into_iter().peekable();
    let mut rewriter = Rewriter {
        root,
        command: root,
        dialect: None,
        given: Vec::new(),
        further_names: Vec::new(),
        errors: Vec::new(),
        rewritten: Rewritten { words: words.next().into_iter().collect(), ..Rewritten::default() },
    };
    while let Some(word) = words.next() {
        if word.len() > 1 && word.as_bytes().starts_with(b"-") && word != "--" {
            rewriter.option(&word, &mut words);
        } else if rewriter.positional(word) == Next::Verbatim {
            break;
        }
    }
    rewriter.mark_further_names();
    rewriter.rewritten.words.extend(words);
    match rewriter.errors.is_empty() {
        true => Ok(rewriter.rewritten),
        false => Err(rewriter.errors.join("\n")),
    }
}

#[derive(PartialEq)]
enum Next {
    Options,
    Verbatim,
}

struct Rewriter<'a> {
    root: &'a Command,
    command: &'a Command,
    dialect: Option<&'static Dialect>,
    /// The arguments so far, each as it was typed.
    given: Vec<(&'a Arg, String)>,
    /// The positions of the words that follow the first value of [`NAMES_OPTION`].
    further_names: Vec<usize>,
    errors: Vec<String>,
    rewritten: Rewritten,
}

impl<'a> Rewriter<'a> {
    fn positional(&mut self, word: OsString) -> Next {
        let mut next = Next::Options;
        if word == "--" {
            self.rewritten.has_separator = true;
            next = Next::Verbatim;
        } else if let Some(command) = self.command.find_subcommand(&word) {
            self.dialect = DIALECTS.into_iter().find(|it| it.command == command.get_name());
            self.command = command;
        } else if let Some(arg) = self.command.get_positionals().next() {
            match arg.is_trailing_var_arg_set() {
                true => next = Next::Verbatim,
                false => self.check_conflicts(arg, "the model as an argument"),
            }
        }
        self.rewritten.words.push(word);
        next
    }

    fn option(&mut self, word: &OsStr, rest: &mut Peekable<impl Iterator<Item = OsString>>) {
        let bytes = word.as_bytes();
        let equals = bytes.iter().position(|&byte| byte == b'=').unwrap_or(bytes.len());
        let (typed, attached) = (String::from_utf8_lossy(&bytes[..equals]), &bytes[equals..]);
        let name = typed.replace('_', "-");
        let ours = self.dialect.and_then(|dialect| dialect.renamed(&name)).unwrap_or(&name);

        if let Some(arg) = self.find(ours) {
            self.check_conflicts(arg, &typed);
            let takes_next = attached.is_empty() && arg.get_action().takes_values();
            self.push_option(ours, attached, rest.next_if(|_| takes_next));
            let is_name =
                |next: &OsString| ours == NAMES_OPTION && !next.as_bytes().starts_with(b"-");
            while let Some(name) = rest.next_if(is_name) {
                self.further_names.push(self.rewritten.words.len());
                self.rewritten.words.push(name);
            }
        } else if let Some((value, why)) = self.dialect.and_then(|it| it.ignored(&name)) {
            self.rewritten.warnings.push(format!("{typed} is ignored: {why}"));
            rest.next_if(|next| match value {
                _ if !attached.is_empty() => false,
                Value::None => false,
                Value::Required => !next.as_bytes().starts_with(b"--"),
                Value::OneOf(values) => values.iter().any(|value| next == value),
            });
        } else if let Some(advice) = self.dialect.and_then(|it| it.refused(&name)) {
            self.errors.push(format!("{typed} is not supported: {advice}"));
            // Its value, if it has one, must not pass for the model or the program.
            rest.next_if(|next| attached.is_empty() && !next.as_bytes().starts_with(b"-"));
        } else {
            self.rewritten.words.push(word.into());
        }
    }

    /// The value is either `attached`, with its `=`, or the `next` word.
    fn push_option(&mut self, ours: &str, attached: &[u8], next: Option<OsString>) {
        let value = attached.get(1..).map(OsStr::from_bytes).or(next.as_deref());
        let translate = self.dialect.and_then(|dialect| dialect.translated(ours));
        let words = &mut self.rewritten.words;
        if let Some((translate, value)) = translate.zip(value.and_then(OsStr::to_str)) {
            words.extend(translate(value).map(|value| format!("{ours}={value}").into()));
        } else {
            words.push(OsStr::from_bytes(&[ours.as_bytes(), attached].concat()).into());
            words.extend(next);
        }
    }

    /// They are names if the model is given elsewhere. If not, the last one is the model.
    fn mark_further_names(&mut self) {
        if !self.given.iter().any(|(arg, _)| MODEL_IDS.contains(&arg.get_id().as_str())) {
            self.further_names.pop();
        }
        for &position in &self.further_names {
            let word = &mut self.rewritten.words[position];
            *word = [NAMES_OPTION.as_ref(), word.as_os_str()].join(OsStr::new("="));
        }
    }

    fn find(&self, name: &str) -> Option<&'a Arg> {
        let is_named = |arg: &&Arg| match name.strip_prefix("--") {
            Some(long) => {
                arg.get_long() == Some(long)
                    || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&long))
            }
            None => arg.get_short().is_some_and(|short| name == format!("-{short}")),
        };
        self.command.get_arguments().chain(self.root.get_arguments()).find(is_named)
    }

    fn check_conflicts(&mut self, arg: &'a Arg, typed: &str) {
        for (earlier, spelling) in &self.given {
            let (id, earlier) = (arg.get_id().as_str(), earlier.get_id().as_str());
            if self.dialect.is_some_and(|it| it.conflict(id, earlier)) {
                self.errors.push(format!("{spelling} and {typed} set the same thing; give one"));
            }
        }
        if self.given.iter().all(|(_, spelling)| spelling != typed) {
            self.given.push((arg, typed.into()));
        }
    }
}
