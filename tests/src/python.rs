//! The Python modules in `scripts/reference`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Launch, workspace};

/// Runs a module with the pinned packages.
pub fn command(module: &str) -> Command {
    let scripts = workspace().join("scripts");
    let mut python = Command::new(scripts.join("python"));
    python.current_dir(scripts).args(["-m", module]);
    python
}

/// The same with a deadline, for a script whose processes the test watches.
pub fn launch(module: &str) -> Launch {
    let scripts = workspace().join("scripts");
    Launch::of(scripts.join("python")).within(scripts).option("-m", module)
}

/// The text of a module, and of every `reference.*` module that it names, directly or not.
pub(crate) fn sources(scripts: &Path, module: &str) -> BTreeMap<PathBuf, String> {
    let (mut sources, mut modules) = (BTreeMap::new(), vec![module.to_owned()]);
    while let Some(module) = modules.pop() {
        let stem = module.trim_end_matches('.').replace('.', "/");
        for file in [".py", "/__init__.py", "/__main__.py"].map(|end| format!("{stem}{end}")) {
            let path = scripts.join(&file);
            if !path.is_file() || sources.contains_key(Path::new(&file)) {
                continue;
            }
            let text = fs::read_to_string(path).unwrap();
            modules.extend(text.lines().flat_map(modules_named_in));
            sources.insert(file.into(), text);
        }
    }
    sources
}

/// With what a `from` line imports, since that may be a module too.
fn modules_named_in(line: &str) -> Vec<String> {
    let words = line.split(|c: char| !(c.is_alphanumeric() || c == '_' || c == '.'));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let mut modules: Vec<_> = words.iter().map(|&word| word.to_owned()).collect();
    if let ["from", package, "import", names @ ..] = &words[..] {
        modules.extend(names.iter().map(|name| format!("{package}.{name}")));
    }
    modules.retain(|module| module.starts_with("reference."));
    modules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_depends_on_what_it_imports_or_runs_and_on_nothing_else() {
        let sources = sources(&workspace().join("scripts"), "reference.modern");
        let has = |file: &str| sources.contains_key(&Path::new("reference").join(file));
        assert!(["modern/shapes.py", "tokenizer.py", "generate.py"].into_iter().all(has));
        assert!(!["peers.py", "vision/models.py", "gpu_check/modern.py"].into_iter().any(has));
        let line = "from reference.diffusion import stock, vocabulary";
        assert!(modules_named_in(line).contains(&"reference.diffusion.vocabulary".into()));
    }
}
