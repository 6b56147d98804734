//! Rewrites a command line into our own spellings. clap cannot read `-tp`, and would say of most
//! other programs' options only that they are unknown.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, ArgAction, Command};

use super::DIALECTS;
use super::dialect::{Dialect, Value};

#[derive(Default)]
pub struct Rewritten {
    pub words: Vec<OsString>,
    /// One for each option that was dropped.
    pub warnings: Vec<String>,
}

/// Option values, and a program's own arguments, pass unchanged. An error has a line for each
/// option that is refused, and quotes no value.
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
        errors: Vec::new(),
        rewritten: Rewritten { words: words.next().into_iter().collect(), warnings: Vec::new() },
    };
    while let Some(word) = words.next() {
        if word.len() > 1 && word.as_bytes().starts_with(b"-") && word != "--" {
            rewriter.option(&word, &mut words);
        } else if rewriter.positional(word) == Next::Verbatim {
            break;
        }
    }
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
    errors: Vec<String>,
    rewritten: Rewritten,
}

impl<'a> Rewriter<'a> {
    fn positional(&mut self, word: OsString) -> Next {
        let mut next = Next::Options;
        if word == "--" {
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
            let word = [ours.as_bytes(), attached].concat();
            self.rewritten.words.push(OsStr::from_bytes(&word).into());
            if attached.is_empty() && arg.get_action().takes_values() {
                self.rewritten.words.extend(rest.next());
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
            let is_respelled = id == earlier
                && spelling != typed
                && !matches!(arg.get_action(), ArgAction::Append);
            if is_respelled || self.dialect.is_some_and(|it| it.conflict(id, earlier)) {
                self.errors.push(format!("{spelling} and {typed} set the same thing; give one"));
            }
        }
        if self.given.iter().all(|(_, spelling)| spelling != typed) {
            self.given.push((arg, typed.into()));
        }
    }
}
