//! What a command does with the options of the programs that it replaces.

/// Options are written with dashes, and several spellings of one are separated by spaces.
pub struct Dialect {
    pub command: &'static str,
    /// Their spellings, and our option.
    pub renamed: &'static [(&'static str, &'static str)],
    /// Our options for which they have other values.
    pub translated: &'static [(&'static str, Translate)],
    /// Options that are safe to drop, and why.
    pub ignored: &'static [(&'static str, Value, &'static str)],
    /// Options that we cannot honour, and what to do instead.
    pub refused: &'static [(&'static str, &'static str)],
    /// The ids of arguments that set the same thing. Unlike clap's own conflicts, these let the
    /// command line override an environment variable.
    pub conflicts: &'static [(&'static str, &'static str)],
}

/// Gives our spelling of a value, or `None` if it asks for the default.
pub type Translate = fn(&str) -> Option<String>;

/// Whether an option is followed by a value.
#[derive(Clone, Copy)]
pub enum Value {
    None,
    Required,
    /// The next word is its value only if it is one of these.
    OneOf(&'static [&'static str]),
}

fn lists(spellings: &str, name: &str) -> bool {
    spellings.split(' ').any(|spelling| spelling == name)
}

impl Dialect {
    pub fn renamed(&self, name: &str) -> Option<&'static str> {
        self.renamed.iter().find(|row| lists(row.0, name)).map(|row| row.1)
    }

    pub fn translated(&self, ours: &str) -> Option<Translate> {
        self.translated.iter().find(|row| row.0 == ours).map(|row| row.1)
    }

    pub fn ignored(&self, name: &str) -> Option<(Value, &'static str)> {
        self.ignored.iter().find(|row| lists(row.0, name)).map(|row| (row.1, row.2))
    }

    pub fn refused(&self, name: &str) -> Option<&'static str> {
        self.refused.iter().find(|row| lists(row.0, name)).map(|row| row.1)
    }

    pub fn conflict(&self, one: &str, other: &str) -> bool {
        self.conflicts.iter().any(|&pair| pair == (one, other) || pair == (other, one))
    }
}
