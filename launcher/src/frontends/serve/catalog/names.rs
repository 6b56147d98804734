//! The names under which the models are served.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use axum::http::StatusCode;

use crate::web::http::ApiError;

#[derive(Clone)]
pub struct ModelNames {
    /// What each model is opened by: a hub id or a path.
    sources: Vec<String>,
    /// What clients are shown, each with its model's index. A model's first is the one it answers with.
    listed: Vec<(String, usize)>,
}

impl ModelNames {
    /// `served` has a name for each model, any number for a single model, or none at all.
    pub fn new(models: &[String], served: &[String]) -> Result<Self> {
        let (sources, mut names) = (distinct(models), distinct(served));
        ensure!(!sources.is_empty(), "--model names no model");
        if served.is_empty() {
            names.clone_from(&sources);
        }
        ensure!(
            names.len() == sources.len() || (sources.len() == 1 && !names.is_empty()),
            "--served-model-name needs a different name for each model, and has {} for {}",
            names.len(),
            sources.len()
        );
        let last = sources.len() - 1;
        Ok(Self {
            sources,
            listed: names.into_iter().zip(0..).map(|(it, at)| (it, last.min(at))).collect(),
        })
    }

    pub fn count(&self) -> usize {
        self.sources.len()
    }

    pub fn source(&self, index: usize) -> &str {
        &self.sources[index]
    }

    pub fn name(&self, index: usize) -> &str {
        &self.listed[index].0
    }

    pub fn listed(&self) -> impl Iterator<Item = (&str, usize)> + Clone {
        self.listed.iter().map(|(name, index)| (name.as_str(), *index))
    }

    /// The index of the model with this name or source.
    pub fn position(&self, name: &str) -> Result<usize, ApiError> {
        let all = self.listed().chain(self.sources.iter().map(String::as_str).zip(0..));
        self.find(all, name)
    }

    /// A Crynux task means the very model that it names, whatever the operator calls another.
    pub fn position_of_source(&self, name: &str) -> Result<usize, ApiError> {
        self.find(self.sources.iter().map(String::as_str).zip(0..), name)
    }

    /// The Crynux network writes names in lower case.
    fn find<'a>(
        &self,
        mut all: impl Iterator<Item = (&'a str, usize)> + Clone,
        name: &str,
    ) -> Result<usize, ApiError> {
        let choices: Vec<_> = all.clone().take(self.count()).map(|(name, _)| name).collect();
        let exact = all.clone().find(|(known, _)| *known == name);
        let found = exact.or_else(|| all.find(|(known, _)| known.eq_ignore_ascii_case(name)));
        found.map(|(_, index)| index).ok_or_else(|| {
            let why = format!("that model is not served here; use {}", choices.join(" or "));
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", why).about("model")
        })
    }
}

fn distinct(names: &[String]) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let trimmed = names.iter().map(|name| name.trim());
    trimmed.filter(|name| !name.is_empty() && seen.insert(*name)).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(models: &str, served: &str) -> Result<ModelNames> {
        let list = |text: &str| text.split_terminator(',').map(String::from).collect::<Vec<_>>();
        ModelNames::new(&list(models), &list(served))
    }

    #[test]
    fn served_names_go_to_the_models_in_order_or_all_to_one() {
        let two = names("org/A, org/B,org/A", "org/B,b").unwrap();
        assert_eq!(["org/B", "B", "ORG/a"].map(|it| two.position(it).unwrap()), [0, 1, 0]);
        assert_eq!(two.position_of_source("org/b").unwrap(), 1);
        assert!(two.position_of_source("b").is_err());
        assert!(two.position("c").unwrap_err().message.ends_with("use org/B or b"));

        let one = names("org/A", "a,alias").unwrap();
        assert_eq!(one.listed().collect::<Vec<_>>(), [("a", 0), ("alias", 0)]);
        for (models, served) in [("a,b", "x"), ("a,b", "x,x"), ("a", " "), (" ", "")] {
            assert!(names(models, served).is_err(), "{models} {served}");
        }
    }
}
