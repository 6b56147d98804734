//! Which scheme a module has, by its name or class.

use std::collections::HashMap;
use std::sync::Arc;

use onig::{MatchParam, Regex, RegexOptions, SearchOptions, Syntax};

use super::Scheme;
use crate::models::fields::Unsupported;

// Far above any real model's. Each module is tried against all of them.
const MAX_PATTERNS: usize = 1 << 12;
const MAX_SCHEMES: usize = 1 << 6;
/// A pattern that backtracks more often over one name does not match it.
const MAX_RETRIES: u32 = 2_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Embedding,
    Head,
    /// Any other matrix.
    Linear,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Class(Class),
    Name(String),
    /// The modules whose names have these parts in a row, such as `layers.0` or `mlp.gate`.
    Parts(String),
    /// The modules whose names start with a match of Python's regular expression.
    Pattern(String),
}

impl Target {
    /// An entry of a list that some programs read as parts of names, and others as patterns.
    pub fn loose(entry: &str) -> Self {
        match entry.contains(['*', '\\', '[', '(', '|', '^', '$', '+']) {
            true if entry.starts_with('*') => Self::Pattern(format!(".{entry}")),
            true => Self::Pattern(format!(".*(?:{entry})")),
            false => Self::Parts(entry.trim_matches('.').into()),
        }
    }
}

/// The first rule that targets a module gives its scheme, or says that it has none.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// By rule.
    outcomes: Vec<Option<Scheme>>,
    /// Each target's rule. Settings may list every expert, so these are never searched.
    literals: HashMap<Target, usize>,
    patterns: Vec<(Arc<Regex>, usize)>,
    schemes: Vec<Scheme>,
}

impl Rules {
    pub fn add(&mut self, target: Target, scheme: Option<Scheme>) -> Result<(), Unsupported> {
        let rule = self.outcomes.len();
        if let Target::Pattern(pattern) = &target {
            let regex =
                Regex::with_options(pattern, RegexOptions::REGEX_OPTION_NONE, Syntax::perl());
            let invalid = |error: onig::Error| {
                Unsupported::new(format!("the pattern {pattern:?}"), error.description())
            };
            self.patterns.push((regex.map_err(invalid)?.into(), rule));
        } else {
            self.literals.entry(target).or_insert(rule);
        }
        self.outcomes.push(scheme);
        self.schemes.extend(scheme.filter(|scheme| !self.schemes.contains(scheme)));
        if self.patterns.len() > MAX_PATTERNS || self.schemes.len() > MAX_SCHEMES {
            let why = format!("the limits are {MAX_PATTERNS} patterns and {MAX_SCHEMES} schemes");
            return Err(Unsupported::new("such a long list of modules", why));
        }
        Ok(())
    }

    /// Leaves the modules of a [loose](Target::loose) list unquantised.
    pub fn skip(&mut self, entries: &[String]) -> Result<(), Unsupported> {
        entries.iter().try_for_each(|entry| self.add(Target::loose(entry), None))
    }

    pub fn schemes(&self) -> &[Scheme] {
        &self.schemes
    }

    /// A module goes by several `names`, since libraries rename modules as they load them.
    pub fn scheme_of(&self, class: Class, names: &[&str]) -> Option<Scheme> {
        let targets = names.iter().flat_map(|name| literal_targets(name));
        let targets = targets.chain([Target::Class(class)]);
        let literal = targets.filter_map(|target| self.literals.get(&target).copied()).min();
        let mut earlier = self.patterns.iter().take_while(|it| literal.is_none_or(|at| it.1 < at));
        let pattern = earlier.find(|(regex, _)| names.iter().any(|name| starts_with(regex, name)));
        self.outcomes[pattern.map(|(_, rule)| *rule).or(literal)?]
    }
}

fn literal_targets(name: &str) -> Vec<Target> {
    let parts = Vec::from_iter(name.split('.'));
    let runs = (1..=parts.len()).flat_map(|length| parts.windows(length));
    runs.map(|run| Target::Parts(run.join("."))).chain([Target::Name(name.into())]).collect()
}

fn starts_with(regex: &Regex, name: &str) -> bool {
    let mut limits = MatchParam::default();
    limits.set_retry_limit_in_match(MAX_RETRIES);
    let found = regex.match_with_param(name, 0, SearchOptions::SEARCH_OPTION_NONE, None, limits);
    matches!(found, Ok(Some(_)))
}
